"""The operations that write their result themselves, in parts or by index, since no formula gives it whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lab.compile.instructions import Tape, Term, require
from lab.compile.views import View


def _cat(tape: Tape, out: View, parts: Sequence[Term], axis: int = 0) -> None:
    start = 0
    for part in (part for part in parts if math.prod(part.shape)):
        tape.map("copy", part, out=out.narrow(axis, start, part.shape[axis]))
        start += part.shape[axis]


def _roll(tape: Tape, out: View, x: Term, shifts: Sequence[int], axes: Sequence[int] = ()) -> None:
    require(len(axes) == 1)
    size = x.shape[axis := axes[0]]
    cut = -shifts[0] % size
    _cat(tape, out, [Term(tape, x.view.narrow(axis, *span)) for span in ((cut, size - cut), (0, cut))], axis)


def _slice_slope(tape: Tape, out: View, grad: Term, shape: Any, axis: int, start: int, end: int, step: int) -> None:
    tape.map("copy", 0, out=out)
    tape.map("copy", grad, out=out.narrow(axis, range(shape[axis])[start:end].start, grad.shape[axis], step))


def _select_slope(tape: Tape, out: View, grad: Term, shape: Any, axis: int, index: int) -> None:
    tape.map("copy", 0, out=out)
    tape.map("copy", grad, out=out.select(axis, index % shape[axis]))


def _pad(tape: Tape, out: View, x: Term, margins: Sequence[int], value: float = 0) -> None:
    source, inner = x.view, out
    for axis, before, after in zip(range(-1, -9, -1), margins[::2], margins[1::2], strict=False):
        kept = x.shape[axis] + min(before, 0) + min(after, 0)
        source, inner = source.narrow(axis, max(-before, 0), kept), inner.narrow(axis, max(before, 0), kept)
    tape.map("copy", value, out=out)
    tape.map("copy", Term(tape, source), out=inner)


def _gather(tape: Tape, out: View, x: Term, axis: int, index: Term, sparse_grad: bool = False) -> None:
    require(index.view.dtype is torch.int64 and len(index.shape) == len(x.shape) > 0)
    tape.along("gather", "copy", axis, out, x.view, index.view)


def _spread(index: Term, axis: int, shape: tuple[int, ...]) -> Term:
    """A list of places along one axis, as gather and scatter take it."""
    require(len(index.shape) == 1 and shape)
    strides = tuple(index.view.strides[0] * (own == axis % len(shape)) for own in range(len(shape)))
    return Term(index.tape, index.view._replace(shape=shape, strides=strides))


def _index(tape: Tape, out: View, x: Term, lists: Sequence[Any], source: Any = None, accumulate: bool = False) -> None:
    """`x[:, places]`, or with a `source`, an assignment to that."""
    *before, places = lists
    require(not any(before) and places and places.view.dtype is torch.int64)
    axis, whole = len(before), Tape(torch.int64)
    places = whole.map("add_product", places, whole.map("lt", places, 0), x.shape[axis])
    tape.steps += whole.steps
    places = _spread(places, axis, shape := (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :]))
    if source is None:
        _gather(tape, out, x, axis, places)
    else:
        require(len(source.shape) <= len(shape))
        _scatter("add" if accumulate else "copy")(tape, out, x, axis, places, Term(tape, source.view.expand(shape)))


def _scatter(function: str) -> Callable[..., None]:
    def rule(tape: Tape, out: View, x: Term, axis: int, index: Term, source: Term | float) -> None:
        values = source.view if isinstance(source, Term) else tape.term(source).view.expand(index.shape)
        require(values.dtype == out.dtype != torch.bool and index.view.dtype is torch.int64 and index.shape)
        if x.view != out:
            tape.map("copy", x, out=out)
        tape.along("scatter", function, axis, out, values, index.view, indexed=0)

    return rule


def _biased_product(tape: Tape, out: View, bias: Term | float, a: Term, b: Term) -> None:
    tape.product(out, a.view, b.view, bias)


IN_PARTS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("mm", "bmm"), lambda tape, out, a, b: _biased_product(tape, out, 0, a, b)),
    **dict.fromkeys(("addmm", "baddbmm"), _biased_product),
    "cat": _cat,
    "stack": lambda tape, out, xs, axis=0: _cat(tape, out, [Term(tape, x.view.unsqueeze(axis)) for x in xs], axis),
    "roll": _roll,
    "constant_pad_nd": _pad,
    "slice_backward": _slice_slope,
    "select_backward": _select_slope,
    "gather": _gather,
    "index_select": lambda tape, out, x, axis, index: _gather(tape, out, x, axis, _spread(index, axis, out.shape)),
    **dict.fromkeys(("index", "index_put"), _index),
    "scatter": _scatter("copy"),
    "scatter_add": _scatter("add"),
}
"""By the name of the operation: given the tape and the result, then its arguments."""
