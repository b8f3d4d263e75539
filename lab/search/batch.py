"""What a search or a cluster run asks of the dispatcher."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lab.search.messages import Runnable
from lab.search.placement import Placement
from lab.search.ray_session import RaySession
from lab.spec.spec import Spec
from lab.store.logs import Report
from lab.store.run_folder import RunFolder
from lab.train.events import Callback


@dataclass(frozen=True)
class Driver:
    """What stays the same for a whole run."""

    spec: Spec
    folder: RunFolder
    session: RaySession
    placement: Placement
    interrupt: threading.Event
    callback: Callback | None
    make_trial: Callable[..., Runnable]


@dataclass
class Assignment:
    values: dict[str, Any]
    """What to set in the run's spec."""
    labels: dict[str, Any]
    """What to add to trial.json."""


@dataclass
class Batch:
    """Trials that run side by side, and what steers them."""

    title: str
    numbers: Sequence[int]
    assign: Callable[[int], Assignment | None]
    """None: not until more results are in."""
    ended: Callable[[int], None] = lambda number: None
    prunes: Callable[[Spec, Report], bool] = lambda spec, report: False
    awaited: frozenset[str] = frozenset()
    """The kinds of report that `prunes` acts on."""
    seconds: float | None = None
    """The time budget, counted from when the first trial starts."""
