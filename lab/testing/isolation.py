"""Checks that what one session learns owes nothing to the sessions beside it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.spec.spec import Spec
from lab.testing.training import ENVS, AgentBlock, action_kinds, quick_spec, started, weights_of

_ROUNDING = 0.02
"""Alone, the typical weight may differ by this share of how far training moved it."""


def check_isolation(agent: AgentBlock, env: Mapping[str, Any] | None = None, *, frames: int = 160) -> None:
    """Raises AssertionError unless a session's weights are the same whatever happens to its neighbours.

    They must match exactly beside other seeds, and beside sessions whose rewards are 1000 times as large or NaN.
    Alone, they must match up to rounding. `env` is an `env` block; without a `name`, it adjusts a small random env.
    """
    env = {"num_envs": ENVS, "return_size": 1, **(env or {}), "max_frame": frames}
    own = [{"name": "lab.testing.tasks:WanderEnv", "kwargs": {"kind": kind}} | env for kind in action_kinds(agent)]
    for block in [env] if "name" in env else own:
        for compiled in (False, True):
            _check(quick_spec(agent, block), compiled)


def _check(spec: Spec, compiled: bool) -> None:
    train = partial(_train, spec, compiled)
    start, usual = train([0, 1, 2])
    moved, name = (usual - start).abs(), spec.algorithm.name
    if not usual.isfinite().all() or not moved.any():
        cause = "are not finite after" if moved.any() else "did not change in"
        raise AssertionError(f"{name}'s weights {cause} {spec.env.max_frame} frames, so there is nothing to compare.")
    for neighbours, numbers, scales in (
        ("are other seeds", [3, 1, 4], (1, 1, 1)),
        ("have their rewards times 1000, or NaN", [0, 1, 2], (1000, 1, np.nan)),
    ):
        if not torch.equal(weights := train(numbers, scales)[1], usual):
            change = (weights - usual).abs().max()
            raise AssertionError(
                f"{name}: a session's weights change by {change:.3g} if its neighbours {neighbours}, and should not "
                "change at all. Look for a reduction over the first axis, such as x.mean(), or a global random draw."
            )
    # The median, because Adam makes a full step out of a gradient that is nothing but rounding.
    change, distance = ((values[moved > 0]).median() for values in ((train([1])[1] - usual).abs(), moved))
    if not change <= _ROUNDING * distance:
        raise AssertionError(
            f"{name}: a session's weights differ by {change:.3g} when it is alone, after moving by {distance:.3g}."
        )


def _train(spec: Spec, compiled: bool, numbers: Sequence[int], scales: Sequence[float] = (1,)) -> tuple[Tensor, Tensor]:
    """Session 1's weights before and after. Rewards are scaled on their way to the agent, past the env's checks."""
    with started(spec, numbers, compiled) as group:
        agent, envs, row = group.agent, group.envs, numbers.index(1)
        start = weights_of(group, row)
        while not group.finished:
            if group.offline:
                agent.learn_offline()
                continue
            transition = envs.step(agent.act(envs.obs, envs.first))
            agent.observe(transition._replace(reward=transition.reward * np.array(scales)[:, None]), envs.columns)
        if fault := envs.take_faults().get(row):
            raise AssertionError(f"{spec.algorithm.name}: a session that was left alone failed: {fault.message}")
        return start, weights_of(group, row)
