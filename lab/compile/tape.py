"""Notes one pass through code that only calls programs and copies arrays, so that a `Loop` can repeat it.

Such code marks itself as `repeatable`. It moves values only by the functions here, which note each move on the tape.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.compile.cuda_graph import CudaGraph
from lab.compile.mirrors import array_of, fetch, mirror_of, mirrors, send, tensor_of
from lab.compile.program import Program
from lab.ops.streams import Streams, to_device

Values = np.ndarray | Tensor
Method = TypeVar("Method", bound=Callable[..., Any])


class Launch(NamedTuple):
    program: Program | CudaGraph
    tensors: Sequence[Tensor]
    """Its inputs, and then its outputs."""
    change: Callable[[], str | None] | None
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
_repeatable: set[Any] = set()  # and not an attribute, which `functools.wraps` would copy


@contextmanager
def taped(tape: LoopTape | None) -> Iterator[Any]:
    outer = taping.set(tape)
    try:
        yield tape
    finally:
        taping.reset(outer)


def repeatable(method: Method) -> Method:
    """Marks a method that a `Loop` may stand in for. One that overrides it has no mark, and so is always called."""
    _repeatable.add(method)
    return method


def can_repeat(owner: Any, *methods: str) -> bool:
    """Whether all of them have the mark. A name may be that of a property, or of a part's method, after a dot."""
    for name in methods:
        holder, _, method = name.rpartition(".")
        found = getattr(getattr(type(owner), name, None), "fget", None)
        found = found or getattr(getattr(owner, holder) if holder else owner, method, None)
        if getattr(found, "__func__", found) not in _repeatable:
            return False
    return True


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
        return values.tensor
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
