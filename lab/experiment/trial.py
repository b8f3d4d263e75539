"""Keeps a trial's record and logs, from the events of the pack that trains it, wherever that runs."""

import contextlib
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from lab.core.errors import describe
from lab.core.secrecy import scrubbed
from lab.experiment.job import Segment
from lab.spec.spec import Spec
from lab.store.log_writer import Table
from lab.store.logs import Report
from lab.store.records import write_spec
from lab.store.trial_record import Failure, SessionState, TrialRecord
from lab.track import tracking
from lab.train.evaluation import spare_steps
from lab.train.events import Callback, Checkpointing, Event, Note, Recorded, Reply, Standing, Started

log = logging.getLogger("lab")


class Trial:
    """Making one opens its folder and its trackers. An error in the callback or a log sets `interrupt`, so that the
    pack checkpoints first, and comes out of `close`."""

    def __init__(
        self,
        run: Path,
        number: int,
        spec: Spec,
        interrupt: threading.Event,
        callback: Callback | None = None,
        **labels: Any,
    ) -> None:
        self.number, self.folder, self.spec, self.interrupt = number, run / f"t{number}", spec, interrupt
        self.record = TrialRecord(self.folder, number, spec, labels)
        write_spec(self.folder, spec.to_dict())
        self.tables = {kind: Table(self.folder, kind) for kind in ("train", "eval")}
        self.record.write()
        self.heard: dict[tuple[int, str], int] = {}  # the last frame of each session and kind of report
        self.returns: dict[int, float] = {}  # each session's latest in training
        self.standings: dict[int, float] = {}  # each session's since the last rung
        self.stop_reason: str | None = None
        self.error: Exception | None = None
        self.is_open, self.has_begun, self.write_failed = True, False, False
        self.trackers, self.callback = contextlib.ExitStack(), callback
        self.track: Callable[[Report], object] | None = self.trackers.enter_context(tracking(spec, self.folder, number))

    def take_after(self, spec: Spec, labels: dict[str, Any], frame: int, parent: int) -> None:
        """Records that from `frame` it goes on from another trial's checkpoints, with other values."""
        self.spec, data = spec, self.record.data
        write_spec(self.folder, spec.to_dict())
        step = {"frame": frame, "parent": parent, "before": data["searched"], "values": labels["searched"]}
        data |= labels | {"lineage": [*data.get("lineage", ()), step]}
        self.record.write()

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
        rows_written, self.has_begun = False, True
        try:
            self._rewind([event for event in events if isinstance(event, Started)])
            for event in events:
                self._note(event)
            rows_written = self._write(events)
            for report in (event for event in events if isinstance(event, Report)):
                self._pass_on(report)
        except Exception as error:
            self.record.add_error(Failure(describe(error)))
            self.error, self.track, self.callback = self.error or error, None, None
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
            case Recorded(entries):
                self.record.data |= entries
            case Started(session=session):
                self.record.reopen(session)
            case SessionState():
                self.record.update(event)
            case Standing(session=session, score=score):
                self.standings[session] = score
            case Failure():
                self.record.fail(event)
            case Note(text, "error"):
                self.record.add_error(Failure(text))

    def _pass_on(self, report: Report) -> None:
        if report.frame > self.heard.get((report.session, report.kind), -1):  # a restarted group repeats itself
            self.heard[report.session, report.kind] = report.frame
            if report.kind == "train" and "return" in report.values:
                self.returns[report.session] = report.values["return"]
            if self.track:
                self.track(report)
            if self.callback and self.callback(report) is False:
                self.stop("callback")

    def _write(self, events: Sequence[Event]) -> bool:
        """A disk that is full now may have room by the end, and all that is unwritten is still in memory."""
        try:
            for table in self.tables.values():
                table.write(sync=Checkpointing in map(type, events))
            if not all(isinstance(event, Report | Checkpointing) for event in events):
                self.record.write()
        except OSError as error:
            if not self.write_failed:
                self.record.add_error(Failure(f"Results could not be written ({error}). They wait in memory."))
            self.write_failed = True
            return False
        return True


def next_segment(trials: Sequence[Trial], until: float = math.inf, quiet: bool = False) -> Segment:
    """What these trials of one pack have yet to do, up to `until`. Those that were asked to stop only close."""
    first, records = trials[0], [trial.record for trial in trials]
    needs_baseline = any(record.data["random_return"] is None for record in records)
    return Segment(
        run=first.folder.parent.absolute(),
        specs={trial.number: trial.spec.to_dict() for trial in trials},
        until=math.inf if first.stop_reason else until,
        closing=bool(first.stop_reason),
        baseline_steps=spare_steps(first.spec)[1] if needs_baseline else 0,
        failed=[state for record in records for state in record.failures],
        done=set.intersection(*(record.done for record in records)),
        ends=first.record.data["ends"],
        quiet=quiet,
    )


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
