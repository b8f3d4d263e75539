"""What this process may really use: the limits of a container, a SLURM job or a systemd unit count too."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

_CGROUP, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.floor(quota[0] / quota[1]))
    return max(1, cores)


def usable_memory() -> int:
    """In bytes. The total and not what is free, so that a spec is planned the same way every time."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [limit for folder in _cgroups("memory") for limit in _numbers(folder, *names)]
    return int(min([psutil.virtual_memory().total, *limits]))


def address_space() -> int:
    """The bytes that this process has reserved, less those that it has freed and glibc keeps for the next request."""
    kept = 0
    if sys.platform == "linux" and (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
        kept = mallinfo().sizes[8]  # fordblks
    return int(psutil.Process().memory_info().vms - kept)


def reservable(most: float) -> float:
    """How many bytes more, up to `most`, the system would let it reserve, under `ulimit -v` for one."""
    low, high = 0.0, min(most, sys.maxsize // 2)
    size = high
    while high - low > high // 100:
        try:
            np.empty(int(size), np.uint8)
            low = size
        except MemoryError:
            high = size
        size = (low + high) / 2
    return low


@contextlib.contextmanager
def allowing(more: float) -> Iterator[None]:
    """On Linux, an allocation fails once it would take this process more than `more` bytes further."""
    if more == math.inf:
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_AS)
    limit = process.memory_info().vms + int(more)
    process.rlimit(psutil.RLIMIT_AS, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, (soft, hard))


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's own cgroup and all above it, in both versions' layouts. Any of them may set a limit."""
    yield from (_CGROUP, _CGROUP / controller)
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUP / (controllers and controller) / part for part in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    found = []
    for name in names:
        with contextlib.suppress(OSError):
            found += [int(word) for word in (folder / name).read_text().split() if word.isdigit()]
    return found
