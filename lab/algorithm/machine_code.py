"""Compiles a traced graph ahead of time, and keeps the result for later runs.

An ahead-of-time program is called straight from C++. `torch.compile` would put several layers of Python around each
call, which cost as much as a small net's whole update.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, fx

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
    with FileLock(package.with_suffix(".lock")):  # a trial's groups all want the same program at the same time
        if not package.exists():
            _compile(graph, inputs, package)
    index = examples[0].get_device() if on_gpu else -1
    run = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, index).run

    def program(tensors: list[Tensor]) -> list[Tensor]:
        return run(tensors + state)

    return _as_cuda_graph(program, examples) if on_gpu else program


def _compile(graph: fx.GraphModule, inputs: list[Tensor], package: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    partial = package.with_suffix(".partial.pt2")
    logging.getLogger("torch").setLevel(logging.ERROR)
    with torch.no_grad():
        exported = torch.export.export(graph, tuple(values.clone() for values in inputs))
        aoti_compile_and_package(exported, package_path=str(partial), inductor_configs=dict(_OPTIONS))
    partial.replace(package)


def _fingerprint(graph: fx.GraphModule, inputs: list[Tensor]) -> str:
    """Covers all that the machine code depends on."""
    layouts = [(values.shape, values.stride(), values.dtype, values.device.type) for values in inputs]
    hardware = torch.cuda.get_device_name() if inputs[0].is_cuda else sorted(torch.cpu.get_capabilities().items())
    facts = (graph.code, layouts, hardware, torch.get_num_threads(), torch.__version__, _OPTIONS)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _as_cuda_graph(program: Program, examples: Sequence[Tensor]) -> Program:
    """Replays all of the program's kernels with one launch. This runs it, so the caller must restore the state."""
    inputs, graph, stream = [values.clone() for values in examples], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        program(inputs)  # kernels load at their first call, which cannot be recorded
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        outputs = program(inputs)

    def replay(tensors: list[Tensor]) -> list[Tensor]:
        for fixed, values in zip(inputs, tensors, strict=True):
            fixed.copy_(values)
        graph.replay()
        return [values.clone() for values in outputs]

    return replay
