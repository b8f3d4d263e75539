"""A goal env's side of hindsight: where the goals lie in a frame, and what the env makes of any pair of them."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from lab.errors import SpecError, describe_with_place
from lab.memory.base import MemorySetup

KEY = "agent.memory.name: HindsightReplay"
TRIAL_STEPS = 12
DIFFERS = (
    f"{KEY}: the env's rewards differ from its compute_reward. The difference is kept for every goal, which is wrong "
    "if it depends on the goal, as when a wrapper scales rewards. Use env.reward_scale for that."
)


class Goals:
    def __init__(self, setup: MemorySetup, success_reward: float | None) -> None:
        self.setup, self.success_reward, self.layout = setup, success_reward, setup.spaces.observations
        self.places: dict[Any, slice] = {}
        shapes, start = {}, 0
        for leaf in (leaf for leaf in self.layout.leaves if leaf.kind != "pixels"):
            if leaf.kind == "floats" and not leaf.channels_last:
                self.places[leaf.path], shapes[leaf.path] = slice(start, start + leaf.size), leaf.env_shape
            start += leaf.size
        self.shape = shapes.get(("achieved_goal",), ())
        if not self.shape or self.shape != shapes.get(("desired_goal",)) or setup.spaces.form != "single":
            raise SpecError(
                f"{KEY} needs a goal env of one agent: a Dict observation whose achieved_goal and desired_goal are "
                "Box or MultiBinary of one shape. Use Replay."
            )
        self.batched: dict[str, bool] = {}
        self.doubted = False

    def achieved(self, frames: np.ndarray) -> np.ndarray:
        return self.layout.floats(frames)[..., self.places["achieved_goal",]]

    def desired(self, frames: np.ndarray) -> np.ndarray:
        """A view."""
        return self.layout.floats(frames)[..., self.places["desired_goal",]]

    def outcome(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The reward for each pair, and whether it ends the episode."""
        reward = self._ask("compute_reward", achieved, desired).astype(np.float32)
        if self.success_reward is not None:
            return reward, reward > self.success_reward
        if self.env.has_wrapper_attr("compute_terminated"):
            return reward, self._ask("compute_terminated", achieved, desired).astype(bool)
        return reward, np.zeros(reward.shape, bool)

    def doubt(self, desired: np.ndarray, computed: np.ndarray, paid: np.ndarray) -> None:
        """Warns once if success pays other than `compute_reward` says. Random play seldom gets there to see it."""
        if not self.doubted and (odd := ~np.isclose(computed, paid, 1e-3, 1e-5)).any():
            self.doubted = bool((computed[odd] >= self.outcome(desired[odd], desired[odd])[0]).any())
            if self.doubted:
                warnings.warn(DIFFERS, stacklevel=1)

    @cached_property
    def env(self) -> Any:
        """One of its own, which is never trained on. A saved policy never makes it."""
        env = self.setup.make_env()
        env.reset(seed=0)
        return env

    def check(self) -> list[str]:
        """Raises SpecError unless the env can judge goals. Returns warnings."""
        if not self.env.has_wrapper_attr("compute_reward"):
            raise SpecError(f"{KEY} needs the env's compute_reward(achieved_goal, desired_goal, info). Add it.")
        self.env.action_space.seed(0)
        explained = []
        for _ in range(TRIAL_STEPS):
            observation, reward, terminated, truncated, _ = self.env.step(self.env.action_space.sample())
            goals = (np.ravel(observation[key]).astype(np.float32)[None] for key in ("achieved_goal", "desired_goal"))
            try:
                explained.append(np.isclose(self.outcome(*goals)[0], reward, 1e-3, 1e-5).all())
            except Exception as error:
                raise SpecError(
                    f"{KEY} could not work out a reward and a termination: {describe_with_place(error)}. They should "
                    "follow from the two goals, with an empty info. Leave other terms to step, and they are kept."
                ) from None
            if terminated or truncated:
                self.env.reset()
        notes = [] if any(explained) else [DIFFERS]
        if self.setup.spaces.adapts:
            notes.append(
                f"{KEY} judges goals as the env does at the end of training, which is wrong if its curriculum "
                "changes compute_reward or compute_terminated."
            )
        if self.success_reward is None and not self.env.has_wrapper_attr("compute_terminated"):
            notes.append(
                "agent.memory.success_reward: the env has no compute_terminated, so its terminations are kept for "
                "every goal. If reaching a goal ends an episode, set this key."
            )
        return notes

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        method = self.env.get_wrapper_attr(name)
        if name not in self.batched:
            self.batched[name] = self._takes_batches(method)
        pairs = [goals.reshape(-1, *self.shape) for goals in (achieved, desired)]
        if self.batched[name]:
            return np.reshape(method(*pairs, [{}] * len(pairs[0])), achieved.shape[:-1])
        return np.reshape([method(*pair, {}) for pair in zip(*pairs, strict=True)], achieved.shape[:-1])

    def _takes_batches(self, method: Callable[..., Any]) -> bool:
        """Gymnasium's goal envs promise this of rewards alone, and a norm over a whole batch raises nothing."""
        count = max(self.shape) + 2
        achieved = np.random.default_rng(0).integers(2, size=(count, *self.shape)).astype(np.float32)
        desired = np.concatenate([achieved[:1], 1 - achieved[1:]])
        each = np.ravel([method(*pair, {}) for pair in zip(achieved, desired, strict=True)])
        try:
            together = np.asarray(method(achieved, desired, [{}] * count))
        except Exception:
            return False
        return together.shape == each.shape and np.allclose(together, each)
