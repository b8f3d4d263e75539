"""Selects and joins the rows of state: in a saved one, to split a pack into trials, and in a live one, for a round.

Tensors and arrays lead with the session axis, as may a list. Numbers and text are common to all rows.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.core.objects import SCALARS, SETTINGS, attributes, declared, has_state_dict, is_closed, saved_attributes
from lab.core.row_values import RowsDiffer
from lab.core.state import CLASS, Stateful, capture, copied, equal, restore, tensors_in


class Part(NamedTuple):
    state: Any
    """As `capture` gives it."""
    rows: slice
    sessions: int
    """How many rows the state has."""

    def at(self, key: Any) -> "Part":
        return self._replace(state=self.state[key])

    @property
    def taken(self) -> Any:
        return _rows_of(self.state, self.rows, self.sessions)


def regrouped(parts: Sequence[Part], fresh: Part, strict: bool = True, path: str = "") -> Any:
    """The rows of `parts`, one after another.

    `fresh` is such a state before training, with another number of rows. That tells a session axis from one that is
    as long by chance. If `strict`, what has changed and has no session axis raises RowsDiffer, since it mixes the rows.
    """
    (first, _, sessions), like = parts[0], fresh.state

    def inner(key: Any) -> Any:
        known = isinstance(like, dict | list | tuple) and (key in like if isinstance(like, dict) else key < len(like))
        if isinstance(like, dict) and key in like.get("not_by_row", ()):
            return first[key]
        guide = fresh.at(key) if known else fresh._replace(state=None)
        return regrouped([part.at(key) for part in parts], guide, strict, f"{path}.{key}")

    if type(first) is float and strict and ".algorithm." in path and not equal(first, like):
        raise RowsDiffer(f"{path[1:]} is one number for all sessions, and changes")
    if not isinstance(first, dict | list | tuple | Tensor) or (isinstance(first, Tensor) and not first.ndim):
        return first
    if (
        isinstance(first, dict)
        and isinstance(like, dict)
        and [*first, *like] == [*range(sessions), *range(fresh.sessions)]
    ):
        return dict(enumerate(entry for part in parts for entry in list(part.state.values())[part.rows]))
    sized = isinstance(like, list | tuple) or (isinstance(like, Tensor) and like.ndim)
    in_proportion = sized and len(first) * fresh.sessions == len(like) * sessions > 0
    if isinstance(first, list | tuple) and in_proportion:
        return type(first)(entry for part in parts for entry in part.taken)
    if isinstance(first, Tensor):
        if in_proportion or (len(first) == sessions and not (sized and like.shape == first.shape)):
            return torch.cat([part.taken for part in parts])
    elif not _is_keyed_by_data(first):
        keys = [list(part.state if isinstance(first, dict) else range(len(part.state))) for part in parts]
        if any(set(own) != set(keys[0]) for own in keys):
            raise RowsDiffer("their checkpoints are not alike")
        return {key: inner(key) for key in first} if isinstance(first, dict) else type(first)(map(inner, keys[0]))
    if strict and not equal(first, like):
        raise RowsDiffer(f"{path[1:]} does not lead with the session axis")
    return first


def _is_keyed_by_data(state: Any) -> bool:
    """As a set or a count of states is, whose entries may be of any row."""
    if not isinstance(state, dict):
        return False
    if CLASS in state:
        return isinstance(state["value"], list) or state[CLASS].endswith(("builtins:set", "builtins:frozenset"))
    return not all(isinstance(key, str) for key in state)


def _row_attributes(owner: Any, sessions: int, seen: set[int]) -> Iterator[tuple[object, str]]:
    """Each holder and name of what leads with the session axis, however deep in the state.

    An object that has rows in parts which it does not save gives those, or their holders and names, in `row_parts`.
    """
    if id(owner) in seen or isinstance(owner, SETTINGS) or not (held := attributes(owner)):
        return
    seen.add(id(owner))
    common, saved = declared(type(owner), "not_by_row"), saved_attributes(owner)
    for name, value in held.items():
        if type(value) in SCALARS or name in common:
            continue
        if _has_rows(value, sessions):
            yield owner, name
        elif name in saved and (
            isinstance(value, Stateful) or not (is_closed(value) or callable(value) or has_state_dict(value))
        ):
            yield from _row_attributes(value, sessions, seen)
    for part in getattr(owner, "row_parts", tuple)():
        yield from [part] if isinstance(part, tuple) else _row_attributes(part, sessions, seen)


def without_rows(root: Stateful, single: Stateful) -> set[tuple[type, str]]:
    """The class and name of each tensor that has the same shape in `single`, which is its like with one session."""

    def shapes(side: Stateful) -> set[tuple[type, str, str]]:
        held = [(owner, name, getattr(owner, name)) for owner, name in _row_attributes(side, 1, set())]
        found = [(owner, name, tensors_in(capture(value))) for owner, name, value in held if _has_rows(value, 1)]
        return {(type(owner), name, repr([x.shape for x in tensors])) for owner, name, tensors in found}

    return {entry[:2] for entry in shapes(root) & shapes(single)}


def _places(root: Stateful, sessions: int, common: Container[tuple[type, str]]) -> list[tuple[object, str]]:
    return [
        (owner, name) for owner, name in _row_attributes(root, sessions, set()) if (type(owner), name) not in common
    ]


@contextmanager
def narrowed(root: Stateful, rows: slice, sessions: int, common: Container[tuple[type, str]]) -> Iterator[None]:
    """Inside, `root` has only these sessions. Its attributes are views, so what changes there changes in the whole."""
    wholes = {(id(owner), name): (owner, getattr(owner, name)) for owner, name in _places(root, sessions, common)}
    parts = {place: _view(whole, rows, sessions) for place, (_, whole) in wholes.items()}
    for place, (owner, _) in wholes.items():
        object.__setattr__(owner, place[1], parts[place])
    try:
        yield
        for owner, name in _places(root, 1, common):
            part, now = parts.get((id(owner), name)), getattr(owner, name)
            if now is not part and (len(now) == 1 if part is None else not _filled(part, now)):
                raise ValueError(
                    f"{type(owner).__name__}.{name} was made, or changed its shape, in one session's round. "
                    "Make it in __init__, with a row for each session."
                )
    finally:
        for place, (owner, whole) in wholes.items():
            object.__setattr__(owner, place[1], whole)


@contextmanager
def others_put_back(root: Stateful, rows: slice, sessions: int, common: Container[tuple[type, str]]) -> Iterator[None]:
    """Inside, `root` has all its sessions. Afterwards, all but these are as they were."""

    def others() -> list[list[Any]]:
        spans = [span for span in (slice(0, rows.start), slice(rows.stop, sessions)) if span.start < span.stop]
        return [[_view(getattr(*place), span, sessions) for span in spans] for place in places]

    places = _places(root, sessions, common)
    kept = copied(capture(others()))
    yield
    restore(others(), kept)


def _has_rows(value: Any, sessions: int) -> bool:
    """Twin nets give a session several entries."""
    if isinstance(value, (dict, list, tuple)):
        items = list(value.values() if isinstance(value, dict) else value)
        return bool(items) and all(_has_rows(item, sessions) for item in items)
    return isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0 and len(value) % sessions == 0


def _rows_of(values: Any, rows: slice, sessions: int) -> Any:
    each = len(values) // sessions
    return values[rows.start * each : rows.stop * each]


def _view(value: Any, rows: slice, sessions: int) -> Any:
    if isinstance(value, dict):
        return {key: _view(item, rows, sessions) for key, item in value.items()}
    if isinstance(value, list | tuple) and _has_rows(value, sessions):
        return getattr(value, "_make", type(value))(_view(item, rows, sessions) for item in value)
    return _rows_of(value, rows, sessions)


def _filled(view: Any, now: Any) -> bool:
    """Writes what was assigned in place of a view into that view. Says whether it fitted."""
    if isinstance(view, dict | list | tuple):
        ours, theirs = (list(side.values() if isinstance(side, dict) else side) for side in (view, now))
        return len(ours) == len(theirs) and all(map(_filled, ours, theirs))
    return restore(view, capture(now)) is view
