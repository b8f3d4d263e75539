"""The arrays that an observation is made of: how each is checked, and what a net sees of it."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lab.core.errors import SpecError

Path = tuple[str | int, ...]
_FAR = 1024
"""Beyond this, float32 can no longer tell a ten-thousandth."""
_MOST_CODES, _LARGEST_GRID = 16, 4096
_WRAP = "Use a wrapper that offers Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those."
_LEAVE_OUT = (
    "Leave {!r} out by adding to env.wrappers "
    '{{"name": "FilterObservation", "kwargs": {{"filter_keys": [the keys to keep]}}}}.'
)


@dataclass(frozen=True)
class Leaf:
    """One array of a possibly nested observation."""

    path: Path
    kind: Literal["pixels", "floats", "one_hot"]
    env_shape: tuple[int, ...]
    env_dtype: str
    shape: tuple[int, ...]
    """As a net sees it: images have their channels first."""
    channels_last: bool = False
    starts: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    origin: tuple[float, ...] = ()
    """Taken from each value before it is rounded to float32, so that small changes of a large reading survive."""
    unitless: bool = field(default=False, compare=False)
    """Whether it holds flags, or a grid of values from 0 to 1."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, observation: Any) -> np.ndarray:
        """This part of an observation, or of a batch of them. Raises ValueError unless it is there, in numbers."""
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self.label} is missing. Give every part that observation_space has.") from None
        try:
            values = observation if hasattr(observation, "__array_function__") else np.asarray(observation)
        except ValueError:  # ragged
            values = np.array(None)
        if values.dtype.kind not in "biuf":
            raise ValueError(
                f"{self.label} should hold numbers of shape {self.env_shape} (it is {observation!r:.40}). "
                "Note that reset gives (observation, info)."
            )
        return values

    def fits(self, shape: tuple[int, ...]) -> bool:
        """The one rule for shapes: axes of length 1 may come and go, and either side may be flat."""
        given, wanted = ([side for side in sides if side != 1] for sides in (shape, self.env_shape))
        return given == wanted or (math.prod(given) == math.prod(wanted) and min(len(given), len(wanted)) < 2)

    def conform(self, values: np.ndarray, batch: tuple[int, ...] = ()) -> np.ndarray:
        """`values` in the shape `[*batch, *env_shape]`. Raises ValueError if they are not of this space."""
        if values.shape != (shape := batch + self.env_shape):
            if values.shape[: len(batch)] != batch or not self.fits(values.shape[len(batch) :]):
                swapped = sorted(values.shape) == sorted(shape)
                raise ValueError(
                    f"{self.label} has shape {values.shape}, but its space has shape {self.env_shape}. "
                    + ("Put its axes in that order." if swapped else "Make the two agree.")
                )
            values = values.reshape(shape)
        if self.kind == "one_hot" and isinstance(values, np.ndarray | np.generic):
            items = values.ravel().tolist()
            items = [int(x) if x.is_integer() else x for x in items] if values.dtype.kind == "f" else items
            if not all(map(operator.contains, itertools.cycle(self._ranges), items)):
                raise ValueError(f"{self.label} is {values}, which is outside its space. Make the two agree.")
        elif self.kind == "pixels" and values.dtype != np.uint8:
            low, high = values.min(), values.max()
            if not 0 <= low <= high <= 255 or (high <= 1 and (values % 1).any()):
                raise ValueError(
                    f"{self.label} runs from {low:g} to {high:g}, but its space has uint8 pixels from 0 to 255. "
                    "Scale it, or give the space a float dtype."
                )
            values = values.astype(np.uint8)
        return values

    def centred_on(self, readings: Sequence[np.ndarray]) -> "Leaf":
        """With an origin for those of its values that are large, and more precise than float32."""
        if self.kind != "floats" or np.can_cast(self.env_dtype, np.float32):
            return self
        middle = np.nan_to_num(np.median(readings, 0).ravel(), posinf=0, neginf=0)
        return replace(self, origin=tuple((middle * far).tolist())) if (far := np.abs(middle) > _FAR).any() else self

    def holds_codes(self, readings: Sequence[np.ndarray]) -> bool:
        """Whether what passes for a small picture has only small numbers, as MiniGrid's kinds of cell are."""
        small = self.kind == "pixels" and self.size <= _LARGEST_GRID and not self._converts
        return small and 0 < np.max(readings) < _MOST_CODES

    def encode(self, values: Any, library: Any = torch) -> Any:
        """`[..., *env_shape]` to the numbers `[N, size]` that a net sees. `library` is NumPy for arrays."""
        if self.kind == "one_hot":
            (cells, choices), values = self._codes, values.reshape(-1, len(self.counts))
            return (values[:, library.asarray(cells)] if len(self.counts) > 1 else values) == library.asarray(choices)
        if self.origin:
            values = values - library.asarray(self._origin)
        if self.channels_last:
            values = library.swapaxes(library.swapaxes(values, -1, -2), -2, -3)  # NumPy's moveaxis is far slower
        if self.kind == "pixels" and self._converts:
            image = values.float() if library is torch else torch.from_numpy(np.array(values, np.float32))
            stacked = self.env_shape[0] if len(self.env_shape) == 4 else 1
            image = image.reshape(-1, image.shape[-3] if len(self.env_shape) > 2 else 1, *image.shape[-2:])
            values = library.asarray(_converted(image, (self.shape[0] // stacked, *self.shape[1:])))
        return values.reshape(-1, self.size)

    @cached_property
    def _converts(self) -> bool:
        sides = self.env_shape[-3:-1] if self.channels_last else self.env_shape[-2:]
        return sides != self.shape[1:] or math.prod(self.env_shape) != self.size

    @cached_property
    def _codes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each flag, the cell that it is about and the value that sets it. A grid has a plane for each value."""
        cells = np.arange(len(self.counts))
        if len(self.shape) == 3:
            return np.tile(cells, self.shape[0]), np.add.outer(np.arange(self.shape[0]), self.starts).ravel()
        return cells.repeat(self.counts), np.concatenate([np.arange(x.start, x.stop) for x in self._ranges])

    @cached_property
    def _origin(self) -> np.ndarray:
        return np.reshape(self.origin, self.env_shape)

    @cached_property
    def _ranges(self) -> list[range]:
        return [range(start, start + count) for start, count in zip(self.starts, self.counts, strict=True)]


def nested(entries: Sequence[tuple[Path, Any]]) -> Any:
    """The dicts and tuples that have these values at these paths."""
    if not entries[0][0]:
        return entries[0][1]
    keys = list(dict.fromkeys(path[0] for path, _ in entries))
    built = {key: nested([(path[1:], x) for path, x in entries if path[0] == key]) for key in keys}
    return tuple(built[key] for key in range(len(keys))) if set(keys) == set(range(len(keys))) else built


def leaves_of(whole: Any, resize: Sequence[int] | None, grey: bool, convolutional: bool) -> list[Leaf]:
    """For a `convolutional` net, whatever can be taken as an image is."""

    def leaves_in(space: Any, path: Path) -> list[Leaf]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return [leaf for key, part in parts for leaf in leaves_in(part, (*path, key))]
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            fix = _LEAVE_OUT.format(path[0]) if len(path) == 1 and isinstance(path[0], str) else _WRAP
            raise SpecError(f"env.name: {type(space).__name__} observations are not supported. {fix}")
        shape, dtype = tuple(map(int, space.shape or ())), str(space.dtype)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            starts = np.ravel(space.start).tolist()
            codes: Any = {"starts": tuple(starts), "counts": tuple(counts), "unitless": True}
            return [Leaf(path, "one_hot", shape, dtype, (sum(counts),), **codes)]
        stacked = len(shape) == 4 and (convolutional or bool(resize) or grey)
        frames, sides = (shape[0], shape[1:]) if stacked else (1, shape)
        square = convolutional and len(sides) == 3 and sides[0] == sides[1] > 4
        channels_last = len(sides) == 3 and (sides[2] < min(sides[:2]) or square)
        seen = (sides[2], *sides[:2]) if channels_last else sides or (1,)
        if isinstance(space, spaces.Box) and dtype == "uint8" and len(sides) in (2, 3) and space.high.max() == 255:
            colour = seen[0] == 3 or (seen[0] == 4 and channels_last)  # four leading channels are stacked frames
            channels = 1 if len(sides) == 2 or (grey and colour) else seen[0]
            size = resize[::-1] if resize else seen[-2:]
            return [Leaf(path, "pixels", shape, dtype, (frames * channels, *size), channels_last)]
        fractions = not isinstance(space, spaces.Box) or ((space.low == 0) & (space.high == 1)).all()
        unitless = bool(fractions and (len(shape) > 1 or "float" not in dtype))
        return [Leaf(path, "floats", shape, dtype, (frames * seen[0], *seen[1:]), channels_last, unitless=unitless)]

    leaves = leaves_in(whole, ())
    if convolutional and all(len(leaf.shape) != 3 for leaf in leaves):  # else a table beside an image stays a table
        for index, leaf in enumerate(leaves):
            if len(leaf.env_shape) == 2 and (leaf.counts or len(leaves) > 1):
                leaves[index] = replace(leaf, shape=(max(leaf.counts, default=1), *leaf.env_shape))
    return leaves


def _converted(image: Tensor, shape: tuple[int, ...]) -> Tensor:
    """[N, C, H, W] pixels, as floats, made to fit `shape` = (channels, height, width).

    The arithmetic is of whole numbers, so that training and an exported policy see the same pixels.
    """
    channels, height, width = shape
    if channels == 1 and image.shape[1] > 1:
        image = ((77 * image[:, :1] + 150 * image[:, 1:2] + 29 * image[:, 2:3] + 128) / 256).floor()
    if image.shape[2:] != (height, width):
        rows, columns = _overlaps(image.shape[2], height), _overlaps(image.shape[3], width)
        total = torch.from_numpy(rows) @ image.reshape(-1, rows.shape[1], image.shape[3])
        total = total.reshape(-1, columns.shape[1]) @ torch.from_numpy(columns).T
        area = float(rows.shape[1] * columns.shape[1])
        image = (total / area + 0.5).floor().reshape(-1, image.shape[1], height, width)
    return image


@cache
def _overlaps(source: int, target: int) -> np.ndarray:
    """[new, old]: how much of each old pixel lies under each new one, for the shortest span that then repeats."""
    repeats = math.gcd(source, target)
    source, target = source // repeats, target // repeats
    old, new = np.arange(source + 1) * target, np.arange(target + 1)[:, None] * source
    return (np.minimum(old[1:], new[1:]) - np.maximum(old[:-1], new[:-1])).clip(0).astype(np.float32)
