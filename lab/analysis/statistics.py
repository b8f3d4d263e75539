"""Estimates over seeds and their uncertainty, after Agarwal et al. 2021 (arXiv:2108.13264).

A stratum is the scores on one env. Every resampling is seeded, so the same scores always give the same figures.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 10_000
BAND_RESAMPLES = 1_000  # a band is only looked at, and takes one interval per point
ALPHA = 0.05

Verdict = Literal["better", "worse", "no clear difference", "too few sessions to tell"]


class Estimate(NamedTuple):
    """A value and its 95% interval. Whatever is undefined is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def iqm(values: ArrayLike) -> np.ndarray:
    """Interquartile mean along the last axis: drops the lowest and highest quarter, rounded down."""
    ordered = np.sort(np.asarray(values, dtype=float), axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def mean_interval(values: ArrayLike) -> Estimate:
    """The mean and its percentile bootstrap interval. One value has no interval."""
    return aggregate_mean([values])


def iqm_interval(values: ArrayLike) -> Estimate:
    return aggregate_iqm([values])


def aggregate_mean(strata: Sequence[ArrayLike]) -> Estimate:
    """The mean of the strata's means, so that an env does not weigh more for having more seeds."""
    return stratified_bootstrap(strata, lambda parts: np.mean([part.mean(axis=-1) for part in parts], axis=0))


def aggregate_iqm(strata: Sequence[ArrayLike]) -> Estimate:
    """The interquartile mean of all strata's scores, pooled."""
    return stratified_bootstrap(strata, lambda parts: iqm(np.concatenate(parts, axis=-1)))


def stratified_bootstrap(strata: Sequence[ArrayLike], statistic: Callable[[list[np.ndarray]], np.ndarray]) -> Estimate:
    """Resample within each stratum. `statistic` takes one array per stratum and reduces their last axis."""
    parts = [np.sort(np.asarray(stratum, dtype=float)) for stratum in strata]
    if not _all_scored(parts):
        return Estimate()
    value = float(statistic(parts))
    if min(map(len, parts)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    low, high = _bounds(statistic([rng.choice(part, (RESAMPLES, len(part))) for part in parts]))
    return Estimate(value, float(low), float(high))


def mean_band(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean and interval of each column of [seed, point], over the seeds that are not NaN there."""
    mean, low, high = np.full((3, values.shape[1]), np.nan)
    present = ~np.isnan(values)
    for seeds in np.unique(present, axis=1).T:
        points = (present == seeds[:, None]).all(axis=0)
        block = values[seeds][:, points]
        if len(block) > 0:
            mean[points] = block.mean(axis=0)
        if len(block) > 1:
            weights = _resample_weights(np.random.default_rng(0), len(block), BAND_RESAMPLES)
            low[points], high[points] = _bounds(weights @ block)
    return mean, low, high


def probability_of_improvement(ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> Estimate:
    """The chance that a seed of ours outscores one of theirs, a tie counting half, averaged over strata."""
    pairs = _paired(ours, theirs)
    if not pairs:
        return Estimate()
    tables = [_wins(a, b) for a, b in pairs]
    value = float(np.mean([wins.mean() for wins in tables]))
    if any(1 in wins.shape for wins in tables):
        return Estimate(value)
    rng = np.random.default_rng(0)
    draws = []
    for wins in tables:
        rows, columns = (_resample_weights(rng, count, RESAMPLES) for count in wins.shape)
        draws.append((rows @ wins * columns).sum(axis=1))
    low, high = _bounds(np.mean(draws, axis=0))
    return Estimate(value, float(low), float(high))


def verdict(ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> Verdict:
    """A two-sided permutation test of the probability of improvement.

    The bootstrap interval cannot decide this: it is [1, 1] whenever two lucky seeds beat two unlucky ones.
    """
    pairs = _paired(ours, theirs)
    orderings = math.prod(math.comb(len(a) + len(b), len(a)) for a, b in pairs)
    if 2 / orderings > ALPHA or any(min(len(a), len(b)) < 2 for a, b in pairs):
        return "too few sessions to tell"  # even a clean sweep could be chance
    rng = np.random.default_rng(0)
    lead, shuffled_leads = 0.0, np.zeros(RESAMPLES)
    for a, b in pairs:
        pooled = np.concatenate([a, b])
        centred_ranks = (_wins(pooled, pooled) - 0.5).sum(axis=1) / (len(a) * len(b))
        lead += centred_ranks[: len(a)].sum()
        shuffled_leads += rng.permuted(np.tile(centred_ranks, (RESAMPLES, 1)), axis=1)[:, : len(a)].sum(axis=1)
    if np.mean(np.abs(shuffled_leads) >= abs(lead) - 1e-9) > ALPHA:
        return "no clear difference"
    return "better" if lead > 0 else "worse"


def _paired(ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Both sides' scores stratum by stratum, or nothing if any are missing."""
    a, b = ([np.sort(np.asarray(stratum, dtype=float)) for stratum in side] for side in (ours, theirs))
    return list(zip(a, b, strict=True)) if _all_scored(a + b) else []


def _all_scored(parts: list[np.ndarray]) -> bool:
    return bool(parts) and all(len(part) and np.isfinite(part).all() for part in parts)


def _wins(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (np.sign(a[:, None] - b[None, :]) + 1) / 2


def _resample_weights(rng: np.random.Generator, count: int, resamples: int) -> np.ndarray:
    """Each row is one resample with replacement, as the share of it that each value makes up."""
    return rng.multinomial(count, np.full(count, 1 / count), resamples) / count


def _bounds(draws: np.ndarray) -> np.ndarray:
    return np.quantile(draws, [ALPHA / 2, 1 - ALPHA / 2], axis=0)
