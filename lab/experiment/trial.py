"""Keeps a trial's record and logs, from the events of the pack that trains it, wherever that runs."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lab.core.errors import describe
from lab.core.secrecy import scrubbed
from lab.spec.spec import Spec
from lab.store.log_writer import Table
from lab.store.logs import Report
from lab.store.records import write_spec
from lab.store.trial_record import Failure, SessionState, TrialRecord
from lab.track import tracking
from lab.train.events import (
    Callback,
    Checkpointing,
    Event,
    Note,
    Planned,
    RandomReturn,
    Refused,
    Reply,
    Standing,
    Started,
)

log = logging.getLogger("lab")


class Trial:
    """Making one opens its folder and its trackers. An error in a listener or a log sets `interrupt`, so that the pack
    checkpoints first, and comes out of `close`."""

    def __init__(
        self,
        run: Path,
        number: int,
        spec: Spec,
        interrupt: threading.Event,
        show: Callable[[Report], object] = lambda report: None,
        callback: Callback | None = None,
        **labels: Any,
    ) -> None:
        self.number, self.folder, self.interrupt = number, run / f"t{number}", interrupt
        self.record = TrialRecord(self.folder, number, spec, labels)
        self.use(spec)
        self.tables = {kind: Table(self.folder, kind) for kind in ("train", "eval")}
        self.record.write()
        self.heard: dict[tuple[int, str], int] = {}
        self.standings: dict[int, float] = {}
        """By session, since the last rung."""
        self.stop_reason: str | None = None
        self.error: Exception | None = None
        self.is_open, self.write_failed = True, False
        self.trackers = contextlib.ExitStack()
        self.listeners = [show, self.trackers.enter_context(tracking(spec, self.folder, number))]
        self.callback = callback

    def use(self, spec: Spec) -> None:
        self.spec = spec
        write_spec(self.folder, spec.to_dict())

    def stop(self, reason: str) -> None:
        """Asks that each session end with a final evaluation and policy."""
        self.stop_reason = self.stop_reason or reason

    def record_standing(self, rung: int) -> None:
        """The mean of its sessions', higher being better. None unless each has one, so that it is then not judged."""
        scores, self.standings = self.standings.values(), {}
        whole = len(scores) == len(self.record.data["sessions"]) and not self.record.failures
        value = self.spec.meta.score.sign * fmean(sorted(scores)) if whole else None
        self.record.data.setdefault("standings", {}).setdefault(str(rung), value)
        self.record.write()

    def close(self) -> None:
        self.is_open = False
        with self.trackers:
            self.record.close(self.stop_reason, self.interrupt.is_set())
            self.record.write()
        if self.error:
            raise self.error
        for table in self.tables.values():
            table.sort()

    def hear(self, events: Sequence[Event]) -> bool:
        """Says whether every row so far is in its file."""
        rows_written = False
        try:
            self._rewind([event for event in events if isinstance(event, Started)])
            for event in events:
                self._note(event)
            with self._outlasting_write_errors():
                for table in self.tables.values():
                    table.write(sync=any(isinstance(event, Checkpointing) for event in events))
                rows_written = True
                if not all(isinstance(event, Report | Checkpointing) for event in events):
                    self.record.write()
            for report in (event for event in events if isinstance(event, Report)):
                self._pass_on(report)
        except Exception as error:
            self.record.add_error(Failure(describe(error)))
            self.error, self.listeners, self.callback = self.error or error, [], None
            self.interrupt.set()
        return rows_written

    def _rewind(self, started: list[Started]) -> None:
        for kind, table in self.tables.items() if started else ():
            table.keep_until(ends := {event.session: event.reported[kind] for event in started})
            if lacking := table.lacks({event.session: ends[event.session] for event in started if not event.failed}):
                log.warning("%s has lost rows of session(s) %s, which stay missing.", table.path, lacking)

    def _note(self, event: Event) -> None:
        match event:
            case Report():
                self.tables[event.kind].add(event)
            case Planned(plan):
                self.record.data |= plan
            case Started(session=session):
                self.record.reopen(session)
            case SessionState():
                self.record.update(event)
            case RandomReturn(value):
                self.record.data["random_return"] = value
            case Standing(session=session, score=score):
                self.standings[session] = score
            case Refused(reason, field):
                self.record.fail(Failure(reason, field=field))
            case Note(text, "error"):
                self.record.add_error(Failure(text))

    def _pass_on(self, report: Report) -> None:
        if report.frame > self.heard.get((report.session, report.kind), -1):  # a restarted group repeats itself
            self.heard[report.session, report.kind] = report.frame
            for listener in self.listeners:
                listener(report)
            if self.callback and self.callback(report) is False:
                self.stop("callback")

    @contextlib.contextmanager
    def _outlasting_write_errors(self) -> Iterator[None]:
        """A disk that is full now may have room by the end, and all that is unwritten is still in memory."""
        try:
            yield
        except OSError as error:
            if not self.write_failed:
                self.record.add_error(Failure(f"Results could not be written ({error}). They wait in memory."))
            self.write_failed = True


def deliver(trials: Mapping[int, Trial], numbers: Sequence[int], events: Sequence[Event]) -> Reply:
    """Gives each trial the events that concern it."""
    shares: dict[int, list[Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, Note) and event.level != "error":
            getattr(log, event.level)("%s", scrubbed(event.text, [one.spec.to_dict() for one in trials.values()]))
            continue
        for number in [event.trial] if isinstance(event, Report | SessionState | Started | Standing) else numbers:
            shares[number].append(event)
    written = [trials[number].hear(share) for number, share in shares.items() if trials[number].is_open]
    return Reply(any(trials[number].stop_reason for number in numbers), all(written))
