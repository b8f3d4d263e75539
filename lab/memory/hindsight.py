"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lab.core.errors import SpecError
from lab.core.options import NonNegative, PerRow, Real
from lab.core.registry import register
from lab.memory.base import MemorySetup, Sample, Transition
from lab.memory.replay import Replay, ReplayOptions
from lab.ops.streams import Streams
from lab.spaces.observations import GOALS
from lab.spaces.spaces import Columns

NO_GOAL_ENV = (
    "agent.memory.name: HindsightReplay needs a goal env of one agent: a Dict observation whose achieved_goal and "
    "desired_goal have the same space. Use Replay."
)


class HindsightOptions(ReplayOptions):
    strategy: Literal["future", "final", "episode"] = "future"
    """A new goal is what the step's episode achieved: at that step or a later one, at its last, or at any."""
    goals: PerRow[NonNegative] = 4.0
    """k, the samples with a new goal for each that keeps its own."""
    success_reward: Real | None = None
    """The `compute_reward` above which an episode ends. Null: as `compute_terminated` says, or else as is seen."""


class GoalTask:
    """Where the goals lie in a frame, and what the env makes of any pair of them."""

    def __init__(self, setup: MemorySetup) -> None:
        self.make_env, self.batched = setup.make_env, dict[str, bool]()
        layout, start, places = setup.spaces.observations, 0, {}
        for leaf in layout.leaves:
            size = leaf.size * (4 if layout.pixel_count and leaf.kind != "pixels" else 1)
            places[leaf.path], start = (slice(start, start + size), leaf.env_shape), start + size
        if any((key,) not in places for key in GOALS) or setup.spaces.agents > 1:
            raise SpecError(NO_GOAL_ENV)
        (self.achieved, self.shape), (self.desired, _) = (places[key,] for key in GOALS)

    @cached_property
    def env(self) -> Any:
        """One of its own, at the end of any curriculum, which is never trained on. A saved policy never makes it."""
        env = self.make_env()
        env.reset(seed=0)
        return env

    @cached_property
    def terminates(self) -> bool:
        """Whether the env says which goals end an episode."""
        return bool(self.env.has_wrapper_attr("compute_terminated"))

    def goals(self, frames: np.ndarray, place: slice) -> np.ndarray:
        """`[N, ...]` as the env gave them, where it has no columns for that."""
        return frames[..., place].view(np.float32).reshape(-1, *self.shape)

    def outcome(self, achieved: np.ndarray, desired: np.ndarray, info: Columns) -> tuple[np.ndarray, np.ndarray]:
        """For N pairs, `compute_reward`, and `compute_terminated` if the env has it."""
        infos = [{key: values[row] for key, values in info.items()} for row in range(len(achieved))]
        reward = self._ask("compute_reward", achieved, desired, infos)
        over = self._ask("compute_terminated", achieved, desired, infos) if self.terminates else np.zeros(len(infos))
        return reward.astype(np.float32), over.astype(bool)

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: list[Any]) -> np.ndarray:
        method = self.env.get_wrapper_attr(name)
        if infos and name not in self.batched:
            self.batched[name] = _takes_batches(method, achieved[0], infos[0])
        if infos and self.batched[name]:
            return np.reshape(method(achieved, desired, infos), -1)
        return np.reshape(list(map(method, achieved, desired, infos)), -1)


@register
class HindsightReplay(Replay):
    """Replays steps as if their goal had been one that was achieved, with reward and termination worked out again."""

    Options = HindsightOptions
    skips_absent, relabels = False, True
    unsaved = ("task",)
    options: HindsightOptions

    def __init__(self, options: HindsightOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.task = GoalTask(setup)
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
            achieved, desired = task.goals(transition.next_obs, task.achieved), task.goals(transition.obs, task.desired)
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
            return self.scaled(reward, rows), over

        fields = obs, _, _, _, next_obs, *_ = self.assemble(steps, outcome)
        new_goals = self._next_frame(sources)[:, None, task.achieved]
        count, size = self.setup.history * (self.length or 1), self.setup.spaces.observations.frame_size
        for stacks in (obs, next_obs):  # or sequences, which end with their flags
            frames = stacks[..., : count * size].reshape(*steps.shape, count, size)  # always a view
            frames[changed, :, task.desired] = new_goals
        return self.as_sample(fields)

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
        return self.task.goals(self._next_frame(rows), self.task.achieved)

    def _next_frame(self, rows: np.ndarray) -> np.ndarray:
        return self.ring.next_obs(rows)[..., -self.setup.spaces.observations.frame_size :]


def _takes_batches(method: Callable[..., Any], like: np.ndarray, info: dict[str, Any]) -> bool:
    """Gymnasium's goal envs promise this of rewards alone, and a norm over a whole batch raises nothing."""
    count = max(like.shape, default=1) + 2
    achieved = np.random.default_rng(0).integers(2, size=(count, *like.shape))
    goals = [own.astype(like.dtype) for own in (achieved, np.concatenate([achieved[:1], 1 - achieved[1:]]))]
    # Each row has other values, so that a method which reads only the first info is found out.
    infos = [{key: value + row for key, value in info.items()} for row in range(count)]
    try:
        each = np.ravel([method(*pair) for pair in zip(*goals, infos, strict=True)])
        together = np.asarray(method(*goals, infos))
    except Exception:
        return False
    return together.shape == each.shape and np.allclose(together, each)
