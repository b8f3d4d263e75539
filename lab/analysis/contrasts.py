"""Which of several samples cannot be told from the best, and how many more seeds would tell."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr

from lab.analysis.statistics import ALPHA

POWER = 0.8


class Contrast(NamedTuple):
    mark: Literal["best", "tied", "worse", ""]
    p: float = math.nan
    """Of its difference from the best, corrected."""
    more_seeds: float = math.nan
    """For one that is tied: how many more of each would show the difference, if it is as large as it looks."""


def against_best(samples: Sequence[Sequence[float]]) -> list[Contrast]:
    """Welch's test with Holm's correction. That is over all pairs, since the best was picked from the same scores."""
    scored = {index: np.array(sample) for index, sample in enumerate(samples) if sample and np.isfinite(sample).all()}
    if len(scored) < 2:
        return [Contrast("")] * len(samples)
    raw = {pair: _welch(*(scored[index] for index in pair)) for pair in itertools.combinations(scored, 2)}
    ordered = sorted(raw, key=raw.__getitem__)
    scaled = (min(1.0, (len(raw) - rank) * raw[pair]) for rank, pair in enumerate(ordered))
    corrected = dict(zip(map(frozenset, ordered), itertools.accumulate(scaled, max), strict=True))
    best = max(scored, key=lambda index: scored[index].mean())

    def contrast(index: int) -> Contrast:
        if index not in scored or scored[index].mean() == scored[best].mean():
            return Contrast("best" if index in scored else "")
        if (p := corrected[frozenset((index, best))]) <= ALPHA:
            return Contrast("worse", p)
        return Contrast("tied", p, _more_seeds(scored[index], scored[best], ALPHA / len(raw)))

    return list(map(contrast, range(len(samples))))


def _welch(a: np.ndarray, b: np.ndarray) -> float:
    if min(len(a), len(b)) < 2 or a.mean() == b.mean():
        return 1.0
    variances = np.array([side.var(ddof=1) / len(side) for side in (a, b)])
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / [len(a) - 1, len(b) - 1]).sum()
    return float(2 * stdtr(freedom, -abs(a.mean() - b.mean()) / math.sqrt(variances.sum())))


def _more_seeds(a: np.ndarray, b: np.ndarray, level: float) -> float:
    """The normal approximation, with Guenther's (1981) allowance for estimating the spread."""
    if (have := min(len(a), len(b))) < 2:
        return math.nan
    z = -ndtri(level / 2)
    needed = (z + ndtri(POWER)) ** 2 * (a.var(ddof=1) + b.var(ddof=1)) / (a.mean() - b.mean()) ** 2 + z**2 / 4
    return max(1, math.ceil(needed) - have)
