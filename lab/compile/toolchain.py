"""The tools that compiling needs, found without importing Inductor, which takes seconds."""

import contextlib
import importlib.util
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch


def cpp_compiler() -> str:
    """The one that Inductor picks: it tries no other. It is also told to use this one, so the two cannot disagree."""
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))


def missing_tool(device: str) -> str | None:
    """What this machine lacks to compile for `device`."""
    if _compiler_version() is None:
        return f"{cpp_compiler()} does not run (CXX can name another), and without it there is no C++ compiler"
    if device != "cpu":
        from torch.utils import cpp_extension

        kit, home = ("ROCm", cpp_extension.ROCM_HOME) if torch.version.hip else ("CUDA", cpp_extension.CUDA_HOME)
        if not (home and Path(home).is_dir()):
            return f"the compiler needs the {kit} toolkit, which was not found ({kit.upper()}_HOME can name its folder)"
        if not importlib.util.find_spec("triton"):
            return "the compiler needs the package triton, which is not installed"
    return None


def target_facts(device: torch.device) -> list[object]:
    """What machine code depends on beside its source. A GPU's program has a part that is built for the host too."""
    facts: list[object] = [
        sorted(torch.cpu.get_capabilities().items()),
        _processor_features(),
        torch.backends.cpu.get_cpu_capability(),
        os.environ.get("TORCHINDUCTOR_CPP_MARCH"),
        (cpp_compiler(), _compiler_version()),
        (sys.platform, platform.libc_ver(), platform.mac_ver()),
        torch.__version__,
    ]
    if device.type == "cuda":
        facts += [torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), torch.version.cuda]
    return facts


def _compiler_version() -> bytes | None:
    try:
        command = [cpp_compiler(), "/help" if sys.platform == "win32" else "--version"]
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError):
        return None


def _processor_features() -> str:
    """Inductor builds with -march=native, which uses more of them than torch lists."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""
