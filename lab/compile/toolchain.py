"""Builds the native kernels for this machine's processor, once, and keeps them for later runs."""

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

SOURCES = [Path(__file__).with_name(name) for name in ("kernels.cpp", "vectors.h", "maps.h", "product.h")]
FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC"),
    *("-fopenmp-simd", "-fno-fast-math", "-fno-math-errno", "-ffp-contract=fast", "-fno-strict-aliasing"),
)
ZIG = (sys.executable, "-m", "ziglang")
"""Clang, with the libraries of every system, from a package that the lab depends on."""
ZIG_CXX = (*ZIG, "c++", "-nostdlib++", "-fno-exceptions", "-fno-rtti", "-g0")
Kernels = Any
"""`run` of kernels.cpp. Its attribute `build` has the command that built it, and the compiler's version."""


class NoKernels(Exception):
    """Says what is missing."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep-lab"


def holding_python(run: Any) -> Kernels:
    """The same without letting other threads run meanwhile. For brief work, getting Python back would take longer."""
    return ctypes.cast(run, ctypes.PYFUNCTYPE(run.restype, *run.argtypes))


def chosen_compiler(variable: str, usual: str, bundled: tuple[str, ...]) -> tuple[str, ...]:
    """The command in this environment variable, or else the `usual` one on Linux, or else the `bundled` one.

    The variable holds one program's path, which may have spaces, or several words, of which such a path is quoted.
    """
    # GCC is quicker to build with. But macOS has a stub of that name, and on Windows it misaligns vectors.
    command = os.environ.get(variable, usual if sys.platform == "linux" and shutil.which(usual) else "")
    if shutil.which(command):
        return (command,)
    # shlex would take the backslashes and apostrophes in a path on Windows for its own.
    return tuple(map("".join, re.findall(r"""'([^']*)'|"([^"]*)"|(\S+)""", command))) or bundled


def kernels() -> Kernels:
    """Raises NoKernels. `CXX` names the compiler, and `CXXFLAGS` the processor, if it is not to be this one."""
    this_processor = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    # People export CXXFLAGS for other builds, with flags that would change the maths.
    target = re.findall(r"(?<!\S)-m(?!fpmath|recip|daz|pc\d|llvm|low-precision)\S+", os.environ.get("CXXFLAGS", ""))
    if "ziglang" in (compiler := chosen_compiler("CXX", "g++", ZIG_CXX)):  # it has underscores in processors' names
        target = [re.sub(r"=.*", lambda name: name[0].replace("-", "_"), flag) for flag in target]
    return _built(cache_folder(), compiler, " ".join(target) or this_processor)


@cache
def _built(folder: Path, compiler: tuple[str, ...], target: str) -> Kernels:
    command = [*compiler, *FLAGS, *target.split()]
    try:
        version = subprocess.run([*compiler, "--version"], capture_output=True, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        name = "the package ziglang" if compiler == ZIG_CXX else " ".join(compiler)
        raise NoKernels(f"there is no C++ compiler: {name} does not run (CXX can name another)") from None
    facts = (command, version, _processor(), platform.libc_ver(), [path.read_bytes() for path in SOURCES])
    stem = f"kernels-{_digest(repr(facts).encode())}"
    try:
        if not (path := _kept(folder, stem)):  # only building writes, so a full cache may be read-only
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / f"{stem}.lock"):  # all of a cluster's workers want it at the same time
                path = _kept(folder, stem) or _build(command, folder / stem)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise NoKernels(f"the kernels cannot be kept in {folder} (XDG_CACHE_HOME can move it): {error}") from None
    library.run.restype, library.run.argtypes = ctypes.c_int64, (ctypes.c_void_p, *[ctypes.c_int64] * 3)
    release = version.decode(errors="replace").partition("\n")[0]
    library.run.build = f"{' '.join(command)} ({release})"  # type: ignore[attr-defined]
    return library.run


def _kept(folder: Path, stem: str) -> Path | None:
    """The name ends in a checksum, since damaged machine code could give wrong numbers."""
    return next((path for path in folder.glob(f"{stem}-*.so") if path.stem.endswith(_digest(path.read_bytes()))), None)


def _build(command: list[str], stem: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=stem.parent) as scratch:  # compilers leave files beside what they build
        partial = Path(scratch, "kernels.so")
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(stem.parent / "zig"))
        built = subprocess.run([*command, SOURCES[0], "-o", partial], capture_output=True, env=os.environ | caches)
        if built.returncode:
            said = built.stderr.decode(errors="replace")
            reason = next((line for line in said.splitlines() if "error" in line), said[-200:])
            raise NoKernels(f"{command[0]} could not build the kernels, which need GCC 9 or Clang 10: {reason}")
        return partial.replace(f"{stem}-{_digest(partial.read_bytes())}.so")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _processor() -> str:
    """Machines may share the folder."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return platform.node()
