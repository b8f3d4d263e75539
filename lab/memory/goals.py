"""A goal env's side of hindsight: where the goals lie in a frame, and what the env makes of any pair of them."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from lab.core.errors import SpecError
from lab.memory.base import MemorySetup
from lab.spaces.spaces import Columns


class Goals:
    def __init__(self, setup: MemorySetup) -> None:
        self.setup, self.batched = setup, dict[str, bool]()
        layout, start = setup.spaces.observations, 0
        self.places: dict[Any, slice] = {}
        for leaf in layout.leaves:
            size = leaf.size * (4 if layout.pixel_count and leaf.kind != "pixels" else 1)
            self.places[leaf.path], start = slice(start, start + size), start + size
        self.shape = next((leaf.env_shape for leaf in layout.leaves if leaf.path == ("achieved_goal",)), ())
        if not self.places.keys() >= {("achieved_goal",), ("desired_goal",)} or setup.spaces.agents > 1:
            raise SpecError(
                "agent.memory.name: HindsightReplay needs a goal env of one agent: a Dict observation whose "
                "achieved_goal and desired_goal have the same space. Use Replay."
            )

    def achieved(self, frames: np.ndarray) -> np.ndarray:
        """A view, as the frames hold it."""
        return frames[..., self.places["achieved_goal",]]

    def desired(self, frames: np.ndarray) -> np.ndarray:
        return frames[..., self.places["desired_goal",]]

    def as_given(self, goals: np.ndarray) -> np.ndarray:
        """Those from frames as the env gave them, where it has no columns for that."""
        return goals.view(np.float32).reshape(*goals.shape[:-1], *self.shape)

    @property
    def terminates(self) -> bool:
        """Whether the env says which goals end an episode."""
        return bool(self.env.has_wrapper_attr("compute_terminated"))

    def outcome(self, achieved: np.ndarray, desired: np.ndarray, info: Columns) -> tuple[np.ndarray, np.ndarray]:
        """For N pairs, `compute_reward`, and `compute_terminated` if the env has it."""
        infos = [{key: values[row] for key, values in info.items()} for row in range(len(achieved))]
        reward = self._ask("compute_reward", achieved, desired, infos).astype(np.float32)
        if self.terminates:
            return reward, self._ask("compute_terminated", achieved, desired, infos).astype(bool)
        return reward, np.zeros(reward.shape, bool)

    @cached_property
    def env(self) -> Any:
        """One of its own, at the end of any curriculum, which is never trained on. A saved policy never makes it."""
        env = self.setup.make_env()
        env.reset(seed=0)
        return env

    def _ask(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: list[Any]) -> np.ndarray:
        if not infos:
            return np.zeros(0)
        method = self.env.get_wrapper_attr(name)
        if name not in self.batched:
            self.batched[name] = _takes_batches(method, achieved[0], infos[0])
        if self.batched[name]:
            return np.reshape(method(achieved, desired, infos), -1)
        return np.reshape([method(*pair) for pair in zip(achieved, desired, infos, strict=True)], -1)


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
