"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from functools import cached_property
from typing import Literal

import numpy as np

from lab.memory.base import MemorySetup, Sample, Transition
from lab.memory.goals import Goals
from lab.memory.replay import Replay, ReplayOptions
from lab.ops.streams import Streams
from lab.options import NonNegative, PerRow, Real
from lab.registry import register


class HindsightOptions(ReplayOptions):
    strategy: Literal["future", "final", "episode"] = "future"
    """A new goal is what the step's episode achieved: at that step or a later one, at its last, or at any."""
    goals: PerRow[NonNegative] = 4.0
    """k, the samples with a new goal for each that keeps its own."""
    success_reward: Real | None = None
    """For an env without `compute_terminated` that ends on success: the `compute_reward` above which it does."""


@register
class HindsightReplay(Replay):
    """Replays steps as if their goal had been one that was achieved, with reward and termination worked out again."""

    Options = HindsightOptions
    skips_idle, shapes_rewards = False, True
    stored = by_row = "starts"
    options: HindsightOptions

    def __init__(self, options: HindsightOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.task = Goals(setup, options.success_reward)
        self.ring.add_column("start", np.int64)  # the time of the episode's first step
        self.ring.add_column("stop", np.int64)  # and the time after its last; 0 until it has ended
        # What the goal does not explain, such as a crash and its cost, holds for any other goal too.
        self.ring.add_column("other_reward", np.float32)
        self.ring.add_column("other_end", np.bool_)
        self.starts = np.zeros((setup.sessions, setup.envs), np.int64)

    def add(self, transition: Transition[np.ndarray]) -> None:
        ring = self.ring
        for session, env in np.argwhere(transition.first).tolist():
            times = np.arange(max(self.starts[session, env], ring.oldest), ring.time)
            ring.columns["stop"][ring.locate(times, env)[session]] = self.starts[session, env] = ring.time
        achieved, desired = self.task.achieved(transition.next_obs), self.task.desired(transition.obs)
        reward, reached = self.task.outcome(achieved, desired)
        self.task.doubt(desired, reward, transition.reward)
        values = (self.starts, 0, transition.reward - reward, transition.terminated & ~reached)
        for name, column in zip(("start", "stop", "other_reward", "other_end"), values, strict=True):
            ring.columns[name][ring.step_rows(ring.time)] = np.ravel(column)
        ring.add(transition)

    def sample(self, random: Streams) -> Sample:
        ring, task, steps = self.ring, self.task, self.draw(random)
        time, env = np.divmod(steps, self.setup.envs)
        rows, (chance, place) = ring.locate(time, env), np.split(random.fractions(2 * steps.shape[1]), 2, 1)
        stop = np.where(ring.read("stop", rows), ring.read("stop", rows), ring.time)
        starts = {"future": time, "final": stop - 1, "episode": ring.read("start", rows).clip(ring.oldest)}
        start = starts[self.options.strategy]
        goal = task.achieved(self._next_frame(ring.locate(start + (place * (stop - start)).astype(np.int64), env)))
        changed = chance < self.options.goals / (self.options.goals + 1)

        def outcome(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            reward, over, moved = ring.read("reward", rows), ring.read("terminated", rows), rows[changed]
            earned, reached = task.outcome(task.achieved(self._next_frame(moved)), goal[changed])
            reward[changed] = earned + ring.read("other_reward", moved)
            over[changed] = reached | ring.read("other_end", moved)
            return self.scaled(reward), over

        obs, *middle, next_obs = self.assemble(steps, ring.time, outcome)
        for frames in map(self._frames, (obs, next_obs)):
            task.desired(frames)[changed] = goal[changed][:, None]
        return Sample(*map(ring.tensor, (obs, *middle, next_obs)))

    def _next_frame(self, rows: np.ndarray) -> np.ndarray:
        return self.ring.next_obs(rows)[..., -self._frame_size :]

    def _frames(self, obs: np.ndarray) -> np.ndarray:
        """A view `[S, B, frames, size]` of stacks or sequences."""
        count = self.setup.history * (self.length or 1)
        return obs[..., : count * self._frame_size].reshape(*obs.shape[:2], count, -1, copy=False)

    @cached_property
    def _frame_size(self) -> int:
        return self.setup.spaces.observations.frame_size

    def cautions(self) -> list[str]:
        return self.task.check()
