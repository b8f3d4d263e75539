"""Tapes one pass through code that only calls programs and copies arrays, and repeats that pass without Python.

Such code marks itself as `repeatable`. It moves values only by the functions here, which note each move on the tape.
The programs are the same as in a pass through Python, so the results are too, to the bit.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.compile.assembly import Assembly
from lab.compile.cuda_graph import CudaGraph
from lab.compile.instructions import copying
from lab.compile.mirrors import array_of, fetch, mirror_of, mirrors, send, tensor_of
from lab.compile.program import BRIEF, Program, call_torch
from lab.compile.toolchain import holding_python, kernels
from lab.compile.views import Buffer, View
from lab.ops.streams import Streams, to_device

Values = np.ndarray | Tensor
Method = TypeVar("Method", bound=Callable[..., Any])
MOST_DRAWN = 2**20
"""Of the random numbers that are drawn ahead for one call."""


class Launch(NamedTuple):
    program: Program | CudaGraph
    tensors: Sequence[Tensor]
    """Its inputs, and then its outputs."""
    change: Callable[[], str | None]
    when: np.ndarray | None = None
    """Flags. It has no effect unless one of them is set."""


class Copy(NamedTuple):
    place: Values
    values: Values


class Draw(NamedTuple):
    place: Values
    random: Streams
    kind: str


class Level(NamedTuple):
    place: Tensor
    at: Callable[[int], Any]
    frame: int

    @property
    def key(self) -> int:
        return self.place.data_ptr()


class Host(NamedTuple):
    function: Callable[[], object]
    when: np.ndarray | None = None


Entry = Launch | Copy | Draw | Level | Host


class LoopTape(list[Entry]):
    spoiled = False
    add = list.append


taping: ContextVar[LoopTape | None] = ContextVar("taping", default=None)


@contextmanager
def taped(tape: LoopTape | None) -> Iterator[Any]:
    outer = taping.set(tape)
    try:
        yield tape
    finally:
        taping.reset(outer)


def repeatable(method: Method) -> Method:
    """Marks a method that a `Loop` may stand in for. One that overrides it has no mark, and so is always called."""
    method.is_repeatable = True  # type: ignore[attr-defined]
    return method


def can_repeat(owner: Any, *methods: str) -> bool:
    """Whether all of them have the mark. A name may have dots, or be that of a property."""
    found = (getattr(getattr(type(owner), name, None), "fget", None) or _found(owner, name) for name in methods)
    return all(hasattr(method, "is_repeatable") for method in found)


def _found(owner: Any, name: str) -> Any:
    return reduce(lambda holder, part: getattr(holder, part, None), name.split("."), owner)


def spoil() -> None:
    """Something happens that the tape cannot hold."""
    if (tape := taping.get()) is not None:
        tape.spoiled = True
        taping.set(None)


def copy(place: np.ndarray, values: np.ndarray) -> None:
    if (tape := taping.get()) is not None:
        tape.add(Copy(place, values))
    if not mirrors:
        place[...] = values
    elif (ours := mirror_of(place)) is not None and (theirs := mirror_of(values)) is not None:
        ours.copy_(theirs)
    else:
        place[...] = fetch(values)
        send(place)


def fresh(array: np.ndarray) -> np.ndarray:
    """A copy, which its receiver may keep. On a tape none does, and the array itself goes on."""
    return array if taping.get() is not None else (fetch(array) if mirrors else array).copy()


def as_tensor(values: Any, device: torch.device) -> Tensor:
    """On a tape, one that follows the array."""
    if not isinstance(values, np.ndarray):
        return values.tensor  # type: ignore[no-any-return]
    return to_device(values, device) if device.type == "cpu" or taping.get() is None else tensor_of(values, device)


def as_array(values: Tensor) -> np.ndarray:
    """On a tape, one that follows the tensor, which has to be a program's result."""
    return values.numpy(force=True) if taping.get() is None else array_of(values)


def drawn(values: Any, random: Streams, kind: str) -> Any:
    """Notes that these have just come from `random`."""
    if (tape := taping.get()) is not None:
        tape.add(Draw(values, random, kind))
    return values


def set_by_frame(place: Tensor, at: Callable[[int], Any], frame: int) -> Any:
    """`at` gives a number, or an array of the shape of `place`. Returns that."""
    level = at(frame)
    place.copy_(torch.from_numpy(level), non_blocking=True) if isinstance(level, np.ndarray) else place.fill_(level)
    if (tape := taping.get()) is not None:
        tape.add(Level(place, at, frame))
    return level


def on_host(
    function: Callable[[], object],
    when: np.ndarray | None = None,
    reads: Sequence[np.ndarray] = (),
    writes: Sequence[np.ndarray] = (),
) -> None:
    """Calls Python, for which a loop pauses. It has to work in place, and can know nothing of the frame."""

    def across() -> None:
        for array in reads:
            fetch(array)
        function()
        for array in writes:
            send(array)

    call = across if mirrors and (reads or writes) else function
    if (tape := taping.get()) is not None:
        tape.add(Host(call, when))
    if when is None or 1 in fetch(when).tobytes():
        if tape is None:
            call()
        else:
            with taped(None):
                call()


class Loop:
    """Repeats a tape that began at `frame`, and took `frames`. The host draws its random numbers and works out its
    schedules ahead, into `feeds`, which have a row for each pass."""

    def __init__(self, tape: LoopTape, frame: int, frames: int, most: int, device: torch.device) -> None:
        self.tape, self.frames, self.device = tape, frames, device
        self.changes = list(dict.fromkeys(entry.change for entry in tape if isinstance(entry, Launch)))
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
        return next(filter(None, (change() for change in self.changes)), None)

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
        pausing = any(not calls[place][3] for place in self.hosts)
        self.kernels = holding_python(kernels()) if pausing and work < BRIEF else kernels()

    def __call__(self, times: int, enough: Callable[[], object]) -> int:
        run, hosts, count, calls = self.kernels, self.hosts, len(self.calls), ctypes.c_void_p(self.calls.ctypes.data)
        place, end = 0, times * count
        while (place := run(calls, count, place, end)) < end:
            if place < 0:
                raise IndexError("an index of gather or scatter is out of range")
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
        if isinstance(entry, Copy):
            entry.place.copy_(entry.values)  # type: ignore[union-attr]
        else:
            inputs = entry.tensors[: (count := len(entry.program.inputs))]
            for place, values in zip(entry.tensors[count:], entry.program.function(inputs), strict=True):
                place.copy_(values)
