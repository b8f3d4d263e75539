"""The attributes in which an env keeps state from one episode to the next, such as a counter or a random generator."""

import contextlib
import copy
import pickle
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from torch import Tensor

from lab.core.objects import SCALARS, declared, has_state_dict, is_generator
from lab.core.state import CLASS, capture, copied, equal, is_data, restore

LARGE = 2**16
"""From these bytes on, a value is looked at only for a checkpoint. Arrays may have 8 times as many."""
DEPTH, FEW = 4, 100
"""How many attributes deep a value may lie, and how many items a list or a dict on the way there may have."""
Path = tuple[Any, ...]
Change = tuple[Path, str, Any]
"""A captured value, and how it is put back: as the `state` of an object, `in place`, or as a `new` value."""
_CONTAINERS = (dict, list, set, deque)


class EnvAttributes:
    """Finds the values in some objects that have changed since this was made, so constant data is never saved.

    An object with a `state_dict` is saved by that, and by the random generators in it.
    """

    def __init__(self, owners: dict[Any, Any], digests: dict[int, Any] | None = None) -> None:
        """Envs share `digests`, so that large data which they all hold is read once."""
        self.owners, self.digests, self.large = owners, digests, set[Path]()
        self.first: dict[Path, tuple[Any, Any]] = {}  # each value as it was, and its digest
        self.find_objects()
        self.first = {path: (value, self._digest(path, value)) for path, value in self._values()}

    def find_objects(self) -> None:
        """Those whose attributes or items are watched, each with whether its plain ones are."""
        self.objects: dict[Path, tuple[Any, bool]] = {}
        self.seen = set(map(id, self.owners.values()))

        def visit(owner: Any, path: Path, plain: bool) -> None:
            plain = plain and not (has_state_dict(owner) or isinstance(owner, gym.Space))
            self.objects[path] = owner, plain
            for key, part in self._members(owner) if len(path) < DEPTH else ():
                if self.looks_into(part):
                    self.seen.add(id(part))
                    visit(part, (*path, key), plain)

        for name, owner in self.owners.items():
            visit(owner, (name,), True)

    def changes(self, large: bool = False) -> list[Change]:
        """Copies of the small values, or of the large ones. Ask for the small ones first, since they may have grown."""
        found = []
        for path, value in self._values():
            first, digest = self.first.get(path, (None, None))
            changed = (path in self.large) == large and (len(path) == 1 or self._digest(path, value) != digest)
            if changed and (path in self.large) == large and (_has_state(value) or self._is_whole(value)):
                how = "state" if _has_state(value) else "in place" if value is first else "new"
                found.append((path, how, copied(capture(value))))
        return found

    def all_changes(self) -> list[Change]:
        return [*self.changes(), *self.changes(large=True)]

    def load(self, changes: Iterable[Change]) -> list[Path]:
        """Returns the paths that lead nowhere, since the env makes some object only later."""
        return [path for path, how, saved in changes if not self._put(path, how, capture(saved))]

    def is_value(self, value: Any) -> bool:
        """Whether it is plain data. Other objects may be tied to each other, so only their attributes can be."""
        if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            return all(map(self.is_value, value.values() if isinstance(value, dict) else value))
        if hasattr(value, "__dict__") and not isinstance(value, Enum | Tensor):
            return (isinstance(value, SimpleNamespace) or is_dataclass(type(value))) and self.is_value(vars(value))
        if isinstance(value, np.ndarray):
            return value.dtype != object
        return not (callable(value) or _has_state(value)) and is_data(value)

    def looks_into(self, part: Any) -> bool:
        """Plain data is saved whole, but for a large dict or dataclass, which may hold a data set beside a counter."""
        if _has_state(part) or _held(part) is None:
            return False
        return not self._is_plain(part, alone=False) or (not isinstance(part, list | tuple) and _is_large(_bytes(part)))

    def _members(self, owner: Any) -> Iterator[tuple[Any, Any]]:
        unsaved = declared(type(owner), "unsaved")
        for key, part in list((_held(owner) or {}).items()):
            if isinstance(key, (str, int)) and id(part) not in self.seen and key not in unsaved:
                yield key, part

    def _values(self) -> Iterator[tuple[Path, Any]]:
        for path, (owner, plain) in self.objects.items():
            yield from [(path, owner)] * has_state_dict(owner)
            for key, value in self._members(owner):
                known = self.first.get(at := (*path, key), (None,))[0] is value
                if known and at in self.first and type(value) in SCALARS:
                    continue  # the usual case
                long = isinstance(value, _CONTAINERS) and len(value) > FEW  # looked through only once it has changed
                if _has_state(value) or (plain and (known or long or self._is_plain(value) or _has_odd_keys(value))):
                    yield at, value

    def _is_plain(self, value: Any, alone: bool = True) -> bool:
        """An object that the env makes later counts too, if it holds nothing but plain data."""
        try:
            flat = alone and not (callable(value) or isinstance(value, (*_CONTAINERS, tuple))) and _held(value)
            return self.is_value(value) or bool(flat and self.is_value(flat))
        except Exception:  # as of a list that holds itself
            return False

    def _is_whole(self, value: Any) -> bool:
        """Also a list or a dict of such objects, which is too long or too oddly keyed to look into, or came later."""
        items = value.values() if isinstance(value, dict) else value if isinstance(value, _CONTAINERS) else [value]
        return self._is_plain(value) or all(map(self._is_plain, items))

    def _digest(self, path: Path, value: Any) -> list[int]:
        """Also notes whether the value is large."""
        known = self.digests and self.digests.get(id(value))
        parts = [] if known else _bytes(value)
        digest = known[0] if known else list(map(zlib.crc32, parts))
        if len(path) > 1 and (known or _is_large(parts)):
            self.large.add(path)
            if self.digests is not None:
                self.digests[id(value)] = digest, value
        return digest

    def _put(self, path: Path, how: str, saved: Any) -> bool:
        owner = self.objects.get(path[:-1], (None,))[0] if len(path) > 1 else self.owners
        if (members := owner if isinstance(owner, dict) else _held(owner)) is None:
            return False
        current, known = members.get(path[-1]), path[-1] in members
        if how == "state" and (
            current is not None or not (isinstance(saved, dict) and CLASS in saved)
        ):  # a generator can be made anew
            return _has_state(current) and restore(current, saved) is current
        if known and self._is_plain(current) and equal(capture(current), saved):
            return True  # and it stays tied to whatever else holds it
        if isinstance(current, _CONTAINERS) and (
            how == "new" or self.is_value(current)
        ):  # emptied, since its items may be parts of a data set
            (current := current if how == "in place" else copy.copy(current)).clear()
        elif how == "new":
            current = None
        (owner if known and isinstance(owner, list) else members)[path[-1]] = restore(current, saved)
        return True


def _has_state(value: Any) -> bool:
    return is_generator(value) or has_state_dict(value)


def _has_odd_keys(value: Any) -> bool:
    return isinstance(value, dict) and not all(isinstance(key, str | int) for key in value)


def _held(owner: Any) -> dict[Any, Any] | None:
    """Objects of the standard library stand for processes, files and the like, which a resume makes anew."""
    if isinstance(owner, dict | list | tuple):
        return (
            None
            if len(owner) > FEW or _has_odd_keys(owner)
            else owner
            if isinstance(owner, dict)
            else dict(enumerate(owner))
        )
    standard = getattr(type(owner), "__module__", "builtins").partition(".")[0] in sys.stdlib_module_names
    return None if standard and not isinstance(owner, SimpleNamespace) else getattr(owner, "__dict__", None)


def _bytes(value: Any) -> list[Any]:
    """For comparing: a pickle, then the arrays that it refers to, which are not copied."""
    for dumps in (pickle.dumps, cloudpickle.dumps):  # the second is slower, and takes a function's own classes
        with contextlib.suppress(Exception):
            arrays: list[pickle.PickleBuffer] = []
            own = dumps(value.state_dict() if has_state_dict(value) else value, 5, buffer_callback=arrays.append)
            return [own, *(array.raw() for array in arrays)]
    return [b""]


def _is_large(parts: list[Any]) -> bool:
    return len(parts[0]) + sum(map(len, parts[1:])) // 8 > LARGE
