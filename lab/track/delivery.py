"""Hands reports to trackers, so that a slow or broken one costs the run nothing."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from lab.core.errors import SpecError, describe
from lab.core.registry import Choice
from lab.core.secrecy import masked, scrubbed
from lab.spec.spec import Spec
from lab.store.files import folder_stem
from lab.store.logs import Report
from lab.store.records import read_json, read_record, write_json
from lab.track.base import Tracker

log = logging.getLogger("lab")
PATIENCE_SECONDS = 300.0
"""How long a run waits for a tracker to start, and to finish."""


@contextlib.contextmanager
def tracking(spec: Spec, folder: Path, trial: int) -> Iterator[Callable[[Report], None]]:
    """Give the trial's reports to the function that this yields, and leave once its trial.json is final."""
    threads: list[_TrackerThread] = []

    def track(report: Report) -> None:
        for thread in threads:
            if not thread.dropped:
                thread.waiting.put(report)

    try:
        for choice in spec.trackers:
            twins = sum(thread.choice.name == choice.name for thread in threads)
            ledger = folder / "trackers" / f"{folder_stem(choice.name)}{f'_{twins + 1}' if twins else ''}.json"
            threads.append(_TrackerThread(choice, spec, folder.absolute(), trial, ledger))
        yield track
    finally:
        for thread in threads:
            status = "running"
            with contextlib.suppress(SpecError):
                status = read_record(folder / "trial.json").get("status", status)
            thread.finish("failed" if status == "running" else status)


class _TrackerThread(threading.Thread):
    """Its ledger holds the last frame that was delivered of each session, which a resume goes on from."""

    def __init__(self, choice: Choice, spec: Spec, folder: Path, trial: int, ledger: Path) -> None:
        """Waits for the tracker, because workers are forked next, and must not inherit a half-imported library."""
        super().__init__(name=f"tracker {choice.name}", daemon=True)
        self.choice, self.spec, self.folder, self.trial, self.ledger = choice, spec, folder, trial, ledger
        self.waiting: queue.SimpleQueue[Report | str] = queue.SimpleQueue()  # reports, and at last the status
        self.ready, self.dropped = threading.Event(), False
        self.start()
        if not self.ready.wait(PATIENCE_SECONDS):
            self._drop(f"it did not start within {PATIENCE_SECONDS:g} seconds")

    def finish(self, status: str) -> None:
        self.waiting.put(status)
        self.join(PATIENCE_SECONDS if self.ready.is_set() else 0)
        if self.is_alive():
            self._drop(f"it did not finish within {PATIENCE_SECONDS:g} seconds")

    def run(self) -> None:
        tracker = None
        with self._guard():
            self.folder.mkdir(parents=True, exist_ok=True)
            tracker = self.choice.cls(self.choice.with_secrets(), masked(self.spec.to_dict()), self.folder)
        self.ready.set()
        if tracker is None:
            return
        with self._guard():
            delivered = read_json(self.ledger) if self.ledger.exists() else {}
        while True:
            batch = [self.waiting.get()]
            batch += [self.waiting.get() for _ in range(self.waiting.qsize())]
            if not self.dropped:
                with self._guard():
                    self._deliver(tracker, [item for item in batch if isinstance(item, Report)], delivered)
            if isinstance(batch[-1], str):
                with self._guard():
                    tracker.finish(batch[-1])
                return

    def _deliver(self, tracker: Tracker, reports: list[Report], delivered: dict[str, int]) -> None:
        before = dict(delivered)
        for report in reports:
            if report.frame > delivered.get(key := f"{report.kind}/s{report.session}", -1):
                tracker.log(report)
                delivered[key] = report.frame
        if delivered != before:
            tracker.flush()
            write_json(self.ledger, delivered)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._drop(describe(error))

    def _drop(self, reason: str) -> None:
        if not self.dropped:
            self.dropped = True
            reason = scrubbed(reason, self.spec.to_dict())
            log.warning("Trial %d goes on without its %s tracker: %s", self.trial, self.choice.name, reason)
