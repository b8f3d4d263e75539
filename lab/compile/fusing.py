"""Joins elementwise steps into chains. The kernels run a whole chain on one small tile after another."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from lab.compile.instructions import MANY, constant
from lab.compile.operands import LINE, Operand, RowStep
from lab.compile.views import Buffer

READ, WRITTEN, PADDED = 1, 2, 4
MOST_OPERANDS, ROOM = 64, 80 * 1024
"""These five are as in kernels.cpp."""
NEAREST = 32 * 1024
"""The bytes that all the tiles of a chain should fit into."""
COMPARISONS, CHOICES = ("lt", "le", "eq", "ne"), ("copy", "min", "max", "where", "eq", "ne")


class Chain:
    """Maps over `count` entries. An operand's axes are as few as it needs, from the innermost on."""

    def __init__(self, dtype: torch.dtype, count: int) -> None:
        self.dtype, self.count = dtype, count
        self.links: list[tuple[str, list[Operand]]] = []
        self.roles: dict[Buffer, dict[Operand, int]] = {}
        self.size = 0
        """The most tiles that it may need."""
        self.cuts = {1, count}
        """The entries in each number of inner axes."""
        self.closed = set[Operand]()
        """Results that no later link may touch: sums that are still growing, and what is rounded as it is stored."""

    def ties(self, operands: Sequence[Operand]) -> Iterator[tuple[Operand, Operand]]:
        """Our operands and those of a step that fix the order of the two."""
        for place, theirs in enumerate(operands):
            if theirs.buffer in self.roles:
                for ours, role in self.roles[theirs.buffer].items():
                    if (role & WRITTEN or not place) and ours.meets(theirs):
                        yield ours, theirs

    def takes(self, function: str, operands: list[Operand], cuts: set[int]) -> bool:
        """Whether a map can join: it has to meet each entry that it shares with us at the same time as we do."""
        if self.size + len(operands) >= MOST_OPERANDS:
            return False
        ties = list(self.ties(operands))
        shares = function != "copy" and any(one.buffer in self.roles and any(one.strides) for one in operands)
        if self.count > 1024 and not (ties or shares):
            return False  # it would only crowd the cache
        if not cuts <= self.cuts:
            joint = sorted(cuts | self.cuts)
            if any(outer % inner for inner, outer in pairwise(joint)):
                return False
            if self.count > 256 and joint[1] < 8 < sorted(self.cuts)[1]:  # vectors would run along a very short axis
                return False
        closed = self.closed | {operands[0]} if _sums(operands[0]) else self.closed
        return all(ours == theirs and ours not in closed for ours, theirs in ties)

    def add(self, function: str, operands: list[Operand], cuts: set[int]) -> None:
        out, *inputs = operands
        for operand in (*inputs, out):
            if operand not in (known := self.roles.setdefault(operand.buffer, {})):
                known[operand] = READ if operand in inputs else 0
                self.size += 1
        self.size += known[out] == READ  # its new values may need a tile of their own
        known[out] |= WRITTEN
        if _sums(out) or not (out.dtype is self.dtype or function in COMPARISONS or _of_flags(function, operands)):
            self.closed.add(out)
        self.links.append((function, operands))
        self.cuts |= cuts

    def loops(self, operands: Sequence[Operand]) -> list[tuple[int, list[int]]]:
        """Each size, with the strides of `operands`. Vectors run along the first, and tiles span the first two."""
        axes = [
            (outer // inner, [_stride_at(one, inner) for one in operands])
            for inner, outer in pairwise(sorted(self.cuts))
        ]
        if len(axes) < 2:
            return [*axes, *[(1, [0] * len(operands))] * (2 - len(axes))]
        lanes, widths = LINE // self.dtype.itemsize, [one.dtype.itemsize for one in operands]
        written = [place for place, one in enumerate(operands) if self.roles[one.buffer][one] & WRITTEN]

        def cost(axis: tuple[int, list[int]]) -> float:
            scattered = sum(stride not in (0, width) for stride, width in zip(axis[1], widths, strict=True))
            return -(-axis[0] // lanes) / axis[0] * (len(self.links) + 3 * len(operands)) + scattered

        def turns(axis: tuple[int, list[int]]) -> bool:
            return any(
                a == width and b not in (0, width) for a, b, width in zip(axis[1], first[1], widths, strict=True)
            )

        free = [axis for axis in axes if all(axis[1][place] for place in written)]  # sums go round in outer loops
        none = (1, [0] * len(operands))
        first = min(free, key=cost, default=none)
        others = (axis for axis in free if axis is not first)
        second = max(others, key=lambda axis: (turns(axis), min(axis[0], 8)), default=none)
        return [first, second, *(axis for axis in axes if axis is not first and axis is not second)]

    def tile(self, loops: Sequence[tuple[int, list[int]]], tiles: int) -> tuple[int, int]:
        """The lines of each, and the entries in a line."""
        ((size, strides), (height, downs)), lanes = loops[:2], LINE // self.dtype.itemsize
        moving = tiles - sum(not (stride or down) for stride, down in zip(strides, downs, strict=True))
        vectors = min(max(16, NEAREST // LINE // max(1, moving)), ROOM // LINE // tiles)
        turned = any(down == 4 < stride for stride, down in zip(strides, downs, strict=True))
        wide = min(-(-size // lanes), vectors // min(16, height) if turned else vectors)
        return min(height, 16 if turned and vectors // wide > 16 else vectors // wide), wide * lanes


def chained(steps: Sequence[RowStep]) -> list[RowStep | Chain]:
    """A chain stays open, and the steps that do not touch it go before it."""
    done: list[RowStep | Chain] = []
    chains: dict[tuple[torch.dtype, int], Chain] = {}

    def close_those_tied(operands: Sequence[Operand], but: Chain | None = None) -> None:
        for key, chain in list(chains.items()):
            if chain is not but and any(chain.ties(operands)):
                done.append(chains.pop(key))

    def link(step: RowStep) -> None:
        (operands, cuts), key = _flattened(step), (step.dtype, step.count)
        if _of_flags(step.function, operands):  # any type holds them
            key = next((other for other in chains if other[1] == key[1] and any(chains[other].ties(operands))), key)
        close_those_tied(operands, chain := chains.get(key))
        if chain and not chain.takes(step.function, operands, cuts):
            done.append(chains.pop(key))
        if key not in chains:
            chains[key] = Chain(*key)
        chains[key].add(step.function, operands, cuts)

    for step in steps:
        if step.kind == "map":
            link(step)
        elif _is_large_sum(step) and (step.dtype, step.count * step.core[0]) in chains:
            for part in _as_maps(step):
                link(part)
        else:
            close_those_tied(step.operands)
            done.append(step)
    return [*done, *chains.values()]


def _is_large_sum(step: RowStep) -> bool:
    return step.kind == "fold" and step.function == "add" and step.dtype is torch.float32 and step.count >= MANY


def _as_maps(fold: RowStep) -> list[RowStep]:
    """Its terms then never leave the chain that makes them."""
    out, terms = fold.operands
    zero = Operand(constant(-0.0, out.dtype).buffer, out.dtype, 0, out.shape, (0,) * fold.rank)
    sums = out._replace(shape=terms.shape, strides=(*out.strides, 0))
    return [
        RowStep("map", "copy", fold.dtype, [out, zero], fold.rank),
        RowStep("map", "add", fold.dtype, [sums, sums, terms], fold.rank + 1),
    ]


def _flattened(step: RowStep) -> tuple[list[Operand], set[int]]:
    """Its operands in the order of the result's memory. Two that then are equal meet each entry at the same time."""
    if step.rank < 2:
        return step.operands, set()
    leader = step.operands[-1 if _sums(step.operands[0]) else 0]
    order, operands, cuts = sorted(range(step.rank), key=leader.strides.__getitem__), [], set[int]()
    for buffer, dtype, offset, sizes, own, row in step.operands:
        shape, strides = [sizes[order[0]]], [own[order[0]]]
        for axis in order[1:]:
            if own[axis] == strides[-1] * shape[-1]:
                shape[-1] *= sizes[axis]
            else:
                cuts.add(math.prod(shape))
                shape.append(sizes[axis])
                strides.append(own[axis])
        operands.append(Operand(buffer, dtype, offset, tuple(shape), tuple(strides), row))
    return operands, cuts


def _stride_at(operand: Operand, entries: int) -> int:
    """The way to the entry that comes so many later."""
    for size, stride in zip(operand.shape, operand.strides, strict=True):
        if entries < size:
            return stride * entries
        entries //= size
    return 0


def _sums(out: Operand) -> bool:
    return 0 in out.strides


def _of_flags(function: str, operands: Sequence[Operand]) -> bool:
    return operands[0].dtype is torch.bool and function in CHOICES and all(one.dtype is torch.bool for one in operands)
