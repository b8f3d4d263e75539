"""Shortens the waits before and after training: for imports, and for work that can be shared among the cores.

Nothing here imports a library.
"""

import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

_MOST_FORKS, PATIENCE_SECONDS = 7, 5.0
Result = TypeVar("Result")
_frozen = False


@contextlib.contextmanager
def importing(for_good: bool = False) -> Iterator[None]:
    """Pauses the garbage collector. While torch or pandas loads, it takes a fifth of the time and finds nothing.

    In a process of the lab's own, all that exists by then can be left out of collections `for_good`.
    """
    global _frozen
    enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules and (for_good or not (_frozen or gc.get_freeze_count())):
            gc.freeze()
            if not (_frozen := for_good):
                gc.unfreeze()  # they are now old, so the next collection is not the long one
        if enabled:
            gc.enable()


def on_all_cores(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """The results of calls that change nothing. On Linux, forked processes take a share of them.

    What a fork fails to bring, or is late with, is done here, so errors are raised as they would be without it.
    """
    ways = min(len(calls), len(os.sched_getaffinity(0)), _MOST_FORKS + 1) if sys.platform == "linux" else 1
    results: list[Any] = [None] * len(calls)
    with contextlib.ExitStack() as stack:
        pipes, began = {}, time.monotonic()
        for way in range(1, ways):
            with contextlib.suppress(OSError):  # as when memory is short
                pipes[way] = stack.enter_context(_forked(calls[way::ways]))
        for way in range(ways):
            with contextlib.suppress(EOFError, OSError):
                if way in pipes and pipes[way].poll(PATIENCE_SECONDS + time.monotonic() - began):
                    results[way::ways] = pipes[way].recv()
                    continue
            results[way::ways] = [call() for call in calls[way::ways]]
    return results


@contextlib.contextmanager
def _forked(calls: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    from multiprocessing import Pipe  # `import lab` does not wait for it

    pipe, far_end = Pipe(duplex=False)
    with pipe:
        with far_end:
            if not (child := os.fork()):
                try:
                    gc.freeze()  # the parent's garbage is not this process's to clear up
                    signal.signal(signal.SIGINT, signal.SIG_DFL)
                    pipe.close()  # so that it ends here if the parent has been killed
                    far_end.send([call() for call in calls])
                finally:
                    os._exit(0)
        try:
            yield pipe
        finally:
            with contextlib.suppress(OSError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
