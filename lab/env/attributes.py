"""Finds which of an env's attributes have changed, so that a counter is saved and constant data is not."""

import contextlib
import pickle
import random
import zlib
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from operator import is_
from types import CellType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch

from lab.core import links
from lab.core.links import FIXED, INDEXED, Place, Unlinked, is_data, is_flat, put
from lab.core.objects import SCALARS, SETTINGS, Unsavable, attributes, declared, has_state_dict, is_generator
from lab.core.recipes import recipe
from lab.core.state import capture, copied, equal, restore, tensors_in

_LARGE = 2**16
"""From these bytes on, a value is looked at only for a checkpoint. Arrays may have 8 times as many."""
_DEPTH, _FEW = 4, 100
"""How many attributes deep a value may lie, and how many items a list or a dict on the way there may have."""
Change = tuple[Any, ...]
"""A place; whether it is a `state`, changed `in place`, `new`, `deleted` or `lost`; the captured value; its links."""
_GLOBAL = {id(random.random.__self__), id(np.random.random.__self__), id(torch.default_generator)}  # type: ignore[attr-defined]


class EnvAttributes:
    """Watches all that `owners` hold by now. Each such object is known by this place, wherever it moves later.

    An object with a `state_dict` is saved by that, and by the random generators in it. What is native, as a simulator
    is, is left to the replay.
    """

    def __init__(self, owners: dict[Any, Any], digests: dict[int, Any] | None = None) -> None:
        """Envs share `digests`, so that large data which they all hold is read once."""
        self.owners, self.digests, self.apart = owners, digests, _GLOBAL.union(map(id, owners.values()))
        self.holders: dict[Place, tuple[dict[Any, Any], bool]] = {}  # their members, and whether data counts there
        self.first: dict[Place, list[int]] = {}  # the digest of each value that counts as a whole
        self.large, self.renewed = set[Place](), set[Place]()
        self.taken: dict[Place, tuple[Any, bool]] = {}  # objects at the last snapshot, and whether they are missed
        self.built = {place: value for place, value, _ in links.places(owners, held=self._watch) if place}
        self.where = {id(x): ("built", at) for at, x in reversed(self.built.items()) if not isinstance(x, FIXED)}

    def unsaved(self, holder: Any) -> Container[Any]:
        return declared(type(holder), "unsaved")

    def members(self, holder: Any) -> dict[Any, Any]:
        unsaved = self.unsaved(holder)
        held = links.held_by(holder) if isinstance(holder, INDEXED) else attributes(holder)
        held = getattr(holder, "__dict__", {}) if held is None else held
        return {key: part for key, part in held.items() if id(part) not in self.apart and key not in unsaved}

    def _watch(self, value: Any, place: Place) -> dict[Any, Any]:
        """Plain data counts as a whole, but for a large dict, which may hold a data set beside a counter."""
        if not place or (isinstance(value, SETTINGS) and len(place) > 1):
            return {} if place else self.owners
        counts = len(place) == 1 or self.holders[place[:-1]][1]
        if isinstance(value, INDEXED):
            few = len(value) <= _FEW and all(type(key) in SCALARS for key in links.held_by(value))
            opens = few and (not links.is_plain(value) or (isinstance(value, dict) and _is_large(_bytes(value))))
        else:
            shown = not links.is_standard(type(value)) or callable(value) or isinstance(value, CellType)
            opens = shown and not is_data(value) and (hasattr(value, "__dict__") or attributes(value) is not None)
        opens = len(place) == 1 or (opens and len(place) < _DEPTH)
        if isinstance(value, Iterator) and counts and not opens:
            self.first[place] = []
        elif _has_state(value) or (counts and not opens and (is_data(value) or is_flat(value))):
            self.first[place] = self._digest(place, value) if len(place) > 1 else []
        if not opens:
            return {}
        self.holders[place] = self.members(value), counts and not (_has_state(value) or isinstance(value, gym.Space))
        return self.holders[place][0]

    def changes(self, large: bool = False) -> list[Change]:
        """Copies of the small values, or of the large ones. Ask for the small ones first, since they may have grown."""
        found, where, self.taken = list[Change](), dict(self.where), self.taken if large else {}
        for place, how, value in self._changed(large):
            if type(value) in SCALARS:
                found += [(place, how, value)] * (not large)
            elif (place in self.large) == large:
                found += self._packed(place, how, value, where)
        return found

    def all_changes(self) -> list[Change]:
        """For an env that has no replay."""
        return [*self.changes(), *self.changes(large=True), *self.outlasting()]

    def outlasting(self) -> list[Change]:
        """Call it after the reset that follows `changes`. What is still there is lost if it was missed, and is saved
        now if it was skipped."""
        found, skipped, self.renewed = list[Change](), self.renewed, set(self.taken)
        for place, (value, missed) in list(self.taken.items()):
            with contextlib.suppress(LookupError, AttributeError, ValueError):
                if links.at(self.owners, place) is value:
                    self.renewed.remove(place)
                    found += [(place, "lost", type(value).__name__)] * missed
                    found += (
                        self._packed(place, "new", value, dict(self.where)) if place in skipped and not missed else []
                    )
        return found

    def _changed(self, large: bool) -> Iterator[tuple[Place, str, Any]]:
        """An empty digest says nothing."""
        same = set()
        for place, digest in self.first.items():
            if (place in self.large) == large:
                if digest and self._digest(place, self.built[place]) == digest:
                    same.add(place)
                else:
                    yield place, how_changed(self.built[place]), self.built[place]
        for place, (before, counts) in self.holders.items():
            now = self.members(holder := self.built[place])
            if all(map(is_, now.values(), before.values())) and [*now] == [*before]:
                continue
            if counts and isinstance(holder, INDEXED):
                yield place, "in place", holder
                continue
            yield from (((*place, key), "deleted", None) for key in before if counts and key not in now)
            for key, value in now.items():
                was = before.get(key, before)
                if value is was or (type(value) in SCALARS and equal(value, was)):
                    continue
                if counts or _has_state(value):
                    at, again = (*place, key), type(value) is type(was) and id(value) not in self.where
                    alike = again and at in same and (large or _has_state(value))  # as data that is read again
                    if not (alike and self._digest(at, value) == self.first[at]):
                        yield at, "state" if again and has_state_dict(value) else "new", value

    def _packed(self, place: Place, how: str, value: Any, where: dict[int, Place]) -> list[Change]:
        """Nothing if it cannot be saved, or has just become large."""
        if how == "state":
            return [(place, how, copied(capture(value)))]
        simple = id(value) in where or callable(value) or isinstance(value, Iterator)
        if how == "new" and not (simple or is_flat(value)):
            self.taken[place] = value, False
            if place in self.renewed:  # a whole level that each reset builds anew is not worth the time
                return []
        try:
            saved, ties, own = links.packed(value, place, where, known=how == "in place")
        except Unlinked as error:
            inner, part = error.args
            swapped = callable(part) and len(inner) <= (how == "in place")
            if swapped or recipe(type(part)) or (isinstance(part, Iterator) and not isinstance(part, SETTINGS)):
                self.taken[place + inner] = part, True
            return []
        if place not in self.large and not isinstance(value, Iterator):
            arrays = (x.nbytes // 8 for x in tensors_in(saved))  # a pickle would hold what it is tied to as well
            if sum(arrays, 64 * len(ties)) > _LARGE if ties else _is_large(_bytes(value)):
                self.large.add(place)
                return []
        where |= {key: there for key, there in own.items() if key not in where}
        return [(place, how, copied(saved), ties)]

    def _digest(self, place: Place, value: Any) -> list[int]:
        """Also notes whether the value is large."""
        known = self.digests and self.digests.get(id(value))
        parts = [] if known else _bytes(value)
        digest = known[0] if known else list(map(zlib.crc32, parts))
        if known or _is_large(parts):
            self.large.add(place)
            if self.digests is not None:
                self.digests[id(value)] = digest, value
        return digest

    def load(self, changes: Iterable[Change]) -> list[Place]:
        """Returns the places that lead nowhere. Raises Unsavable if something was lost."""
        loaded, missing = dict[Any, Any](built=self.built), []
        for place, how, saved, *ties in changes:
            if any(key in self.unsaved(self.built.get(place[:at])) for at, key in enumerate(place)):
                continue  # since the run's code was edited
            if how == "lost":
                owner = place[0] if isinstance(place[0], str) else type(self.owners[place[0]]).__name__
                raise Unsavable(saved, owner, tuple(map(str, place[1:])))
            try:
                self._put(place, how, capture(saved), ties and ties[0], loaded)
            except LookupError:
                missing.append(place)
        return missing

    def _put(self, place: Place, how: str, saved: Any, ties: Any, loaded: dict[Any, Any]) -> None:
        if how == "state":
            restore(self.built[place], saved)
            return
        holder, key = self.built[place[:-1]], place[-1]
        loaded[place] = current = self.built[place] if how == "in place" else self.members(holder).get(key)
        if how == "deleted":
            with contextlib.suppress(AttributeError):
                delattr(holder, key)
            return
        if not ties and (how == "in place" or id(current) not in self.where) and current is not None:
            with contextlib.suppress(Unsavable):
                if is_flat(current) and equal(capture(current), saved):
                    return  # and it stays tied to whatever else holds it
        target = current if how == "in place" else current.copy() if isinstance(current, defaultdict) else None
        if isinstance(target, list | dict | set | deque):
            target.clear()  # since its items may be parts of a data set
        loaded[place] = restore(target, saved)
        for inner, link in ties:
            put(loaded, (place, *inner), links.followed(loaded, *link))
        if how == "new":
            put(holder, (key,), loaded[place])
        elif (new := loaded[place]) is not current:  # as an iterator or a DataFrame is
            self.where[id(new)] = self.where.pop(id(current), ("built", place))
            for at in [at for at, value in self.built.items() if value is current]:
                self.built[at] = self.holders[at[:-1]][0][at[-1]] = new
                put(self.built, (at[:-1], at[-1]), new)


def how_changed(value: Any) -> str:
    return "state" if _has_state(value) else "in place"


def _has_state(value: Any) -> bool:
    return is_generator(value) or has_state_dict(value)


def _bytes(value: Any) -> list[Any]:
    """For comparing: a pickle, then the arrays that it refers to, which are not copied."""
    for dumps in (pickle.dumps, cloudpickle.dumps):  # the second is slower, and takes a function's own classes
        with contextlib.suppress(Exception):
            arrays: list[pickle.PickleBuffer] = []
            own = dumps(value.state_dict() if has_state_dict(value) else value, 5, buffer_callback=arrays.append)
            return [own, *(array.raw() for array in arrays)]
    return []


def _is_large(parts: list[Any]) -> bool:
    return sum(map(len, parts[:1])) + sum(map(len, parts[1:])) // 8 > _LARGE
