"""A worker as its pack sees it: whether it moves, and whether it heeds an interruption."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lab.core import processes
from lab.env.pool import NOBODY
from lab.train.events import Event, Reply
from lab.train.job import Gauge, Job

log = logging.getLogger("lab")
STOP_SECONDS = 10.0
"""How long an interrupted worker may take to begin its checkpoint. Writing that has no limit."""


@dataclass
class Watched:
    job: Job
    gauge: Gauge
    process: Any = None
    pipe: Any = None
    place: tuple[int, ...] = ()
    """Where it was last seen, and since when."""
    since: float = field(default_factory=time.monotonic)
    began: int = 0
    """The frame that it went on from."""
    asked: float | None = None
    left: set[tuple[int, int]] = field(default_factory=set)
    """The rows that it has checkpointed for another worker to go on with."""

    @classmethod
    def started(cls, work: Callable[..., None], job: Job) -> "Watched":
        gauge = processes.process_context().RawValue(Gauge, 0, NOBODY)
        return cls(job, gauge, *processes.start_child(work, job, gauge))

    def heard(self) -> None:
        self.asked = None

    def is_in_time(self) -> bool:
        """Call it often. It names an env that has stood still for long."""
        gauge, now = self.gauge, time.monotonic()
        if (place := (gauge.frame, gauge.pulse, gauge.busy_row)) != self.place:
            self.place, self.since = place, now
        elif place[2] != NOBODY and now - self.since > processes.STALL_SECONDS:
            self.since = now + 9 * processes.STALL_SECONDS
            log.warning("%s has made no step for %g seconds.", self._doing(place[2]), processes.STALL_SECONDS)
        if gauge.saving or self.asked is None:
            self.asked = now if gauge.interrupt else None
        elif now - self.asked > STOP_SECONDS:
            text = "%s did not stop within %g seconds, and was ended. A resume goes on from its last checkpoint."
            log.warning(text, self._doing(place[2]), STOP_SECONDS)
            return False
        return True

    def _doing(self, row: int) -> str:
        if row == NOBODY:
            return self.job.title
        trial, session = self.job.rows[row]
        return f"Trial {trial}, session {session}: {self.job.specs[trial]['env']['name']}"


@dataclass
class DirectChannel:
    """In place of a pipe, for a worker in the pack's own process."""

    answer: Callable[[Sequence[Event]], Reply]

    def send(self, events: Sequence[Event]) -> None:
        self.reply = self.answer(events)

    def recv(self) -> Reply:
        return self.reply
