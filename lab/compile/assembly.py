"""Lays out a run of steps for the kernels: a row at a time where that is the same, in as little memory as can be."""

import bisect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lab.compile.fusing import PADDED, READ, WRITTEN, Chain, chained
from lab.compile.instructions import TYPES, Instruction
from lab.compile.operands import LINE, Operand, RowStep
from lab.compile.rewriting import SHORT, rewritten
from lab.compile.toolchain import SOURCES
from lab.compile.views import Buffer, View

_CODES: dict[object, int] = {
    name.lower(): code
    for names in re.findall(r"enum (?:Kind|Function) \{(.*?)\}", SOURCES[0].read_text("utf-8"), re.DOTALL)
    for code, name in enumerate(re.findall(r"\w+", names))
} | {dtype: code for code, dtype in enumerate(TYPES)}
MOST_SHARED = 2**14
"""In bytes, the largest value that is worth working out anew for each row."""
Locate = Callable[[Buffer], tuple[int, int]]
"""The slot of a buffer that outlives the steps, and its address from that slot's."""
Loops = list[tuple[int, list[int]]]
"""From the innermost on: each size, and the operands' strides."""


class _Laid(NamedTuple):
    """A step with all but its addresses."""

    step: RowStep
    loops: Loops
    cores: Sequence[Sequence[int]]
    links: Sequence[int] = ()
    heirs: Mapping[Buffer, Buffer] = {}
    """For a result, an input that it may overwrite."""


class Assembly:
    """`code` is what kernels.cpp reads. `private` buffers are used by these steps alone."""

    def __init__(self, steps: Sequence[Instruction], rows: int, private: Collection[Buffer], locate: Locate) -> None:
        shared = _shared_buffers(steps, rows, private) if rows > 1 else None
        self.rows, shared = (1, set()) if shared is None else (rows, shared)
        sizes = {buffer: buffer.nbytes // (1 if buffer in shared else self.rows) for buffer in private}
        items = chained(rewritten(_of_one_row(steps, self.rows, private, shared, locate), sizes))
        last = {
            buffer: index
            for index, item in enumerate(items)
            for buffer in (item.roles if isinstance(item, Chain) else (one.buffer for one in item.operands))
            if buffer in sizes
        }
        self.steps = [
            _laid_chain(item, sizes, {buffer for buffer in item.roles if last.get(buffer) == index})
            if isinstance(item, Chain)
            else _laid(item)
            for index, item in enumerate(items)
        ]
        places, size = _places(self.steps, sizes)
        self.scratch = torch.zeros(size + LINE, dtype=torch.uint8)  # a vector may be read from the last entry on
        code, start = [self.rows, len(self.steps)], self.scratch.data_ptr()
        for step, ((size, strides), (height, downs), *outer), cores, links, _ in self.steps:
            code += _CODES[step.kind], _CODES[step.function], _CODES[step.dtype], len(strides), len(links), len(outer)
            code += height, size, *(*step.core, 0, 0, 0)[:3]
            for one, stride, down, core in zip(step.operands, strides, downs, cores, strict=True):
                slot, address = (0, start + places[one.buffer]) if one.buffer in places else locate(one.buffer)
                code += slot, address + one.offset, one.row, _CODES[one.dtype], stride, down, *(*core, 0, 0)[:2]
            code += links
            for count, own in outer:
                code += count, *own
        self.code = np.array(code, np.int64)
        self.address = self.code.ctypes.data


def _splits(out: View, rows: int, shared: Collection[Buffer]) -> bool:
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
                if view.buffer in written and not (
                    _splits(step.operands[0], rows, shared) and stays_in_its_row(view, core)
                ):
                    if view.buffer not in private or view.buffer.nbytes > MOST_SHARED:
                        return None
                    shared.add(view.buffer)
        if len(shared) == known:
            return shared


def _of_one_row(
    steps: Sequence[Instruction], rows: int, private: Collection[Buffer], shared: Collection[Buffer], locate: Locate
) -> list[RowStep]:
    """Buffers that overlap, as those of NumPy's views do, become one, or their steps might change places."""
    lasting = {view.buffer: None for step in steps for view in step.operands if view.buffer not in private}
    parts_of: dict[Buffer, tuple[Buffer, int]] = {}
    whole, start, end = Buffer(0), 0, 0
    for (slot, address), buffer in sorted(((locate(one), one) for one in lasting), key=lambda found: found[0]):
        if slot or address >= end:
            whole, start = buffer, address
        parts_of[buffer], end = (whole, address - start), max(end, address + buffer.nbytes)
    found = []
    for kind, function, dtype, views, core, core_strides in steps:
        shape, operands = views[0].shape, []
        if splits := rows > 1 and _splits(views[0], rows, shared):
            shape = (shape[0] // rows, *shape[1:])
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        shape = tuple([shape[axis] for axis in axes])
        for view, own in zip(views, core_strides, strict=False):
            (buffer, offset), width = parts_of.get(view.buffer) or (view.buffer, 0), view.dtype.itemsize
            row = _row_bytes(view, rows) if splits and (view.buffer in lasting or view.buffer in shared) else 0
            sizes, strides = shape, [view.strides[axis] * width for axis in axes]
            for size, stride in own:
                sizes += (size,)
                strides.append(stride * width if size > 1 else 0)
            operands.append(Operand(buffer, view.dtype, offset + view.offset * width, sizes, tuple(strides), row))
        found.append(RowStep(kind, function, dtype, operands, len(axes), core))
    return found


def _laid_chain(chain: Chain, sizes: Mapping[Buffer, int], ending: Collection[Buffer]) -> _Laid:
    """What is made and used up within the chain needs no memory. Nothing reads the buffers in `ending` after it."""
    roles = {one: role for known in chain.roles.values() for one, role in known.items()}
    kept = [one for one, role in roles.items() if role & READ or one.buffer not in ending]
    numbers, total, free = {one: number for number, one in enumerate(kept)}, len(kept), list[int]()
    final = {one: index for index, (_, operands) in enumerate(chain.links) for one in operands}
    links, first, last, loops = [], dict[int, int](), {}, chain.loops(kept)
    for index, (function, (out, *inputs)) in enumerate(chain.links):
        own = [numbers[one] for one in inputs]
        free += {n for n, one in zip(own, inputs, strict=True) if n >= len(kept) and final[one] == index and one != out}
        if out.buffer in ending and roles[out] & WRITTEN and all(out.strides):
            numbers[out], roles[out] = free.pop() if free else total, roles[out] & READ
            total = max(total, numbers[out] + 1)
        own.insert(0, numbers[out])
        links.append(int.from_bytes(bytes([_CODES[function], *own, own[-1], own[-1]][:5]), "little"))
        first.setdefault(own[0], index)
        last.update(dict.fromkeys(own, index))
    cores, heirs = [], {}
    alone = [(n, one) for n, one in enumerate(kept) if one.buffer in sizes and len(chain.roles[one.buffer]) == 1]
    spare = [(n, one) for n, one in alone if roles[one] == READ and one.buffer in ending]
    for number, one in alone if spare else ():
        for other in spare if roles[one] == WRITTEN else ():
            alike = other[1][1:] == one[1:] and sizes[other[1].buffer] == sizes[one.buffer]
            if alike and last[other[0]] <= first[number]:
                heirs[one.buffer] = other[1].buffer
                spare.remove(other)
                break
    for one in kept:
        role, size = roles[one], sizes.get(one.buffer)
        whole = not one.offset and loops[0][0] == chain.count and chain.count * one.dtype.itemsize == size
        cores.append([role | PADDED if size and (role == READ or whole) else role])
    function, types = chain.links[0][0], {one.dtype for one in roles}
    copies = len(links) == 1 and function == "copy" and len(kept) == total == 2 and types == {torch.float32}
    core = (*chain.tile(loops, total), total - len(kept))
    return _Laid(RowStep("map", "copy" if copies else "chain", chain.dtype, kept, 0, core), loops, cores, links, heirs)


def _laid(step: RowStep) -> _Laid:
    """With as few loops as do. The innermost follows the memory that vectors run along, if that is long."""
    terms = step.operands[1]
    if step.kind == "dots" and step.core[:2] == (1, 1):
        _make_columns(step)
    elif step.kind in ("product", "dots"):
        out, a, b, *others = step.operands
        if _cost(step.kind, out.turned(), a.turned()) < _cost(step.kind, out, b):
            step.operands = [one.turned() for one in (out, b, a, *others)]
            step.core = (step.core[1], step.core[0], step.core[2])
    elif step.kind == "fold" and step.core[0] >= SHORT:
        any_order = step.function != "add" or terms.dtype is torch.bool or step.dtype is torch.int64
        if any_order and (terms.strides[-1] == terms.dtype.itemsize or step.count < 4):
            step.kind = "fold_lines"
    leader, shape = int(step.kind in ("fold", "place")), step.operands[0].shape
    axes = [(shape[axis], [one.strides[axis] for one in step.operands]) for axis in range(step.rank)]
    loops: Loops = []
    for size, strides in sorted(axes, key=lambda axis: axis[1][leader] or math.inf):
        if loops and strides == [stride * loops[-1][0] for stride in loops[-1][1]]:
            loops[-1] = (loops[-1][0] * size, loops[-1][1])
        else:
            loops.append((size, strides))
    # A scatter's loops over the index stay in their order, which is that of its sums.
    free = [axis for axis in loops if axis[1][0]]
    in_order = free and all(stride in (0, step.operands[0].dtype.itemsize) for stride in free[0][1])
    if free and free[0][0] < (4 if in_order else SHORT):
        longest = max(free, key=lambda axis: axis[0])
        loops.insert(0, loops.pop(loops.index(longest)))
        if longest[0] < 4:  # then the loops over the index are the better ones
            loops = loops[len(free) :] + loops[: len(free)]
    loops += [(1, [0] * len(step.operands))] * (2 - len(loops))
    return _Laid(step, loops, [one.strides[step.rank :] for one in step.operands])


def _make_columns(step: RowStep) -> None:
    """Sums that share their weights are one product with a single row. Their longest run becomes its columns."""
    out, a, b, bias = step.operands
    run: list[int] = []
    for axis in sorted(range(step.rank), key=b.strides.__getitem__):
        if a.strides[axis] or bias.strides[axis]:
            continue
        if run and all(one.strides[axis] == one.strides[run[-1]] * out.shape[run[-1]] for one in (out, b)):
            run.append(axis)
        elif out.shape[axis] > math.prod(out.shape[other] for other in run) < SHORT:
            run = [axis]
    if run:
        kept, columns = [axis for axis in range(step.rank) if axis not in run], math.prod(out.shape[x] for x in run)
        for place, one in enumerate(step.operands):
            shape, strides = ([own[axis] for axis in (*kept, -2)] for own in (one.shape, one.strides))
            last = (one.shape[-1], one.strides[-1]) if place == 1 else (columns, one.strides[run[0]])
            step.operands[place] = one._replace(shape=(*shape, last[0]), strides=(*strides, last[1]))
        step.rank, step.core = len(kept), (1, columns, step.core[2])


def _cost(kind: str, out: Operand, b: Operand) -> float:
    """Of a product in about cycles, to tell whether it is faster with everything turned."""
    (rows, columns), depth = out.shape[-2:], b.shape[-2]
    if kind == "dots":
        return rows + (out.strides[-1] != 4) / 2
    cost = -(-rows // 4) * max(2, -(-columns // 16)) * 2.0 * depth
    for one, count in ((out, 2 * rows * columns), (b, depth * columns)):
        cost += count * (
            0.1 * bool(columns % 16) if one.strides[-1] in (0, 4) else 0.25 if 4 in one.strides[-2:] else 1
        )
    return cost


def _places(steps: Sequence[_Laid], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Each buffer takes the first gap that fits, or the place of an input that nothing else will read."""
    last = {one.buffer: index for index, laid in enumerate(steps) for one in laid.step.operands}
    places: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # where each starts and ends, and its last step
    most = 0
    for index, laid in enumerate(steps):
        live = [taken for taken in live if taken[2] >= index]
        for buffer in (one.buffer for one in laid.step.operands if one.buffer in sizes and one.buffer not in places):
            size, place = -(-sizes[buffer] // LINE) * LINE, places.get(laid.heirs.get(buffer, buffer))
            if place is None:
                place = 0
                for start, end, _ in live:
                    if place + size <= start:
                        break
                    place = end
            places[buffer], most = place, max(most, place + size)
            bisect.insort(live, (place, place + size, last[buffer]))
    return places, most
