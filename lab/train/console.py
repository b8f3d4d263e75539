"""A run and its terminal: the log goes to stderr, and Ctrl-C or SIGTERM asks the run to checkpoint and stop."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator

log = logging.getLogger("lab")


class _Stderr(logging.Handler):
    """Looks stderr up for each line, so that lines appear above a live display."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):
            print(label + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    if any(isinstance(handler, _Stderr) for handler in log.handlers):
        yield
        return
    handler, before = _Stderr(logging.INFO), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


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
