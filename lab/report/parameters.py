"""Searched values: where each lies along an axis, and how much each mattered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lab.results.trial import TrialResult
from lab.results.wording import brief, exact

MAX_LEVELS = 6  # numbers that repeat, and take no more values than this, are treated as choices
MAX_TICKS = 12


@dataclass(frozen=True)
class ParameterAxis:
    """Values placed between 0 and 1."""

    positions: np.ndarray
    ticks: dict[float, str]
    discrete: bool = False


def searched_scale(trials: Sequence[TrialResult], path: str) -> ParameterAxis:
    return value_scale([trial.searched.get(path) for trial in trials])


def value_scale(values: Sequence[Any]) -> ParameterAxis:
    """Choices are evenly spaced. Numbers that look drawn on a log scale get one."""
    distinct = {exact(value): value for value in values}
    if (len(distinct) > MAX_LEVELS or len(distinct) == len(values) > 2) and all(map(_is_number, values)):
        numbers = np.array(values, dtype=float)
        low, high = numbers.min(), numbers.max()
        is_log = 0 < 10 * low <= high and np.median(numbers) < (math.sqrt(low * high) + (low + high) / 2) / 2
        return _log_scale(numbers) if is_log else linear_scale(numbers)
    ordered = sorted(distinct, key=lambda text: _natural_order(distinct[text]))
    places = {text: (index + 0.5) / len(ordered) for index, text in enumerate(ordered)}
    ticks = {places[text]: brief(distinct[text], 20) for text in ordered[:: math.ceil(len(ordered) / MAX_TICKS)]}
    return ParameterAxis(np.array([places[exact(value)] for value in values]), ticks, discrete=True)


def linear_scale(numbers: np.ndarray) -> ParameterAxis:
    """NaN stays NaN, but at least one number must be known."""
    low, high = np.nanmin(numbers), np.nanmax(numbers)
    if low == high:
        return ParameterAxis(numbers - low + 0.5, {0.5: brief(float(low))})
    marks = [mark for mark in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high) if low <= mark <= high]
    return ParameterAxis(
        (numbers - low) / (high - low), {float((m - low) / (high - low)): f"{m + 0.0:g}" for m in marks}
    )


def importance(trials: Sequence[TrialResult], paths: Sequence[str]) -> dict[str, float]:
    """The share of the variance in the trials' ranks that each value explains alone, highest first.

    This is Kelley's epsilon squared, which discounts what chance would explain. Ranks let pruned and failed trials
    count, and stop one diverged trial from deciding the result. A value with too few trials to judge it is left out.
    """
    ended = [trial for trial in trials if trial.status not in ("running", "interrupted")]
    merits = [(1 + trial.finished, trial.merit) if trial.scored else (0, 0.0) for trial in ended]
    if len(set(merits)) < 2:
        return {}
    ranks = pd.Series([sorted(set(merits)).index(merit) for merit in merits]).rank()
    shares = {}
    for path in paths:
        scale = searched_scale(ended, path)
        bins = min(round(math.sqrt(len(ended))), 8)
        groups = scale.positions if scale.discrete else pd.qcut(scale.positions, bins, labels=False, duplicates="drop")
        count = len(np.unique(groups))
        if 1 < count < len(ended) - 1:
            within = ((ranks - ranks.groupby(groups).transform("mean")) ** 2).sum() / (len(ended) - count)
            shares[path] = max(0.0, float(1 - within / ranks.var()))
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _log_scale(numbers: np.ndarray) -> ParameterAxis:
    low, high = np.log10([numbers.min(), numbers.max()])
    steps = (1, 2, 5) if high - low < 1.4 else (1, 3) if high - low < 2.2 else (1,)
    marks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps]
    ticks = {float((math.log10(mark) - low) / (high - low)): f"{mark:g}" for mark in marks}
    return ParameterAxis(
        (np.log10(numbers) - low) / (high - low), {at: text for at, text in ticks.items() if -0.03 <= at <= 1.03}
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _natural_order(value: Any) -> tuple[int, Any]:
    if _is_number(value):
        return 0, value
    if isinstance(value, list) and all(map(_is_number, value)):
        return 1, value
    return 2, exact(value)
