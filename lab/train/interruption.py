"""Turns Ctrl-C and SIGTERM into a request to checkpoint and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def catching_signals() -> Iterator[threading.Event]:
    """The first signal sets the event. A later Ctrl-C raises KeyboardInterrupt at once."""
    interrupt = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt
        return

    def handle(number: int, _: object) -> None:
        if interrupt.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupt.set()
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping after a checkpoint. Ctrl-C again stops at once.\n")

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupt
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
