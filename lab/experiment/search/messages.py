"""What the driver and a Ray worker say to each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.env.components import ShippedComponents
from lab.experiment.events import Report
from lab.experiment.search.mirror import Piece
from lab.experiment.search.shipping import ShippedFiles


@dataclass(frozen=True)
class Order:
    """One trial to run."""

    number: int
    spec: dict[str, Any]
    labels: dict[str, Any]
    folder: Path
    """The trial's folder on the driver."""
    mirrored: bool
    """Whether the worker writes a copy of that folder and sends its changes, since it may be on another machine."""
    files: ShippedFiles
    components: ShippedComponents
    cores: int
    has_gpu: bool
    awaited: frozenset[str]
    """The kinds of report after which the trial waits for an answer, so that it stops at a definite frame."""


@dataclass
class News:
    """What has happened in a trial since the last time."""

    reports: list[Report] = field(default_factory=list)
    logs: list[tuple[int, str]] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    ended: bool = False
    failure: str | None = None
    """Why the trial could not run, where its own record does not say."""
