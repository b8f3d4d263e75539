"""What a pack hands to each of its worker processes."""

import ctypes
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.env.components import ShippedComponents
from lab.spaces.spaces import Spaces
from lab.store.trial_record import SessionState
from lab.train.hogwild import SharedModel
from lab.train.plan import Plan


class Gauge(ctypes.Structure):
    """Memory that a worker shares with its pack. It can still be read after the worker has been killed."""

    _fields_ = (
        ("frame", ctypes.c_int64),
        ("busy_row", ctypes.c_int32),
        ("interrupt", ctypes.c_bool),
        ("saving", ctypes.c_bool),
        ("pulse", ctypes.c_int64),  # vector steps outside training
    )


@dataclass
class Job:
    """One group of sessions, of each of some trials."""

    specs: dict[int, dict[str, Any]]
    """By trial."""
    components: ShippedComponents
    spaces: Spaces
    plan: Plan
    run: Path
    group: int
    until: float
    """The frame at which to checkpoint and leave."""
    closing: bool
    """Whether to end the sessions where they are, with a final evaluation."""
    one_of_many: bool
    """Whether its routine notes would crowd the screen."""
    diagnose: bool
    baseline_steps: int
    model: SharedModel | None
    ends: list[int]
    """The frames at which its trials ended before they were made longer."""
    deaths: list[tuple[int, int, bool]] = field(default_factory=list)
    """For each earlier worker of this group that died: its first frame, its last, and whether it was killed."""
    failed: list[SessionState] = field(default_factory=list)
    """Sessions that failed under an earlier worker of this group."""

    @property
    def rows(self) -> list[tuple[int, int]]:
        """The trial and the session of each."""
        return [(trial, session) for trial in self.specs for session in self.plan.groups[self.group]]

    @property
    def title(self) -> str:
        return f"Trial{'s' * (len(self.specs) > 1)} {', '.join(map(str, self.specs))}, process {self.group}"
