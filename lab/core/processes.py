"""Child processes, which never outlive their parent."""

import contextlib
import ctypes
import gc
import math
import multiprocessing
import os
import platform
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil
import torch
import torch.multiprocessing

from lab.core.errors import RunError, SpecError, SpecWarning
from lab.core.snapshot import Snapshot, current

STALL_SECONDS = 120.0
"""An env that does nothing for this long is named in a warning."""
KILLED = (1, 15, -15) if os.name == "nt" else (-signal.SIGKILL, -signal.SIGTERM)
"""The exit codes of a process that another one ended. On Windows: by taskkill, by psutil, and by multiprocessing."""
_PR_SET_PDEATHSIG = 1
Result = TypeVar("Result")


def process_context() -> Any:
    """Forking starts a worker in milliseconds, but is safe only on Linux and without CUDA."""
    return torch.multiprocessing.get_context(
        "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    )


def start_child(target: Callable[..., None], *arguments: Any) -> tuple[Any, Connection]:
    """Runs `target(pipe, *arguments)` in a process that may start others. Returns it, and this end of the pipe."""
    context, this = process_context(), multiprocessing.current_process()
    pipe, far_end = context.Pipe()
    process = context.Process(target=_live, args=(os.getpid(), current(), target, far_end, *arguments), daemon=False)
    # A Pool's worker may have no children, lest they be orphaned. Ours end with their parent.
    daemonic, this.daemon = this.daemon, False
    try:
        process.start()
    finally:
        this.daemon = daemonic
    far_end.close()
    return process, pipe


def end_child(process: Any, patience: float = 0.0) -> None:
    """`join` with a limit would also wait for whatever the child has started."""
    until = time.monotonic() + patience
    while process.is_alive() and time.monotonic() < until:
        time.sleep(0.002)
    process.kill()
    process.join()


def apart(function: Callable[[], Result], subject: str, tries: int = 2) -> Result:
    """Calls `function` in a forked process, so that what it leaves behind, or a crash, stays out of this one.

    Where a process would have to be spawned, which takes seconds, it is called here.
    """
    if process_context().get_start_method() != "fork":
        return function()

    def call(pipe: Connection) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # the parent hears it too
        quieten_stdout()
        with warnings.catch_warnings(record=True) as warned:
            try:
                outcome: Any = function()
            except (SpecError, RunError) as error:
                outcome = error
        pipe.send((outcome, [(str(one.message), issubclass(one.category, SpecWarning)) for one in warned]))

    process, pipe = start_child(call)
    try:
        complain_at = time.monotonic() + STALL_SECONDS
        while not pipe.poll(0.1) and process.is_alive():
            if time.monotonic() > complain_at:
                complain_at = math.inf
                warnings.warn(f"{subject} has not answered for {STALL_SECONDS:g} seconds.", stacklevel=1)
        with contextlib.suppress(EOFError):
            if pipe.poll():
                outcome, warned = pipe.recv()
                for text, ours in warned:
                    warnings.warn(text, SpecWarning if ours else UserWarning, stacklevel=1)
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
    finally:
        end_child(process, 0 if sys.exception() and not pipe.poll() else 5)
    if tries > 1 and process.exitcode == -signal.SIGKILL:  # from outside, as when memory is short
        return apart(function, subject, tries - 1)
    raise RunError(f"{subject} took its process down: that {how_it_ended(process)}.")


def how_it_ended(process: Any) -> str:
    code = process.exitcode or 0
    names = {known.value: known.name for known in signal.Signals}  # most real-time signals have none
    return f"was killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with status {code}"


def press_ctrl_c() -> None:
    """From any thread. On Windows `os.kill` would end the process, and elsewhere only that wakes a sleeping one."""
    signal.raise_signal(signal.SIGINT) if os.name == "nt" else os.kill(os.getpid(), signal.SIGINT)


def quieten_stdout() -> None:
    """For a child: whatever an env prints, stdout keeps to results."""
    os.dup2(2, 1)
    # The inherited streams may lead to a progress bar whose lock was held during the fork.
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """With one, OpenMP's pool is neither started nor used. A forked process that uses its parent's hangs."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _live(parent: int, code: Snapshot, target: Callable[..., None], *arguments: Any) -> None:
    """A child's whole life. It does not wait for threads or processes that an env has left running."""
    gc.freeze()  # the parent's garbage may own threads that this process lacks, as ALE's vector env does
    _exit_with_parent(parent)
    code.install()
    target(*arguments)
    for child in multiprocessing.active_children():
        child.kill()
    sys.stderr.flush()
    os._exit(0)


def _exit_with_parent(parent: int) -> None:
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
