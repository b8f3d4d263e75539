"""The operations that write their result themselves, in parts or by index, since no formula gives it whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lab.compile.instructions import TYPES, Tape, Term, constant, require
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
    tape.along("gather", "copy", axis, (out, x.view, index.view), [1])


def _spread(index: Term, axis: int, shape: tuple[int, ...]) -> Term:
    """A list of places along one axis, as gather and scatter take it."""
    require(len(index.shape) <= 1 and shape)
    strides = tuple(sum(index.view.strides) * (own == axis % len(shape)) for own in range(len(shape)))
    return Term(index.tape, index.view._replace(shape=shape, strides=strides))


def _index(tape: Tape, out: View, x: Term, lists: Sequence[Any], source: Any = None, accumulate: bool = False) -> None:
    """`x[:, places]` or `x[rows, columns]`; or with a `source`, an assignment to that."""
    given = [(axis, places) for axis, places in enumerate(lists) if places]
    first, end = given[0][0], given[-1][0] + 1
    require(end - first == len(given) and all(places.view.dtype is torch.int64 for _, places in given))
    whole = x.view if source is None else out
    if len(given) == 1:
        places, length, step = given[0][1], whole.shape[first], whole.strides[first]
    else:
        (places, length), step = _offsets(tape, whole, given), 1
    before, own, after = whole.shape[:first], places.shape or (1,), whole.shape[end:]
    shape, between = (*before, *own, *after), len(own) - 1
    index = places.view._replace(shape=shape, strides=(*[0] * first, *(places.view.strides or [0]), *[0] * len(after)))
    whole = whole._replace(
        shape=(*before, length, *own[1:], *after),
        strides=(*whole.strides[:first], step, *[0] * between, *whole.strides[end:]),
    )
    from_end = length if len(given) == 1 else 0
    if source is None:
        tape.along(
            "gather", "copy", first, (out if places.shape else out.unsqueeze(first), whole, index), [1], from_end
        )
    else:
        require(len(source.shape) <= len(shape) - (not places.shape))
        values = source.view.expand(shape) if places.shape else source.view.expand((*before, *after)).unsqueeze(first)
        _write(tape, out, x, "add" if accumulate else "copy", first, (whole, values, index), from_end)


def _offsets(tape: Tape, x: View, given: Sequence[tuple[int, Term]]) -> tuple[Term, int]:
    """Places along several axes as one offset, and the limit of that. A place out of range makes it negative."""
    require(min(x.strides) >= 0)
    whole, length = Tape(torch.int64), 1 + sum((x.shape[axis] - 1) * x.strides[axis] for axis, _ in given)
    offsets: Term | float = 0
    for axis, places in given:
        places = whole.map("add_product", places, whole.map("lt", places, 0), size := x.shape[axis])
        offsets = (places("le", -1) + whole.map("le", size, places))(
            "where", -length, places * x.strides[axis]
        ) + offsets
    tape.steps += whole.steps
    assert isinstance(offsets, Term)
    return offsets, length


def _write(tape: Tape, out: View, x: Term, function: str, axis: int, views: Sequence[View], from_end: int = 0) -> None:
    """`views` are where to, the values and the index. In place, the rest of `out` is not touched."""
    require(views[1].dtype == out.dtype and views[2].dtype is torch.int64 and views[2].shape)
    require(function == "copy" or out.dtype in TYPES[:3])
    if x.view != out:
        tape.map("copy", x, out=out)
    tape.along("scatter", function, axis, views, [0], from_end)


def _scatter(function: str) -> Callable[..., None]:
    def rule(tape: Tape, out: View, x: Term, axis: int, index: Term, source: Term | float) -> None:
        values = source.view if isinstance(source, Term) else constant(source, out.dtype).expand(index.shape)
        _write(tape, out, x, function, axis, (out, values, index.view))

    return rule


def _by_list(function: str) -> Callable[..., None]:
    def rule(tape: Tape, out: View, x: Term, axis: int, index: Term, source: Term, alpha: float = 1) -> None:
        require(len(source.shape) == len(x.shape))
        _scatter(function)(tape, out, x, axis, _spread(index, axis, source.shape), source * alpha)

    return rule


def _running_sum(tape: Tape, out: View, x: Term, axis: int) -> None:
    require(x.shape and out.dtype is tape.dtype and (x.view.dtype is out.dtype or not x.view.dtype.is_floating_point))
    require(x.view == out or x.view.buffer is not out.buffer)
    tape.along("scan", "add", axis, (out, x.view), [0, 1])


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
    "index_copy": _by_list("copy"),
    "index_add": _by_list("add"),
    "cumsum": _running_sum,
}
"""By the name of the operation: given the tape and the result, then its arguments."""
