"""Tensors as places in memory, without their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Buffer:
    nbytes: int
    home: torch.UntypedStorage | None = None
    """Its memory, if it was there before the program began: weights, other state, or a constant."""


class View(NamedTuple):
    """The offset and the strides count elements."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False
    """torch's lazy flags: the values are the conjugates, or the negatives, of what the memory holds."""

    @classmethod
    def of(cls, values: Tensor, buffer: Buffer) -> "View":
        place = int(values.storage_offset()), tuple(values.shape), values.stride()
        return cls(buffer, values.dtype, *place, values.is_conj(), values.is_neg())

    @classmethod
    def fresh(cls, shape: Sequence[int], dtype: torch.dtype, like: Sequence[int] = ()) -> "View":
        """Dense, with its axes in the order of the strides `like`. The first always leads, as it counts the rows."""
        inner_first = sorted(range(len(shape) - 1, 0, -1), key=lambda axis: (like and like[axis]) or math.inf)
        strides, size = [0] * len(shape), 1
        for axis in (*inner_first, 0) if shape else ():
            strides[axis], size = size, size * shape[axis]
        return cls(Buffer(size * dtype.itemsize), dtype, 0, tuple(shape), tuple(strides))

    def expand(self, shape: Sequence[int]) -> "View":
        if shape == self.shape and 1 not in shape:
            return self
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(*self[:3], tuple(shape), (0,) * (len(shape) - len(own)) + tuple(own), *self[5:])

    def cut(self, shape: tuple[int, ...]) -> "View":
        """Other sizes, with the same strides."""
        return View(*self[:3], shape, *self[4:])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, self.dtype, offset, tuple(shape), tuple(strides), *self[5:])

    def permute(self, axes: Sequence[int]) -> "View":
        """Axes that are left out stay at their first entry."""
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def select(self, axis: int, index: int) -> "View":
        return self.narrow(axis, index, 1).permute([a for a in range(len(self.shape)) if a != axis % len(self.shape)])

    def unsqueeze(self, axis: int) -> "View":
        at, shape, strides = axis % (len(self.shape) + 1), self.shape, self.strides
        return self._replace(shape=(*shape[:at], 1, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))

    def tensor(self, storage: torch.UntypedStorage) -> Tensor:
        values = torch.empty(0, dtype=self.dtype).set_(storage, self.offset, self.shape, self.strides)
        values = values.conj() if self.conjugated else values
        return torch._neg_view(values) if self.negated else values
