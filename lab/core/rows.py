"""Selects rows of the state that declares a session axis. See `Stateful.by_row`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from lab.core.state import Stateful, capture, restore


@contextmanager
def narrowed(root: Stateful, rows: slice, sessions: int) -> Iterator[None]:
    """Inside, `root` has only these sessions. Its attributes are views, so what changes there changes in the whole."""
    wholes = {(id(owner), name): (owner, getattr(owner, name)) for owner, name in root.row_attributes(sessions)}
    parts = {place: _part(whole, rows, sessions) for place, (_, whole) in wholes.items()}
    for place, (owner, _) in wholes.items():
        setattr(owner, place[1], parts[place])
    try:
        yield
        for owner, name in root.row_attributes(rows.stop - rows.start):
            part, now = parts.get((id(owner), name)), getattr(owner, name)
            if now is not part and (part is None or not _filled(part, now)):
                raise ValueError(
                    f"{type(owner).__name__}.{name} was made, or changed its shape, in one session's round. "
                    "Make it in __init__, with a row for each session."
                )
    finally:
        for place, (owner, whole) in wholes.items():
            setattr(owner, place[1], whole)


@contextmanager
def sparing_others(root: Stateful, rows: slice, sessions: int) -> Iterator[None]:
    """Inside, `root` has all its sessions. Afterwards, all but these are put back as they were."""

    def others() -> list[list[Any]]:
        spans = [span for span in (slice(0, rows.start), slice(rows.stop, sessions)) if span.start < span.stop]
        return [[_part(getattr(*place), span, sessions) for span in spans] for place in places]

    places = list(root.row_attributes(sessions))
    kept = restore(None, capture(others()))
    yield
    restore(others(), capture(kept))


def has_rows(value: Any, sessions: int) -> bool:
    """Whether it can lead with the session axis."""
    if isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)
        return bool(items) and all(has_rows(item, sessions) for item in items)
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0 and len(value) % sessions == 0


def _part(value: Any, rows: slice, sessions: int) -> Any:
    """Twin nets give a session several entries. A list of anything but tensors has its entries by session too."""
    if value is None or getattr(value, "ndim", None) == 0:
        return value
    if isinstance(value, dict):
        return {key: _part(item, rows, sessions) for key, item in value.items()}
    if isinstance(value, list | tuple) and has_rows(value, sessions):
        return type(value)(_part(item, rows, sessions) for item in value)
    each = len(value) // sessions
    return value[rows.start * each : rows.stop * each]


def _filled(part: Any, now: Any) -> bool:
    """Writes what was assigned in place of a view into that view. Says whether it fitted."""
    restored = restore(part, capture(now))
    if isinstance(part, dict | list | tuple):
        ours, theirs = (list(side.values() if isinstance(side, dict) else side) for side in (part, restored))
        return len(ours) == len(theirs) and all(a is b for a, b in zip(ours, theirs, strict=True))
    return restored is part
