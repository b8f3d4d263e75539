"""Turns acting, or a whole update (forward, backward and optimiser step), into one compiled program."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lab.algorithm.metrics import Metrics
from lab.algorithm.toolchain import missing_tool
from lab.errors import describe
from lab.ops.streams import Streams
from lab.state import Stateful

if TYPE_CHECKING:
    from lab.algorithm.base import Algorithm

Program = Callable[[list[Tensor]], Metrics]


def compile_obstacle(algorithm: "Algorithm", distributed: bool, device: str) -> str | None:
    """Why its updates cannot be compiled, if they cannot."""
    if not vars(type(algorithm)).get("traceable"):
        return f"{type(algorithm).__name__} is not marked as traceable"
    if distributed:
        return "workers of one model change its weights in the middle of each other's updates"
    if not all(net.stack.batched for net in algorithm.setup.nets.built):
        return "a layer of the net, such as a convolution, runs once for each session"
    return missing_tool(device)


class Compiler:
    """Calls functions through a program built for each function and each set of argument shapes.

    A function may read and change any tensor of `owner` in place, and draw from `random`. Python-side state is frozen.
    """

    def __init__(self, owner: Stateful, random: Streams) -> None:
        self.owner, self.random = owner, random
        self.programs: dict[Any, Program] = {}
        self.failure: str | None = None
        """Why a function runs eagerly after all, if one does."""

    def __call__(self, function: Callable[..., Metrics], *arguments: Any) -> Metrics:
        key: list[Any] = [function.__name__]
        tensors: list[Tensor] = []
        _flatten(arguments, key, tensors)
        if (signature := tuple(key)) not in self.programs:

            def eager(values: list[Tensor]) -> Metrics:
                return function(*_rebuild(arguments, iter(values)))

            try:
                self.programs[signature] = self._build(eager, tensors)
            except Exception as error:  # a broken toolchain should cost speed, and not the run
                self.failure = describe(error)
                warnings.warn(f"meta.compile: compiling failed, so this runs eagerly: {self.failure}", stacklevel=1)
                self.programs[signature] = eager
        return self.programs[signature](tensors)

    def _build(self, function: Program, examples: list[Tensor]) -> Program:
        from lab.algorithm.machine_code import machine_code
        from lab.algorithm.tracing import lift_constants, trace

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

        with self._rehearsal(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own deprecations are nothing that a user can act on
            random.stand_in = note_draw
            names = list(function(examples))
            graph, found = lift_constants(trace(with_noise_given, [*examples, *noise]))
            run = machine_code(graph, [*examples, *noise], found)

        def program(tensors: list[Tensor]) -> Metrics:
            tensors += [random.tensor(kind, shape) for kind, shape in draws]
            return dict(zip(names, run(tensors), strict=True))

        return program

    @contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Building a program really runs its function, so this puts back all that it changed."""
        state = list(self.owner.tensors())
        before = [values.clone() for values in state]
        try:
            yield
        finally:
            self.random.stand_in = None
            for values, kept in zip(state, before, strict=True):
                values.copy_(kept)


def _flatten(value: tuple[Any, ...], key: list[Any], tensors: list[Tensor]) -> None:
    for item in value:
        if isinstance(item, Tensor):
            key.append(item.shape)
            tensors.append(item.contiguous())
        elif isinstance(item, tuple):
            _flatten(item, key, tensors)
        else:
            key.append(item)


def _rebuild(value: Any, tensors: Iterator[Tensor]) -> Any:
    """`value` with each tensor replaced by the next of `tensors`."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)([_rebuild(item, tensors) for item in value])
    return next(tensors) if isinstance(value, Tensor) else value
