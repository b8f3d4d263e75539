"""The kinds of step that the kernels know, and arithmetic that writes itself down as such steps."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch

from lab.compile.views import Buffer, View

TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
INTEGER_FUNCTIONS = {
    *("copy", "add", "sub", "mul", "div", "fmod", "floor_div", "remainder", "min", "max", "abs"),
    *("lt", "le", "eq", "ne", "where", "add_product"),
}
MANY = 512
"""With so many results, each sum can wait in memory for its next term."""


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
        return value if isinstance(value, Term) else Term(self, constant(value, self.dtype))

    def constant(self, values: torch.Tensor) -> "Term":
        return Term(self, View.of(values, Buffer(values.nbytes, values.untyped_storage())))

    def map(self, function: str, *values: "Term | float", out: View | None = None) -> "Term":
        require(self.dtype is not torch.int64 or function in INTEGER_FUNCTIONS)
        views = [self.term(value).view for value in values]
        if out is None:
            shape = _broadcast_shape([view.shape for view in views])
            views = [view.expand(shape) for view in views]
            # What only repeats along an axis is worked out once. The first axis stays, as it counts the rows.
            strides = min([view.strides for view in views], key=lambda own: own.count(0))
            if 0 in strides[1:] and function != "copy":
                moves = map(any, zip(*[view.strides[1:] for view in views], strict=True))
                needed = (shape[0], *[size if moved else 1 for size, moved in zip(shape[1:], moves, strict=True)])
                if needed != shape:
                    once = self.map(function, *(Term(self, view.cut(needed)) for view in views))
                    return Term(self, once.view.expand(shape))
            out = View.fresh(shape, self.dtype, strides)
        else:
            views = [view.expand(out.shape) for view in views]
        self.steps.append(Instruction("map", function, self.dtype, (out, *views)))
        return Term(self, out)

    def along(
        self, kind: str, function: str, axis: int, views: Sequence[View], whole: Sequence[int], more: int = 0
    ) -> None:
        """The operands numbered in `whole` have all of `axis`, and the last of those gives its length.

        The loops follow the index's shape, or else the result's. `more` is the kernel's second number.
        """
        parts = [view.narrow(axis, 0, 1, 0) if place in whole else view for place, view in enumerate(views)]
        shape = parts[-1 if len(views) > 2 else 0].shape
        cores = tuple(((view.shape[axis], view.strides[axis]),) * (place in whole) for place, view in enumerate(views))
        loops, length = tuple(view.cut(shape) for view in parts), views[whole[-1]].shape[axis]
        self.steps.append(Instruction(kind, function, self.dtype, loops, (length, more), cores))

    def product(self, out: View, a: View, b: View, bias: "Term | float") -> None:
        operands, (rows, columns) = [out, a, b, self.term(bias).view.expand(out.shape)], out.shape[-2:]
        require(all(view.dtype is torch.float32 for view in operands))
        # The kinds sum in different orders, so the choice must not depend on the number of sessions, as strides do.
        # Without a batch axis, the sessions might be among the rows.
        depth = a.shape[-1]
        thin = len(out.shape) > 2 and depth >= 16 and min(rows, columns) <= (4 if depth < 512 else 16)
        loops = tuple(view.permute(range(len(out.shape) - 2)) for view in operands)
        cores = tuple(tuple(zip(view.shape[-2:], view.strides[-2:], strict=True)) for view in operands)
        kind = "dots" if thin else "product"
        self.steps.append(Instruction(kind, "copy", self.dtype, loops, (rows, columns, depth), cores))

    def sums(self, out: View, axis: int, terms: View) -> None:
        """As products with a row of ones."""
        length, (zero, one) = terms.shape[axis], (constant(value, self.dtype).expand(out.shape) for value in (0, 1))
        single, cores = ((1, 0), (1, 0)), (((1, 0), (length, 0)), ((length, terms.strides[axis]), (1, 0)))
        loops = (out, one, terms.cut(out.shape), zero)
        self.steps.append(Instruction("dots", "copy", self.dtype, loops, (1, 1, length), (single, *cores, single)))

    def write(self, out: View, value: "Term | float") -> None:
        """Axes of one entry do not count. If the last step made `value`, it writes to `out` itself."""
        view = self.term(value).view
        if view.shape != out.shape and _long(view.shape) == _long(out.shape):
            strides = iter(stride for size, stride in zip(out.shape, out.strides, strict=True) if size != 1)
            out = out._replace(shape=view.shape, strides=tuple(size - 1 and next(strides) for size in view.shape))
        last = self.steps[-1] if self.steps else None
        if (
            last
            and last.operands[0] == view
            and view.shape == out.shape
            and (last.kind == "map" or view.dtype == out.dtype)
        ):
            self.steps[-1] = Instruction(*last[:3], (out, *last.operands[1:]), *last[4:])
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
            view, length = term.view, term.shape[axis]
            if kind == "fold" and length <= 4:  # as maps, which can join a chain
                term = reduce(
                    lambda a, b: a(function, b), (Term(self.tape, view.narrow(axis, i, 1)) for i in range(length))
                )
                continue
            shape = [1 if other == axis else size for other, size in enumerate(view.shape)]
            out = View.fresh(shape, torch.int64 if kind == "place" else self.tape.dtype, view.strides)
            # As with products, shapes alone choose the order of a sum. Many sums of whole lines can join a chain.
            single = (kind, function) == ("fold", "add") and view.dtype is self.tape.dtype is torch.float32
            if single and length >= 16 and (axis == rank - 1 or math.prod(shape[1:]) < MANY):
                self.tape.sums(out, axis, view)
            else:
                self.tape.along(kind, function, axis, (out, view), [1])
            term = Term(self.tape, out)
        return term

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


def constant(value: float, dtype: torch.dtype) -> View:
    return _constant(value, dtype, repr(value))  # 0.0 and -0.0 are equal


@lru_cache(1024)
def _constant(value: float, dtype: torch.dtype, _: str) -> View:
    values = torch.tensor(value, dtype=dtype, device="cpu")
    return View.of(values, Buffer(values.nbytes, values.untyped_storage()))


def copying(out: View, view: View) -> Instruction:
    exact = view.dtype if view.dtype in TYPES[:2] else torch.float32 if view.dtype.itemsize == 1 else torch.int64
    return Instruction("map", "copy", exact, (out, view))


def _broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    if all(shape == shapes[0] or not shape for shape in shapes):
        return tuple(shapes[0])
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes), strict=True)))


def _long(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
