"""What compiling needs of the machine. CUDA is stood in for, under torch's own `graph` context."""

import contextlib
import gc
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from lab.compile import toolchain
from lab.compile.cuda_graph import CudaGraph


def program_file(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.posix
def test_a_broken_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CXX", program_file(tmp_path / "old", '[ "$1" = --version ] || { echo "error: no" >&2; exit 1; }')
    )
    with pytest.raises(toolchain.NoKernels, match=r"old could not build the kernels.*error: no"):
        toolchain.kernels()


@pytest.mark.posix
def test_a_compiler_may_have_spaces_in_its_path(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CXX", program_file(tmp_path / "my cxx", '[ "$1" = --version ] || { echo "error: no" >&2; exit 1; }')
    )
    with pytest.raises(toolchain.NoKernels, match="my cxx could not build the kernels"):
        toolchain.kernels()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("ccache  g++", ("ccache", "g++")),
        (r"C:\O'Brien\python.exe script.py", (r"C:\O'Brien\python.exe", "script.py")),
        (r'"C:\Program Files\clang++.exe" -m64', (r"C:\Program Files\clang++.exe", "-m64")),
        ("ccache '/my tools/g++'", ("ccache", "/my tools/g++")),
        ("", ("bundled",)),
    ],
)
def test_a_compiler_may_be_several_words(monkeypatch, value, words):
    monkeypatch.setenv("CXX", value)
    assert toolchain.chosen_compiler("CXX", "g++", ("bundled",)) == words


@pytest.mark.posix
def test_kernels_are_kept_for_one_processor_and_built_again_if_damaged(tmp_path, monkeypatch):
    toolchain.kernels()
    sound, builds = sorted(toolchain.cache_folder().glob("*.so"))[0], tmp_path / "builds"
    copying = f'[ "$1" = --version ] && exit; echo >> {builds}; for last; do :; done; cp {sound} "$last"'
    monkeypatch.setenv("CXX", program_file(tmp_path / "cxx", copying))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("ctypes.CDLL", mock.Mock())

    def count():
        toolchain._built.cache_clear()
        toolchain.kernels()
        return len(builds.read_text("utf-8"))

    assert [count(), count()] == [1, 1]
    (kept,) = toolchain.cache_folder().glob("*.so")
    kept.write_bytes(kept.read_bytes()[:-1] + b"?")
    assert [count(), count()] == [2, 2]
    monkeypatch.setattr(toolchain, "_processor", lambda: "flags: fpu")
    assert count() == 3


@pytest.mark.posix
def test_a_read_only_cache_that_holds_the_kernels_is_used(tmp_path):
    # Root writes to any folder, unless it gives up the capability to.
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    if unprivileged and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to be kept from writing")
    toolchain.kernels()
    folder = shutil.copytree(
        toolchain.cache_folder(), tmp_path / "lockstep-lab", ignore=shutil.ignore_patterns("*.lock")
    )
    folder.chmod(0o555)
    script = (
        "import os; from lab.compile.toolchain import *; print(os.access(cache_folder(), os.W_OK), kernels().__name__)"
    )
    result = subprocess.run(
        [*unprivileged, sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["False", "run"], result.stderr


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


def test_a_replay_keeps_its_constants_alive(cuda):
    constant = torch.ones(2)
    replay, alive = CudaGraph(lambda tensors: tensors, [torch.zeros(2)], constant), weakref.ref(constant)
    del constant
    gc.collect()
    assert alive() is not None and cuda.current is cuda.main
    assert replay([torch.ones(2)])[0].tolist() == [1, 1]


@pytest.mark.parametrize("step", ["capture_begin", "capture_end"])
def test_a_failed_capture_leaves_the_stream_as_it_was(cuda, step):
    getattr(cuda.CUDAGraph(), step).side_effect = RuntimeError("not permitted while capturing")
    with pytest.raises(RuntimeError, match="while capturing"):
        CudaGraph(lambda tensors: tensors, [torch.zeros(2)])
    assert cuda.current is cuda.main


def test_flags_that_were_exported_for_other_builds_leave_the_maths_alone(monkeypatch):
    monkeypatch.setattr(toolchain, "_built", lambda folder, compiler, target: target)
    monkeypatch.setenv("CXXFLAGS", "-O3 -ffast-math -march=x86-64-v3 -mrecip -mno-avx512f -funsafe-math-optimizations")
    assert toolchain.kernels() == "-march=x86-64-v3 -mno-avx512f"
    monkeypatch.setenv("CXXFLAGS", "-O3 -ffast-math")
    assert toolchain.kernels().endswith("=native")


def test_ziglang_gets_its_own_spelling_of_a_processor(monkeypatch):
    monkeypatch.setattr(toolchain, "_built", lambda folder, compiler, target: target)
    monkeypatch.setenv("CXX", "python -m ziglang c++")
    monkeypatch.setenv("CXXFLAGS", "-march=x86-64-v3 -mno-avx512f")
    assert toolchain.kernels() == "-march=x86_64_v3 -mno-avx512f"
