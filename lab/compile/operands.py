"""The steps of one row, as the passes between lowering and assembly rewrite them, and the memory that each touches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lab.compile.views import Buffer

LINE = 64
"""The bytes of a line of cache, and of the widest vector."""


class Operand(NamedTuple):
    """As a View, but in bytes. An axis of one entry has stride 0."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    row: int = 0
    """From one row's to the next one's."""

    def span(self, period: int = 0) -> tuple[int, int]:
        """Its first byte and its length, apart from axes that move by whole periods."""
        first, length = self.offset, self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not period or stride % period:
                first, length = first + (size - 1) * min(0, stride), length + (size - 1) * abs(stride)
        return first, length

    def meets(self, other: "Operand") -> bool:
        """Whether they may share a byte. Different columns of one matrix do not."""
        if self.buffer is not other.buffer:
            return False
        if self == other or self.row != other.row:
            return True
        (ours, length), (theirs, reach) = self.span(), other.span()
        if ours + length <= theirs or theirs + reach <= ours:
            return False
        period = max((0, *self.strides, *other.strides))
        (ours, length), (theirs, reach) = self.span(period), other.span(period)
        return not (period and length <= (theirs - ours) % period <= period - reach)

    def turned(self) -> "Operand":
        """With its last two axes swapped."""
        shape, strides = self.shape, self.strides
        return Operand(*self[:3], shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1], self.row)


@dataclass(slots=True)
class RowStep:
    """As an Instruction. Each operand has the `rank` axes of the loops, none of one entry, and then its core axes."""

    kind: str
    function: str
    dtype: torch.dtype
    operands: list[Operand]
    rank: int
    core: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(self.operands[0].shape)


def translation(old: Operand, new: Operand) -> Callable[[Operand], Operand | None]:
    """Finds a part of `old` among the same entries of `new`. It gives None for what is no part, or has no strides."""
    digits: list[tuple[int, int, int]] = []  # of an address in `old`, the highest first
    for stride, size, other in sorted(zip(old.strides, old.shape, new.strides, strict=True)):
        if size == 1:
            continue
        inner, count, theirs = digits[0] if digits else (1, 1, 0)
        if stride < inner * count:
            return lambda _: None
        if digits and stride == inner * count and other == theirs * count:
            digits[0] = (inner, count * size, theirs)
        else:
            digits.insert(0, (stride, size, other))

    def translate(part: Operand) -> Operand | None:
        rest, offset, left, strides = part.offset - old.offset, new.offset, [], []
        if rest < 0 or part.dtype is not old.dtype or part.row != old.row:
            return None
        for stride, size, other in digits:
            place, rest = divmod(rest, stride)
            offset += place * other
            left.append(size - 1 - place)
        for size, own in zip(part.shape, part.strides, strict=True):
            for index, (stride, _, other) in enumerate(digits):
                if own % stride == 0 <= own:
                    left[index] -= (size - 1) * (own // stride)
                    strides.append(own // stride * other)
                    break
            else:
                if own:
                    return None
                strides.append(0)
        if rest or min(left, default=0) < 0:
            return None
        return Operand(new.buffer, new.dtype, offset, part.shape, tuple(strides), new.row)

    return translate
