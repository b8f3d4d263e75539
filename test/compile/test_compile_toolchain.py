"""What compiling needs of the machine. CUDA is stood in for, under torch's own `graph` context."""

import contextlib
import gc
import shutil
import weakref
from unittest import mock

import pytest
import torch

from lab.compile import toolchain
from lab.compile.machine_code import CudaGraph, _fingerprint


def program_file(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_the_compiler_is_the_one_that_inductor_picks():
    from torch._inductor.cpp_builder import get_cpp_compiler

    assert toolchain.cpp_compiler() == get_cpp_compiler()
    assert toolchain.missing_tool("cpu") is None


def test_another_compiler_or_a_broken_one_does_not_count(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    program_file(tmp_path / ({"g++", "clang++"} - {toolchain.cpp_compiler()}).pop(), "exit 0")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no C++ compiler" in toolchain.missing_tool("cpu")
    monkeypatch.setenv("CXX", program_file(tmp_path / "broken", "exit 1"))
    assert shutil.which("broken") and "broken does not run" in toolchain.missing_tool("cpu")


def test_a_gpu_needs_the_cuda_toolkit(monkeypatch, tmp_path):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    assert "compiler needs the CUDA toolkit" in toolchain.missing_tool("cuda")
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    assert "toolkit" not in (toolchain.missing_tool("cuda") or "")


def test_the_key_covers_the_processor_the_compiler_and_the_c_library(monkeypatch, tmp_path):
    def key():
        return _fingerprint(torch.fx.symbolic_trace(lambda x: x + 1), [torch.zeros(2)])

    monkeypatch.setenv("CXX", program_file(tmp_path / "cxx", "echo 12"))
    keys = [key(), key()]
    program_file(tmp_path / "cxx", "echo 13")
    keys.append(key())
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.0"))
    keys.append(key())
    monkeypatch.setattr(toolchain, "_processor_features", lambda: "flags: fpu")
    keys.append(key())
    assert keys[0] == keys[1] and len(set(keys)) == 4


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in with a current stream, which is put back as `torch.cuda.stream` does it: only by `__exit__`."""
    fake = mock.Mock()
    fake.current = fake.main

    class Switch(contextlib.AbstractContextManager):
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, fake.current = fake.current, self.stream

        def __exit__(self, *_):
            fake.current = self.before

    for name in ("CUDAGraph", "Stream", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    monkeypatch.setattr(torch.cuda, "stream", Switch)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: fake.current)
    monkeypatch.setattr(torch._C, "_host_emptyCache", fake.empty_cache, raising=False)
    return fake


def test_a_replay_keeps_its_program_alive(cuda):
    def program(tensors):
        return [tensors[0]]

    replay, alive = CudaGraph(program, [torch.zeros(2)]), weakref.ref(program)
    del program
    gc.collect()
    assert alive() and cuda.current is cuda.main
    assert replay([torch.ones(2)])[0].tolist() == [1, 1]


@pytest.mark.parametrize("step", ["capture_begin", "capture_end"])
def test_a_failed_capture_leaves_the_stream_as_it_was(cuda, step):
    getattr(cuda.CUDAGraph(), step).side_effect = RuntimeError("not permitted while capturing")
    with pytest.raises(RuntimeError, match="while capturing"):
        CudaGraph(lambda tensors: tensors, [torch.zeros(2)])
    assert cuda.current is cuda.main
