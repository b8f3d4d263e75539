"""Clears up after a private Ray, even if the driver is killed: Ray's agents would linger for minutes.

It runs as a script, and so imports nothing of the lab's.
"""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator

import psutil


@contextlib.contextmanager
def janitor(scratch: str) -> Iterator[Callable[[], None]]:
    """Call what this yields once Ray is up. When this process leaves the block or dies, Ray and `scratch` go."""
    command = [sys.executable, "-P", __file__, scratch]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as process:

        def hand_over() -> None:
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    if child.pid != process.pid and any(scratch in word for word in child.cmdline()):
                        for member in (child, *child.children(recursive=True)):
                            print(member.pid, file=process.stdin, flush=True)

        yield hand_over


def _clear_up(scratch: str) -> None:
    processes = []
    for line in sys.stdin:  # until the driver has gone
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # which psutil refuses if another process has the id by now
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _clear_up(sys.argv[1])
