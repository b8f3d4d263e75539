"""Starting child processes that know the user's components, and that never outlive their parent."""

import contextlib
import ctypes
import importlib
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil
import torch
import torch.multiprocessing

from lab import registry
from lab.spec.imports import run_imports

_PR_SET_PDEATHSIG = 1


def process_context() -> Any:
    """Forking starts a worker in milliseconds, but is safe only on Linux and without CUDA."""
    return torch.multiprocessing.get_context(
        "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    )


def exit_with_parent(parent: int) -> None:
    """Ends this process soon after `parent` ends, even by SIGKILL."""
    if sys.platform == "linux":  # unlike the thread below, this works while an env is stuck holding the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent and psutil.pid_exists(parent):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def keep_freed_memory() -> None:
    """By default glibc hands large blocks back to the system, so each update pays to fault its tensors in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)  # the most that it allows
        libc.mallopt(trim_threshold, 256 * 2**20)


class ShippedComponents:
    """What a fresh process needs to know the user's components: the spec's imports, and classes from a notebook.

    A forked process has them all already, so they are packed only if this object is pickled.
    """

    def __init__(self, imports: Sequence[str], modules: Sequence[str] = (), packed: Sequence[bytes] = ()) -> None:
        self.imports, self.modules, self.packed = list(imports), modules, packed

    def __reduce__(self) -> tuple[Any, ...]:
        components = [entry for entry in registry.user_components() if not _is_importable(entry[0])]
        modules = [cls.__module__ for cls, _ in registry.user_components() if _is_installed(cls)]
        envs = [spec for spec in gym.registry.values() if _is_users(spec.entry_point)]
        packed = self.packed or [cloudpickle.dumps(item) for item in (*components, *envs)]
        return ShippedComponents, (self.imports, list(dict.fromkeys([*self.modules, *modules])), packed)

    def install(self) -> None:
        """The spec may use none of the other components, so one that cannot load here matters only if it is named."""
        run_imports(self.imports)
        for module in self.modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        for packed in self.packed:
            with contextlib.suppress(ImportError):
                item = cloudpickle.loads(packed)  # from this run's own parent process, never from a file
                if isinstance(item, tuple):
                    registry.register(*item)
                else:
                    gym.registry.setdefault(item.id, item)


def _is_importable(cls: Any) -> bool:
    return bool(cls.__module__ != "__main__" and "<locals>" not in cls.__qualname__)


def _is_installed(cls: type) -> bool:
    return _is_importable(cls) and not getattr(sys.modules.get(cls.__module__), "__from_spec__", False)


def _is_users(entry_point: Any) -> bool:
    return hasattr(entry_point, "__qualname__") and not _is_importable(entry_point)
