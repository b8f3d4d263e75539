"""What the driver and a Ray worker say to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from lab.env.components import ShippedComponents
from lab.search.mirror import Piece
from lab.search.shipping import ShippedFiles
from lab.store.logs import Report


class Runnable(Protocol):
    """What a worker needs of a trial."""

    @property
    def frames(self) -> Sequence[int]: ...

    def stop(self, reason: str) -> None: ...

    @property
    def run(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Order:
    """One trial to run."""

    make_trial: Callable[..., Runnable]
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
