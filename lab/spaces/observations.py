"""Any observation as one flat frame: its pixels, then its other features, then the action mask.

A frame is float32, or bytes if it has pixels; the floats then follow as four bytes each. One array a step keeps
every memory and algorithm free of spaces and masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from lab.core.errors import SpecError
from lab.spaces.leaves import Leaf, Path, leaves_of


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
        leaves = leaves_of(space, resize, grey, convolutional)
        leaves.sort(key=lambda leaf: (leaf.kind != "pixels", len(leaf.shape) != 3))
        if not leaves:
            raise SpecError("env.name: the observation space is empty.")
        return cls(tuple(leaves))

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

    def write(self, observation: Any, frame: np.ndarray) -> None:
        """All but the mask. Raises ValueError if the observation does not fit."""
        if type(observation) is np.ndarray and observation.shape == self._plain_shape and observation.dtype.kind == "f":
            frame[:] = observation
            return
        pixels, floats = frame, self.floats(frame)
        for leaf in self.leaves:
            if leaf.kind == "pixels":
                out, pixels = pixels[: leaf.size], pixels[leaf.size :]
            else:
                out, floats = floats[: leaf.size], floats[leaf.size :]
            leaf.write(observation, out)

    def write_all(self, observations: Any, frames: np.ndarray) -> None:
        """`write` for a batch, as a vector env lays it out."""
        if getattr(observations, "shape", ())[1:] == self._plain_shape:
            frames[:] = observations
            return
        pixels, floats = frames, self.floats(frames)
        for leaf in self.leaves:
            if leaf.kind == "pixels":
                out, pixels = pixels[:, : leaf.size], pixels[:, leaf.size :]
            else:
                out, floats = floats[:, : leaf.size], floats[:, leaf.size :]
            values = leaf.conform(leaf.pick(observations), frames.shape[:1])
            as_it_is = leaf.kind != "one_hot" and leaf.shape == leaf.env_shape and not leaf.channels_last
            out[:] = leaf.shifted(values).reshape(out.shape) if as_it_is else leaf.encode(torch.tensor(values)).numpy()

    def blank(self, count: int) -> np.ndarray:
        return np.zeros((count, self.frame_size), self.dtype)

    @cached_property
    def _plain_shape(self) -> tuple[int, ...] | None:
        """The shape of an observation that is a frame as it stands."""
        plain = [(x.path, x.kind, len(x.env_shape), x.origin) for x in self.leaves] == [((), "floats", 1, ())]
        return (self.frame_size,) if plain and not self.mask_size else None
