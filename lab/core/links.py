"""What a captured state does not show: which places hold one object, and which hold other code than they began with."""

import contextlib
import copy
import io
import sys
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Container, Iterator
from enum import Enum
from functools import reduce
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from lab.core import snapshot
from lab.core.objects import (
    GENERATORS,
    SCALARS,
    SETTINGS,
    Unsavable,
    attributes,
    declared,
    has_state_dict,
    is_closed,
    package_of,
    saved_attributes,
)
from lab.core.options import Options
from lab.core.recipes import recipe
from lab.core.scripts import SCRIPTS
from lab.core.state import REBUILT, Stateful, state_of

Place = tuple[Any, ...]
"""Names, keys and indices, from the root down."""
Link = tuple[Any, ...]
"""How to put one place right: a kind, and what that needs."""
_CODE = (FunctionType, BuiltinFunctionType, MethodType, *SETTINGS)
INDEXED = (dict, list, tuple, deque)
FIXED = (tuple, frozenset, bytes, Enum, np.generic)
_HOLDERS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
_DATA = (*INDEXED, *FIXED, *SCALARS, *GENERATORS, set, Tensor, np.ndarray)


def held_by(value: Any, place: Place = ()) -> dict[Any, Any]:
    """By name, key or index. Nothing, for what is saved as a whole."""
    if isinstance(value, INDEXED):
        return value if isinstance(value, dict) else dict(enumerate(value))
    whole = isinstance(value, _CODE) or (is_data(value) and not isinstance(value, Stateful))
    return {} if whole or is_closed(value) or not attributes(value) else saved_attributes(value)


def places(
    root: Any, without: Container[str] = (), held: Callable[[Any, Place], dict[Any, Any]] = held_by
) -> Iterator[tuple[Place, Any, Place]]:
    """Each place that holds more than a number or text, with its value and the first place that holds that."""
    first: dict[int, Place] = {}

    def visit(value: Any, place: Place) -> Iterator[tuple[Place, Any, Place]]:
        known = place if isinstance(value, tuple) else first.setdefault(id(value), place)
        yield place, value, place if isinstance(value, _CODE) else known
        if known == place:
            for key, item in held(value, place).items():
                if type(item) not in SCALARS and type(key) in SCALARS and (place or key not in without):
                    yield from visit(item, (*place, key))

    return visit(root, ())


def at(root: Any, place: Place) -> Any:
    return reduce(lambda x, key: x[key] if isinstance(x, INDEXED) else getattr(x, key), place, root)


def put(root: Any, place: Place, value: Any) -> None:
    holder, key = at(root, place[:-1]), place[-1]
    if isinstance(holder, tuple) and len(place) > 1:
        put(root, place[:-1], getattr(holder, "_make", type(holder))([*holder[:key], value, *holder[key + 1 :]]))
    elif isinstance(holder, INDEXED):
        holder[key] = value  # type: ignore[index]
    else:
        (setattr if isinstance(holder, type) else object.__setattr__)(holder, key, value)


class Links:
    """Those of `root` that differ from how it was built."""

    def __init__(self, root: Any) -> None:
        self.root, self.built = root, {place: (value, first) for place, value, first in places(root)}
        self.names, self.kind = list(vars(root)), type(root)
        self.awaited: list[Place] = []
        """The functions that a checkpoint's root had made for itself, and that this one is trusted to make again."""

    def changes(self, without: Container[str] = ()) -> dict[Place, Link]:
        found, now = dict[Place, Link](), list(places(self.root, without))
        where = {id(value): first for _, value, first in now}
        for place, value, first in now:
            before, tied_to = self.built.get(place, (None, place))
            if first != place:
                if first != tied_to or value is not before:
                    found[place] = "same", first
            elif link := _link_to(value, before, where) or _placement(value, before, where, files=not without):
                found[place] = link
            elif tied_to != place:
                found[place] = ("apart",)
        if link := _link_to(type(self.root), self.kind, where):
            found["__class__",] = link
        found |= dict.fromkeys(self.missing(), ("late",))
        return found | {(name,): ("deleted",) for name in self.names if name not in vars(self.root)}

    def missing(self) -> list[Place]:
        held = {place for place, _, _ in places(self.root)} if self.awaited else ()
        self.awaited = [place for place in self.awaited if place not in held]
        return self.awaited

    def losses(self, links: dict[Place, Link]) -> Iterator[str]:
        """A message for each place that a resume could not put right."""
        for place, (kind, *needs) in links.items():
            if kind == "lost":
                yield (
                    f"{'.'.join(map(str, (owner := type(self.root).__name__, *place)))} had come to hold {needs[0]}, "
                    "which cannot be saved. Make it in __init__, and keep a number that says whether it is in use. "
                    f"If a resume may build it afresh, add unsaved = {place[:1]} to {owner}."
                )

    @contextlib.contextmanager
    def restoring(self, links: dict[Place, Link]) -> Iterator[None]:
        """The values are restored inside. Raises ValueError if a place cannot be put right."""
        links = {place: link for place, link in links.items() if place[0] not in declared(type(self.root), "unsaved")}
        for loss in self.losses(links):
            raise ValueError(loss)
        for place, (kind, *_) in links.items():
            if kind in ("apart", "same", "view"):  # or its values would be written into what it was built with
                with contextlib.suppress(LookupError, AttributeError, TypeError):
                    if not is_closed(value := at(self.root, place)):
                        put(self.root, place, copy.deepcopy(value))
        yield
        for place, (kind, *needs) in links.items():
            # A policy has one session's share of a list, whose values are right anyway.
            with contextlib.suppress(*((LookupError, TypeError) if kind == "same" else ())):
                if kind == "deleted":
                    vars(self.root).pop(place[0], None)
                elif kind == "options":
                    put(self.root, place, self.built[place][0].model_copy(update=needs[0]))
                elif kind == "late":
                    self.awaited.append(place)
                elif kind == "file":
                    _wind(at(self.root, place), *needs)
                elif kind == "view":
                    put(self.root, place, _view(at(self.root, needs[0]), at(self.root, place).shape, *needs[1:]))
                elif kind != "apart":
                    put(self.root, place, followed(self.root, kind, *needs))


def followed(root: Any, kind: str, *needs: Any) -> Any:
    """What a link leads to."""
    if kind == "named":
        home = snapshot.current().module("__main__") if needs[0] in SCRIPTS else sys.modules[needs[0]]
        return reduce(getattr, needs[1].split("."), home)
    return Path(needs[0]) if kind == "path" else reduce(getattr, needs[1:], at(root, needs[0]))


def _link_to(value: Any, before: Any, where: dict[int, Place]) -> Link | None:
    """For what values alone cannot rebuild. None for data, and for what its owner makes when it is first needed."""
    if not isinstance(value, _CODE):
        late = has_state_dict(value) and not isinstance(value, Stateful) and type(value) is not type(before)
        return ("lost", f"a {type(value).__name__} that __init__ did not put there") if late else None
    if value is before or (type(value) is type(before) and value == before):
        return None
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
    again = getattr(value, "__code__", 0) is getattr(before, "__code__", 1)  # its closure is saved as data
    again = again and len({repr((x.__defaults__, x.__kwdefaults__)) for x in (value, before)}) == 1
    remade = before is None or again or not callable(value)
    return None if remade and not isinstance(value, Options) else ("lost", f"another {type(value).__name__}")


def _placement(value: Any, before: Any, where: dict[int, Place], files: bool) -> Link | None:
    """Where a view has come to point, how far a file has been read, or that a function came after `__init__`."""
    if isinstance(value, io.IOBase) and files and value is before and not value.closed and value.readable():
        try:
            return "file", value.tell(), getattr(value, "getvalue", lambda: None)()
        except OSError:
            return "lost", "a file that is being iterated over"
    if isinstance(value, FunctionType) and before is None:
        return ("late",)
    if value is before or not isinstance(value, np.ndarray | Tensor):
        return None
    base, earlier = (getattr(one, "_base" if isinstance(one, Tensor) else "base", None) for one in (value, before))
    if base is None or id(base) not in where or base.dtype != value.dtype:
        return ("apart",) if id(earlier) in where else None
    if isinstance(value, Tensor):
        return "view", where[id(base)], value.storage_offset() - base.storage_offset(), value.stride()
    return "view", where[id(base)], value.ctypes.data - base.ctypes.data, value.strides


def _view(base: Any, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Any:
    if isinstance(base, Tensor):
        return base.as_strided(shape, strides, base.storage_offset() + offset)
    return np.ndarray(shape, base.dtype, base.ravel("K"), offset, strides)


def _wind(file: Any, position: int, contents: Any) -> None:
    if contents is not None:
        file.truncate(file.seek(0))
        file.write(contents)
    file.seek(position)


class Unlinked(Exception):
    """Has the place and the value of a part that neither data nor a link can stand for."""


def packed(value: Any, place: Place, where: dict[int, Place], known: bool) -> tuple[Any, list[Any], dict[int, Place]]:
    """It as captured, links for its code and for those of its parts that are in `where`, and where the others lie.

    It can be rebuilt from nothing. With `known`, it is in `where` itself, and has changed. Raises Unlinked.
    """
    links, linked, own = dict[Place, Link](), list[int](), dict[int, Place]()
    walk = places(value, held=lambda part, inner: {} if inner in links else held_by(part))
    try:
        for inner, part, first in walk:
            if id(part) in where and (inner or not known):
                links[inner] = "same", where[id(part)]
                linked.append(id(part))
            elif first != inner and (first == inner[: len(first)] or is_flat(part)):  # a denser web would take ages
                links[inner] = "same", (place, *first)
            elif (link := _link_to(part, None, where)) and link[0] != "lost":
                links[inner] = link
                linked.append(id(part))
            elif link or first != inner or not (is_data(part) or _is_buildable(type(part))):
                raise Unlinked(inner, part)
            elif isinstance(part, Iterator) and (parts := recipe(type(part))):
                parts[0](part)
            elif not isinstance(part, FIXED):
                own[id(part)] = place, *inner
        inner, part = (), value
        saved = state_of(None, {"value": value}, linked).get("value", REBUILT)
    except (Unsavable, RecursionError):
        raise Unlinked(inner, part) from None
    return saved, list(links.items()), own


def is_data(value: Any) -> bool:
    """Whether `capture` knows its kind, and does not go by its attributes."""
    return isinstance(value, _DATA) or recipe(type(value)) is not None or has_state_dict(value)


def is_plain(value: Any) -> bool:
    """Whether it is data throughout, and has no part with a life of its own."""
    if isinstance(value, (*INDEXED, set)):
        return all(type(x) in SCALARS or is_plain(x) for x in (value.values() if isinstance(value, dict) else value))
    return is_data(value) and not (isinstance(value, (Iterator, *GENERATORS)) or has_state_dict(value))


def is_flat(value: Any) -> bool:
    """Plain data, or an object of such."""
    return is_plain(value) or (_is_buildable(type(value)) and is_plain(attributes(value) or {}))


def is_standard(kind: type) -> bool:
    """Objects of the standard library stand for processes, files and the like, which a resume makes anew."""
    return package_of(kind) in sys.stdlib_module_names and not issubclass(kind, _HOLDERS)


def _is_buildable(kind: Any) -> bool:
    return not (is_standard(kind) or hasattr(kind, "__del__") or issubclass(kind, _CODE)) and (
        kind.__new__ is object.__new__ or kind is SimpleNamespace
    )
