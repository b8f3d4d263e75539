"""Turns acting, or a whole update (forward, backward and optimiser step), into one compiled program."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from lab.compile.frozen import Value, Watch
from lab.errors import Untraceable, describe
from lab.ops.streams import Streams
from lab.state import Stateful

Results = dict[str, Tensor]
Program = Callable[[list[Tensor]], Results]
MOST_PROGRAMS = 12


class Compiler:
    """Calls methods through a program built for each method and each set of argument shapes.

    A method may read and change any tensor of `owner` in place, and draw from `random`. `subject` holds the Python
    values that it may use. As soon as a program could differ from its method, everything runs eagerly.
    """

    def __init__(self, owner: Stateful, subject: object, random: Streams, clocks: tuple[str, ...]) -> None:
        self.owner, self.subject, self.random = owner, subject, random
        self.clocks = clocks
        """The attributes of `subject` that are known to change."""
        self.programs: dict[Any, tuple[Program, list[Value]]] = {}
        self.failure: str | None = None
        """Why it runs eagerly after all, if it does."""

    def __call__(self, function: Callable[..., Results], *arguments: Any) -> Results:
        if self.failure:
            return function(*arguments)
        key: list[Any] = [function]
        tensors: list[Tensor] = []
        try:
            _flatten(arguments, key, tensors)
            if (signature := tuple(key)) not in self.programs:
                return self._first_call(signature, function, arguments, tensors)
            program, guards = self.programs[signature]
            for guard in guards:
                if guard.has_changed():
                    raise Untraceable(f"it reads {guard.label}, which has changed")
        except Untraceable as reason:
            self._give_up(str(reason))
            return function(*arguments)
        return program(tensors)

    def _first_call(
        self, key: tuple[Any, ...], function: Callable[..., Results], arguments: Any, tensors: list[Tensor]
    ) -> Results:
        """Python's side cannot be put back, so the first call is real. It is undone if it left that side alone."""
        if len(self.programs) >= MOST_PROGRAMS:
            raise Untraceable("its arguments keep changing their shapes or Python values")
        watch, streams = Watch(self.subject), copy.deepcopy(self.random.state_dict())
        state = [values.detach() for values in (*self.owner.tensors(), *watch.tensors, *tensors)]
        before = [values.clone() for values in state]
        with watch.running():
            results = function(*arguments)
        read = [name for name in self.clocks if name in watch.names] if watch.ran_users_code else []
        if reason := watch.change() or (read and f"it reads self.{read[0]}, which changes"):
            self._give_up(reason)
            return results
        try:
            with _undoing(state, before), warnings.catch_warnings(action="ignore"):  # torch's own deprecations
                program = self._build(lambda values: function(*_rebuild(arguments, iter(values))), tensors, watch)
        except Untraceable:
            raise
        except Exception as error:  # a broken toolchain should cost speed, and not the run
            raise Untraceable(f"compiling failed with {describe(error)}") from None
        finally:
            self.random.stand_in = None
            self.random.load_state_dict(streams)
        self.programs[key] = program, watch.guards()
        return program(tensors)

    def _give_up(self, reason: str) -> None:
        self.failure = reason
        subject = type(self.subject).__name__
        warnings.warn(f"meta.compile: {subject} cannot be compiled, so this runs eagerly: {reason}.", stacklevel=1)

    def _build(self, function: Program, examples: list[Tensor], watch: Watch) -> Program:
        from lab.compile.machine_code import machine_code
        from lab.compile.tracing import lift_constants, trace

        random, examples = self.random, [values.clone() for values in examples]
        draws: list[tuple[str, tuple[int, ...]]] = []
        noise: list[Tensor] = []

        def note_draw(kind: str, shape: tuple[int, ...]) -> Tensor:
            draws.append((kind, shape))
            noise.append(torch.zeros(len(random.generators), *shape, device=random.device))
            return noise[-1]

        def with_noise_given(*values: Tensor) -> list[Tensor]:
            given = iter(values[len(examples) :])
            random.stand_in = lambda *_: next(given)
            return [result.detach().clone() for result in function(list(values[: len(examples)])).values()]

        random.stand_in = note_draw
        names = list(function(examples))
        graph, found = lift_constants(trace(with_noise_given, [*examples, *noise]))
        if watch.ran_users_code:
            again, found_again = lift_constants(trace(with_noise_given, [*examples, *noise]))
            if again.code != graph.code or not all(map(_same, found, found_again)):
                raise Untraceable("it does something else at each call, as by reading the time")
        run = machine_code(graph, [*examples, *noise], found)

        def program(tensors: list[Tensor]) -> Results:
            return dict(zip(names, run(tensors + [random.tensor(kind, shape) for kind, shape in draws]), strict=True))

        return program


@contextmanager
def _undoing(state: list[Tensor], before: list[Tensor]) -> Iterator[None]:
    """Building a program really runs its function."""
    try:
        yield
    finally:
        for values, kept in zip(state, before, strict=True):
            if 0 not in values.stride():  # an expanded one cannot have been written to
                values.copy_(kept)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second)


def _flatten(value: tuple[Any, ...], key: list[Any], tensors: list[Tensor]) -> None:
    for item in value:
        if isinstance(item, Tensor):
            key.append(item.shape)
            tensors.append(item.contiguous())
        elif isinstance(item, tuple):
            _flatten(item, key, tensors)
        elif isinstance(item, int | float | str | MethodType | None):
            key.append(item)
        else:
            raise Untraceable(f"it is given a {type(item).__name__}, and not a method, tensors, tuples or constants")


def _rebuild(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value` with each tensor replaced by the next of `tensors`."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)([_rebuild(item, tensors) for item in value])
    return next(tensors) if isinstance(value, Tensor) else value
