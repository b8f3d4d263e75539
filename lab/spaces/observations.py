"""Any observation as one flat frame: its pixels, then its other features, then the action mask.

A frame is float32, or bytes if it has pixels; the floats then follow as four bytes each. One array a step keeps
every memory and algorithm free of spaces and masks.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from lab.core.errors import SpecError
from lab.spaces.leaves import Leaf, Path, leaves_of

GOALS = ("achieved_goal", "desired_goal")


def is_image(part: tuple[int, ...]) -> bool:
    """Whether convolutions can read one of `Observations.parts`: it has two sides, and perhaps channels."""
    return len(part) in (2, 3)


def in_frame_order(leaves: Iterable[Leaf]) -> tuple[Leaf, ...]:
    return tuple(sorted(leaves, key=lambda leaf: (leaf.kind != "pixels", len(leaf.shape) != 3)))


@dataclass(frozen=True)
class Observations:
    leaves: tuple[Leaf, ...]
    """In frame order: pixels, then floats with three axes, then the rest."""
    mask_size: int = 0
    mask_path: Path = ()
    """Where the mask is, if it is in the observation and not in `info`."""

    stored = ""  # nothing in it changes

    @classmethod
    def of(
        cls,
        space: spaces.Space[Any],
        resize: Sequence[int] | None = None,
        grey: bool = False,
        convolutional: bool = False,
    ) -> "Observations":
        if not (leaves := leaves_of(space, resize, grey, convolutional)):
            raise SpecError("env.name: the observation space is empty.")
        return cls(in_frame_order(leaves))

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

    @cached_property
    def parts(self) -> tuple[tuple[int, ...], ...]:
        """The shapes that a net sees: each image, then everything else as one vector."""
        if len(self.leaves) == 1:
            return (self.leaves[0].shape,)
        images = [leaf.shape for leaf in self.leaves if len(leaf.shape) == 3]
        rest = sum(leaf.size for leaf in self.leaves if len(leaf.shape) != 3)
        return (*images, (rest,)) if rest else tuple(images)

    @property
    def has_image(self) -> bool:
        return any(map(is_image, self.parts))

    @cached_property
    def by_key(self) -> dict[str, list[Leaf]]:
        """The leaves under each key, with dots between nested ones."""
        found: dict[str, list[Leaf]] = {}
        for leaf in self.leaves:
            for depth in range(len(leaf.path)):
                found.setdefault(".".join(map(str, leaf.path[: depth + 1])), []).append(leaf)
        return found

    def spans(self, leaves: Collection[Leaf]) -> tuple[list[slice], list[slice]]:
        """Where some leaves lie among a frame's pixels, and among its `floats`. Neighbours make one span."""
        found: tuple[list[slice], list[slice]] = [], []
        for leaf, place in (entry for entry in self._places if entry[0] in leaves):
            spans = found[leaf.kind != "pixels"]
            spans.append(slice(spans.pop().start, place.stop) if spans and spans[-1].stop == place.start else place)
        return found

    @property
    def unitless(self) -> np.ndarray:
        """A flag for each feature."""
        flags = [np.full(leaf.size, leaf.unitless) for leaf in self.leaves if leaf.kind != "pixels"]
        return np.concatenate([np.zeros(0, bool), *flags])

    @property
    def goal_partners(self) -> np.ndarray | None:
        """For each feature of a goal env, its counterpart in the other goal, or else itself."""
        goals = [place for leaf, place in self._places if leaf.path in [*zip(GOALS)] and leaf.kind != "pixels"]
        if len({place.stop - place.start for place in goals}) != 1 or len(goals) != 2:
            return None
        partners = np.arange(self.feature_count)
        partners[goals[0]], partners[goals[1]] = partners[goals[1]].copy(), partners[goals[0]].copy()
        return partners

    def floats(self, frames: np.ndarray) -> np.ndarray:
        """A view of the features and mask of some frames."""
        return frames[..., self.pixel_count :].view(np.float32) if self.pixel_count else frames

    def write(self, observation: Any, frames: np.ndarray) -> None:
        """All but the mask, of one observation or of a vector env's batch. Raises ValueError if it does not fit."""
        fits = self.is_plain and getattr(observation, "shape", None) == frames.shape
        if fits and getattr(observation.dtype, "kind", "f") in "biuf":
            frames[:] = observation
            return
        floats, batch = self.floats(frames), frames.shape[:-1]
        for leaf, place in self._places:
            values = leaf.encode(leaf.conform(leaf.pick(observation), batch), np)
            if leaf.counts and not isinstance(values, np.ndarray):  # compiled code cannot raise, but its NaN is found
                values = np.where(values.sum(1, keepdims=True) == len(leaf.counts), values, np.nan)
            (frames if leaf.kind == "pixels" else floats)[..., place] = values

    def blank(self, count: int) -> np.ndarray:
        return np.zeros((count, self.frame_size), self.dtype)

    @cached_property
    def _places(self) -> list[tuple[Leaf, slice]]:
        totals = itertools.accumulate(leaf.size for leaf in self.leaves)
        ends = (total - self.pixel_count if total > self.pixel_count else total for total in totals)
        return [(leaf, slice(end - leaf.size, end)) for leaf, end in zip(self.leaves, ends, strict=True)]

    @cached_property
    def is_plain(self) -> bool:
        """Whether an observation is a frame as it stands."""
        leaves = [(leaf.path, leaf.kind, len(leaf.env_shape), leaf.origin) for leaf in self.leaves]
        return leaves == [((), "floats", 1, ())] and not self.mask_size
