"""Turns acting, or a whole update (forward, backward and optimiser step), into one compiled program.

Three rules keep a program true to its code. What it reads in Python is guarded (`guards.py`). Its first call is held
against an eager one. And `verify` records it again, before a checkpoint counts.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lab.compile import tape
from lab.compile.checking import Outline, Undo, agree
from lab.compile.cuda_graph import CudaGraph
from lab.compile.guards import Guards, Watch
from lab.compile.program import Program
from lab.compile.recording import Recorder, Recording, found_in, mapped
from lab.core.errors import Untraceable, describe
from lab.core.state import Stateful, copied
from lab.ops.streams import Streams, to_device

Results = dict[str, Tensor]
Method = Callable[..., Results]
MOST_PROGRAMS = 12
LARGE = 2**21
"""With an argument of more elements than this for a row, the calls cost nothing beside the work."""


class _Owner(Protocol):
    random: Streams
    uncompiled: list[str]

    @property
    def metrics(self) -> Stateful: ...


class _Trace:
    """Records a method on arguments of one shape. It really runs it, and then puts every tensor back."""

    def __init__(self, function: Method, arguments: tuple[Any, ...], tensors: list[Tensor], random: Streams) -> None:
        self.function, self.random, self.with_gradients = function, random, torch.is_grad_enabled()
        self.arguments, self.forms = mapped(arguments, Tensor, lambda x: x.new_empty(0)), [x.shape for x in tensors]
        self.examples = [values.new_empty(0) for values in tensors]
        self.names: list[str] = []
        self.draws: list[tuple[str, tuple[int, ...]]] = []

    def record(self) -> Recording:
        def draw(kind: str, shape: tuple[int, ...]) -> Tensor:
            self.draws.append((kind, shape))
            return recorder.given(torch.full((len(self.random), *shape), 0.5, device=self.random.device))

        recorder, self.draws = Recorder(), []
        given = [recorder.given(x.new_zeros(shape)) for x, shape in zip(self.examples, self.forms, strict=True)]
        try:
            with (undo := Undo()):
                return recorder.run(lambda: self.call(given, draw))
        finally:
            undo.put_back()

    def call(self, tensors: Sequence[Tensor], draw: Any = None) -> list[Tensor]:
        """Without `draw`, the random numbers follow the arguments in `tensors`."""
        given, noise = iter(tensors), iter(tensors[len(self.forms) :])
        self.random.stand_in = draw or (lambda *_: next(noise))
        try:
            with torch.set_grad_enabled(self.with_gradients):
                results = self.function(*mapped(self.arguments, Tensor, lambda _: next(given)))
        finally:
            self.random.stand_in = None
        self.names = list(results)
        return [result.detach() for result in results.values()]


class _Compiled(NamedTuple):
    program: Program | CudaGraph
    trace: _Trace
    outline: Outline
    guards: Guards


class _Bound(NamedTuple):
    """A program with arrays that stay in its slots."""

    run: Callable[[], None]
    change: Callable[[], str | None]
    inputs: list[np.ndarray]
    noise: list[tuple[str, int, np.ndarray]]
    results: dict[str, np.ndarray]


class Compiler:
    """Calls methods through a program built for each method and each set of argument shapes.

    A method may read and change any tensor in place. `subject` holds the Python values that it may use. As soon as a
    program could differ from its method, the method is named in `uncompiled`, and runs as it is.
    """

    stored = ""

    def __init__(self, subject: object, owner: _Owner) -> None:
        self.subject, self.owner, self.random = subject, owner, owner.random
        self.programs: dict[Any, _Compiled] = {}
        self.bound: dict[Method, _Bound] = {}
        self.notes: list[str] = []
        self.alone: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Holds any other thread still, as the capture of a CUDA graph needs."""

    def __call__(self, function: Method, *arguments: Any) -> Results:
        tensors: list[Tensor] = []
        if tape.taping.get() is not None and not self._is_ready(function, arguments):
            tape.spoil()
            arguments = mapped(arguments, Tensor, Tensor.clone)  # it may keep them
        if type(found := self._find(function, arguments, tensors)) is _Compiled:
            return self._run(found, tensors)
        return function(*arguments) if found is None else found  # type: ignore[return-value]

    def on_arrays(self, function: Method, *arrays: np.ndarray) -> dict[str, np.ndarray]:
        """For a method that is called at every step, with one shape. Making tensors would cost more than its work."""
        if tape.taping.get() is not None:
            self.bound.pop(function, None)  # this call takes its slots
            results = self(function, *(tape.as_tensor(values, self.random.device) for values in arrays))
            return {name: tape.as_array(values) for name, values in results.items()}
        if (bound := self.bound.get(function)) and not bound.change():
            for place, values in zip(bound.inputs, arrays, strict=False):
                place[...] = values
            for kind, count, place in bound.noise:
                place[...] = self.random.next_of(kind, count)
            bound.run()
            return {name: values.copy() for name, values in bound.results.items()}
        self.bound.pop(function, None)
        results = self(function, *(to_device(values, self.random.device) for values in arrays))
        found = next((found for key, found in self.programs.items() if key[0] == function), None)
        if found and isinstance(found.program, Program):
            inputs, outputs = found.program.bind()
            draws = zip(found.trace.draws, inputs[len(arrays) :], strict=True)
            noise = [(kind, place[0].size, place.reshape(len(place), -1)) for (kind, _), place in draws]
            named = dict(zip(found.trace.names, outputs, strict=True))
            self.bound[function] = _Bound(found.program.run, found.guards.change, inputs, noise, named)
        return {name: values.numpy(force=True) for name, values in results.items()}

    def repeat(self, function: Method, fixed: tuple[Any, ...], each: Tensor) -> None:
        """Calls `function(*fixed, one)` for each one. It should give no results."""
        tensors: list[Tensor] = []
        # The kernels read `fixed` where it lies, and each call takes only a part of it.
        found = self._find(function, (*fixed, each[0]), tensors, LARGE * (16 if each.is_cpu else 1))
        if isinstance(found, _Compiled) and isinstance(found.program, Program):
            draws = found.trace.draws
            noise = [[self.random.tensor(*draw) for draw in draws] for _ in range(len(each) * bool(draws))]
            found.program.repeat(tensors[:-1], [each.contiguous(), *map(torch.stack, zip(*noise, strict=True))])
        else:
            for one in each[int(isinstance(found, dict)) :]:
                self(function, *fixed, one)

    def verify(self) -> None:
        """Raises Stale if a method no longer does what its program does, for a cause that the guards cannot see."""
        for key, found in self.programs.items():
            if not found.guards.change():  # or else its program is not used again
                found.outline.verify(found.trace.record, f"{type(self.subject).__name__}.{_name(key)}")

    def _is_ready(self, function: Method, arguments: tuple[Any, ...]) -> bool:
        """Whether a program would take these very tensors."""
        key: list[Any] = [function]
        _flatten(arguments, key, [])
        found = self.programs.get(tuple(key))
        return bool(found and not found.guards.change() and all(x.is_contiguous() for x in found_in(arguments, Tensor)))

    def _run(self, found: _Compiled, tensors: list[Tensor]) -> Results:
        for kind, shape in found.trace.draws:
            tensors.append(tape.drawn(self.random.tensor(kind, shape), self.random, kind))
        results = found.program(tensors)
        if (noted := tape.taping.get()) is not None:
            noted.add(tape.Launch(found.program, [*tensors, *results], found.guards.change))
        return dict(zip(found.trace.names, results, strict=False))

    def _find(
        self, function: Method, arguments: tuple[Any, ...], tensors: list[Tensor], most: int = LARGE
    ) -> _Compiled | Results | None:
        """The program; or the results, if this was the first call."""
        key: list[Any] = [function]
        try:
            _flatten(arguments, key, tensors)
            if found := self.programs.get(signature := tuple(key)):
                if label := found.guards.change():
                    raise Untraceable(f"it reads {label}, which has changed")
                return found
            if _name(key) in self.owner.uncompiled or any(x.numel() > most * len(self.random) for x in tensors):
                return None
            if sum(_name(other) == _name(key) for other in self.programs) >= MOST_PROGRAMS:
                raise Untraceable("its arguments keep changing their shapes or Python values")
        except Untraceable as reason:
            self._give_up(_name(key), str(reason))
            return None
        return self._first_call(signature, function, arguments, tensors)

    def _first_call(self, key: tuple[Any, ...], function: Method, arguments: Any, tensors: list[Tensor]) -> Results:
        """It is eager. If a program can be built, the call is undone, and the program has to come to the same."""
        watch, parts = Watch(self.subject), (self.random, self.owner.metrics)

        def put_back(states: list[Any], values: list[Tensor] | None = None) -> None:
            undo.put_back(values)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

        before = [copied(part.state_dict()) for part in parts]
        with Undo() as undo, watch.running():
            eager = {name: values.detach().clone() for name, values in function(*arguments).items()}
        after, written = [copied(part.state_dict()) for part in parts], [x.clone() for x in undo.written]
        try:
            watch.require_no_change()
            found = self._build(_Trace(function, arguments, tensors, self.random), Guards(watch))
            put_back(before)
            results = self._run(found, tensors)
            if not all(map(agree, (*results.values(), *undo.written), (*eager.values(), *written))):
                raise Untraceable("its program gave other results than an eager call. Please report this")
        except Exception as error:  # this should cost speed, and not the run
            put_back(after, written)
            failed = f"compiling failed with {describe(error)}"
            self._give_up(_name(key), str(error) if isinstance(error, Untraceable) else failed)
            return eager
        self.programs[key] = found
        return results

    def _build(self, trace: _Trace, guards: Guards) -> _Compiled:
        outline, device = Outline(recording := trace.record()), self.random.device
        if not outline.matches(again := Outline(trace.record())):
            raise Untraceable("it does something else at each call, as by reading the time")
        if device.type == "cpu":
            return _Compiled(Program(recording, len(self.random)), trace, outline, guards)
        if outline.reads_the_host(again):
            raise Untraceable("it reads a tensor on the CPU, which a CUDA graph would freeze. Put it on setup.device")
        examples = [torch.zeros(view.shape, dtype=view.dtype, device=device) for view in recording.inputs]
        with self.alone():
            return _Compiled(CudaGraph(trace.call, examples, recording), trace, outline, guards)

    def _give_up(self, name: str, reason: str) -> None:
        self.programs = {key: found for key, found in self.programs.items() if _name(key) != name}
        if name not in self.owner.uncompiled:
            self.owner.uncompiled.append(name)
            subject = f"{type(self.subject).__name__}.{name}"
            if name == "greedy":  # evaluation is a small part of a run
                self.notes.append(f"meta.compile: {subject} is not compiled: {reason}.")
            else:
                warnings.warn(
                    f"meta.compile: {subject} cannot be compiled, so this runs eagerly: {reason}.", stacklevel=1
                )


def _name(key: Sequence[Any]) -> str:
    """Of the innermost method, since an update is handed to the one that logs it."""
    return str([part for part in key if callable(part)][-1].__name__).lstrip("_")


def _flatten(value: Any, key: list[Any], tensors: list[Tensor]) -> None:
    for item in value:
        if isinstance(item, Tensor):
            key += item.shape, item.dtype
            tensors.append(item.contiguous())
        elif isinstance(item, tuple):
            _flatten(item, key, tensors)
        elif isinstance(item, dict):
            _flatten(item.items(), key, tensors)
        elif isinstance(item, int | float | str | MethodType | None):
            key.append(item)
        else:
            raise Untraceable(f"it is given a {type(item).__name__}, and not a method, tensors, tuples or constants")
