"""What a group of sessions tells those who keep its trials' records."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from lab.store.logs import Report
from lab.store.trial_record import Failure, SessionState

Callback = Callable[[Report], bool | None]
"""Receives each report. Returning False stops the trial."""
Level = Literal["debug", "info", "warning", "error"]


class Recorded(NamedTuple):
    """Entries for trial.json: the plan, or a random policy's return."""

    entries: dict[str, Any]


class Started(NamedTuple):
    """A session starts or resumes here, so any later rows of its are void."""

    trial: int
    session: int
    reported: dict[str, int]
    """The frame of its last row of each kind; for one that has failed, the frame at which it did."""
    failed: bool = False


class Regrouped(NamedTuple):
    """The batch ends here, and these take its place. A trial that is in none of them has ended in this group."""

    batches: list[list[int]]


class Note(NamedTuple):
    """Something for the user to read."""

    text: str
    level: Level = "warning"
    """debug goes to run.log alone. error is also recorded in run.json."""


class Standing(NamedTuple):
    """A session's score at a rung, or in a round of a population."""

    trial: int
    session: int
    score: float


class Checkpointing(NamedTuple):
    """All rows so far must be on disk before the reply, since the checkpoint will count on them."""


class Reply(NamedTuple):
    """The answer to each message."""

    stop: bool
    rows_written: bool
    """False while a full disk keeps rows waiting in memory."""


Event = Report | SessionState | Recorded | Started | Regrouped | Failure | Note | Standing | Checkpointing
"""A `Failure` on its own says that the pack cannot run at all."""
Hear = Callable[[Sequence[int], Sequence[Event]], Reply]
"""Takes the numbers of a batch's trials, and its events. One that names no trial concerns them all."""
