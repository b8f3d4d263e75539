"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from functools import cached_property
from typing import Literal

import numpy as np

from lab.core.options import NonNegative, PerRow, Real
from lab.core.registry import register
from lab.memory.base import MemorySetup, Sample, Transition
from lab.memory.goals import Goals
from lab.memory.replay import Replay, ReplayOptions
from lab.ops.streams import Streams


class HindsightOptions(ReplayOptions):
    strategy: Literal["future", "final", "episode"] = "future"
    """A new goal is what the step's episode achieved: at that step or a later one, at its last, or at any."""
    goals: PerRow[NonNegative] = 4.0
    """k, the samples with a new goal for each that keeps its own."""
    success_reward: Real | None = None
    """The `compute_reward` above which an episode ends. Null: as `compute_terminated` says, or else as is seen."""


@register
class HindsightReplay(Replay):
    """Replays steps as if their goal had been one that was achieved, with reward and termination worked out again."""

    Options = HindsightOptions
    skips_absent, relabels = False, True
    unsaved = ("task",)
    options: HindsightOptions

    def __init__(self, options: HindsightOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.task = Goals(setup)
        self.ring.add_column("start", np.int64)  # the time of the episode's first step
        self.ring.add_column("stop", np.int64)  # and the time after its last; 0 until it has ended
        # What the goal does not explain, such as a crash and its cost, holds for any other goal too.
        self.ring.add_column("other_reward", np.float32)
        self.ring.add_column("other_end", np.bool_)
        for name, shape, dtype in setup.spaces.goal_columns:
            self.ring.add_column(name, dtype, *shape)
        self.gain, self.given = setup.spaces.goal_gain, bool(setup.spaces.goal_columns)
        self.starts = np.zeros((setup.sessions, setup.envs), np.int64)
        # The highest `compute_reward` of the steps that did not terminate, and of those that did.
        self.best_going_on, self.best_ending = np.full((2, setup.sessions, 1), -np.inf)

    def add(self, transition: Transition[np.ndarray]) -> None:
        ring, task, now = self.ring, self.task, self.ring.time
        for session, env in np.argwhere(transition.first).tolist():
            times = np.arange(max(self.starts[session, env], ring.oldest), ring.time)
            ring.columns["stop"][ring.locate(times, env)[session]] = self.starts[session, env] = ring.time
        if self.given:
            outcome = ring.at("explained", now), ring.at("reached", now)
        else:
            goals = (task.achieved(transition.next_obs), task.desired(transition.obs))
            achieved, desired = (task.as_given(own.reshape(self.starts.size, -1)) for own in goals)
            outcome = task.outcome(achieved, desired, {})
        explained, reached = (values.reshape(self.starts.shape) for values in outcome)
        for best, steps in ((self.best_going_on, ~transition.terminated), (self.best_ending, transition.terminated)):
            np.maximum(best, explained.max(1, keepdims=True, initial=-np.inf, where=steps), out=best)
        ring.note({"start": self.starts, "stop": np.zeros_like(self.starts)})
        ring.note({"other_reward": transition.reward - self.gain * explained})
        ring.note({"other_end": transition.terminated & ~reached})
        ring.add(transition)

    def sample(self, random: Streams) -> Sample:
        ring, task, steps = self.ring, self.task, self.draw(random)
        time, env = np.divmod(steps, self.setup.envs)
        rows, (chance, place) = ring.locate(time, env), np.split(random.fractions(2 * steps.shape[1]), 2, 1)
        stop = np.where(ring.read("stop", rows), ring.read("stop", rows), ring.time)
        starts = {"future": time, "final": stop - 1, "episode": ring.read("start", rows).clip(ring.oldest)}
        start, changed = starts[self.options.strategy], chance < self.options.goals / (self.options.goals + 1)
        sources = ring.locate(start + (place * (stop - start)).astype(np.int64), env)[changed]
        goal, success = self._achieved(sources), np.broadcast_to(self._success_reward(), changed.shape)[changed]

        def outcome(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            reward, over, moved = ring.read("reward", rows), ring.read("terminated", rows), rows[changed]
            info = {name[5:]: ring.read(name, moved) for name in ring.layout if name.startswith("info.")}
            earned, reached = task.outcome(self._achieved(moved), goal, info)
            other = ring.read("other_reward", moved)
            other_end = ring.read("other_end", moved) & ((reward[changed] - other) / self.gain <= success)
            reward[changed], over[changed] = self.gain * earned + other, reached | (earned > success) | other_end
            return self.scaled(reward), over

        obs, *middle, next_obs = self.assemble(steps, outcome)
        for frames in map(self._frames, (obs, next_obs)):
            task.desired(frames)[changed] = task.achieved(self._next_frame(sources))[:, None]
        return self.as_sample((obs, *middle, next_obs), steps)

    def _success_reward(self) -> float | np.ndarray:
        """Without `compute_terminated`, success ends an episode if only last steps have been judged so well."""
        if self.options.success_reward is not None or self.task.terminates:
            return np.inf if self.options.success_reward is None else self.options.success_reward
        low, high = np.where(self.best_going_on > -np.inf, self.best_going_on, np.inf), self.best_ending
        return np.where(high > low, 0.999 * low + 0.001 * np.maximum(high, low), np.inf)

    def _achieved(self, rows: np.ndarray) -> np.ndarray:
        """As the env itself has them."""
        if self.given:
            return self.ring.read("achieved_goal", rows)
        return self.task.as_given(self.task.achieved(self._next_frame(rows)))

    def _next_frame(self, rows: np.ndarray) -> np.ndarray:
        return self.ring.next_obs(rows)[..., -self._frame_size :]

    def _frames(self, obs: np.ndarray) -> np.ndarray:
        """A view `[S, B, frames, size]` of stacks or sequences."""
        count = self.setup.history * (self.length or 1)
        return obs[..., : count * self._frame_size].reshape(*obs.shape[:2], count, -1, copy=False)

    @cached_property
    def _frame_size(self) -> int:
        return self.setup.spaces.observations.frame_size
