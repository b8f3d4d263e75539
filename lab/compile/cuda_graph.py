"""A function on a GPU, with one launch for all its kernels."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Function = Callable[[Sequence[Tensor]], list[Tensor]]


class CudaGraph:
    """Making one runs the function, so the caller must restore the state."""

    def __init__(self, program: Function, examples: Sequence[Tensor], constants: object = None) -> None:
        self.constants = constants  # the graph holds only their addresses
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

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for fixed, values in zip(self.inputs, tensors, strict=True):
            fixed.copy_(values)
        self.graph.replay()
        return [values.clone() for values in self.outputs]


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
