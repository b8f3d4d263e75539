"""Actions in the agent's units: indices from 0, or a flat vector that spans [-1, 1] between a Box's bounds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lab.errors import SpecError
from lab.ops.distributions import Categorical, Distribution, MultiCategorical, Normal, allowed
from lab.ops.streams import Streams

ActionKind = Literal["Discrete", "MultiDiscrete", "MultiBinary", "Box"]
HUGE = 1e10
"""A bound this large, such as the largest float, stands for none."""


@dataclass(frozen=True)
class Actions:
    kind: ActionKind
    env_shape: tuple[int, ...]
    env_dtype: str
    low: tuple[float, ...]
    """For each flattened dimension, the least value that the env takes."""
    high: tuple[float, ...]

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Actions":
        kind: ActionKind
        low: Any
        high: Any
        if isinstance(space, spaces.Discrete):
            kind, low, high = "Discrete", space.start, space.start + space.n - 1
        elif isinstance(space, spaces.MultiDiscrete):
            kind, low, high = "MultiDiscrete", space.start, space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            kind, low, high = "MultiBinary", np.zeros(space.shape), np.ones(space.shape)
        elif isinstance(space, spaces.Box):
            kind, low, high = "Box", space.low, space.high
        else:
            raise SpecError(
                f"env.name: {type(space).__name__} actions are not supported. "
                "Use a wrapper that offers Discrete, MultiDiscrete, MultiBinary or Box actions."
            )
        bounds = (tuple(np.ravel(bound).astype(float).tolist()) for bound in (low, high))
        return cls(kind, tuple(map(int, space.shape or ())), str(space.dtype), *bounds)

    @property
    def continuous(self) -> bool:
        return self.kind == "Box"

    @property
    def bounded(self) -> bool:
        return bool(self._closed.all())

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of choices in each discrete dimension."""
        return () if self.continuous else tuple(int(b - a) + 1 for a, b in zip(self.low, self.high, strict=True))

    @cached_property
    def size(self) -> int:
        """The number of logits, or of continuous dimensions."""
        return sum(self.choices) or len(self.low)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one action in the agent's units."""
        return () if self.kind == "Discrete" else (len(self.low),)

    @property
    def dtype(self) -> type:
        return np.float32 if self.continuous else np.int64

    def distribution(self, outputs: Tensor) -> Distribution:
        """The usual distribution for the outputs of a policy head."""
        if self.continuous:
            return Normal(outputs)
        return Categorical(outputs) if self.kind == "Discrete" else MultiCategorical(outputs, self.choices)

    def features(self, action: Tensor) -> Tensor:
        """Actions as a net's input `[..., size]`: choices become one-hot codes."""
        if self.continuous:
            return action
        parts = [action] if self.kind == "Discrete" else action.unbind(-1)
        codes = (
            part[..., None] == torch.arange(n, device=part.device) for part, n in zip(parts, self.choices, strict=True)
        )
        return torch.cat(list(codes), -1).float()

    def uniform(self, outputs: Tensor, random: Streams) -> Tensor:
        """A uniformly random action for each row of `outputs`, among those that its mask allows."""
        if self.continuous:
            return random.uniform(outputs.shape[1], self.size) * 2 - 1
        return self.distribution(outputs.masked_fill(allowed(outputs), 0)).sample(random)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """[N, *shape] in the agent's units to [N, *env_shape] in the env's, never out of bounds."""
        centre, radius, low, high = self._scaling
        if self.kind == "Discrete":
            return action + centre if self.low[0] else action
        value = np.minimum(np.maximum(action * radius + centre, low), high)
        if self.continuous and "float" not in self.env_dtype:
            value = value.round()
        return value.astype(self.env_dtype).reshape(len(action), *self.env_shape)

    def tensor_to_env(self, action: Tensor) -> Tensor:
        """`to_env` in tensor operations, for a policy that leaves the lab."""
        centre, radius, low, high = map(torch.tensor, (part.tolist() for part in self._scaling))
        value = torch.minimum(torch.maximum(action * radius + centre, low), high)
        if self.continuous and "float" not in self.env_dtype:
            value = value.round()
        return value.to(getattr(torch, self.env_dtype)).reshape(-1, *self.env_shape)

    @cached_property
    def _closed(self) -> np.ndarray:
        """Which dimensions have two real bounds."""
        limit = 2**31 - 1 if self.env_dtype.endswith("int32") else HUGE
        return np.maximum(np.abs(self.low), np.abs(self.high)) < limit

    @cached_property
    def _scaling(self) -> tuple[np.ndarray, ...]:
        low, high = np.array(self.low), np.array(self.high)
        if not self.continuous:
            return tuple(part.astype(np.int64) for part in (low, np.ones_like(low), low, high))
        # A dimension with an open end keeps the env's own units.
        start, stop = np.where(self._closed, low, -1), np.where(self._closed, high, 1)
        low, high = np.clip([low, high], np.finfo(np.float32).min, np.finfo(np.float32).max)
        # Bounds that float32 cannot hold move inwards, so that a clipped action is still inside the space.
        inner_low, inner_high = low.astype(np.float32), high.astype(np.float32)
        inner_low = np.where(inner_low < low, np.nextafter(inner_low, inner_high), inner_low)
        inner_high = np.where(inner_high > high, np.nextafter(inner_high, inner_low), inner_high)
        return ((start + stop) / 2).astype(np.float32), ((stop - start) / 2).astype(np.float32), inner_low, inner_high
