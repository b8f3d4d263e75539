"""Repeats a tape without Python. It runs the programs of a pass through Python, so its results are the same bits."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.compile.assembly import Assembly
from lab.compile.checking import Stale
from lab.compile.cuda_graph import CudaGraph
from lab.compile.instructions import copying
from lab.compile.mirrors import fetch, send, tensor_of
from lab.compile.program import BRIEF, Program, call_torch
from lab.compile.tape import Copy, Draw, Entry, Host, Launch, Level, LoopTape, Values, taped
from lab.compile.toolchain import holding_python, kernels
from lab.compile.views import Buffer, View
from lab.ops.streams import Streams

MOST_DRAWN = 2**20
"""Of the random numbers that are drawn ahead for one call."""


class Loop:
    """Repeats a tape that began at `frame`, and took `frames`. The host draws its random numbers and works out its
    schedules ahead, into `feeds`, which have a row for each pass."""

    def __init__(self, tape: LoopTape, frame: int, frames: int, most: int, device: torch.device) -> None:
        self.tape, self.frames, self.device = tape, frames, device
        self.changes = list(dict.fromkeys(entry.change for entry in tape if isinstance(entry, Launch) and entry.change))
        draws = [entry for entry in tape if isinstance(entry, Draw)]
        self.random = draws[0].random if draws else None
        self.draws = [(draw.kind, np.prod(draw.place.shape[1:], dtype=int).item()) for draw in draws]
        totals = {kind: sum(count for own, count in self.draws if own == kind) for kind, _ in self.draws}
        rows = len(self.random or ())
        self.most = max(1, min(most, MOST_DRAWN // max(1, rows * sum(totals.values()))))
        self.noise = {
            kind: np.zeros((self.most, rows, total), Streams.dtype_of(kind)) for kind, total in totals.items()
        }
        self.levels: dict[int, tuple[Level, list[int], np.ndarray]] = {}
        for level in (entry for entry in tape if isinstance(entry, Level)):
            offsets = [one.frame - frame for one in tape if isinstance(one, Level) and one.key == level.key]
            table = np.zeros((self.most, len(offsets), *level.place.shape), np.float32)
            self.levels.setdefault(level.key, (level, offsets, table))
        self.feeds = [*self.noise.values(), *(table for *_, table in self.levels.values())]
        self.play = (_Native if device.type == "cpu" else _Graphs)(self._with_tensors(), self.feeds, device)

    def change(self) -> str | None:
        """The label of a value that one of its programs read, and that has changed."""
        for change in self.changes:
            if label := change():
                return label
        return None

    def run(self, frame: int, times: int, enough: Callable[[], object]) -> int:
        """Returns how many passes it made. Where Python had a part in one, `enough` says whether that was the last."""
        times = min(times, self.most)
        before = self.random.place() if self.random and self.play.pauses else None
        self._draw(times)
        for level, offsets, table in self.levels.values():
            starts = range(frame, frame + times * self.frames, self.frames)
            values = np.array([level.at(start + offset) for start in starts for offset in offsets])
            table[:times].reshape(len(values), -1)[...] = values.reshape(len(values), -1)
        if (made := self.play(times, enough)) < times and self.random:
            self.random.go_back(before)
            self._draw(made)
        return made

    def _draw(self, times: int) -> None:
        if self.random:
            self.random.fill(self.draws, {kind: values[:times] for kind, values in self.noise.items()})

    def _with_tensors(self) -> Iterator[Entry]:
        """Each move is a `Copy` of tensors. Those from a feed read its first row."""
        known: dict[int, Tensor] = {}
        taken = dict.fromkeys([*self.noise, *self.levels], 0)

        def tensor(values: Values) -> Tensor:
            return values if isinstance(values, Tensor) else tensor_of(values, self.device, known)

        for entry in self.tape:
            if isinstance(entry, Draw):
                place, start = tensor(entry.place), taken[entry.kind]
                taken[entry.kind] += place[0].numel()
                yield Copy(place, tensor(self.noise[entry.kind][0, :, start : taken[entry.kind]]).view(place.shape))
            elif isinstance(entry, Level):
                taken[key := entry.key] += 1
                yield Copy(entry.place, tensor(self.levels[key][2][0, taken[key] - 1, ...]))
            else:
                yield Copy(*map(tensor, entry)) if isinstance(entry, Copy) else entry


class OneCall:
    """A function for a tape that needs no feeds. From its third call on, that is one call of the kernels."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function, self.calls = function, 0
        self.loop: Loop | None = None

    def __call__(self) -> None:
        if self.loop and not self.loop.change():
            self.loop.play(1, bool)
            return
        self.loop, self.calls = None, self.calls + 1
        with taped(LoopTape() if self.calls > 1 else None) as tape:
            self.function()
        if tape is not None and not tape.spoiled:
            self.loop = Loop(tape, 0, 0, 1, torch.device("cpu"))


class _Native:
    """A list of calls for the kernels, which return only for a `Host`."""

    def __init__(self, entries: Iterator[Entry], feeds: Sequence[np.ndarray], device: torch.device) -> None:
        self.kept: list[Any] = []
        self.hosts: dict[int, Callable[[], object]] = {}
        slots = np.array([(0, 0), *((feed.ctypes.data, feed.strides[0]) for feed in feeds)], np.int64)
        slot_of, calls, work = {feed.ctypes.data: slot for slot, feed in enumerate(feeds, 1)}, list[Any](), 0
        buffers: dict[int, Buffer] = {}

        def view(values: Any) -> View:
            memory = values.untyped_storage()
            return View.of(values, buffers.setdefault(memory.data_ptr(), Buffer(memory.nbytes(), memory)))

        def locate(buffer: Any) -> tuple[int, int]:
            return (slot_of[at], 0) if (at := buffer.home.data_ptr()) in slot_of else (0, at)

        def call(part: Any, slots: np.ndarray, when: np.ndarray | None = None) -> None:
            self.kept += part, slots, when
            if type(part) is not Assembly:
                self.hosts[len(calls)] = part
            flags = (0, 0) if when is None else (when.ctypes.data, when.size)
            calls.append((getattr(part, "address", 0), slots.ctypes.data, 1, *flags))

        for kind, alike in itertools.groupby(entries, type):
            if kind is Copy:
                pairs = [tuple(map(view, entry)) for entry in alike if entry[0].numel()]  # type: ignore[union-attr]
                if steps := [copying(place, values.expand(place.shape)) for place, values in pairs]:
                    call(Assembly(steps, 1, set(), locate), slots)
                continue
            for entry in alike:
                if isinstance(entry, Host):
                    call(entry.function, slots, entry.when)
                elif isinstance(entry, Launch) and isinstance(entry.program, Program):
                    own, work = (
                        np.array([(0, 0), *((x.data_ptr(), 0) for x in entry.tensors)]),
                        work + entry.program.work,
                    )
                    for part in entry.program.parts:
                        call(part if type(part) is Assembly else partial(call_torch, part), own, entry.when)
        self.calls, self.buffers, self.pauses = np.array(calls, np.int64), buffers, bool(self.hosts)
        self.address = self.calls.ctypes.data
        pausing = any(not calls[place][3] for place in self.hosts)
        self.kernels = holding_python(kernels()) if pausing and work < BRIEF else kernels()

    def __call__(self, times: int, enough: Callable[[], object]) -> int:
        run, hosts, count, calls = self.kernels, self.hosts, len(self.calls), self.address
        place, end = 0, times * count
        while (place := run(calls, count, place, end)) < end:
            if place < 0:
                raise Stale("an index is out of range in compiled code, which cannot say where")
            hosts[place % count]()
            if enough():
                end = (place // count + 1) * count
            place += 1
        return end // count


class _Graphs:
    """A CUDA graph for each stretch between two calls of the host, and so mostly one for the whole tape."""

    def __init__(self, entries: Iterator[Entry], feeds: Sequence[np.ndarray], device: torch.device) -> None:
        self.feeds, self.parts = feeds, list[Any]()
        for on_the_host, alike in itertools.groupby(entries, lambda entry: isinstance(entry, Host)):
            own = list(alike)
            self.parts += own if on_the_host else [CudaGraph.leaving_no_trace(partial(_on_device, own))]
        self.pauses = any(isinstance(part, Host) for part in self.parts)
        self.tables = [tensor_of(feed, device) for feed in feeds]

    def __call__(self, times: int, enough: Callable[[], object]) -> int:
        for feed in self.feeds:
            send(feed[:times])
        for made in range(times):
            for table in self.tables if made else ():
                table[0].copy_(table[made])
            for part in self.parts:
                if not isinstance(part, Host):
                    part.run()
                elif part.when is None or fetch(part.when).any():
                    part.function()
            if self.pauses and enough():
                return made + 1
        return times


def _on_device(entries: Sequence[Any]) -> None:
    for entry in entries:
        if type(entry) is Copy:
            torch.as_tensor(entry.place).copy_(torch.as_tensor(entry.values))
        else:
            inputs = entry.tensors[: (count := len(entry.program.inputs))]
            for place, values in zip(entry.tensors[count:], entry.program.function(inputs), strict=True):
                place.copy_(values)
