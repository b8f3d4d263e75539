"""Draws each trial's values. A draw depends only on the seed, the trial's number and earlier results."""

import math
import random
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from lab.analysis.tasks import sets_task
from lab.analysis.trial import TrialResult
from lab.ops.streams import derive_seed
from lab.spec.search_space import Choices, Dimension, SearchSpace

RANDOM_START = 10
"""TPE draws this many trials at random first, or a third of a smaller search."""


def random_values(space: SearchSpace, seed: int, trial: int) -> dict[str, Any]:
    """Each path has a stream of its own, so adding one leaves the draws of the others as they were."""
    point = space.grid_point(trial)
    return {
        dimension.path: point[dimension.path]
        if dimension.path in point
        else dimension.at(random.Random(f"{seed} {trial} {dimension.path}").random())
        for dimension in space.dimensions
    }


def random_start(space: SearchSpace) -> int:
    return min(RANDOM_START, max(2, space.trials // 3))


def tpe_values(space: SearchSpace, seed: int, trial: int, earlier: Sequence[TrialResult]) -> dict[str, Any]:
    """Optuna sees each range as its quantiles from 0 to 1, so that every distribution is modelled on its own scale.

    It would learn to pick the easiest task. So the task is drawn at random, and TPE hears only of that task's trials.
    """
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    at_random = random_values(space, seed, trial)
    task = {path: value for path, value in at_random.items() if sets_task(path)}
    earlier = [
        result
        for result in earlier
        if all(result.searched[path] == value for path, value in task.items())
        and (result.knows_env_return or not result.unwrapped)
    ]
    if task and len(earlier) < 2:
        return at_random
    point = space.grid_point(trial) | task
    drawn = [dimension for dimension in space.dimensions if dimension.path not in point]
    axes: dict[str, BaseDistribution] = {
        dimension.path: CategoricalDistribution(range(len(dimension.values)))
        if isinstance(dimension, Choices)
        else FloatDistribution(0, 1)
        for dimension in drawn
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(seed=derive_seed(seed, trial) % 2**32, n_startup_trials=1)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        merits = sorted(map(_merit, earlier))
        for result in earlier:  # oldest first, since TPE trusts recent trials more
            params, rank = _encoded(drawn, result.searched), bisect_left(merits, _merit(result))
            study.add_trial(optuna.trial.create_trial(params=params, distributions=axes, value=rank))
        asked = study.ask(axes).params
    finally:
        optuna.logging.set_verbosity(verbosity)
    values = point | {
        dimension.path: dimension.values[asked[dimension.path]]
        if isinstance(dimension, Choices)
        else dimension.at(asked[dimension.path])
        for dimension in drawn
    }
    return {dimension.path: values[dimension.path] for dimension in space.dimensions}


def _merit(trial: TrialResult) -> tuple[float, ...]:
    """Failed trials count as the worst, so that TPE keeps away from them."""
    if not trial.scored:
        return (-math.inf,)
    return trial.finished, trial.score.value, trial.mean_return


def _encoded(dimensions: Sequence[Dimension], values: Mapping[str, Any]) -> dict[str, float]:
    return {
        dimension.path: dimension.values.index(values[dimension.path])
        if isinstance(dimension, Choices)
        else min(max(dimension.quantile_of(values[dimension.path]), 0.0), 1.0)
        for dimension in dimensions
    }
