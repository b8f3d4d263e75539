"""What the learner sees of a reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
from torch import Tensor

from lab.compile.arrays import ArrayFunction
from lab.compile.disguise import possibly
from lab.compile.mirrors import fetch, send
from lab.core.row_values import Column
from lab.core.state import Stateful
from lab.memory.prices import Prices
from lab.ops.moments import RunningMoments, std_of
from lab.ops.streams import to_device

Array = TypeVar("Array", np.ndarray, Tensor)
_MOST_WAITED = 256
"""The most vector steps by which the moments in use may lag behind the latest."""
_FORGETTING = 1e-4
"""The share of a peak that is lost at each vector step."""
_NOTHING = 1e-30
"""The peak until the first reward. It is not 0, so that it can divide."""


class ReturnPeak(Stateful):
    """The largest size of the discounted return of late, `[S, 1]`. It never falls below that of any one reward."""

    stored = "floor recent"

    def __init__(self, sessions: int, size: float) -> None:
        self.size, self.floor, self.recent = size, np.full((sessions, 1), _NOTHING), np.full((sessions, 1), _NOTHING)

    def add(self, reward: np.ndarray, discounted: np.ndarray) -> None:
        self.floor[...] = np.maximum(self.floor, np.abs(reward).max(1, keepdims=True))
        fresh = np.maximum(self.floor, np.abs(discounted).max(1, keepdims=True))
        self.recent[...] = np.maximum(self.recent * (1 - _FORGETTING), fresh)

    def cover(self, sizes: np.ndarray) -> None:
        """Keeps the peak at `sizes` or above from now on, as the returns of demonstrations need."""
        for peak in (self.floor, self.recent):
            send(np.maximum(fetch(peak), sizes, out=peak))


@dataclass(frozen=True)
class RewardScale:
    """Replays keep raw rewards and apply this as they are read, so that old and new steps share one unit."""

    source: RunningMoments | ReturnPeak
    """Of the discounted return. It is live, and its owner saves it."""
    low: float
    high: float

    stored = ""

    @property
    def unit(self) -> np.ndarray:
        """`[S, 1]`: what the learner sees as a reward of 1."""
        if isinstance(self.source, ReturnPeak):
            return fetch(self.source.recent) / self.source.size
        return std_of(fetch(self.source.arrays[2])[..., 0])

    def __call__(self, reward: Array) -> Array:
        """Divides and clips the rewards `[S, N]` of single steps."""
        if isinstance(reward, Tensor):
            return (reward / to_device(self.unit.astype(np.float32), reward.device)).clamp(self.low, self.high)
        return np.minimum(np.maximum(reward / self.unit, self.low), self.high)


class RewardShaper(Stateful):
    """Scales, then normalises, then clips. With "auto" it clips before it normalises, and so in the env's units."""

    stored = "moments latest waited peak discounted deferred prices"

    def __init__(
        self,
        factor: str | float | None,
        normalize: bool | Literal["auto"],
        clip: float | list[float] | None,
        gamma: Column,
        shape: tuple[int, int],
        return_size: float,
        limits: Sequence[float],
    ) -> None:
        self.factor, self.gamma, self.return_size = factor, gamma, return_size
        self.bounds = (-clip, clip) if isinstance(clip, float) else clip
        self.moments, self.latest = (RunningMoments(shape[0], 1) if normalize is True else None for _ in range(2))
        self.waited = np.zeros((shape[0], 1, 1))
        """The steps that `moments` are behind the `latest`."""
        self.peak = ReturnPeak(shape[0], return_size) if normalize == "auto" else None
        self.scale = RewardScale(self.moments, *(self.bounds or (-np.inf, np.inf))) if self.moments else None
        if self.peak:  # only a reward that hindsight has made up can reach these bounds
            self.scale = RewardScale(self.peak, -2 * return_size, 2 * return_size)
        self.discounted = np.zeros(shape)
        self.changes_rewards = bool(factor is not None or normalize or clip or limits)
        self.prices = Prices(shape[0], limits) if limits else None
        self.charges_later = False
        """Whether a replay takes the costs off as it is read, so that old and new steps share one price."""
        self.deferred = False
        """Whether normalising, and the clip after it, are left to a replay, which applies `scale` as it is read."""
        self.shape = ArrayFunction(self._shape, self, self.moments, self.latest, self.peak, self.prices)

    def _shape(
        self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, *costs: np.ndarray
    ) -> tuple[np.ndarray]:
        reward = self.fixed(reward)
        net = reward - self.prices.charge(*costs) if self.prices and costs else reward
        reward = reward if self.charges_later else net
        if not self.scale:
            return (reward,)
        discounted = self.discounted * self.gamma + net
        self.discounted[...] = np.where(terminated | truncated, 0.0, discounted)
        self.peak.add(net, discounted) if self.peak else self._add_to_moments(discounted)
        return (reward if self.deferred else self.scale(reward),)

    def _add_to_moments(self, discounted: np.ndarray) -> None:
        assert self.moments and self.latest
        self.latest.add(discounted[..., None])
        self.waited += 1
        used = self.moments.arrays
        if possibly(due := self.waited > np.minimum(used[0] / 32, _MOST_WAITED)):  # early on, every step matters
            for ours, latest in zip((*used, self.waited), (*self.latest.arrays, np.zeros(())), strict=True):
                ours[...] = np.where(due, latest, ours)

    def fixed(self, reward: np.ndarray) -> np.ndarray:
        """The steps that come before any normalising, and so never change."""
        if self.factor is not None:
            reward = np.sign(reward) if isinstance(self.factor, str) else reward * self.factor
        clips = self.bounds and not self.moments
        return np.minimum(np.maximum(reward, self.bounds[0]), self.bounds[1]) if clips else reward  # type: ignore[index]
