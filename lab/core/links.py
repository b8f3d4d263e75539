"""What a captured state does not show: which places hold one object, and which hold other code than they began with."""

import contextlib
import copy
import sys
from collections import deque
from collections.abc import Container, Iterator
from functools import reduce
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from lab.core.objects import SCALARS, SETTINGS, attributes, has_state_dict, is_closed, saved_attributes
from lab.core.options import Options
from lab.core.state import Stateful

Place = tuple[Any, ...]
"""Names, keys and indices, from the root down."""
Link = tuple[Any, ...]
"""How to put one place right: a kind, and what that needs."""
_CODE = (FunctionType, BuiltinFunctionType, MethodType, *SETTINGS)


def places(root: Any, without: Container[str] = ()) -> Iterator[tuple[Place, Any, Place]]:
    """Each place that holds more than a number or text, with its value and the first place that holds that."""
    first: dict[int, Place] = {}

    def visit(value: Any, place: Place) -> Iterator[tuple[Place, Any, Place]]:
        known = place if isinstance(value, (tuple, *_CODE)) else first.setdefault(id(value), place)
        yield place, value, known
        if known == place:
            for key, item in _held(value).items():
                if type(item) not in SCALARS and type(key) in SCALARS and (place or key not in without):
                    yield from visit(item, (*place, key))

    return visit(root, ())


def _held(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict | list | tuple | deque):
        return value if isinstance(value, dict) else dict(enumerate(value))
    whole = isinstance(value, (Tensor, np.ndarray, *_CODE)) or (
        has_state_dict(value) and not isinstance(value, Stateful)
    )
    return {} if whole or is_closed(value) or not attributes(value) else saved_attributes(value)


class Links:
    """Those of `root` that differ from how it was built."""

    def __init__(self, root: Any) -> None:
        self.root, self.built = root, {place: (value, first) for place, value, first in places(root)}
        self.names = list(vars(root))

    def changes(self, without: Container[str] = ()) -> dict[Place, Link]:
        found, now = dict[Place, Link](), list(places(self.root, without))
        where = {id(value): first for _, value, first in now}
        for place, value, first in now:
            before, tied_to = self.built.get(place, (None, place))
            if first != place:
                if first != tied_to or value is not before:
                    found[place] = "same", first
            elif isinstance(value, _CODE) and not (value is before or value == before):
                if link := _named(value, before, where):
                    found[place] = link
            elif has_state_dict(value) and not isinstance(value, Stateful) and type(value) is not type(before):
                found[place] = "lost", f"a {type(value).__name__} that __init__ did not put there"
            elif tied_to != place:
                found[place] = ("apart",)
        return found | {(name,): ("deleted",) for name in self.names if name not in vars(self.root)}

    @contextlib.contextmanager
    def restoring(self, links: dict[Place, Link]) -> Iterator[None]:
        """The values are restored inside. Raises ValueError if a place cannot be put right."""
        for place, (kind, *needs) in links.items():
            if kind == "lost":
                raise ValueError(
                    f"{'.'.join(map(str, (type(self.root).__name__, *place)))} had come to hold {needs[0]}, which "
                    "cannot be saved. Make it in __init__, and keep a number that says whether it is in use."
                )
            if kind in ("apart", "same"):  # or its values would be written into what it was built with
                with contextlib.suppress(LookupError, AttributeError, TypeError):
                    if not is_closed(value := self._at(place)):
                        self._put(place, copy.deepcopy(value))
        yield
        for place, (kind, *needs) in links.items():
            # A policy has one session's share of a list, and a tuple cannot change. Their values are right anyway.
            with contextlib.suppress(*((LookupError, TypeError) if kind == "same" else ())):
                if kind == "deleted":
                    vars(self.root).pop(place[0], None)
                elif kind != "apart":
                    self._put(place, self._value(place, kind, *needs))

    def _value(self, place: Place, kind: str, *needs: Any) -> Any:
        if kind == "options":
            return self.built[place][0].model_copy(update=needs[0])
        if kind == "named":
            return reduce(getattr, needs[1].split("."), sys.modules[needs[0]])
        return Path(needs[0]) if kind == "path" else reduce(getattr, needs[1:], self._at(needs[0]))

    def _at(self, place: Place) -> Any:
        return reduce(
            lambda x, key: x[key] if isinstance(x, dict | list | tuple | deque) else getattr(x, key), place, self.root
        )

    def _put(self, place: Place, value: Any) -> None:
        if isinstance(holder := self._at(place[:-1]), dict | list | tuple | deque):
            holder[place[-1]] = value  # type: ignore[index]
        else:
            object.__setattr__(holder, place[-1], value)


def _named(value: Any, before: Any, where: dict[int, Place]) -> Link | None:
    """None for what its owner makes when it is first needed, and so will make again."""
    if isinstance(value, MethodType) and id(value.__self__) in where:
        return "method", where[id(value.__self__)], value.__name__
    if isinstance(value, Options) and type(value) is type(before):
        changed = {key: item for key, item in value if item is not getattr(before, key)}
        if all(type(item) in SCALARS for item in changed.values()):
            return "options", changed
    if isinstance(value, PurePath):
        return "path", str(value)
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    for title in (name, getattr(value, "__name__", "")):
        with contextlib.suppress(AttributeError, KeyError):
            if reduce(getattr, title.split("."), sys.modules[module]) is value:
                return "named", module, title
    remade = before is None or getattr(value, "__code__", 0) is getattr(before, "__code__", 1) or not callable(value)
    return None if remade and not isinstance(value, Options) else ("lost", f"another {type(value).__name__}")
