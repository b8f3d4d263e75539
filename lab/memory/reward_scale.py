"""The scale that normalised rewards have now."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from lab.ops.moments import RunningMoments
from lab.ops.streams import to_device

Array = TypeVar("Array", np.ndarray, Tensor)


@dataclass(frozen=True)
class RewardScale:
    """Replays keep raw rewards and apply this as they are read, so that old and new steps share one unit."""

    moments: RunningMoments
    """Of the discounted return. They are live, and their owner saves them."""
    low: float
    high: float

    @property
    def std(self) -> np.ndarray:
        """`[S, 1]`."""
        return self.moments.std[..., 0]

    def __call__(self, reward: Array) -> Array:
        """Divides and clips the rewards `[S, N]` of single steps."""
        if isinstance(reward, Tensor):
            return (reward / to_device(self.std.astype(np.float32), reward.device)).clamp(self.low, self.high)
        return np.minimum(np.maximum(reward / self.std, self.low), self.high)
