"""Columns of train.csv that show how any agent is doing, from the latest steps in its memory. It changes nothing."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from lab.agent import Agent
from lab.compile.disguise import to_host
from lab.memory.ring import Ring

_MOST_STEPS, _MOST_SEEN = 1024, 128
"""Of a session's latest steps; and of those, how many go through its nets."""
_FEWEST_STEPS = 32
_DORMANT = 0.025
"""A unit's mean size, as a share of its layer's (Sokar et al. 2023)."""
_NEGLIGIBLE = 0.05
"""The discount from which the rest of an episode hardly counts."""
_Columns = Iterator[tuple[str, np.ndarray]]


def vitals(agent: Agent) -> dict[str, np.ndarray]:
    """A value for each session, which is NaN where it has none."""
    if not (agent.rings and (ring := agent.rings[0]).time):
        return {}
    steps = min(ring.time - ring.oldest, _MOST_STEPS)
    lanes = min(ring.setup.envs, 2 * _MOST_STEPS // steps)
    rows = ring.locate(np.tile(np.arange(ring.time - steps, ring.time), lanes), np.arange(lanes).repeat(steps))
    seen = np.linspace(0, rows.shape[1] - 1, min(rows.shape[1], _MOST_SEEN)).astype(int)
    found, nets = dict(_of_actions(agent, ring, rows)), agent.nets.built
    if not any(net.state_size or net.stack.may_draw for net in nets):
        obs = ring.tensor(ring.obs(rows[:, seen]))
        for columns in (_of_actor(agent, ring, rows[:, seen], obs), _of_values(agent, ring, rows, steps, seen, obs)):
            with contextlib.suppress(Exception):  # a variant with a head of its own may have inherited what cannot run
                found |= columns
    return found


def _of_actions(agent: Agent, ring: Ring, rows: np.ndarray) -> _Columns:
    if (actions := agent.spaces.actions).reals and actions.bounded:
        reals = to_host(ring.read("action", rows)).reshape(*rows.shape, -1)[..., -actions.reals :]
        yield "actions_at_bounds", (np.abs(reals) >= 0.99).mean((1, 2))


def _of_actor(agent: Agent, ring: Ring, rows: np.ndarray, obs: torch.Tensor) -> _Columns:
    algorithm, reals = agent.algorithm, agent.spaces.actions.reals
    if reals and algorithm.has_greedy:
        heads = algorithm.actor(obs)
        greedy = algorithm.greedy(heads if isinstance(heads, torch.Tensor) else heads[0]).numpy(force=True)
        gaps = (to_host(ring.read("action", rows)) - greedy).reshape(*rows.shape, -1)[..., -reals:]
        yield "action_std", np.sqrt(np.square(gaps).mean((1, 2)))
    if agent.steppers:
        sizes = np.abs(algorithm.actor.features(obs).numpy(force=True)).mean(1)
        yield "dormant_units", (sizes <= _DORMANT * sizes.mean(1, keepdims=True)).mean(1)


def _of_values(agent: Agent, ring: Ring, rows: np.ndarray, steps: int, seen: np.ndarray, obs: torch.Tensor) -> _Columns:
    if (values := agent.algorithm.values(obs)) is not None and values.shape == obs.shape[:2]:
        returns = _returns_seen(ring, rows, steps, agent.rewards.deferred)[:, seen]
        # In a short rollout, only steps near an end have a known return, and those are no fair sample.
        returns[(np.isnan(returns).mean(1) > 0.5) | (steps < _FEWEST_STEPS)] = np.nan
        known = ~np.isnan(returns)
        yield "value_estimate", np.where(known, values.numpy(force=True), 0).sum(1) / known.sum(1)
        yield "return_seen", np.nansum(returns, 1) / known.sum(1)


def _returns_seen(ring: Ring, rows: np.ndarray, steps: int, unscaled: bool) -> np.ndarray:
    """The discounted return that followed each step, or NaN where too little of it is known yet.

    A value looks past a time limit, so an episode that was cut is taken to go on paying at its rate.
    """

    def by_time(values: np.ndarray) -> np.ndarray:
        return to_host(values).reshape(len(rows), -1, steps).astype(float)

    terminated, truncated = (by_time(ring.read(flag, rows)) for flag in ("terminated", "truncated"))
    gamma = np.reshape(ring.setup.gamma, (-1, 1, 1))
    ended = np.maximum(terminated, truncated)
    newest = (np.arange(steps) == steps - 1) * (1 - ended)
    # The return, and the discounts that are left at a time limit and at the newest step.
    rewards = ring.scaled_rewards(rows) if unscaled else ring.read("reward", rows)
    sums = np.stack([by_time(rewards), gamma * (ended - terminated), gamma * newest])
    reach = gamma * (1 - ended)
    for gap in 2 ** np.arange(steps.bit_length()):
        sums[..., :-gap] += reach[..., :-gap] * sums[..., gap:]
        reach[..., :-gap] *= reach[..., gap:]
    total, at_limit, unknown = sums
    returns = np.where(unknown < _NEGLIGIBLE, total / np.where(at_limit < 1, 1 - at_limit - unknown, 1), np.nan)
    if ring.setup.spaces.has_absences:
        returns[by_time(ring.read("absent", rows)) > 0] = np.nan
    return returns.reshape(rows.shape)
