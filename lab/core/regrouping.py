"""Makes a state out of rows of other states. That is how a pack is split into trials, and put together from them.

In what the lab stores, every tensor and array leads with the session axis, and numbers and text are common to all
rows. A class that differs names its lists in `listed`, or has a `regroup` of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.core.row_values import RowsDiffer
from lab.core.state import Stateful, capture, declared, tensors_in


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
        each = len(self.state) // self.sessions
        return self.state[self.rows.start * each : self.rows.stop * each]


def regrouped(guide: Any, parts: Sequence[Part], guide_rows: int) -> Any:
    """The rows of `parts`, one after another. `guide` is a fresh object of their kind, with another number of rows."""
    first = parts[0].state
    if isinstance(first, dict | list | tuple) and any(len(part.state) != len(first) for part in parts):
        raise RowsDiffer("their checkpoints are not alike")
    if isinstance(guide, Stateful):
        own = guide.regroup(parts) if hasattr(guide, "regroup") else {}
        members = guide.saved_attributes()

        def member(name: str, values: Sequence[Part]) -> Any:
            if name in declared(type(guide), "listed"):
                return _entries(values)
            if guide.is_undeclared(name) and not isinstance(members.get(name), Stateful):
                return _users(guide, name, values, guide_rows)
            return regrouped(members.get(name), values, guide_rows)

        return {name: member(name, [part.at(name) for part in parts]) for name in first if name not in own} | own
    if isinstance(first, dict):
        known = guide if isinstance(guide, dict) else {}
        return {key: regrouped(known.get(key), [part.at(key) for part in parts], guide_rows) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(regrouped(None, [part.at(i) for part in parts], guide_rows) for i in range(len(first)))
    return torch.cat([part.taken for part in parts]) if isinstance(first, Tensor) and first.ndim else first


def _entries(parts: Sequence[Part]) -> list[Any]:
    return [entry for part in parts for entry in part.taken]


def _users(guide: Stateful, name: str, parts: Sequence[Part], guide_rows: int) -> Any:
    """A user's attribute declares nothing, so its axis is told from what it is with another number of rows."""
    value, _, sessions = parts[0]
    fresh = capture(getattr(guide, name, None))
    if name in declared(type(guide), "not_by_row"):
        return value
    if isinstance(value, list) and isinstance(fresh, list) and (len(value), len(fresh)) == (sessions, guide_rows):
        return _entries(parts)
    now, before = list(tensors_in(value)), list(tensors_in(fresh))
    shapes, fresh_shapes = ([tuple(values.shape) for values in side] for side in (now, before))
    if not now or (shapes == fresh_shapes and all(map(torch.equal, now, (x.to(now[0].device) for x in before)))):
        return value  # a counter, or a constant
    grown = [shape and (shape[0] * sessions // guide_rows, *shape[1:]) for shape in fresh_shapes]
    if shapes != fresh_shapes and (shapes == grown or all(shape[:1] == (sessions,) for shape in shapes)):
        return regrouped(None, parts, guide_rows)
    raise RowsDiffer(f"{type(guide).__name__}.{name} does not lead with the session axis")
