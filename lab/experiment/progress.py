"""How a run shows its progress: a live display on a terminal, plain lines elsewhere, and a report that keeps up."""

import contextlib
import importlib
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lab.core.errors import describe
from lab.core.waiting import importing
from lab.experiment.trial import Trial
from lab.results import wording
from lab.store.housekeeping import STOP, Pace

log = logging.getLogger("lab")
REDRAW_SECONDS, LINE_SECONDS = 0.5, 10.0
_PLAIN: Any = {"force_terminal": False, "force_jupyter": False}
REPORT_SECONDS, _REPORT_SHARE, _PACE_SECONDS = 3.0, 0.015, 1.0


@contextlib.contextmanager
def displaying(console: Console, line: Callable[[], str | None], draw: Callable[[], RenderableType]) -> Iterator[None]:
    """A thread asks for the `line` twice a second. A terminal or a notebook shows `draw`, and a log the line."""
    screen, done = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False), threading.Event()
    cell = importlib.import_module("IPython.display").display(Text(), display_id=True) if console.is_jupyter else None
    drawn = console.is_terminal or cell

    def follow() -> None:
        logged = monotonic()
        while not done.wait(REDRAW_SECONDS):
            if (text := line()) and monotonic() - logged >= LINE_SECONDS:
                logged = monotonic()
                log.log(logging.DEBUG if drawn else logging.INFO, "%s", text)
            if cell:
                cell.update(draw())
            elif drawn:
                screen.update(draw(), refresh=True)

    thread = threading.Thread(target=follow, daemon=True)
    with screen if drawn and not cell else contextlib.nullcontext():
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            if cell:
                line()
                cell.update(draw())


def showing_progress(trial: Trial, frames: Sequence[int], live: bool = True) -> contextlib.AbstractContextManager[None]:
    """A bar for one trial, which follows each session's count in `frames`.

    Unless `live`, it speaks only in plain lines and while frames come, which leaves the terminal to a debugger.
    """
    origins: dict[int, tuple[float, int]] = {}  # a resumed session does not start from 0
    name, total, count, status = trial.spec.name, trial.spec.session_frames * len(frames), 0, ""

    def line() -> str | None:
        nonlocal origins, count, status
        now, counts = monotonic(), list(frames)
        speed = max(0.0, sum((counts[session] - frame) / (now - then) for session, (then, frame) in origins.items()))
        origins = {session: (now, frame) for session, frame in enumerate(counts) if frame} | origins
        count, moved = sum(counts), sum(counts) > count
        watched = now - min((then for then, _ in origins.values()), default=now)
        steady = speed and (speed * watched > total / 50 or watched > 60)  # the first moments go to compiling
        left = timedelta(seconds=round(max(0, total - count) / speed)) if steady else "?"
        status = f"{min(count / total, 1):.0%}  return {_recent_return(trial)}  {speed:,.0f} frames/s  {left} left"
        return f"{name}: {status}" if live or moved else None

    def draw() -> Table:
        (bar := Table.grid(padding=(0, 1))).add_row(Text(name), ProgressBar(total, count, width=20), Text(status))
        return bar

    return displaying(Console(stderr=True, **({} if live else _PLAIN)), line, draw)


class Board:
    """The table of a search's trials. Another thread draws it, and so reads copies."""

    def __init__(self, title: str, trials: dict[int, Trial]) -> None:
        """`trials` has the open ones, as they come and go."""
        self.title, self.trials, self.total, self.began = title, trials, 0, monotonic()
        self.ended: list[tuple[float, tuple[str, ...]]] = []
        """Each row, after a key that puts the best first."""
        self.console, self.has_trained = Console(stderr=True), False
        self.settled = self.expected = 0
        """The trials that had ended before a resume, and how many the run is likely to have in all."""

    def end(self, run: Path, number: int, trial: Trial | None = None) -> None:
        from lab.results.trial import TrialResult  # one trial on its own starts without pandas

        result, self.has_trained = TrialResult(run, number), self.has_trained or bool(trial)
        score, values = wording.number(result.score.value) if result.scored else "-", _described(result.record)
        row = (str(number), result.outcome, *(_progress(trial) if trial else ("0%", "-")), score, values)
        self.ended.append((-result.sign * result.score.value if result.scored else math.inf, row))
        line = f"Trial {number} {result.outcome}, score {score}  {values}".rstrip()
        log.log(logging.DEBUG if self.console.is_terminal or self.console.is_jupyter else logging.INFO, "%s", line)

    def share(self) -> float:
        done = self.settled + len(self.ended) + sum(map(_share, self._running()))
        return done / max(1, self.expected, self.settled + self.total)

    def line(self) -> str:
        running = ["t{} {} return {}".format(trial.number, *_progress(trial)) for trial in self._running()[:4]]
        return "; ".join([self._heading(), *running])

    def table(self) -> Table:
        """The running trials, then as many of the best others as the window holds."""
        table = Table(title=Text(self._heading()), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
        for heading in ("trial", "status", "frames", "return", "score", "searched"):
            table.add_column(heading, justify="left" if heading in ("status", "searched") else "right")
        room = max(1, self.console.height - 5)
        rows = [
            (str(t.number), "running", *_progress(t), "-", _described(t.record.data)) for t in self._running()[:room]
        ]
        for cells in [*rows, *(row for _, row in sorted(self.ended))][:room]:
            table.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in cells))
        return table

    def _running(self) -> list[Trial]:
        return [trial for trial in self.trials.copy().values() if trial.has_begun]

    def _heading(self) -> str:
        counts = Counter(row[1] for _, row in self.ended.copy()) + Counter(running=len(self._running()))
        starting = "" if self.has_trained or counts["running"] else "starting Ray, "
        counts += Counter(waiting=self.total - counts.total())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return f"{self.title}: {starting}{tally} after {wording.duration(monotonic() - self.began)}"


def _share(trial: Trial) -> float:
    frames = sum(frame for (_, kind), frame in trial.heard.copy().items() if kind == "train")
    return min(1, frames / trial.spec.session_frames / trial.spec.meta.max_session)


def _progress(trial: Trial) -> tuple[str, str]:
    return f"{_share(trial):.0%}", _recent_return(trial)


def _recent_return(trial: Trial) -> str:
    return wording.number(fmean([*trial.returns.values()])) if trial.returns else "-"


def _described(record: dict[str, Any]) -> str:
    names = wording.short_paths(list(searched := record.get("searched", {})))
    values = [f"{wording.brief(names[path])}={wording.brief(value, 24)}" for path, value in searched.items()]
    cell = [f"{record['variant']} on {record['env']}"] if "variant" in record else []
    fresh = [] if record.get("retrain_of") is None else [f"(t{record['retrain_of']} on fresh seeds)"]
    return " ".join([*cell, *fresh, *values])


@cache
def load_report() -> None:
    """Its libraries take half a second to load, so a run does this ahead if it has nothing else to do."""
    with contextlib.suppress(Exception), importing():  # it will fail again when the report is due
        importlib.import_module("lab.report.report")


class Onlookers:
    """Call it often, with the share of the work that is done. It serves those who watch the run from outside.

    It heeds `stop`, notes the pace, and rewrites report.html: soon at first, and later within its share of the time.
    """

    def __init__(self, run: Path, interrupt: threading.Event) -> None:
        self.run, self.interrupt, self.began = run, interrupt, monotonic()
        self.pace_due, self.report_due = self.began + _PACE_SECONDS, self.began + REPORT_SECONDS
        self.origin: tuple[float, float] | None = None
        """When it was first seen to work, and at what share. A resumed run does not start from 0."""

    def __call__(self, share: Callable[[], float]) -> None:
        if (now := monotonic()) < self.pace_due:
            return
        self.pace_due, done = now + _PACE_SECONDS, min(share(), 1.0)
        if (self.run / STOP).exists() and not self.interrupt.is_set():
            log.info("Stopping after a checkpoint, as the stop mode has asked.")
            self.interrupt.set()
        self.origin = self.origin if self.origin and self.origin[1] else (now, done)
        then, before = self.origin
        Pace(done, (1 - done) * (now - then) / (done - before) if done > before else None).write(self.run)
        if now >= self.report_due and not self.interrupt.is_set():
            self._report()

    def _report(self) -> None:
        load_report()
        began = monotonic()
        try:
            importlib.import_module("lab.report.report").write_report(self.run, graphs=False)
        except Exception as error:
            log.debug("The report could not be brought up to date: %s", describe(error))
        cost = (now := monotonic()) - began
        self.report_due = now + max(REPORT_SECONDS, 10 * cost, min(now - self.began, cost / _REPORT_SHARE))
