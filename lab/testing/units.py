"""Checks that what an algorithm learns does not depend on the env's units, and that awkward features do no harm."""

from typing import Any

import numpy as np
from torch import Tensor

from lab.testing.tasks import UnitsEnv
from lab.testing.training import ENVS, AgentBlock, action_kinds, quick_spec, started, weights_of

_ROUNDING = 0.05
"""In other units, the typical weight may differ by this share of how far training moved it."""
_NEAR = {"return_size": 1}
"""Early steps towards far targets would look alike whatever the targets were."""
_OTHER_UNITS: dict[str, dict[str, Any]] = {
    "its observations are shifted and scaled": {"shift": [5, -30, 0], "scale": [1e4, 0.01, 1e-6]},
    "its rewards are 10,000 times as large": {"reward": 1e4},
    "its rewards are 10,000 times as small": {"reward": 1e-4},
    "its actions run from -100 to 90,000": {"bounds": [-100, 90_000]},
}
_AWKWARD: dict[str, dict[str, Any]] = {
    "with constant, rare, one-hot and heavy-tailed features": {"awkward": True},
    "when its first reward comes late": {"reward": 1e4, "unpaid_steps": 100},
}


def check_units(agent: AgentBlock, *, frames: int = 2000, seed: int = 0) -> None:
    """Raises AssertionError unless the agent learns a small task in any units, with the default normalisers.

    Over a tenth of `frames`, its weights must be the same up to rounding in other units of observation, reward and
    action. Over all of them, awkward features or a late first reward may cost it at most half of what it learns.
    """
    problems = []
    for kind in action_kinds(agent):
        start, usual, _ = _train(agent, {"kind": kind}, frames // 10, seed, **_NEAR)
        if not (moved := (usual - start).abs()).any():
            raise AssertionError(f"no weight changed in {frames // 10} frames, so there is nothing to compare.")
        for change, units in _OTHER_UNITS.items():
            gap = (
                (_train(agent, {"kind": kind, **units}, frames // 10, seed, **_NEAR)[1] - usual)
                .abs()[moved > 0]
                .median()
            )
            if not gap <= _ROUNDING * (distance := moved[moved > 0].median()):
                problems.append(f"{kind} actions: weights that move by {distance:.3g} differ by {gap:.3g} if {change}.")
        learned = _train(agent, {"kind": kind}, frames, seed)[2]
        for case, units in _AWKWARD.items():
            score = _train(agent, {"kind": kind, **units}, frames, seed)[2]
            if not score >= min(learned / 2, learned - 0.2):
                problems.append(f"{kind} actions: it scores {learned:.2f} out of 1, but {score:.2f} {case}.")
    if problems:
        raise AssertionError("\n".join(problems))


def _train(
    agent: AgentBlock, units: dict[str, Any], frames: int, seed: int, **keys: Any
) -> tuple[Tensor, Tensor, float]:
    """The weights before and after, and the greedy policy's score: 0 for a guess, 1 for the best, NaN if it failed."""
    env = {"name": "lab.testing.tasks:UnitsEnv", "kwargs": units, "num_envs": ENVS, "max_frame": frames, **keys}
    with started(quick_spec(agent, env, seed, any_units=True), [0]) as group:
        start, task = weights_of(group, 0), UnitsEnv(**units)
        while not group.finished:
            group.step()
        sights, right = zip(*((task.reset(seed=draw)[0], task.best) for draw in range(256)), strict=True)
        actions = group.agent.greedy(np.array(sights, np.float32)[None], np.ones((1, len(sights)), bool))
        score = 2 * np.mean((actions.ravel() > 0) == np.array(right, bool)) - 1
        end = weights_of(group, 0)
        return start, end, float(score) if end.isfinite().all() else np.nan
