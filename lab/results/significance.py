"""The one significance test, behind every mark and verdict, and how many more seeds would settle a difference."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr

from lab.results.statistics import ALPHA, Estimate, probability_of_improvement, wins

POWER = 0.8
PERMUTATIONS = 10_000
ENOUGH_SEEDS = 4
"""The fewest a side at which a clean sweep is unlikely to be chance."""
METHOD = "Welch's test at the 5% level with Holm's correction over all pairs, confirmed by a permutation test"
Verdict = Literal["better", "worse", "no clear difference", "too few sessions to tell"]


class Contrast(NamedTuple):
    mark: Literal["best", "tied", "worse", ""] = ""
    p: float = math.nan
    """Of its difference from the best, corrected."""
    more_seeds: float = math.nan
    """For one that is tied: how many more of each would show the difference, if it is as large as it looks."""


class Significance:
    """Which of some samples differ in their mean over the tasks that they share.

    The correction is over all pairs, since those that a reader looks at were picked from the same scores. Welch's test
    takes sessions that happen to agree for certainty, as where each either solves a task or fails. So a permutation
    test, which assumes nothing of the scores' shape, has to agree.
    """

    def __init__(self, samples: Sequence[Mapping[str, Sequence[float] | np.ndarray]]) -> None:
        self.samples = [
            {task: np.sort(x) for task, x in own.items() if len(x) and np.isfinite(x).all()} for own in samples
        ]
        tasks = list(dict.fromkeys(task for own in self.samples for task in own))
        table = np.full((3, len(samples), len(tasks)), np.nan)
        for row, own in enumerate(self.samples):
            for task, x in own.items():
                table[:, row, tasks.index(task)] = x.mean(), x.var(ddof=1) / len(x) if len(x) > 1 else np.inf, len(x)
        self.leads, raw, shared = _welch(*table)
        pairs = np.nonzero(np.triu(shared, 1))
        order, self.pairs = np.argsort(raw[pairs], kind="stable"), len(pairs[0])
        self.corrected = np.ones_like(raw)
        holm = np.maximum.accumulate(raw[pairs][order] * np.arange(self.pairs, 0, -1)).clip(max=1)
        self.corrected[pairs[0][order], pairs[1][order]] = self.corrected[pairs[1][order], pairs[0][order]] = holm

    def p(self, first: int, second: int) -> float:
        if (corrected := float(self.corrected[first, second])) > ALPHA:
            return corrected
        lead, chance = _permuted(self._strata(first, second))
        return max(corrected, chance) if lead * self.leads[first, second] > 0 else 1.0

    def verdict(self, first: int, second: int) -> Verdict:
        strata = self._strata(first, second)
        if _least_p(strata) > ALPHA or any(min(len(a), len(b)) < 2 for a, b in strata):
            return "too few sessions to tell"
        if self.p(first, second) > ALPHA:
            return "no clear difference"
        return "better" if self.leads[first, second] > 0 else "worse"

    def chance(self, first: int, second: int) -> Estimate:
        """That a seed of the first scores above one of the second."""
        strata = self._strata(first, second)
        return probability_of_improvement([a for a, _ in strata], [b for _, b in strata])

    @cached_property
    def means(self) -> dict[int, float]:
        """Of each sample that has scores."""
        return {index: fmean(x.mean() for x in own.values()) for index, own in enumerate(self.samples) if own}

    @cached_property
    def against_best(self) -> list[Contrast]:
        """Where the samples are of one task."""
        if len(self.means) < 2:
            return [Contrast()] * len(self.samples)
        best = max(self.means, key=self.means.__getitem__)

        def contrast(index: int) -> Contrast:
            if self.means.get(index) in (None, self.means[best]):
                return Contrast("best" if index in self.means else "")
            if self.verdict(index, best) == "worse":
                return Contrast("worse", self.p(index, best))
            return Contrast("tied", self.p(index, best), _more_seeds(*self._strata(index, best)[0], ALPHA / self.pairs))

        return list(map(contrast, range(len(self.samples))))

    def _strata(self, first: int, second: int) -> list[tuple[np.ndarray, np.ndarray]]:
        ours, theirs = self.samples[first], self.samples[second]
        return [(ours[task], theirs[task]) for task in sorted(ours.keys() & theirs.keys())]


def _welch(means: np.ndarray, variances: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """From `[sample, task]`, for each pair: the first's lead, its p, and whether they share a task."""
    both = ~np.isnan(means[:, None] + means[None])
    with np.errstate(all="ignore"):  # one score has no spread, and equal ones have none either
        lead = np.sum(means[:, None] - means[None], -1, where=both)
        variance, shares = (
            np.sum(x[:, None] + x[None], -1, where=both) for x in (variances, variances**2 / (counts - 1))
        )
        p = np.where(variance > 0, 2 * stdtr(variance**2 / shares, -np.abs(lead) / np.sqrt(variance)), lead == 0)
    return lead, np.nan_to_num(p, nan=1.0), both.any(-1)


def _least_p(strata: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """That of a clean sweep."""
    return min(1.0, 2 / math.prod(math.comb(len(a) + len(b), len(a)) for a, b in strata))


def _permuted(strata: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float]:
    """The first side's lead in ranks, and the chance of one as large if both sides' scores are of one distribution."""
    lead, shuffled_leads = 0.0, np.zeros(PERMUTATIONS)
    for stratum, (a, b) in enumerate(strata):
        pooled = np.concatenate([a, b])
        centred_ranks = (wins(pooled, pooled) - 0.5).sum(axis=1) / (len(a) * len(b))
        lead += centred_ranks[: len(a)].sum()
        # Either side's sum is minus the other's. Drawing the same one gives A against B the p of B against A.
        sign = 1 if (len(a), *a) <= (len(b), *b) else -1
        shuffled_leads += sign * _shuffled_sums(tuple(np.sort(centred_ranks)), min(len(a), len(b)), stratum)
    return lead, max(float(np.mean(np.abs(shuffled_leads) >= abs(lead) - 1e-9)), _least_p(strata))


@lru_cache(maxsize=256)
def _shuffled_sums(ranks: tuple[float, ...], count: int, seed: int) -> np.ndarray:
    """Sums of `count` ranks drawn by chance. Most pairs of a comparison have the same ranks between them."""
    return np.random.default_rng(seed).permuted(np.tile(ranks, (PERMUTATIONS, 1)), axis=1)[:, :count].sum(axis=1)


def _more_seeds(a: np.ndarray, b: np.ndarray, level: float) -> float:
    """The normal approximation, with Guenther's (1981) allowance for estimating the spread."""
    if (have := min(len(a), len(b))) < 2:
        return math.nan
    z = -ndtri(level / 2)
    needed = (z + ndtri(POWER)) ** 2 * (a.var(ddof=1) + b.var(ddof=1)) / (a.mean() - b.mean()) ** 2 + z**2 / 4
    return max(1, max(math.ceil(needed), ENOUGH_SEEDS) - have)
