"""What a trial hands to each of its worker processes."""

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
    """Memory that a worker shares with its trial. It can still be read after the worker has been killed."""

    _fields_ = (
        ("frame", ctypes.c_int64),
        ("busy_row", ctypes.c_int32),
        ("interrupt", ctypes.c_bool),
        ("stop", ctypes.c_bool),
        ("saving", ctypes.c_bool),
        ("pulse", ctypes.c_int64),  # vector steps outside training
    )


@dataclass
class Job:
    spec: dict[str, Any]
    components: ShippedComponents
    spaces: Spaces
    plan: Plan
    folder: Path
    trial: int
    group: int
    diagnose: bool
    baseline_steps: int
    model: SharedModel | None
    failed: list[SessionState] = field(default_factory=list)
    """Sessions that failed under an earlier worker of this group."""
