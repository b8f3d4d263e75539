"""Any observation as one flat frame: its pixels, then its other features, then the action mask.

A frame is float32, or bytes if it has pixels; the floats then follow as four bytes each. One array a step keeps
every memory and algorithm free of spaces and masks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lab.errors import SpecError
from lab.spaces.images import convert_image


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested observation."""

    path: tuple[str | int, ...]
    kind: Literal["pixels", "floats", "one_hot"]
    env_shape: tuple[int, ...]
    env_dtype: str
    shape: tuple[int, ...]
    """As a net sees it: images have their channels first."""
    channels_last: bool = False
    starts: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def encode(self, values: Tensor) -> Tensor:
        """[N, *env_shape] to [N, size] floats."""
        if self.kind == "one_hot":
            columns = values.reshape(-1, len(self.counts)).split(1, 1)
            ranges = (torch.arange(start, start + n) for start, n in zip(self.starts, self.counts, strict=True))
            return torch.cat([column == options for column, options in zip(columns, ranges, strict=True)], 1).float()
        values = values.float()
        if self.channels_last:
            values = values.permute(0, 3, 1, 2)
        if self.kind == "pixels":
            values = convert_image(values if values.dim() == 4 else values.unsqueeze(1), self.shape)
        return values.reshape(-1, self.size)

    def write(self, value: Any, out: np.ndarray) -> None:
        """`encode` for a single value, without torch's overhead where that is most of the cost."""
        if self.kind == "one_hot":
            out[:] = 0
            offset = 0
            for item, start, count in zip(np.ravel(value).tolist(), self.starts, self.counts, strict=True):
                if not start <= item < start + count:
                    raise ValueError(f"observation {item} is outside its space, {start} to {start + count - 1}")
                out[offset + int(item) - start] = 1
                offset += count
        elif self.kind == "floats" and not self.channels_last:
            out[:] = np.reshape(value, self.size)
        else:
            out[:] = self.encode(torch.from_numpy(np.array(value, np.float32, order="C")[None]))[0].numpy()


@dataclass(frozen=True)
class Observations:
    leaves: tuple[Leaf, ...]
    """In frame order: pixels, then floats with three axes, then the rest."""
    mask_size: int = 0

    @classmethod
    def of(
        cls, space: spaces.Space[Any], mask_size: int = 0, resize: Sequence[int] | None = None, grey: bool = False
    ) -> "Observations":
        leaves = sorted(
            _leaves(space, (), resize, grey), key=lambda leaf: (leaf.kind != "pixels", len(leaf.shape) != 3)
        )
        if not leaves:
            raise SpecError("env.name: the observation space is empty.")
        return cls(tuple(leaves), mask_size)

    @cached_property
    def pixel_count(self) -> int:
        return sum(leaf.size for leaf in self.leaves if leaf.kind == "pixels")

    @cached_property
    def feature_count(self) -> int:
        return sum(leaf.size for leaf in self.leaves if leaf.kind != "pixels")

    @cached_property
    def frame_size(self) -> int:
        return self.pixel_count + (self.feature_count + self.mask_size) * (4 if self.pixel_count else 1)

    @property
    def dtype(self) -> type:
        return np.uint8 if self.pixel_count else np.float32

    @property
    def parts(self) -> tuple[tuple[int, ...], ...]:
        """The shapes that a net sees: each image, then everything else as one vector."""
        if len(self.leaves) == 1:
            return (self.leaves[0].shape,)
        images = [leaf.shape for leaf in self.leaves if len(leaf.shape) == 3]
        rest = sum(leaf.size for leaf in self.leaves if len(leaf.shape) != 3)
        return (*images, (rest,)) if rest else tuple(images)

    def floats(self, frames: np.ndarray) -> np.ndarray:
        """A view of the features and mask of some frames."""
        return frames[..., self.pixel_count :].view(np.float32) if self.pixel_count else frames

    def write(self, observation: Any, info: dict[str, Any], frame: np.ndarray) -> None:
        if self._is_plain_vector:
            if len(observation) != self.frame_size:
                raise ValueError(f"the observation has {len(observation)} values, but its space has {self.frame_size}")
            frame[:] = observation
            return
        pixels, floats = frame, self.floats(frame)
        for leaf in self.leaves:
            if leaf.kind == "pixels":
                out, pixels = pixels[: leaf.size], pixels[leaf.size :]
            else:
                out, floats = floats[: leaf.size], floats[leaf.size :]
            leaf.write(leaf.pick(observation), out)
        if self.mask_size:
            mask = info.get("action_mask", 1)
            floats[:] = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)

    @cached_property
    def _is_plain_vector(self) -> bool:
        return [(leaf.path, leaf.kind, len(leaf.env_shape)) for leaf in self.leaves] == [
            ((), "floats", 1)
        ] and not self.mask_size


def _leaves(space: Any, path: tuple[str | int, ...], resize: Sequence[int] | None, grey: bool) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(part, (*path, key), resize, grey)
        return
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise SpecError(
            f"env.name: {type(space).__name__} observations are not supported. "
            "Use a wrapper that offers Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those."
        )
    shape, dtype = tuple(map(int, space.shape or ())), str(space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
        yield Leaf(path, "one_hot", shape, dtype, (sum(counts),), starts=tuple(starts), counts=tuple(counts))
        return
    channels_last = len(shape) == 3 and shape[2] < min(shape[:2])
    seen = (shape[2], *shape[:2]) if channels_last else shape or (1,)
    if isinstance(space, spaces.Box) and dtype == "uint8" and len(shape) in (2, 3) and space.high.max() == 255:
        colour = seen[0] == 3 or (seen[0] == 4 and channels_last)  # four leading channels are stacked frames
        channels = 1 if len(shape) == 2 or (grey and colour) else seen[0]
        yield Leaf(path, "pixels", shape, dtype, (channels, *(resize[::-1] if resize else seen[-2:])), channels_last)
    else:
        yield Leaf(path, "floats", shape, dtype, seen, channels_last)
