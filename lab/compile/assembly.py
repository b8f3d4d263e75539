"""Lays out a run of steps for the kernels: a row at a time where that is the same, in as little memory as can be."""

import math
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from lab.compile.instructions import TYPES, Instruction
from lab.compile.toolchain import SOURCES
from lab.compile.views import Buffer, View

_CODES = {
    name.lower(): code
    for names in re.findall(r"enum (?:Kind|Function) \{(.*?)\}", SOURCES[0].read_text(), re.DOTALL)
    for code, name in enumerate(re.findall(r"\w+", names))
}
LINE, MOST_SHARED = 64, 2**14
"""In bytes: a line of cache, and the largest value that is worth working out anew for each row."""
Locate = Callable[[Buffer], tuple[int, int]]
"""The slot of a buffer that outlives the steps, and its address from that slot's."""


class Assembly:
    """`code` is what kernels.cpp reads. `private` buffers are used by these steps alone."""

    def __init__(self, steps: Sequence[Instruction], rows: int, private: Collection[Buffer], locate: Locate) -> None:
        shared = _shared_buffers(steps, rows, private) if rows > 1 else None
        self.rows, shared = (1, set()) if shared is None else (rows, shared)
        places, size = _places(steps, {b: b.nbytes // (1 if b in shared else self.rows) for b in private})
        self.scratch = torch.zeros(size, dtype=torch.uint8)
        code = [self.rows, len(steps)]
        for step in steps:
            parts = self.rows if _splits(step, self.rows, shared) else 1
            sizes, strides = _loops(step, parts)
            code += [_CODES[step.kind], _CODES[step.function], TYPES.index(step.dtype), len(strides), len(sizes)]
            code += [*(*step.core, 0, 0, 0)[:3], *sizes]
            for view, core, own in zip(step.operands, step.core_strides, strides, strict=False):
                width = view.dtype.itemsize
                place = places.get(view.buffer)
                slot, address = locate(view.buffer) if place is None else (0, self.scratch.data_ptr() + place)
                row = _row_bytes(view, parts) if parts > 1 and (place is None or view.buffer in shared) else 0
                code += [slot, address + view.offset * width, row, TYPES.index(view.dtype)]
                code += [*(*(stride * width for _, stride in core), 0, 0)[:2], *(stride * width for stride in own)]
        self.code = np.array(code, np.int64)
        self.address = self.code.ctypes.data


def _splits(step: Instruction, rows: int, shared: Collection[Buffer]) -> bool:
    out = step.operands[0]
    return bool(out.shape) and out.shape[0] % rows == 0 and out.buffer not in shared


def _row_bytes(view: View, rows: int) -> int:
    return view.shape[0] // rows * view.strides[0] * view.dtype.itemsize


def _shared_buffers(steps: Sequence[Instruction], rows: int, private: Collection[Buffer]) -> set[Buffer] | None:
    """The written buffers that are not one block for each row. None unless each row can make its own copy of those."""
    written, shared = {step.operands[0].buffer for step in steps}, set[Buffer]()

    def stays_in_its_row(view: View, core: Sequence[tuple[int, int]]) -> bool:
        axes = (*zip((view.shape[0] // rows, *view.shape[1:]), view.strides, strict=True), *core)
        end = (view.offset + sum((size - 1) * max(0, stride) for size, stride in axes) + 1) * view.dtype.itemsize
        return end <= _row_bytes(view, rows) and _row_bytes(view, rows) * rows == view.buffer.nbytes

    while True:
        known = len(shared)
        for step in reversed(steps):
            for view, core in zip(step.operands, step.core_strides, strict=False):
                if view.buffer in written and not (_splits(step, rows, shared) and stays_in_its_row(view, core)):
                    if view.buffer not in private or view.buffer.nbytes > MOST_SHARED:
                        return None
                    shared.add(view.buffer)
        if len(shared) == known:
            return shared


def _places(steps: Sequence[Instruction], sizes: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Each buffer takes the first gap that fits. A map overwrites an input that nothing else will read."""
    last = {view.buffer: index for index, step in enumerate(steps) for view in step.operands}
    places: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for index, step in enumerate(steps):
        out, *inputs = step.operands
        unlike = {view.buffer for view in inputs if view[1:] != out[1:] or step.kind != "map"}
        for buffer in (view.buffer for view in (*inputs, out) if view.buffer in sizes and view.buffer not in places):
            done = [view.buffer for view in inputs if view.buffer in places and last[view.buffer] == index]
            same = [other for other in done if other not in unlike and sizes[other] == sizes[buffer]]
            places[buffer] = places[same[0]] if same and buffer is out.buffer else 0
            for other in sorted(live, key=places.__getitem__) if not (same and buffer is out.buffer) else ():
                if places[buffer] + sizes[buffer] <= places[other]:
                    break
                places[buffer] = max(places[buffer], -(-(places[other] + sizes[other]) // LINE) * LINE)
            live.append(buffer)
        live = [buffer for buffer in live if last[buffer] > index]
    return places, max((place + sizes[buffer] for buffer, place in places.items()), default=0)


def _loops(step: Instruction, parts: int) -> tuple[list[int], list[list[int]]]:
    """As few loops as do, and each operand's strides in them. The innermost is the result's own, if that is long."""
    shape = step.operands[0].shape
    axes = [
        (size // (parts if axis == 0 else 1), [view.strides[axis] for view in step.operands])
        for axis, size in enumerate(shape)
    ]
    joined: list[tuple[int, list[int]]] = []
    for size, strides in sorted((axis for axis in axes if axis[0] > 1), key=lambda axis: axis[1][0] or math.inf):
        if joined and strides == [stride * joined[-1][0] for stride in joined[-1][1]]:
            joined[-1] = (joined[-1][0] * size, joined[-1][1])
        else:
            joined.append((size, strides))

    def bring_forward(place: int) -> None:
        """The loop along which an operand lies, if that is long, and otherwise the longest."""
        best = max(joined[place:], key=lambda axis: (axis[0] >= 16 and 1 in axis[1], axis[0]))
        joined.insert(place, joined.pop(joined.index(best, place)))

    if joined and joined[0][0] < 16:
        bring_forward(0)
    if step.kind == "map" and len(joined) > 2 and (joined[0][0] < 128 or max(joined[0][1]) > 1):
        bring_forward(1)  # the kernel takes two loops at once
    sizes, strides_by_loop = zip(*reversed(joined or [(1, [0] * len(step.operands))]), strict=True)
    return list(sizes), list(map(list, zip(*strides_by_loop, strict=True)))
