import math

import numpy as np
import pytest

from lab.results import statistics
from lab.results.significance import Significance
from lab.results.statistics import mean_band, mean_interval, probability_of_improvement


def test_interval_of_a_mean_is_students():
    margin = 3.182446 * math.sqrt(5 / 3) / 2
    assert mean_interval([1, 2, 3, 4]) == pytest.approx((2.5, 2.5 - margin, 2.5 + margin))


def test_an_outlier_among_many_scores_leaves_the_iqm_interval_alone():
    assert statistics.aggregate_iqm([[*range(40), 1e6]]) == statistics.aggregate_iqm([range(41)])


def test_interval_is_repeatable_whatever_the_order():
    assert mean_interval([3.1, 1.7, 4.2, 1.3, 5.9]) == mean_interval([5.9, 4.2, 3.1, 1.7, 1.3])


def test_one_value_has_no_interval():
    assert mean_interval([7]) == pytest.approx((7, math.nan, math.nan), nan_ok=True)


@pytest.mark.parametrize("values", [[], [1, math.nan], [1, math.inf]])
def test_missing_values_give_no_estimate(values):
    assert np.isnan(mean_interval(values)).all()


@pytest.mark.parametrize(("values", "expected"), [([1, 2, 4, 1000], 3), ([1, 2, 9], 4), ([0, 0, 1, 2, 3, 6, 9, 99], 3)])
def test_iqm_drops_the_outer_quarters(values, expected):
    assert statistics.aggregate_iqm([values]).value == expected


def test_the_gap_between_tasks_is_not_uncertainty():
    assert statistics.aggregate_mean([[0, 0], [1, 1, 1, 1, 1, 1]]) == (0.5, 0.5, 0.5)
    assert statistics.aggregate_iqm([[0, 0, 0, 0], [1, 1, 1, 1]]) == (0.5, 0.5, 0.5)


def test_band_uses_the_seeds_present_at_each_point():
    mean, low, high = mean_band(np.array([[1, 1, 5, np.nan], [3, 1, np.nan, np.nan]]))
    np.testing.assert_allclose(
        [mean, low, high], [[2, 1, 5, np.nan], [-10.7062, 1, np.nan, np.nan], [14.7062, 1, np.nan, np.nan]], rtol=1e-5
    )


def test_probability_of_improvement_counts_ties_as_half():
    chance, low, high = probability_of_improvement([[1, 2, 3]], [[2, 2]])
    assert chance == 0.5
    assert low < 0.5 < high


def test_probability_of_improvement_weighs_envs_equally():
    assert probability_of_improvement([[9, 9, 9, 9], [0, 0]], [[1, 1, 1, 1], [1, 1]]).value == 0.5


def test_a_clean_sweep_by_few_seeds_is_no_certainty():
    assert probability_of_improvement([[5, 6, 7, 8]], [[1, 2, 3, 4]]) == pytest.approx((1, 0.025**0.25, 1))


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ([[5, 6, 7, 8]], [[1, 2, 3, 4]], "better"),  # p = 2/70
        ([[1, 2, 3, 4]], [[5, 6, 7, 8]], "worse"),
        ([[4, 6, 7, 8]], [[1, 2, 3, 5]], "no clear difference"),  # p = 4/70
        ([[500] * 4], [[500] * 4], "no clear difference"),
        ([[4, 5, 6]], [[1, 2, 3]], "too few sessions to tell"),  # p = 2/20 at best
        ([[4, 5, 6]] * 2, [[1, 2, 3]] * 2, "better"),  # p = 2/400
        ([[99]], [list(range(50))], "too few sessions to tell"),
    ],
)
def test_verdict(ours, theirs, expected):
    assert Significance([dict(enumerate(ours)), dict(enumerate(theirs))]).verdict(0, 1) == expected
