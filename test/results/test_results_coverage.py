"""How often each 95% interval holds the truth, and how wide it is. Run it for the table in docs/statistics.md."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import trim_mean

from lab.results import statistics

DRAWS = 2000
TASKS = {  # each task's sessions, mean and spread
    "alike": [(3, 0, 1)] * 3,
    "one noisy": [(3, 0, 5), (3, 1, 1)],
    "the small one noisy": [(3, 0, 2), (10, 0, 1)],
    "far apart": [(3, 0, 1), (3, 30, 1), (3, 90, 1)],
    "mixed": [(4, 0.2, 0.1), (10, 0.5, 0.3), (3, 0.9, 0.05), (6, 0.6, 0.2)],
}


def iqm_interval(scores):
    return statistics.aggregate_iqm([scores])


def coverage(estimates, truth):
    _, low, high = np.transpose(estimates)
    return np.mean((low <= truth) & (truth <= high))


def assert_honest(estimates, truth, widest):
    """`widest` is a multiple of the width that would do if the spreads were known."""
    value, low, high = np.transpose(estimates)
    assert coverage(estimates, truth) >= 0.93
    assert np.mean(high - low) / 2 <= widest * np.quantile(abs(value - truth), 0.95)


@pytest.mark.slow
@pytest.mark.parametrize("sessions", range(3, 11))
def test_scores_iqm_and_bands(sessions):
    scores = np.random.default_rng(sessions).normal(100, 15, (DRAWS, sessions))
    widest = {3: 2.1, 4: 1.8}.get(sessions, 1.55)  # Student's t itself needs 1.95, 1.5, then 1.33 or less
    assert_honest([statistics.mean_interval(row) for row in scores], 100, widest)
    assert_honest([iqm_interval(row) for row in scores], 100, widest)
    assert_honest(np.transpose(statistics.mean_band(scores.T)), 100, widest)


@pytest.mark.slow
@pytest.mark.parametrize("tasks", TASKS.values(), ids=TASKS)
def test_aggregates(tasks):
    rng = np.random.default_rng(0)
    draws = [rng.normal(mean, spread, (DRAWS, sessions)) for sessions, mean, spread in tasks]
    true_mean, true_iqm = np.mean([mean for _, mean, _ in tasks]), trim_mean(np.hstack(draws).ravel(), 0.25)
    assert_honest([statistics.aggregate_mean(strata) for strata in zip(*draws, strict=True)], true_mean, 2.1)
    assert_honest([statistics.aggregate_iqm(strata) for strata in zip(*draws, strict=True)], true_iqm, 2.6)


@pytest.mark.parametrize(
    ("ours", "theirs", "lead", "spread"), [(3, 3, 0, 1), (4, 4, 2, 1), (4, 10, 0, 0.01), (10, 10, 1, 0.01)]
)
@pytest.mark.parametrize("tasks", [1, 3])
def test_probability_of_improvement(ours, theirs, lead, spread, tasks):
    rng = np.random.default_rng(0)
    pairs = zip(rng.normal(lead, 1, (500, tasks, ours)), rng.normal(0, spread, (500, tasks, theirs)), strict=True)
    estimates = [statistics.probability_of_improvement(a, b) for a, b in pairs]
    assert coverage(estimates, ndtr(lead / np.hypot(1, spread))) >= 0.93


if __name__ == "__main__":
    generator, size = np.random.default_rng(0), (10_000, 10)
    noise, chance = generator.normal(size=size), generator.random(size)
    shapes = {"Normal": noise, "Skewed (exponential)": -np.log(chance), "Very skewed (log-normal)": np.exp(noise)}
    shapes |= {f"Two peaks, {share:.0%} of seeds fail": noise + 20 * (chance > share) for share in (0.5, 0.1)}
    for shape, sample in shapes.items():
        truths = {statistics.mean_interval: sample.mean(), iqm_interval: trim_mean(sample.ravel(), 0.25)}
        cells = [coverage(list(map(f, sample[:, :n])), truth) for f, truth in truths.items() for n in (3, 4, 10)]
        print(f"| {shape} |", *(f"{cell:.0%} |" for cell in cells))
