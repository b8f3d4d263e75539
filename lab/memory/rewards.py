"""What the learner sees of a reward."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from lab.core.row_values import Column
from lab.core.state import Stateful
from lab.ops.moments import RunningMoments, std_of
from lab.ops.streams import to_device

Array = TypeVar("Array", np.ndarray, Tensor)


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
        return std_of(self.moments.variance.numpy()[..., 0])

    def __call__(self, reward: Array) -> Array:
        """Divides and clips the rewards `[S, N]` of single steps."""
        if isinstance(reward, Tensor):
            return (reward / to_device(self.std.astype(np.float32), reward.device)).clamp(self.low, self.high)
        return np.minimum(np.maximum(reward / self.std, self.low), self.high)


class RewardShaper(Stateful):
    """Scales, then normalises, then clips."""

    stored = "moments discounted deferred"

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
        self.moments = RunningMoments(shape[0], 1) if normalize else None
        self.scale = RewardScale(self.moments, *(self.bounds or (-np.inf, np.inf))) if self.moments else None
        self.discounted = np.zeros(shape)
        self.changes_rewards = bool(factor is not None or normalize or clip)
        self.deferred = False
        """Whether normalising, and the clip after it, are left to a replay, which applies `scale` as it is read."""

    def __call__(self, reward: np.ndarray, ended: np.ndarray) -> np.ndarray:
        reward = self.fixed(reward)
        if not self.scale:
            return reward
        discounted = self.discounted * self.gamma + reward
        self.scale.moments.add(discounted[..., None])
        self.discounted = np.where(ended, 0.0, discounted)
        return reward if self.deferred else self.scale(reward)

    def fixed(self, reward: np.ndarray) -> np.ndarray:
        """The steps that come before any normalising, and so never change."""
        if self.factor is not None:
            reward = np.sign(reward) if isinstance(self.factor, str) else reward * self.factor
        clips = self.bounds and not self.scale
        return np.minimum(np.maximum(reward, self.bounds[0]), self.bounds[1]) if clips else reward  # type: ignore[index]
