"""What a group of sessions tells the trial that runs it."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from lab.store.logs import Report
from lab.store.trial_record import SessionState

Callback = Callable[[Report], bool | None]
"""Receives each report. Returning False stops the trial."""


class Started(NamedTuple):
    """The group starts or resumes here, so any later rows of its sessions are void."""

    frame: int
    reported: dict[int, dict[str, int]]
    """For each session that it will run, the frame of its last row of each kind."""


class Note(NamedTuple):
    """Something for the user to read."""

    text: str
    level: Literal["debug", "info", "warning", "error"] = "warning"
    """debug goes to run.log alone. error is also recorded in run.json."""


class RandomReturn(NamedTuple):
    value: float


class RunsEagerly(NamedTuple):
    """Compiling was planned, and failed."""


class Checkpointing(NamedTuple):
    """All rows so far must be on disk before the reply, since the checkpoint will count on them."""


class Reply(NamedTuple):
    """The trial's answer to each message."""

    stop: bool
    rows_written: bool
    """False while a full disk keeps rows waiting in memory."""


Event = Report | SessionState | Started | Note | RandomReturn | RunsEagerly | Checkpointing
