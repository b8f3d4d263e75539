"""A function on a GPU, with one launch for all its kernels."""

from collections.abc import Callable, Sequence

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
                with torch.cuda.graph(self.graph, stream=side, capture_error_mode="thread_local"):  # for meta.overlap
                    self.outputs = program(self.inputs)
        finally:
            main.wait_stream(side)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        for fixed, values in zip(self.inputs, tensors, strict=True):
            fixed.copy_(values)
        self.graph.replay()
        return [values.clone() for values in self.outputs]
