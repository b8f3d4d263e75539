"""Compiles a traced graph ahead of time, and keeps the result for later runs.

An ahead-of-time program is called straight from C++. `torch.compile` would put several layers of Python around each
call, which cost as much as a small net's whole update.
"""

import contextlib
import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, fx

from lab.compile.toolchain import cpp_compiler, target_facts

Program = Callable[[list[Tensor]], list[Tensor]]
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,
    "size_asserts": False,
    # These halve the first compilation. The wrapper only calls kernels, so optimising it gains nothing.
    "cpp.vec_isa_ok": True,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep-lab"


def machine_code(graph: fx.GraphModule, examples: Sequence[Tensor], state: list[Tensor]) -> Program:
    """A program that takes tensors like `examples`, and works on `state` in place."""
    inputs, on_gpu = [*examples, *state], examples[0].is_cuda
    package = cache_folder() / f"{_fingerprint(graph, inputs)}.pt2"
    package.parent.mkdir(parents=True, exist_ok=True)
    index, run = examples[0].get_device() if on_gpu else -1, None
    with FileLock(package.with_suffix(".lock")):  # a trial's groups all want the same program at the same time
        with contextlib.suppress(Exception):  # missing or damaged: either way it is built
            run = _load(package, index)
        if run is None:
            _compile(graph, inputs, package)
            run = _load(package, index)

    def program(tensors: list[Tensor]) -> list[Tensor]:
        return run(tensors + state)

    return CudaGraph(program, examples) if on_gpu else program


def _load(package: Path, device_index: int) -> Program:
    with zipfile.ZipFile(package) as archive:  # damaged machine code could crash the process, or give wrong numbers
        if damaged := archive.testzip():
            raise ValueError(f"{package}: {damaged} fails its checksum")
    return torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, device_index).run


def _compile(graph: fx.GraphModule, inputs: list[Tensor], package: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    partial = package.with_suffix(".partial.pt2")
    options = _OPTIONS | {"cpp.cxx": (cpp_compiler(),)}
    logging.getLogger("torch").setLevel(logging.ERROR)
    with torch.no_grad():
        exported = torch.export.export(graph, tuple(values.clone() for values in inputs))
        aoti_compile_and_package(exported, package_path=str(partial), inductor_configs=options)
    partial.replace(package)


def _fingerprint(graph: fx.GraphModule, inputs: list[Tensor]) -> str:
    """Covers all that the machine code depends on."""
    layouts = [(values.shape, values.stride(), values.dtype, values.device.type) for values in inputs]
    facts = (graph.code, layouts, target_facts(inputs[0].device), torch.get_num_threads(), _OPTIONS)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class CudaGraph:
    """Replays all of a program's kernels with one launch. Making one runs it, so the caller must restore the state."""

    def __init__(self, program: Program, examples: Sequence[Tensor]) -> None:
        self.program = program  # the graph holds only the addresses of its kernels and constants
        self.inputs, self.graph = [values.clone() for values in examples], torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        try:
            # torch.cuda.graph leaves its stream current if the capture fails to begin or to end. This block does not.
            with torch.cuda.stream(side):
                program(self.inputs)  # kernels load at their first call, which cannot be recorded
                with torch.cuda.graph(self.graph, stream=side):
                    self.outputs = program(self.inputs)
        finally:
            main.wait_stream(side)

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        for fixed, values in zip(self.inputs, tensors, strict=True):
            fixed.copy_(values)
        self.graph.replay()
        return [values.clone() for values in self.outputs]
