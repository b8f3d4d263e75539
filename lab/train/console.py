"""What a run shows on stderr: its log, and a progress bar or plain lines."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lab.store.logs import Report

log = logging.getLogger("lab")
REFRESH_SECONDS, LINE_SECONDS = 0.25, 10.0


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
def showing_progress(
    name: str, frames: Sequence[int], goal: int, live: bool = True
) -> Iterator[Callable[[Report], None]]:
    """Follows `frames`, each session's count on the way to `goal`. Give the reports to the function that it yields.

    Unless `live`, it speaks only in plain lines and while frames come, which leaves the terminal to a debugger.
    """
    returns: dict[int, float] = {}
    console, done, total = (
        Console(stderr=True, force_terminal=None if live else False),
        threading.Event(),
        goal * len(frames),
    )
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[text]}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(name, total=total, text="starting")

    def follow() -> None:
        origins: dict[int, tuple[float, int]] = {}  # a resumed session does not start from 0
        last_line, count = time.monotonic(), 0
        while not done.wait(REFRESH_SECONDS):
            now, counts = time.monotonic(), list(frames)
            speed = sum((counts[session] - frame) / (now - then) for session, (then, frame) in origins.items())
            origins = {session: (now, frame) for session, frame in enumerate(counts) if frame} | origins
            count, moved = sum(counts), sum(counts) > count
            text = _status(count / total, list(returns.values()), max(0.0, speed), total - count)
            bar.update(task, completed=count, text=text, refresh=True)
            if now - last_line >= LINE_SECONDS and (live or moved):
                last_line = now
                log.log(logging.DEBUG if console.is_terminal else logging.INFO, "%s: %s", name, text)

    def hear(report: Report) -> None:
        if report.kind == "train" and "return" in report.values:
            returns[report.session] = report.values["return"]

    thread = threading.Thread(target=follow, daemon=True)
    with bar if console.is_terminal else contextlib.nullcontext():
        thread.start()
        try:
            yield hear
        finally:
            done.set()
            thread.join()


def _status(share: float, returns: list[float], speed: float, remaining: int) -> str:
    shown = f"{sum(returns) / len(returns):.5g}" if returns else "-"
    left = timedelta(seconds=round(max(0, remaining) / speed)) if speed > 0 else "?"
    return f"{min(share, 1):.0%}  return {shown}  {speed:,.0f} frames/s  {left} left"
