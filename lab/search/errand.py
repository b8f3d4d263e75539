"""One order on a Ray worker, and the news of it that goes to the driver."""

import json
import logging
import queue
import shutil
import threading
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, get_args

from lab.core.errors import SpecError, SpecWarning, describe
from lab.search.mirror import Mirror
from lab.search.shipping import Shipment
from lab.store.trial_record import DIED, Failure, SessionState
from lab.train.events import Checkpointing, Event, Hear, Note, Refused, Reply

log = logging.getLogger("lab")
NEWS_SECONDS = 1.0
_KINDS = {kind.__name__: kind for kind in get_args(Event)}
News = list[tuple[Sequence[int], Sequence[Event]]]


class Order(Protocol):
    run: Path
    """The run folder, on the driver."""
    awaits_reports: bool
    """Whether training waits until each report has been heard, so that it can be stopped at a definite frame."""

    @property
    def trials(self) -> list[int]: ...

    def carry_out(self, shipment: Shipment, scratch: Path, run: Path, hear: Hear, stop: threading.Event) -> None: ...


def read_news(text: str) -> News:
    def event(kind: str, fields: list[Any]) -> Any:
        made = _KINDS[kind](*fields)
        return (
            made._replace(failure=Failure(*made.failure)) if isinstance(made, SessionState) and made.failure else made
        )

    return [(trials, [event(*one) for one in events]) for trials, events in json.loads(text)]


class Errand(logging.Handler):
    """It runs in a thread of its own. As a log handler, it adds what that logs to the news."""

    def __init__(self, order: Order, shipment: Shipment, storage: Any, scratch: Path) -> None:
        super().__init__()
        self.order, self.over = order, False
        self.mirror = storage and Mirror(storage, order.run, scratch / "run", order.trials)
        self.outbox: queue.SimpleQueue[tuple[Any, Any, threading.Event | None]] = queue.SimpleQueue()
        self.held: list[threading.Event] = []
        self.urgent, self.through, self.interrupt = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=(shipment, scratch), daemon=True).start()

    def news(self) -> str:
        """Asking for more shows that the driver has dealt with the last."""
        return json.dumps(self._gather())

    def stop(self) -> str:
        self.interrupt.set()
        news = []
        while not self.over:
            news += self._gather()
        return json.dumps(news)

    def _gather(self) -> list[Any]:
        while self.held:
            self.held.pop().set()
        if self.over:
            return []
        self.urgent.wait(NEWS_SECONDS)
        self.urgent.clear()
        self.over, news = self.through.is_set(), []
        for trials, events, heard in (self.outbox.get() for _ in range(self.outbox.qsize())):
            fields = (one if isinstance(one, tuple) else [*vars(one).values()] for one in events)
            news.append((trials, [(type(one).__name__, own) for one, own in zip(events, fields, strict=True)]))
            self.held += [heard] if heard else []
        if self.mirror:  # before the news, which counts on the files
            self.mirror.send_changes()
            if self.over:
                shutil.rmtree(self.mirror.copy, ignore_errors=True)
        return news

    def emit(self, record: logging.LogRecord) -> None:
        level: Any = {logging.DEBUG: "debug", logging.INFO: "info"}.get(record.levelno, "warning")
        self._hear([], [Note(record.getMessage(), level)])

    def _hear(self, trials: Sequence[int], events: Sequence[Event]) -> Reply:
        awaited = bool(trials) and (self.order.awaits_reports or Checkpointing in map(type, events))
        heard = threading.Event() if awaited else None
        self.outbox.put((trials, events, heard))
        if heard:
            self.urgent.set()
            heard.wait()
        return Reply(stop=False, rows_written=True)

    def _run(self, shipment: Shipment, scratch: Path) -> None:
        log.setLevel(logging.DEBUG)
        log.addHandler(self)
        warnings.simplefilter("ignore", SpecWarning)  # the driver has shown them
        try:
            run = self.mirror.copy if self.mirror else self.order.run
            self.order.carry_out(shipment, scratch, run, self._hear, self.interrupt)
        except BaseException as error:
            log.debug("%s", traceback.format_exc())
            refused = Refused(str(error)) if isinstance(error, SpecError) else Refused(describe(error), DIED)
            self._hear(self.order.trials, [refused])
        finally:
            log.removeHandler(self)
            self.through.set()
            self.urgent.set()
