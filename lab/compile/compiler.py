"""Turns acting, or a whole update (forward, backward and optimiser step), into one compiled program."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lab.compile.cuda_graph import CudaGraph
from lab.compile.frozen import Value, Watch
from lab.compile.program import Program
from lab.compile.recording import Recorder, Recording, mapped
from lab.core.errors import Untraceable, describe
from lab.core.state import Stateful
from lab.ops.streams import Streams, to_device

Results = dict[str, Tensor]
Method = Callable[..., Results]
MOST_PROGRAMS = 12
LARGE = 2**21
"""With an argument of more elements than this for a row, the calls cost nothing beside the work."""


class Subject(Protocol):
    random: Streams
    uncompiled: list[str]

    @property
    def metrics(self) -> Stateful: ...


class Compiled(NamedTuple):
    program: Program | CudaGraph
    names: list[str]
    draws: list[tuple[str, tuple[int, ...]]]
    guards: list[Value]


class Bound(NamedTuple):
    """A program with arrays that stay in its slots."""

    program: Program
    inputs: list[np.ndarray]
    noise: list[tuple[str, int, np.ndarray]]
    results: list[np.ndarray]
    guards: list[Value]


class Compiler:
    """Calls methods through a program built for each method and each set of argument shapes.

    A method may read and change any tensor of `owner` in place. `subject` holds the Python values that it may use. As
    soon as a program could differ from its method, the method is named in `uncompiled`, and runs as it is.
    """

    def __init__(self, owner: Stateful, subject: Subject, clocks: tuple[str, ...]) -> None:
        self.owner, self.subject, self.random = owner, subject, subject.random
        self.clocks = clocks
        """The attributes of `subject` that are known to change."""
        self.programs: dict[Any, Compiled] = {}
        self.bound: dict[Method, Bound] = {}

    def __call__(self, function: Method, *arguments: Any) -> Results:
        tensors: list[Tensor] = []
        if type(found := self._find(function, arguments, tensors)) is not Compiled:
            return function(*arguments) if found is None else found  # type: ignore[return-value]
        for kind, shape in found.draws:
            tensors.append(self.random.tensor(kind, shape))
        return dict(zip(found.names, found.program(tensors), strict=False))

    def on_arrays(self, function: Method, *arrays: np.ndarray) -> list[np.ndarray]:
        """For a method that is called at every step, with one shape. Making tensors would cost more than its work."""
        if (bound := self.bound.get(function)) and not (bound.guards and any(map(Value.has_changed, bound.guards))):
            for place, values in zip(bound.inputs, arrays, strict=False):
                place[...] = values
            for kind, count, place in bound.noise:
                place[...] = self.random.next_of(kind, count)
            bound.program.run()
            return [values.copy() for values in bound.results]
        self.bound.pop(function, None)
        results = self(function, *(to_device(values, self.random.device) for values in arrays)).values()
        found = next((found for key, found in self.programs.items() if key[0] == function), None)
        if found and isinstance(found.program, Program):
            inputs, outputs = found.program.bind()
            draws = zip(found.draws, inputs[len(arrays) :], strict=True)
            noise = [(kind, place[0].size, place.reshape(len(place), -1)) for (kind, _), place in draws]
            self.bound[function] = Bound(found.program, inputs, noise, outputs, found.guards)
        return [values.numpy(force=True) for values in results]

    def repeat(self, function: Method, fixed: tuple[Any, ...], each: Tensor) -> None:
        """Calls `function(*fixed, one)` for each one. It should give no results."""
        tensors: list[Tensor] = []
        found = self._find(function, (*fixed, each[0]), tensors)
        if isinstance(found, Compiled) and isinstance(found.program, Program):
            noise = [[self.random.tensor(*draw) for draw in found.draws] for _ in range(len(each) * bool(found.draws))]
            found.program.repeat(tensors[:-1], [each.contiguous(), *map(torch.stack, zip(*noise, strict=True))])
        else:
            for one in each[int(isinstance(found, dict)) :]:
                self(function, *fixed, one)

    def _find(self, function: Method, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Compiled | Results | None:
        """The program; or the results, if finding out that there is none took a real call."""
        key: list[Any] = [function]
        try:
            _flatten(arguments, key, tensors)
            if found := self.programs.get(signature := tuple(key)):
                for guard in found.guards:
                    if guard.has_changed():
                        raise Untraceable(f"it reads {guard.label}, which has changed")
                return found
            if _name(key) in self.subject.uncompiled or any(
                values.numel() > LARGE * len(self.random) for values in tensors
            ):
                return None
            return self._first_call(signature, function, arguments, tensors)
        except Untraceable as reason:
            self._give_up(_name(key), str(reason))
            return None

    def _first_call(
        self, key: tuple[Any, ...], function: Method, arguments: Any, tensors: list[Tensor]
    ) -> Compiled | Results:
        """Python's side cannot be put back, so the first call is real. It is undone if it left that side alone."""
        if sum(_name(other) == _name(key) for other in self.programs) >= MOST_PROGRAMS:
            raise Untraceable("its arguments keep changing their shapes or Python values")
        watch, parts = Watch(self.subject), (self.random, self.subject.metrics)
        saved = copy.deepcopy([part.state_dict() for part in parts])
        state = [values.detach() for values in (*self.owner.tensors(), *watch.tensors, *tensors)]
        before = [values.clone() for values in state]
        with watch.running():
            results = function(*arguments)
        read = [name for name in self.clocks if name in watch.names] if watch.ran_users_code else []
        if reason := watch.change() or (read and f"it reads self.{read[0]}, which changes"):
            self._give_up(_name(key), reason)
            return results
        del results
        try:
            with _undoing(state, before):
                self.programs[key] = self._build(function, arguments, tensors, watch)
        except Untraceable:
            raise
        except Exception as error:  # this should cost speed, and not the run
            raise Untraceable(f"compiling failed with {describe(error)}") from None
        finally:
            self.random.stand_in = None
            for part, kept in zip(parts, saved, strict=True):
                part.load_state_dict(kept)
        self.programs[key].guards.extend(watch.guards())
        return self.programs[key]

    def _give_up(self, name: str, reason: str) -> None:
        self.programs = {key: found for key, found in self.programs.items() if _name(key) != name}
        if name not in self.subject.uncompiled:
            self.subject.uncompiled.append(name)
            subject = f"{type(self.subject).__name__}.{name}"
            warnings.warn(f"meta.compile: {subject} cannot be compiled, so this runs eagerly: {reason}.", stacklevel=1)

    def _build(self, function: Method, arguments: Any, tensors: list[Tensor], watch: Watch) -> Compiled:
        random = self.random
        names: list[str] = []
        draws: list[tuple[str, tuple[int, ...]]] = []

        def call(values: Sequence[Tensor]) -> list[Tensor]:
            given = iter(values)
            results = function(*mapped(arguments, Tensor, lambda _: next(given)))
            names[:] = results
            return [result.detach() for result in results.values()]

        def record() -> Recording:
            def draw(kind: str, shape: tuple[int, ...]) -> Tensor:
                draws.append((kind, shape))
                return recorder.given(torch.full((len(random), *shape), 0.5, device=random.device))

            recorder, random.stand_in, draws[:] = Recorder(), draw, []
            examples = [recorder.given(values.detach().clone()) for values in tensors]
            return recorder.run(lambda: call(examples))

        def with_noise_given(values: Sequence[Tensor]) -> list[Tensor]:
            noise = iter(values[len(tensors) :])
            random.stand_in = lambda *_: next(noise)
            return call(values)

        recording = record()
        if watch.ran_users_code and record().outline() != recording.outline():
            raise Untraceable("it does something else at each call, as by reading the time")
        if random.device.type == "cpu":
            return Compiled(Program(recording, len(random)), names, draws, [])
        noise = [torch.zeros(len(random), *shape, device=random.device) for _, shape in draws]
        return Compiled(CudaGraph(with_noise_given, [*tensors, *noise], recording), names, draws, [])


def _name(key: Sequence[Any]) -> str:
    """Of the innermost method, since an update is handed to the one that logs it."""
    return str([part for part in key if callable(part)][-1].__name__).lstrip("_")


@contextmanager
def _undoing(state: list[Tensor], before: list[Tensor]) -> Iterator[None]:
    """Building a program really runs its function."""
    try:
        yield
    finally:
        for values, kept in zip(state, before, strict=True):
            if 0 not in values.stride():  # an expanded one cannot have been written to
                values.copy_(kept)


def _flatten(value: tuple[Any, ...], key: list[Any], tensors: list[Tensor]) -> None:
    for item in value:
        if isinstance(item, Tensor):
            key += item.shape, item.dtype
            tensors.append(item.contiguous())
        elif isinstance(item, tuple):
            _flatten(item, key, tensors)
        elif isinstance(item, int | float | str | MethodType | None):
            key.append(item)
        else:
            raise Untraceable(f"it is given a {type(item).__name__}, and not a method, tensors, tuples or constants")
