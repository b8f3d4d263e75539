"""What a pack hands to a worker process, and the handle by which it watches that process."""

import ctypes
import logging
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.core import processes
from lab.env.pool import NOBODY
from lab.spaces.spaces import Spaces
from lab.store.trial_record import SessionState
from lab.train.hogwild import SharedModel
from lab.train.plan import Plan

log = logging.getLogger("lab")
STOP_SECONDS = 10.0
"""How long an interrupted worker may take to begin its checkpoint. Writing that has no limit."""


@dataclass
class Segment:
    """Some trials' training, from their checkpoints to the next stop. `next_segment` makes one from their records."""

    run: Path
    specs: dict[int, dict[str, Any]]
    """By trial."""
    until: float
    """The frame at which to checkpoint and leave."""
    closing: bool
    """Whether to end the sessions where they are, with a final evaluation."""
    baseline_steps: int
    """For scoring a random policy, if that is still to do."""
    failed: list[SessionState]
    done: set[int]
    """The sessions that need no more training."""
    ends: list[int]
    """The frames at which the trials ended before they were made longer."""
    quiet: bool
    """Whether routine notes would crowd the screen."""


@dataclass
class Job(Segment):
    """One worker's part of a segment: a group of sessions, of each of some trials."""

    spaces: Spaces
    plan: Plan
    group: int
    diagnose: bool
    model: SharedModel | None
    deaths: list[tuple[int, int, bool]] = field(default_factory=list)
    """For each earlier worker of this group that died: its first frame, its last, and whether it was killed."""
    stale: bool = False
    """Whether a compiled program has been found wrong since the last checkpoint."""

    @property
    def rows(self) -> list[tuple[int, int]]:
        """The trial and the session of each."""
        return [(trial, session) for trial in self.specs for session in self.plan.groups[self.group]]

    @property
    def title(self) -> str:
        return f"Trial{'s' * (len(self.specs) > 1)} {', '.join(map(str, self.specs))}, process {self.group}"


class Gauge(ctypes.Structure):
    """Memory that a worker shares with its pack. It can still be read after the worker has been killed."""

    _fields_ = (
        ("frame", ctypes.c_int64),
        ("busy_row", ctypes.c_int32),
        ("interrupt", ctypes.c_bool),
        ("saving", ctypes.c_bool),
        ("pulse", ctypes.c_int64),  # vector steps outside training
    )


class WorkerHandle:
    """A worker as its pack sees it: whether it moves, and whether it heeds an interruption."""

    process: Any
    pipe: Any

    def __init__(self, job: Job) -> None:
        self.job, self.gauge = job, processes.process_context().RawValue(Gauge, 0, NOBODY)
        self.first_frame = 0
        self.left: set[tuple[int, int]] = set()  # the rows that it has checkpointed for another worker to go on with
        self.place, self.since = (0, 0, NOBODY), time.monotonic()  # where it was last seen, and since when
        self.asked: float | None = None  # when it was told to stop, unless it has spoken since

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
