"""Actions in the agent's units: indices from 0, or a flat vector that spans [-1, 1] between a Box's bounds."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional as F

from lab.core.errors import SpecError
from lab.ops.distributions import FORBIDDEN, Categorical, Distribution, Mixed, MultiCategorical, Normal, allowed
from lab.ops.streams import Streams
from lab.spaces.leaves import Path, nested

ActionKind = Literal["Discrete", "MultiDiscrete", "MultiBinary", "Box", "Dict or Tuple"]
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
    parts: tuple[tuple[Path, "Actions"], ...] = ()
    """Of a Dict or a Tuple, which is one flat vector here: the discrete parts in their order, and then the Boxes."""

    stored = ""  # nothing in it changes

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Actions":
        parts = tuple((path, cls(**part)) for path, part in saved.get("parts", ()))
        return replace(cls(**saved), parts=parts)

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "Actions":
        kind: ActionKind
        low: Any
        high: Any
        if isinstance(space, spaces.Dict | spaces.Tuple) and (found := list(_parts(space, ()))):
            parts = tuple(sorted(found, key=lambda part: part[1].continuous))
            low, high = (tuple(x for _, part in parts for x in getattr(part, side)) for side in ("low", "high"))
            return cls("Dict or Tuple", (len(low),), "float64", low, high, parts)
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
                "Use a wrapper that offers Discrete, MultiDiscrete, MultiBinary, Box, or a Dict or Tuple of those."
            )
        bounds = (tuple(np.ravel(bound).astype(float).tolist()) for bound in (low, high))
        return cls(kind, tuple(map(int, space.shape or ())), str(space.dtype), *bounds)

    @property
    def continuous(self) -> bool:
        return self.kind == "Box"

    @property
    def all_parts(self) -> tuple[tuple[Path, "Actions"], ...]:
        """Its `parts`, or itself as the only one."""
        return self.parts or (((), self),)

    @property
    def bounded(self) -> bool:
        return bool(self._closed.all())

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of choices in each discrete dimension."""
        count = len(self.low) - self.reals
        return tuple(int(b - a) + 1 for a, b in zip(self.low[:count], self.high[:count], strict=True))

    @cached_property
    def reals(self) -> int:
        """The number of continuous dimensions."""
        return len(self.low) if self.continuous else sum(part.reals for _, part in self.parts)

    @cached_property
    def size(self) -> int:
        """The number of a Box's dimensions, or else of logits."""
        return len(self.low) if self.continuous else sum(self.choices)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one action in the agent's units."""
        return () if self.kind == "Discrete" else (len(self.low),)

    @property
    def dtype(self) -> type:
        return np.float32 if self.continuous or self.parts else np.int64

    @property
    def given_dtype(self) -> np.dtype:
        """Of what `to_env` gives."""
        return np.dtype(np.int64 if self.kind == "Discrete" else self.env_dtype)

    def distribution(self, outputs: Tensor) -> Distribution:
        """The usual distribution for the outputs of a policy head."""
        if self.continuous:
            return Normal(outputs)
        if self.parts:
            return Mixed(outputs, self.choices)
        return Categorical(outputs) if self.kind == "Discrete" else MultiCategorical(outputs, self.choices)

    def by_part(self, outputs: Tensor) -> Tensor:
        """`[..., size]` as `[..., dimensions, choices]`. One with fewer choices is filled with forbidden ones."""
        parts = outputs.split(list(self.choices), -1)
        padded = [F.pad(part, (0, max(self.choices) - part.shape[-1]), value=FORBIDDEN) for part in parts]
        return torch.stack(padded, -2)

    def softmax(self, outputs: Tensor) -> Tensor:
        """Within each discrete part of a policy's outputs."""
        return torch.cat(
            [part.softmax(-1) for part in outputs[..., : sum(self.choices)].split(list(self.choices), -1)], -1
        )

    def features(self, action: Tensor) -> Tensor:
        """Actions `[S, B, ...]` as a net's input: a one-hot code for each choice, and then any continuous parts."""
        if self.continuous:
            return action
        columns = action.reshape(*action.shape[:2], -1).split(1, -1)
        codes = [x == torch.arange(n, device=x.device) for x, n in zip(columns, self.choices, strict=False)]
        return torch.cat([*codes, *columns[len(codes) :]], -1).float()

    def uniform(self, outputs: Tensor, random: Streams) -> Tensor:
        """A uniformly random action for each row of `outputs`, among those that its mask allows."""
        if self.continuous:
            return random.uniform(outputs.shape[1], self.size) * 2 - 1
        logits = outputs[..., : self.size].masked_fill(allowed(outputs[..., : self.size]), 0)
        if not self.parts:
            return self.distribution(logits).sample(random)
        chosen = [MultiCategorical(logits, self.choices).sample(random)] if self.choices else []
        return torch.cat([*chosen, random.uniform(outputs.shape[1], self.reals) * 2 - 1], -1)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """[N, *shape] in the agent's units to [N, *env_shape] in the env's, never out of bounds."""
        if self.parts:
            pieces = (part.to_env(piece).reshape(len(action), -1) for part, piece in self._pieces(action))
            return np.concatenate([piece.astype(np.float64) for piece in pieces], 1)
        centre, radius, low, high = self.scaling
        if self.kind == "Discrete":
            return action + centre if self.low[0] else action
        value = np.minimum(np.maximum(action * radius + centre, low), high)
        if self.continuous and "float" not in self.env_dtype:
            value = value.round()
        return value.astype(self.env_dtype).reshape(len(action), *self.env_shape)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """[N, *env_shape] in the env's units to [N, dimensions] in the agent's."""
        centre, radius, low, high = self.scaling
        return (action.reshape(len(action), -1).clip(low, high) - centre) / np.where(radius, radius, 1)

    def each(self, actions: np.ndarray) -> Any:
        """The rows of what `to_env` gave, as the env takes them: plain ints, or arrays that it may change."""
        if actions.ndim == 1:
            return actions.tolist() if actions.dtype == np.int64 else [np.array(action) for action in actions]
        return list(map(self.nested, actions)) if self.parts else actions

    def nested(self, action: Any) -> Any:
        """One flat action in the env's units, or a batch, in the form of the env's Dict or Tuple."""
        if not self.parts:
            return action
        entries = []
        for (path, _), (part, piece) in zip(self.parts, self._pieces(action), strict=True):
            values = piece.astype(part.env_dtype).reshape((*action.shape[:-1], *part.env_shape))
            entries.append((path, values[()] if values.dtype == np.int64 else values))
        return nested(entries)

    def _pieces(self, action: Any) -> Iterator[tuple["Actions", Any]]:
        ends = itertools.accumulate(len(part.low) for _, part in self.parts)
        return ((part, action[..., end - len(part.low) : end]) for (_, part), end in zip(self.parts, ends, strict=True))

    def tensors_to_env(self, action: Tensor) -> list[Tensor]:
        """`to_env` in tensor operations, for a policy that leaves the lab: one for each part, or else the only one."""
        if self.parts:
            return [part.tensors_to_env(piece)[0] for part, piece in self._pieces(action)]
        centre, radius, low, high = map(torch.tensor, (part.tolist() for part in self.scaling))
        value = torch.minimum(torch.maximum(action * radius + centre, low), high)
        if self.continuous and "float" not in self.env_dtype:
            value = value.round()
        return [value.to(getattr(torch, self.env_dtype)).reshape(-1, *self.env_shape)]

    @cached_property
    def _closed(self) -> np.ndarray:
        """Which dimensions have two real bounds."""
        limit = 2**31 - 1 if self.env_dtype.endswith("int32") else HUGE
        return np.maximum(np.abs(self.low), np.abs(self.high)) < limit

    @cached_property
    def scaling(self) -> tuple[np.ndarray, ...]:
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


def _parts(space: Any, path: Path) -> Iterator[tuple[Path, Actions]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        if isinstance(space, spaces.Dict) and not all(isinstance(key, str) for key in space):
            raise SpecError("env.name: the keys of a Dict action should be text. For numbered parts, use a Tuple.")
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(part, (*path, key))
    else:
        yield path, Actions.of(space)
