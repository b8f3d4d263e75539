"""What the learner sees of a reward."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from lab.compile.arrays import ArrayFunction
from lab.compile.disguise import possibly
from lab.compile.mirrors import fetch
from lab.core.row_values import Column
from lab.core.state import Stateful
from lab.ops.moments import RunningMoments, std_of
from lab.ops.streams import to_device

Array = TypeVar("Array", np.ndarray, Tensor)
MOST_WAITED = 256


@dataclass(frozen=True)
class RewardScale:
    """Replays keep raw rewards and apply this as they are read, so that old and new steps share one unit."""

    moments: RunningMoments
    """Of the discounted return. They are live, and their owner saves them."""
    low: float
    high: float

    stored = ""

    @property
    def std(self) -> np.ndarray:
        """`[S, 1]`."""
        return std_of(fetch(self.moments.arrays[2])[..., 0])

    def __call__(self, reward: Array) -> Array:
        """Divides and clips the rewards `[S, N]` of single steps."""
        if isinstance(reward, Tensor):
            return (reward / to_device(self.std.astype(np.float32), reward.device)).clamp(self.low, self.high)
        return np.minimum(np.maximum(reward / self.std, self.low), self.high)


class RewardShaper(Stateful):
    """Scales, then normalises, then clips."""

    stored = "moments latest waited discounted deferred"

    def __init__(
        self,
        factor: str | float | None,
        normalize: bool,
        clip: float | list[float] | None,
        gamma: Column,
        shape: tuple[int, int],
    ) -> None:
        self.factor, self.gamma = factor, gamma
        self.bounds = (-clip, clip) if isinstance(clip, float) else clip
        self.moments, self.latest = (RunningMoments(shape[0], 1) if normalize else None for _ in range(2))
        self.waited = np.zeros((shape[0], 1, 1))
        """The steps that `moments` are behind the `latest`."""
        self.scale = RewardScale(self.moments, *(self.bounds or (-np.inf, np.inf))) if self.moments else None
        self.discounted = np.zeros(shape)
        self.changes_rewards = bool(factor is not None or normalize or clip)
        self.deferred = False
        """Whether normalising, and the clip after it, are left to a replay, which applies `scale` as it is read."""
        self.shape = ArrayFunction(self._shape, self, self.moments, self.latest)

    def _shape(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> tuple[np.ndarray]:
        reward = self.fixed(reward)
        if not (self.scale and self.latest):
            return (reward,)
        discounted = self.discounted * self.gamma + reward
        self.latest.add(discounted[..., None])
        self.discounted[...] = np.where(terminated | truncated, 0.0, discounted)
        self.waited += 1
        used = self.scale.moments.arrays
        if possibly(due := self.waited > np.minimum(used[0] / 32, MOST_WAITED)):  # early on, every step matters
            for ours, latest in zip((*used, self.waited), (*self.latest.arrays, np.zeros(())), strict=True):
                ours[...] = np.where(due, latest, ours)
        return (reward if self.deferred else self.scale(reward),)

    def fixed(self, reward: np.ndarray) -> np.ndarray:
        """The steps that come before any normalising, and so never change."""
        if self.factor is not None:
            reward = np.sign(reward) if isinstance(self.factor, str) else reward * self.factor
        clips = self.bounds and not self.scale
        return np.minimum(np.maximum(reward, self.bounds[0]), self.bounds[1]) if clips else reward  # type: ignore[index]
