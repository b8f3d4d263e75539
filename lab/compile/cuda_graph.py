"""A function on a GPU, with one launch for all its kernels."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lab.compile.checking import Undo

Function = Callable[[Sequence[Tensor]], list[Tensor]]


class CudaGraph:
    """Making one runs the function, so the caller must restore the state."""

    def __init__(self, program: Function, examples: Sequence[Tensor], constants: object = None) -> None:
        self.function, self.constants = program, constants  # the graph holds only their addresses
        self.inputs, self.graph = [values.clone() for values in examples], torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        try:
            # torch.cuda.graph leaves its stream current if the capture fails to begin or to end. This block does not.
            with torch.cuda.stream(side):
                program(self.inputs)  # kernels load at their first call, which cannot be recorded
                capture = torch.cuda.graph(self.graph, stream=side, capture_error_mode="thread_local")  # meta.overlap
                with _no_garbage(), capture:
                    self.outputs = program(self.inputs)
        finally:
            main.wait_stream(side)

    @classmethod
    def leaving_no_trace(cls, function: Callable[[], object]) -> "CudaGraph":
        """Of a function that works in place. Its first run is undone."""

        def program(_: Sequence[Tensor]) -> list[Tensor]:
            with next(first, nullcontext()):
                function()
            return []

        first = iter([(undo := _UndoRows()).at_once()])
        try:
            return cls(program, [])
        finally:
            undo.put_back()  # in case capturing ran it too

    def run(self) -> None:
        self.graph.replay()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for fixed, values in zip(self.inputs, tensors, strict=True):
            fixed.copy_(values)
        self.graph.replay()
        return [values.clone() for values in self.outputs]


class _UndoRows(Undo):
    """It keeps only the rows of a ring that are written to, and not the whole."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not torch.ops.aten.index_copy_.default:
            return super().__torch_dispatch__(operation, types, args, kwargs)
        self.rows.append((args[0], args[1], args[2].clone(), args[0].index_select(*args[1:3])))
        return operation(*args)

    def put_back(self, values: list[Tensor] | None = None) -> None:
        for ring, *rows in reversed(self.rows):
            ring.index_copy_(*rows)
        super().put_back(values)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            self.put_back()


@contextmanager
def _no_garbage() -> Iterator[None]:
    """Freeing an old graph during a capture breaks that capture, and torch does not collect first."""
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
