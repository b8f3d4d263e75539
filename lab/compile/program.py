"""A recording, ready to run again on new inputs: native steps, with a call of torch for whatever they lack."""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.compile.assembly import Assembly
from lab.compile.instructions import TYPES, Instruction, copying
from lab.compile.lowering import lowered
from lab.compile.recording import Call, Recording, found_in, mapped
from lab.compile.toolchain import holding_python, kernels
from lab.compile.views import Buffer, View
from lab.core.errors import Untraceable

BRIEF = 100_000
"""Operations that take about as long as a switch between threads."""
_INDEXED = ("gather", "scatter")


class Program:
    """Slots 1 and up hold the addresses of the inputs, then of the outputs. All of those are contiguous."""

    def __init__(self, recording: Recording, rows: int) -> None:
        self.inputs = [View.fresh(view.shape, view.dtype) for view in recording.inputs]
        self.outputs = [View.fresh(view.shape, view.dtype) for view in recording.outputs]
        if odd := {view.dtype for view in (*self.inputs, *self.outputs)}.difference(TYPES):
            raise Untraceable(f"it takes or gives tensors of {odd.pop()}")
        self.forms = list(map(_form, self.outputs))
        items = [item for call in recording.calls for item in lowered(call)]
        self.left_to_torch = sorted(
            {item.operation.overloadpacket.__name__ for item in items if isinstance(item, Call)}
        )
        steps = [item for item in items if isinstance(item, Instruction)]
        self.work = sum(math.prod(step.operands[0].shape + step.core * (step.kind not in _INDEXED)) for step in steps)
        self.kernels = holding_python(kernels()) if self.work < BRIEF else kernels()
        # torch needs its tensors to stay in one place, so the inputs that it reads are copied there.
        torch_reads = {view.buffer for item in items if isinstance(item, Call) for view in found_in(item, View)}
        written = {view.buffer for item in items for view in _written(item)}
        copied = [pair for pair in zip(recording.inputs, self.inputs, strict=True) if pair[0].buffer in torch_reads]
        back = [pair[::-1] for pair in copied if pair[0].buffer in written]
        items = [*_copies(copied), *items, *_copies([*back, *zip(self.outputs, recording.outputs, strict=True)])]
        given = [
            ours if theirs.buffer in torch_reads else theirs
            for theirs, ours in zip(recording.inputs, self.inputs, strict=True)
        ]
        self.slot_of = {view.buffer: slot for slot, view in enumerate((*given, *self.outputs), 1)}
        self.slots = (ctypes.c_int64 * (2 * len(self.slot_of) + 2))()
        self.slots_address = ctypes.addressof(self.slots)
        self.memory: dict[Buffer, torch.UntypedStorage] = {}
        runs = [list(run) for _, run in itertools.groupby(needed(items, set(self.slot_of)), type)]
        users = Counter(buffer for run in runs for buffer in {view.buffer for view in found_in(run, View)})
        self.parts: list[Any] = []
        for run in runs:
            if isinstance(run[0], Call):
                self.parts += [mapped(call, View, lambda view: view.tensor(self._memory(view.buffer))) for call in run]
            else:
                own = {view.buffer for step in run for view in step.operands}  # type: ignore[union-attr]
                private = {b for b in own if users[b] == 1 and b.home is None and b not in self.slot_of}
                self.parts.append(Assembly(run, rows, private, self._locate))  # type: ignore[arg-type]
        self.calls = [
            (part, (ctypes.c_int64 * 5)(getattr(part, "address", 0), self.slots_address)) for part in self.parts
        ]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.from_numpy(np.empty(*form)) for form in self.forms]  # a third of torch.empty's time
        self.slots[2::2] = [values.data_ptr() for values in (*tensors, *results)]
        self.run()
        return results

    def repeat(self, fixed: Sequence[Tensor], each: Sequence[Tensor]) -> None:
        """Many calls in one, of a program without outputs. Its last inputs lead with an axis that counts them."""
        starts, count = [values.data_ptr() for values in (*fixed, *each)], len(each[0])
        moves = [0] * len(fixed) + [values.nbytes // count for values in each]
        self.slots[3::2] = [*moves]
        native = len(self.parts) == 1 and type(self.parts[0]) is Assembly
        for index in range(1 if native else count):
            self.slots[2::2] = [start + index * move for start, move in zip(starts, moves, strict=True)]
            self.run(count if native else 1)

    def bind(self) -> list[list[np.ndarray]]:
        """Puts new arrays in the slots, for `run`, and returns the inputs and the outputs. The caller keeps them."""
        arrays = [[np.empty(*_form(view)) for view in views] for views in (self.inputs, self.outputs)]
        self.slots[2::2] = [values.ctypes.data for side in arrays for values in side]
        return arrays

    def run(self, repeats: int = 1) -> None:
        """On what the slots point to."""
        for part, call in self.calls:
            call[2] = repeats
            if type(part) is not Assembly:
                call_torch(part)
            elif self.kernels(call, 1, 0, 1) < 0:
                raise IndexError("an index of gather or scatter is out of range")

    def _memory(self, buffer: Buffer) -> torch.UntypedStorage:
        if buffer not in self.memory:
            self.memory[buffer] = torch.UntypedStorage(buffer.nbytes) if buffer.home is None else buffer.home
        return self.memory[buffer]

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        return (self.slot_of[buffer], 0) if buffer in self.slot_of else (0, self._memory(buffer).data_ptr())


def _form(view: View) -> tuple[tuple[int, ...], np.dtype]:
    return view.shape, np.dtype(str(view.dtype).removeprefix("torch."))


def call_torch(call: Any) -> None:
    found = call.operation(*call.arguments, **call.keywords)
    for out, values in zip(call.results, found if isinstance(found, list | tuple) else (found,), strict=True):
        if out is not None and out.data_ptr() != values.data_ptr():
            out.copy_(values)


def _copies(pairs: Sequence[tuple[View, View]]) -> list[Instruction]:
    return [copying(*pair) for pair in pairs if math.prod(pair[0].shape)]


def _written(item: Instruction | Call) -> list[View]:
    """Some of torch's operations change arguments without saying so, as batch norm does its running statistics."""
    return [item.operands[0]] if isinstance(item, Instruction) else found_in(item, View)


def needed(items: Sequence[Instruction | Call], kept: set[Buffer]) -> list[Instruction | Call]:
    """Without those whose results nothing reads, such as the sum that a gradient is taken of."""
    left = []
    for item in reversed(items):
        if any(view.buffer in kept or view.buffer.home is not None for view in _written(item)):
            kept.update(view.buffer for view in found_in(item, View))
            left.append(item)
    return left[::-1]
