"""Estimates over seeds and their uncertainty.

The estimates are those of Agarwal et al. 2021 (arXiv:2108.13264). Their bootstrap intervals are not, since with a
handful of seeds those hold the truth far less often than they claim. A stratum is the scores on one task.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads `special` at first use, so a list of runs does not wait for it
from numpy.typing import ArrayLike

from lab.results.wording import supported

ALPHA = 0.05
FEW_SCORES = 30  # up to this many, the middle half says too little about the spread


class Estimate(NamedTuple):
    """A value and its 95% interval. Whatever is undefined is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        return "n/a" if math.isnan(self.value) else f"{self.rounded(self.value)} {self.interval('[n/a]')}"

    def rounded(self, value: float) -> str:
        """With only the digits that the interval supports."""
        return supported(value, (self.high - self.low) / 2)

    def interval(self, unknown: str = "n/a") -> str:
        return unknown if math.isnan(self.low) else f"[{self.rounded(self.low)}, {self.rounded(self.high)}]"

    def columns(self, name: str, separator: str = "_") -> dict[str, float]:
        return {name: self.value, f"{name}{separator}low": self.low, f"{name}{separator}high": self.high}


def mean_interval(values: ArrayLike) -> Estimate:
    """The mean and its Student's t interval. One value has no interval."""
    return aggregate_mean([values])


def aggregate_mean(strata: Sequence[ArrayLike]) -> Estimate:
    """The mean of the strata's means, so that a task does not weigh more for having more seeds."""
    if not (parts := _scored(strata)):
        return Estimate()
    value = float(np.mean([part.mean() for part in parts]))
    margin = _margin(parts, lambda part: part.var(ddof=1) / len(part)) / len(parts)
    return Estimate(value, value - margin, value + margin)


def aggregate_iqm(strata: Sequence[ArrayLike]) -> Estimate:
    """The mean of all strata's scores, pooled, without the lowest and the highest quarter, rounded down."""
    if not (parts := _scored(strata)):
        return Estimate()
    count = len(pooled := np.sort(np.concatenate(parts)))
    middle = pooled[count // 4 : count - count // 4]

    def variance(part: np.ndarray) -> float:
        """Yuen's, from winsorised scores."""
        scale = (count - 1) / (count * len(middle) * (len(middle) - 1))
        plain = part.var(ddof=1) / count**2 if len(part) <= FEW_SCORES else 0
        return len(part) * max(scale * part.clip(middle[0], middle[-1]).var(ddof=1), plain)

    value, margin = float(middle.mean()), _margin(parts, variance)
    if len(parts) > 1:  # where strata lie far apart, rounding the quarters down is a bias that no spread shows
        shares = np.diff(np.arange(count + 1).clip(count / 4, 3 * count / 4))
        margin += abs(float(np.average(pooled - value, weights=shares)))
    return Estimate(value, value - margin, value + margin)


def optimality_gap(strata: Sequence[ArrayLike]) -> Estimate:
    """The mean shortfall of normalised scores from 1."""
    return aggregate_mean([1 - np.minimum(stratum, 1) for stratum in strata])


AGGREGATES = {"iqm": aggregate_iqm, "mean": aggregate_mean, "optimality_gap": optimality_gap}


def performance_profile(strata: Sequence[ArrayLike], thresholds: np.ndarray) -> np.ndarray:
    """The share of seeds above each threshold, averaged over strata; then its lower and upper limits."""
    parts = _scored(strata)
    shares = np.mean([(part[:, None] > thresholds).mean(0) for part in parts], 0)
    return np.array([_proportion(share, list(map(len, parts))) for share in shares]).T


def mean_band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean and Student's t interval of each column of [seed, point], over the seeds that are not NaN there."""
    counts = (~np.isnan(values)).sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):  # under two seeds there is no interval
        mean = np.nansum(values, axis=0) / counts
        variance = np.nansum((values - mean) ** 2, axis=0) / (counts - 1)
        margin = scipy.special.stdtrit(counts - 1, 1 - ALPHA / 2) * np.sqrt(variance / counts)
    return mean, mean - margin, mean + margin


def probability_of_improvement(ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> Estimate:
    """The chance that a seed of ours outscores one of theirs, a tie counting half, averaged over strata.

    It varies most when one side's scores are constant, and is then a proportion of the other side's seeds. So its
    interval is Clopper and Pearson's for a proportion of the smaller side.
    """
    if not (pairs := list(zip(_scored(ours), _scored(theirs), strict=False))):
        return Estimate()
    value = float(np.mean([wins(a, b).mean() for a, b in pairs]))
    return _proportion(value, [min(len(a), len(b)) for a, b in pairs])


def _proportion(value: float, counts: Sequence[int]) -> Estimate:
    """A mean of proportions, of these many seeds each."""
    if min(counts) < 2:
        return Estimate(value)
    games = len(counts) ** 2 / sum(1 / count for count in counts)
    won, lost = games * value, games * (1 - value)
    low = scipy.special.betaincinv(won, lost + 1, ALPHA / 2) if won else 0
    high = scipy.special.betaincinv(won + 1, lost, 1 - ALPHA / 2) if lost else 1
    return Estimate(value, float(low), float(high))


def _margin(parts: Sequence[np.ndarray], variance: Callable[[np.ndarray], float]) -> float:
    """Half of Welch's interval for a sum of independent terms, each with its variance estimated from one part.

    A small part that happens to look steady would be taken not to matter. So the degrees of freedom are also worked
    out from each variance's upper confidence limit, and the fewer count.
    """
    if not (freedoms := np.array([len(part) - 1 for part in parts])).all():
        return math.nan
    if not (total := sum(seen := np.array(list(map(variance, parts))))):
        return 0.0
    feared = seen * freedoms / scipy.special.chdtri(freedoms, 1 - ALPHA)
    freedom = min(1 / ((each / each.sum()) ** 2 / freedoms).sum() for each in (seen, feared))
    return float(scipy.special.stdtrit(freedom, 1 - ALPHA / 2) * math.sqrt(total))


def _scored(strata: Sequence[ArrayLike]) -> list[np.ndarray]:
    """Empty if any score is missing. Sorted, so that not even rounding depends on the order of the sessions."""
    parts = [np.sort(np.asarray(stratum, dtype=float)) for stratum in strata]
    return parts if all(len(part) and np.isfinite(part).all() for part in parts) else []


def wins(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (np.sign(a[:, None] - b[None, :]) + 1) / 2
