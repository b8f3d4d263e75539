"""SLM Lab's metrics of a learning curve (Keng, Graesser and Cvitkovic 2019), and the closing training return."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

Columns = Mapping[str, np.ndarray]  # one session's rows of a CSV, in frame order

METRICS = {
    "total_reward_ma": "Mean return of the last 100 rows",
    "strength": "Mean return above a random policy's, over the whole of training",
    "max_strength": "Highest return above a random policy's",
    "final_strength": "Last return above a random policy's",
    "sample_efficiency": "Higher when strength came after fewer frames",
    "training_efficiency": "Higher when strength came after fewer optimiser steps",
    "stability": "1 when the return never fell, lower the more it did",
    "consistency": "1 when all sessions learned alike, lower the more they differed",
}


def closing_return(train: Columns) -> float:
    """The mean over the last 100 episodes or the last tenth of the frames, whichever is less, in whole rows."""
    counts = np.diff(train["episodes"], prepend=0)
    has_episodes = counts > 0
    if not has_episodes.any():
        return math.nan
    episodes_after = train["episodes"][-1] - train["episodes"]
    recent = (episodes_after < 100) & (10 * train["frame"] > 9 * train["frame"][-1])
    rows = has_episodes & (recent | (episodes_after == 0))
    return float(np.average(train["return"][rows], weights=counts[rows]))


def evenly_logged(train: Columns, frequency: int) -> Columns:
    """The rows before frame `frequency` join the one that follows, so that they do not weigh the start more."""
    first, counts = int(np.searchsorted(train["frame"], frequency)), np.diff(train["episodes"], prepend=0)
    if not 0 < first < len(counts):
        return train
    rows, known = {name: values[first:].copy() for name, values in train.items()}, ~np.isnan(train["return"])
    if (weights := (counts * known)[: first + 1]).any():
        rows["return"][0] = np.average(np.nan_to_num(train["return"][: first + 1]), weights=weights)
    return rows


def session_metrics(train: Columns, random_return: float) -> dict[str, float]:
    """Every metric but consistency. Empty for a session in which no episode has ended."""
    rows = ~np.isnan(train["return"])
    if not rows.any():
        return {}
    returns = train["return"][rows]
    strengths = returns - random_return
    return {
        "total_reward_ma": float(returns[-100:].mean()),
        "strength": float(strengths.mean()),
        "max_strength": float(strengths.max()),
        "final_strength": float(strengths[-1]),
        "sample_efficiency": _efficiency(strengths, train["frame"][rows]),
        "training_efficiency": _efficiency(strengths, train["opt_step"][rows]),
        "stability": 1 - abs(_ratio(np.minimum(np.diff(strengths), 0).sum(), strengths[:-1].sum())),
    }


def trial_metrics(sessions: Sequence[Columns], random_return: float) -> dict[str, float]:
    """Each metric's mean over the sessions for which it is defined, and their consistency."""
    by_session = [session_metrics(train, random_return) for train in sessions]
    metrics = {}
    for name in METRICS:
        defined = [values[name] for values in by_session if not math.isnan(values.get(name, math.nan))]
        metrics[name] = float(np.mean(defined)) if defined else math.nan
    return metrics | {"consistency": _consistency([train["return"] - random_return for train in sessions])}


def _efficiency(strengths: np.ndarray, costs: np.ndarray) -> float:
    paid = costs > 0
    return _ratio((strengths[paid] / costs[paid]).sum(), strengths.sum()) if paid.any() else math.nan


def _consistency(strengths: Sequence[np.ndarray]) -> float:
    table = np.full((max(map(len, strengths), default=0), len(strengths)), np.nan)
    for session, values in enumerate(strengths):
        table[: len(values), session] = values
    table = table[(~np.isnan(table)).sum(axis=1) > 1]
    if not table.size:
        return math.nan
    return 1 - 2 * _ratio(np.nanstd(table, axis=1, ddof=1).sum(), np.nanmean(table, axis=1).sum())


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan
