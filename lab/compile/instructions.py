"""The six kinds of step that the kernels know, and arithmetic that writes itself down as such steps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lab.compile.views import Buffer, View

TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
INTEGER_FUNCTIONS = "copy add sub mul div fmod min max abs lt le eq ne where add_product".split()  # noqa: SIM905


class Instruction(NamedTuple):
    """Loops over the axes that all operands share. The result comes first."""

    kind: str
    function: str
    dtype: torch.dtype
    """What it computes in."""
    operands: tuple[View, ...]
    core: tuple[int, ...] = ()
    """The sizes of the axes that the kernel handles itself: one that is folded or indexed, or a product's three."""
    core_strides: tuple[tuple[tuple[int, int], ...], ...] = ((), (), (), ())
    """For each operand, the size and the stride of those that it has."""


class Tape:
    """The steps of one torch operation. Raises NotImplementedError for what the kernels lack."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.steps: list[Instruction] = []

    def term(self, value: "Term | float") -> "Term":
        return value if isinstance(value, Term) else self.constant(torch.tensor(value, dtype=self.dtype))

    def constant(self, values: torch.Tensor) -> "Term":
        return Term(self, View.of(values, Buffer(values.nbytes, values.untyped_storage())))

    def map(self, function: str, *values: "Term | float", out: View | None = None) -> "Term":
        require(self.dtype is not torch.int64 or function in INTEGER_FUNCTIONS)
        views = [self.term(value).view for value in values]
        if out is None:
            shape = broadcast_shape([view.shape for view in views])
            widest = max((view.expand(shape).strides for view in views), key=lambda strides: sum(map(bool, strides)))
            out = View.fresh(shape, self.dtype, widest)
        self.steps.append(Instruction("map", function, self.dtype, (out, *(view.expand(out.shape) for view in views))))
        return Term(self, out)

    def along(self, kind: str, function: str, axis: int, out: View, *views: View, indexed: int = 1) -> None:
        """Operand number `indexed` has all of `axis`. The loops follow the index's shape, or else the result's."""
        operands = [out, *views]
        whole, shape = operands[indexed], (views[-1] if len(views) > 1 else out).shape
        cores: list[tuple[tuple[int, int], ...]] = [(), (), ()]
        cores[indexed] = ((whole.shape[axis], whole.strides[axis]),)
        operands[indexed] = whole.narrow(axis, 0, 1, 0)
        loops = tuple(view._replace(shape=shape) for view in operands)
        self.steps.append(Instruction(kind, function, self.dtype, loops, (whole.shape[axis],), tuple(cores)))

    def product(self, out: View, a: View, b: View, bias: "Term | float") -> None:
        operands, (rows, columns) = [out, a, b, self.term(bias).view.expand(out.shape)], out.shape[-2:]
        require(all(view.dtype is torch.float32 for view in operands))
        if columns < 8 and rows > 2 * columns:  # vectors run along the columns
            lead = range(len(out.shape) - 2)
            operands, rows, columns = [operands[i].permute([*lead, -1, -2]) for i in (0, 2, 1, 3)], columns, rows
        loops = tuple(view.permute(range(len(out.shape) - 2)) for view in operands)
        cores = tuple(tuple(zip(view.shape[-2:], view.strides[-2:], strict=True)) for view in operands)
        self.steps.append(Instruction("product", "copy", self.dtype, loops, (rows, columns, a.shape[-1]), cores))

    def write(self, out: View, value: "Term | float") -> None:
        """Axes of one entry do not count. If the last step made `value`, it writes to `out` itself."""
        view = self.term(value).view
        if _long(view.shape) == _long(out.shape):
            strides = iter(stride for size, stride in zip(out.shape, out.strides, strict=True) if size != 1)
            out = out._replace(shape=view.shape, strides=tuple(size - 1 and next(strides) for size in view.shape))
        last = self.steps[-1] if self.steps else None
        if (
            last
            and last.operands[0] == view
            and view.shape == out.shape
            and (last.kind == "map" or view.dtype == out.dtype)
        ):
            self.steps[-1] = last._replace(operands=(out, *last.operands[1:]))
        else:
            self.steps.append(copying(out, view.expand(out.shape)))


class Term:
    """A tensor while an operation is being rewritten."""

    def __init__(self, tape: Tape, view: View) -> None:
        self.tape, self.view, self.shape = tape, view, view.shape

    def __call__(self, function: str, *others: "Term | float") -> "Term":
        return self.tape.map(function, self, *others)

    def fold(self, function: str, axes: Sequence[int] | int | None, kind: str = "fold") -> "Term":
        """Over all axes if none is given. They stay, with one entry each."""
        term, rank = self, len(self.shape)
        chosen = {axis % rank for axis in ([axes] if isinstance(axes, int) else axes or range(rank))} if rank else set()
        for axis in sorted(chosen, key=lambda axis: self.view.strides[axis]):
            if term.shape[axis] > 1 or kind == "place":
                shape = [1 if other == axis else size for other, size in enumerate(term.shape)]
                out = View.fresh(shape, torch.int64 if kind == "place" else self.tape.dtype, term.view.strides)
                self.tape.along(kind, function, axis, out, term.view)
                term = Term(self.tape, out)
        return term

    def spread(self, axis: int) -> "Term":
        """Laid out for several passes across `axis`: if that is short and innermost, vectors cannot run along it."""
        shape, strides = self.shape, list(self.view.strides)
        if len(shape) < 3 or strides[axis] != 1 or shape[axis] >= 16 or math.prod(shape[1:]) < 256:
            return self
        strides[axis] = 2 * max(strides)
        return self.tape.map("copy", self, out=View.fresh(shape, self.tape.dtype, strides))

    def __neg__(self) -> "Term":
        return self * -1

    def __add__(self, other: Any) -> "Term":
        return self("add", other)

    def __sub__(self, other: Any) -> "Term":
        return self("sub", other)

    def __rsub__(self, other: Any) -> "Term":
        return self.tape.map("sub", other, self)

    def __mul__(self, other: Any) -> "Term":
        return self if other == 1 else self("mul", other)

    def __truediv__(self, other: Any) -> "Term":
        return self if other == 1 else self("div", other)

    def __rtruediv__(self, other: Any) -> "Term":
        return self.tape.map("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


def require(condition: object) -> None:
    """For a rule that covers only some arguments."""
    if not condition:
        raise NotImplementedError


def copying(out: View, view: View) -> Instruction:
    exact = view.dtype if view.dtype in TYPES[:2] else torch.float32 if view.dtype.itemsize == 1 else torch.int64
    return Instruction("map", "copy", exact, (out, view))


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True)))


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
