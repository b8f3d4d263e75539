"""The live table of trials, or plain lines where there is no terminal."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from lab.results.trial import TrialResult
from lab.results.wording import brief, duration, short_paths
from lab.spec.spec import Spec
from lab.store.logs import Report
from lab.train.console import LINE_SECONDS

log = logging.getLogger("lab")
REDRAW_SECONDS = 0.5


@dataclass
class _Row:
    searched: str
    goal: int = 1
    status: str = "waiting"
    score: float = math.nan
    frames: dict[int, int] = field(default_factory=dict)
    returns: dict[int, float] = field(default_factory=dict)

    @property
    def share(self) -> str:
        return f"{min(1, sum(self.frames.values()) / self.goal):.0%}"

    @property
    def recent_return(self) -> str:
        return _number(fmean(self.returns.values()) if self.returns else math.nan)


class Board:
    def __init__(self, title: str) -> None:
        self.title, self.total = title, 0
        self.rows: dict[int, _Row] = {}
        self.starting = True
        """Until Ray has given some trial a worker."""
        self.console = Console(stderr=True)
        self.live = Live(console=self.console, auto_refresh=False, transient=True, redirect_stdout=False)
        self.began = self.drawn = self.logged = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def expect(self, trials: int) -> None:
        self.total += trials

    def describe(self, number: int, labels: dict[str, Any]) -> None:
        self.rows[number].searched = _described(labels)

    def start(self, number: int, spec: Spec, labels: dict[str, Any]) -> None:
        described = _described(labels)
        self.rows[number] = _Row(described, spec.session_frames * spec.meta.max_session)

    def at_work(self, numbers: Iterable[int]) -> None:
        self.starting = False
        for row in (self.rows[number] for number in numbers):
            row.status = "running" if row.status == "waiting" else row.status

    def hear(self, report: Report) -> None:
        self.at_work([report.trial])
        row = self.rows[report.trial]
        row.frames[report.session] = report.frame
        if report.kind == "train" and "return" in report.values:
            row.returns[report.session] = report.values["return"]

    def end(self, run_path: Path, number: int) -> None:
        trial = TrialResult(run_path, number)
        row = self.rows.setdefault(number, _Row(_described(trial.record)))
        self.sign = trial.sign
        row.status, row.score = trial.outcome, trial.score.value if trial.scored else math.nan
        self._log(f"Trial {number} {row.status}, score {_number(row.score)}  {row.searched}".rstrip())

    def refresh(self) -> None:
        now = time.monotonic()
        if self.console.is_terminal and now - self.drawn >= REDRAW_SECONDS:
            self.drawn = now
            self.live.update(self.table(), refresh=True)
        if now - self.logged >= LINE_SECONDS:
            self.logged = now
            running = [f"t{n} {row.share} return {row.recent_return}" for n, row in self._running()[:4]]
            self._log("; ".join([self._heading(), *running]))

    def table(self) -> Table:
        """The running trials, then as many of the best others as the window holds."""
        table = Table(title=Text(self._heading()), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
        for heading in ("trial", "status", "frames", "return", "score", "searched"):
            table.add_column(heading, justify="left" if heading in ("status", "searched") else "right")
        ended = [(number, row) for number, row in self.rows.items() if row.status not in ("waiting", "running")]
        ended.sort(key=lambda item: math.inf if math.isnan(item[1].score) else -self.sign * item[1].score)
        for number, row in [*self._running(), *ended][: max(1, self.console.height - 5)]:
            cells = (str(number), row.status, row.share, row.recent_return, _number(row.score), row.searched)
            table.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in cells))
        return table

    def _running(self) -> list[tuple[int, _Row]]:
        return [(number, row) for number, row in self.rows.items() if row.status == "running"]

    def _heading(self) -> str:
        counts = Counter(row.status for row in self.rows.values()) + Counter(waiting=self.total - len(self.rows))
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return (
            f"{self.title}: {'starting Ray, ' * self.starting}{tally} after {duration(time.monotonic() - self.began)}"
        )

    def _log(self, line: str) -> None:
        log.log(logging.DEBUG if self.console.is_terminal else logging.INFO, "%s", line)


def _described(labels: dict[str, Any]) -> str:
    names = short_paths(list(searched := labels.get("searched", {})))
    values = [f"{brief(names[path])}={brief(value, 24)}" for path, value in searched.items()]
    cell = [f"{labels['variant']} on {labels['env']}"] if "variant" in labels else []
    fresh = [] if labels.get("retrain_of") is None else [f"(t{labels['retrain_of']} on fresh seeds)"]
    return " ".join([*cell, *fresh, *values])


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.5g}"
