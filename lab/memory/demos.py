"""Demonstrations, as a replay that all sessions read and none writes."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from lab.core.errors import SpecError
from lab.memory.base import MemorySetup, Sample, Transition
from lab.memory.datasets import Arrays, read_costs, read_dataset
from lab.memory.replay import Replay, ReplayOptions
from lab.memory.rewards import ReturnPeak
from lab.memory.ring import Ring
from lab.ops.returns import discounted_sum
from lab.ops.streams import Streams

Source = str | Callable[[], Arrays]
"""A file or a dataset's id, or a function that plays the episodes."""


class Demonstrations(Replay):
    """The data is read at first use, so that a saved policy does without it."""

    def __init__(self, source: Source, options: ReplayOptions, setup: MemorySetup, rewarded: bool) -> None:
        spaces = replace(setup.spaces, agents=1, has_absences=False)
        alone = replace(setup, sessions=1, envs=1, spaces=spaces)
        super().__init__(options.model_copy(update={"use_cer": False}), alone)
        self.source, self.rewarded = source, rewarded

    @cached_property
    def steps(self) -> Transition[np.ndarray]:
        stacked = self.setup.history + self.length > 1
        return read_dataset(self.data, self.setup.spaces, self.rewarded, stacked, self._time_limit)

    @cached_property
    def data(self) -> str | Arrays:
        return self.source if isinstance(self.source, str) else self.source()

    @cached_property
    def costs(self) -> np.ndarray | None:
        """`[steps, limits]`, with `env.constraints`. Without them, whatever is demonstrated would seem to be free."""
        if not (self.setup.prices and self.rewarded):
            return None
        shape = len(self.steps.obs), len(self.setup.prices.aims)
        costs = read_costs(self.data, self.setup.spaces, shape[1], self._time_limit)
        if costs.size != math.prod(shape) or not np.isfinite(costs).all():
            raise SpecError(
                f"agent.demos: with env.constraints, it has to be an .npz file with a finite array costs of shape "
                f"{shape}, as the record mode writes it, or a label of meta.baselines."
            )
        return costs.reshape(shape)

    def _time_limit(self) -> int | None:
        with closing(self.setup.make_env()) as env:
            return env.spec and env.spec.max_episode_steps

    def sample(self, random: Streams) -> Sample:
        if not self.ring.time:
            ring = Ring.holding(self.steps, self.setup, self.length, self.costs)
            ring.compile(self.ring.device)
            self.read_from(ring)
            if (scale := self.setup.reward_scale) and isinstance(scale.source, ReturnPeak):
                scale.source.cover(np.vectorize(cache(self._largest_return))(self.setup.gamma))
        return super().sample(random)

    def _largest_return(self, gamma: float) -> float:
        steps = self.steps
        rewards = torch.from_numpy(self.setup.shape_reward(steps.reward.astype(np.float64)))
        returns = discounted_sum(rewards, torch.from_numpy(gamma * ~(steps.terminated | steps.truncated)))
        return float(torch.cat([rewards, returns]).nan_to_num().abs().max())

    def outcome(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.scaled(self.ring.read("reward", rows), rows), self.ring.read("terminated", rows)

    def cautions(self) -> list[str]:
        self.costs  # noqa: B018 - which refuses data that has none
        text = "agent.memory.n_step: has little effect on agent.demos, most of whose rows do not lead to the next row."
        return [text] if self.steps.truncated.mean() > 0.5 and self.options.n_step > 1 else []
