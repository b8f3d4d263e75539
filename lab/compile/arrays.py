"""Compiles functions that are written in NumPy, and that work in place on arrays which stay where they are."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.compile import tape
from lab.compile.checking import Outline, Stale
from lab.compile.cuda_graph import CudaGraph
from lab.compile.disguise import Disguised, Tracing, to_host, tracing
from lab.compile.guards import Guards, Watch
from lab.compile.lending import Lookup, TracedNumPy
from lab.compile.mirrors import fetch, mirrors, send, tensor_of
from lab.compile.program import Program
from lab.compile.recording import Recorder, Recording, found_in, mapped
from lab.core.errors import Untraceable, describe_with_place

CPU = torch.device("cpu")


class ArrayProgram:
    """`function(*arrays)` as a program. It may also read and change the arrays among the attributes of its `owners`.

    An owner names in `bulk` those that are too large to copy. A second call from the same state of the others has to
    write the same into them, as a ring's does.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arrays: Sequence[np.ndarray],
        owners: Sequence[Any],
        device: torch.device,
        watch: Watch | None,
    ) -> None:
        """`watch` has followed a call, if the function has code that may read more than those arrays."""
        self.function, self.arrays, self.owners, self.tracing = function, arrays, owners, Tracing(device, {})
        self.guards = Guards(watch) if watch else None
        self.state = [*arrays, *arrays_of(owners)]
        if device != CPU:
            self._record()  # it sends the constants, which no later recording does
        recording = self._record()
        self.outline = Outline(recording)
        self.program: Program | CudaGraph = (
            Program(recording, 1) if device == CPU else CudaGraph.leaving_no_trace(self._on_tensors())
        )

    def change(self) -> str | None:
        return self.guards.change() if self.guards else None

    def __call__(self, when: np.ndarray | None = None) -> bool:
        """It does nothing, and returns False, once a Python value that the function read has changed."""
        if self.guards and self.guards.change():
            return False
        if (noted := tape.taping.get()) is not None:
            noted.add(tape.Launch(self.program, (), self.guards.change if self.guards else None, when))
        if when is None or mirrors or 1 in when.tobytes():
            self.program.run()
        return True

    def check(self, expected: Sequence[np.ndarray], slack: float = 0) -> None:
        """Runs it. `expected` is what NumPy made of `state`. Floats may be off by `slack` of their mean size."""
        self.program.run()
        sizes = [np.abs(x[np.isfinite(x)]).sum() / max(1, x.size) * (x.dtype.kind == "f") for x in expected]
        rows = zip(map(fetch, self.state), expected, sizes, strict=True)
        if not all(np.allclose(ours, theirs, 1e-5, 1e-6 + slack * size, True) for ours, theirs, size in rows):
            raise Untraceable("its program gave other results than NumPy")

    def strays(self) -> bool:
        """Whether from the present state it does something else than NumPy, beyond rounding. It changes nothing."""
        before = [fetch(values).copy() for values in self.state]
        try:
            try:
                self.function(*self.arrays)
            except Exception:  # these arguments do not go with this state
                return False
            expected = [values.copy() for values in self.state]
            put_back(self.state, before)
            self.check(expected, 1e-3)
        except (Untraceable, IndexError):
            return True
        finally:
            put_back(self.state, before)
        return False

    def verify(self) -> None:
        if self.guards and not self.guards.change():
            self.outline.verify(self._record, name := type(self.guards.watch.subject).__name__)
            if self.strays():
                raise Stale(f"the program of {name} has given other results than NumPy. Please report this")

    def _record(self) -> Recording:
        call, before = self._on_tensors(), [fetch(values).copy() for values in self.state]
        try:
            return Recorder(skipped=[torch.ops.aten.index_copy_.default]).run(call)
        finally:
            put_back(self.state, before)

    def _on_tensors(self) -> Callable[[], list[Tensor]]:
        """The function, with tensors in the places of its arrays."""
        known: dict[int, Tensor] = {}

        def disguised(arrays: Any) -> Any:
            return mapped(arrays, np.ndarray, lambda array: Disguised(tensor_of(array, self.tracing.device, known)))

        arguments, swaps = disguised(self.arrays), list[tuple[Any, Any, Any]]()
        for (holder, _), (_, space, key, value) in self.guards.kept.items() if self.guards else ():
            if type(space) is MappingProxyType:
                space = _ClassAttributes(self.guards.watch.first_held[holder][0])  # type: ignore[union-attr]
            if type(space) in (dict, list, _ClassAttributes) and (value is np or type(value) is np.ndarray):
                swaps.append((space, key, TracedNumPy() if value is np else value.view(Lookup)))
        swaps += [(vars(one), name, disguised(x)) for one in self.owners for name, x in _held_arrays(one).items()]

        def call() -> list[Tensor]:
            outer, earlier = tracing.set(self.tracing), [space[key] for space, key, _ in swaps]
            try:
                for space, key, value in swaps:
                    space[key] = value
                self.function(*arguments)
            finally:
                tracing.reset(outer)
                for (space, key, _), value in zip(swaps, earlier, strict=True):
                    space[key] = value
            return []

        return call


class _ClassAttributes:
    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __getitem__(self, name: str) -> Any:
        return vars(self.cls)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.cls, name, value)


class ArrayFunction:
    """`function(*arrays)`, which gives arrays or nothing, and works in place on those of its `owners`.

    After `compile`, its first call builds a program for arguments of those shapes. Otherwise, or if that fails, it
    runs in NumPy. With `when`, it does nothing unless one of those flags is set, and so it may be passed over.
    """

    stored = ""

    def __init__(
        self, function: Callable[..., Any], *owners: Any, subject: Any = None, when: np.ndarray | None = None
    ) -> None:
        """`subject` holds the Python values that it reads, if any may change."""
        self.function, self.owners, self.subject, self.when = function, owners, subject, when
        self.device: torch.device | None = None
        self.program: ArrayProgram | None = None
        self.notes: list[str] = []
        """Why compiling failed, if it did."""

    def compile(self, device: torch.device | None) -> None:
        """Again after its owners' arrays have moved. None takes it back."""
        self.device, self.program = device, None

    def __call__(self, *arrays: Any) -> Any:
        if self.program and (not arrays or arrays[0].shape == self.inputs[0].shape):
            for place, values in zip(self.inputs, arrays, strict=True):
                tape.copy(place, values)
            if self.program(self.when):
                return [tape.fresh(values) for values in self.outputs]
            self.notes = [
                stays_in_numpy(self.subject, Untraceable(f"it reads {self.program.change()}, which has changed"))
            ]
            tape.spoil()
            self.compile(None)
        elif self.device and not self.program:
            return self._first_call(self.device, arrays)
        if mirrors or tape.taping.get() is not None:
            return self._on_host(arrays)
        return self.function(*arrays) if self.when is None or 1 in self.when.tobytes() else None

    def _on_host(self, arrays: Sequence[Any]) -> Any:
        outputs: list[np.ndarray] = []
        state = arrays_of(self.owners) if mirrors else []

        def call() -> None:
            results = self.function(*map(fetch, arrays)) or ()
            outputs.extend(np.empty_like(to_host(values)) for values in results[len(outputs) :])
            for place, values in zip(outputs, results, strict=True):
                tape.copy(place, to_host(values))

        tape.on_host(call, self.when, state, state)
        return outputs

    def _first_call(self, device: torch.device, arrays: Sequence[Any]) -> Any:
        """It is made in NumPy. If a program can be built, the call is undone, and that has to come to the same."""
        tape.spoil()
        self.inputs, state = [np.array(to_host(values)) for values in arrays], arrays_of(self.owners)
        watch = Watch(self.subject, state)
        before = [fetch(values).copy() for values in state]
        with nullcontext() if self.subject is None else watch.running():
            results = [np.array(to_host(values)) for values in self.function(*self.inputs) or ()]
        self.outputs, after = [np.empty_like(values) for values in results], [values.copy() for values in state]

        def fill(*places: Any) -> None:
            for place, values in zip(places[len(arrays) :], self.function(*places[: len(arrays)]) or (), strict=True):
                place[...] = values

        try:
            put_back(state, before)
            watch.require_no_change()
            places, guarded = [*self.inputs, *self.outputs], None if self.subject is None else watch
            self.program = ArrayProgram(fill, places, self.owners, device, guarded)
            self.program.check([*self.inputs, *results, *after])
        except Exception as error:  # whatever a tensor lacks of an array
            self.notes = [stays_in_numpy(self.subject or self.owners[0], error)]
            self.compile(None)
            put_back(state, after)
            return results
        return [values.copy() for values in self.outputs]


def compiled_on(
    subject: Any,
    function: Callable[..., Any],
    arrays: Sequence[np.ndarray],
    notes: list[str] | None = None,
    owners: Sequence[Any] = (),
    device: torch.device = CPU,
) -> ArrayProgram | None:
    """`function(subject, *arrays)`, with nothing changed yet. If it cannot be compiled, `notes` get the reason."""
    state = [*arrays, *arrays_of(owners)]
    before = [fetch(values).copy() for values in state]
    try:
        with (watch := Watch(twin := copy.deepcopy(subject))).running():  # since the call may change it
            function(twin, *arrays)
        expected = [values.copy() for values in state]
        put_back(state, before)
        watch.require_no_change()
        watch.subject, watch.roots = subject, {id(subject): ("self", subject)}
        program = ArrayProgram(lambda *places: function(subject, *places), arrays, owners, device, watch)
        program.check(expected)
        return program
    except Exception as error:  # whatever a tensor lacks of an array
        (notes if notes is not None else []).append(stays_in_numpy(subject, error))
        return None
    finally:
        put_back(state, before)


def stays_in_numpy(subject: Any, error: Exception) -> str:
    reason = error if isinstance(error, Untraceable) else f"tracing met {describe_with_place(error)}"
    return f"meta.compile: {type(subject).__name__} runs in NumPy: {reason}."


def arrays_of(owners: Iterable[Any], bulk: bool = False) -> list[np.ndarray]:
    held = ((name, value, getattr(one, "bulk", ())) for one in owners for name, value in _held_arrays(one).items())
    return found_in([value for name, value, large in held if bulk or name not in large], np.ndarray)


def put_back(arrays: Sequence[np.ndarray], kept: Sequence[np.ndarray]) -> None:
    for array, values in zip(arrays, kept, strict=True):
        array[...] = values
        send(array)


def _held_arrays(owner: Any) -> dict[str, Any]:
    """The attributes that are arrays, or tuples or dicts of those."""

    def holds(value: Any) -> bool:
        items = list(value.values()) if type(value) is dict else value if type(value) is tuple else [value]
        return bool(len(items)) and all(type(item) is np.ndarray for item in items)

    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if holds(value)}
