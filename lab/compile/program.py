"""A recording, ready to run again on new inputs: native steps, with a call of torch for whatever they lack."""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lab.compile.lowering import lowered
from lab.compile.recording import Call, Recording, found_in, mapped
from lab.compile.assembly import Assembly
from lab.compile.instructions import TYPES, Instruction, copying
from lab.compile.toolchain import kernels
from lab.compile.views import Buffer, View
from lab.errors import Untraceable


class Program:
    """Slots 1 and up hold the addresses of the inputs, then of the outputs. All of those are contiguous."""

    def __init__(self, recording: Recording, rows: int) -> None:
        self.kernels = kernels()
        self.inputs = [View.fresh(view.shape, view.dtype) for view in recording.inputs]
        self.outputs = [View.fresh(view.shape, view.dtype) for view in recording.outputs]
        if odd := {view.dtype for view in (*self.inputs, *self.outputs)}.difference(TYPES):
            raise Untraceable(f"it takes or gives tensors of {odd.pop()}")
        items = [item for call in recording.calls for item in lowered(call)]
        # torch needs its tensors to stay in one place, so the inputs that it reads are copied there.
        torch_reads = {view.buffer for item in items if isinstance(item, Call) for view in found_in(item, View)}
        written = {view.buffer for item in items for view in _written(item)}
        copied = [pair for pair in zip(recording.inputs, self.inputs, strict=True) if pair[0].buffer in torch_reads]
        back = [pair[::-1] for pair in copied if pair[0].buffer in written]
        items = [*_copies(copied), *items, *_copies([*back, *zip(self.outputs, recording.outputs, strict=True)])]
        given = [ours if theirs.buffer in torch_reads else theirs for theirs, ours in zip(recording.inputs, self.inputs, strict=True)]
        self.slot_of = {view.buffer: slot for slot, view in enumerate((*given, *self.outputs), 1)}
        self.slots = (ctypes.c_int64 * (2 * len(self.slot_of) + 2))()
        self.slots_address = ctypes.addressof(self.slots)
        self.memory: dict[Buffer, torch.UntypedStorage] = {}
        runs = [list(run) for _, run in itertools.groupby(_needed(items, set(self.slot_of)), type)]
        users = Counter(buffer for run in runs for buffer in {view.buffer for view in found_in(run, View)})
        self.parts: list[Any] = []
        for run in runs:
            if isinstance(run[0], Call):
                self.parts += [mapped(call, View, lambda view: view.tensor(self._memory(view.buffer))) for call in run]
            else:
                own = {view.buffer for step in run for view in step.operands}  # type: ignore[union-attr]
                private = {b for b in own if users[b] == 1 and b.home is None and b not in self.slot_of}
                self.parts.append(Assembly(run, rows, private, self._locate))  # type: ignore[arg-type]
        self.whole = self.parts[0].address if [type(part) for part in self.parts] == [Assembly] else None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.empty(view.shape, dtype=view.dtype) for view in self.outputs]
        self.slots[2::2] = [values.data_ptr() for values in (*tensors, *results)]
        self.run()
        return results

    def repeated(self, tensors: Sequence[Tensor], count: int) -> list[Tensor]:
        """`count` calls in one. Each output, and each input with an axis more than it was recorded with, leads with them."""
        results = [torch.empty(count, *view.shape, dtype=view.dtype) for view in self.outputs]
        pairs = list(zip((*tensors, *results), (*self.inputs, *self.outputs), strict=True))
        moves = [view.buffer.nbytes * (values.dim() > len(view.shape)) for values, view in pairs]
        self.slots[3::2] = moves
        for repeat in range(1 if self.whole else count):
            self.slots[2::2] = [values.data_ptr() + repeat * move for (values, _), move in zip(pairs, moves, strict=True)]
            self.run(count if self.whole else 1)
        return results

    def run(self, repeats: int = 1) -> None:
        """On what the slots point to."""
        for part in self.parts:
            if type(part) is not Assembly:
                _call_torch(part)
            elif self.kernels(part.address, self.slots_address, repeats):
                raise IndexError("an index of gather or scatter is out of range")

    def _memory(self, buffer: Buffer) -> torch.UntypedStorage:
        if buffer not in self.memory:
            self.memory[buffer] = torch.UntypedStorage(buffer.nbytes) if buffer.home is None else buffer.home
        return self.memory[buffer]

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        return (self.slot_of[buffer], 0) if buffer in self.slot_of else (0, self._memory(buffer).data_ptr())


def _call_torch(call: Any) -> None:
    found = call.operation(*call.arguments, **call.keywords)
    for out, values in zip(call.results, found if isinstance(found, list | tuple) else (found,), strict=True):
        if out is not None and out.data_ptr() != values.data_ptr():
            out.copy_(values)


def _copies(pairs: Sequence[tuple[View, View]]) -> list[Instruction]:
    return [copying(*pair) for pair in pairs if math.prod(pair[0].shape)]


def _written(item: Instruction | Call) -> list[View]:
    """Some of torch's operations change arguments without saying so, as batch norm does its running statistics."""
    return [item.operands[0]] if isinstance(item, Instruction) else found_in(item, View)


def _needed(items: Sequence[Instruction | Call], kept: set[Buffer]) -> list[Instruction | Call]:
    """Without those whose results nothing reads, such as the sum that a gradient is taken of."""
    needed = []
    for item in reversed(items):
        if any(view.buffer in kept or view.buffer.home is not None for view in _written(item)):
            kept.update(view.buffer for view in found_in(item, View))
            needed.append(item)
    return needed[::-1]
