"""What the user's code keeps in globals and on classes, which all the sessions and envs of a process share."""

import contextlib
import inspect
from collections.abc import Container, Iterable, Iterator
from typing import Any

import gymnasium as gym

from lab.core import registry, snapshot, sources
from lab.core.links import is_data, put
from lab.core.objects import declared
from lab.core.scripts import SCRIPTS
from lab.core.secrecy import masked
from lab.env.attributes import Change, EnvAttributes, how_changed


class _Globals:
    """A module's, as attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class SharedState(EnvAttributes):
    """Watches the run's modules and classes, and those globals of a script that its classes name."""

    def __init__(self, digests: dict[int, Any] | None = None) -> None:
        code = snapshot.current()
        modules = {name: vars(module) for name, module in code.modules.items() if name not in SCRIPTS}
        self.owners, self.named, self.seen = {name: _Globals(x) for name, x in modules.items()}, set[str](), set[int]()
        self.homes = {*SCRIPTS, *modules}
        for kind, name in (key.split(":", 1) for key in code.hashes):
            known: Any = {"id": gym.registry, "main": vars(code.module("__main__"))}.get(kind)
            part = (known or registry.components(kind)).get(name)  # type: ignore[arg-type]
            self._reach(getattr(part, "entry_point", part))
        for name in sorted(modules):
            for thing in list(modules[name].values()):
                self._reach(thing)
        super().__init__(self.owners, digests)
        self.digests = None

    def _reach(self, thing: Any) -> None:
        thing = thing.__func__ if isinstance(thing, classmethod | staticmethod) else thing
        thing = thing.fget if isinstance(thing, property) else thing
        if not (inspect.isclass(thing) or inspect.isfunction(thing)) or id(thing) in self.seen:
            return
        self.seen.add(id(thing))
        if isinstance(thing, type) and thing.__module__ in self.homes:
            name = thing.__name__
            while name in self.owners:
                name += "'"
            self.owners[name] = thing
            for part in (*thing.__bases__, *vars(thing).values()):
                self._reach(part)
        elif not isinstance(thing, type) and thing.__globals__.get("__name__") in SCRIPTS:
            self.owners.setdefault("__main__", _Globals(thing.__globals__))
            self.named.update(names := list(sources.names_in(thing.__code__)))
            for part in (*map(thing.__globals__.get, names), getattr(thing, "__wrapped__", None)):
                self._reach(part)

    def unsaved(self, holder: Any) -> Container[Any]:
        if isinstance(holder, _Globals):
            return vars(holder).get("unsaved", ())
        return declared(holder if isinstance(holder, type) else type(holder), "unsaved")

    def members(self, holder: Any) -> dict[Any, Any]:
        """The lab seeds a class's spaces anew for each env, and a library's functions look after themselves."""
        if inspect.isfunction(holder):
            own = holder.__globals__.get("__name__") in self.homes
            return super().members(holder) | vars(holder) | {"__defaults__": holder.__defaults__} if own else {}
        if not isinstance(holder, type | _Globals):
            return {} if isinstance(holder, gym.Space) else super().members(holder)
        unsaved, everything = self.unsaved(holder), holder is not self.owners.get("__main__")
        return {
            name: x
            for name, x in vars(holder).items()
            if (everything or name in self.named) and not (name[:2] == "__" or name in unsaved or id(x) in self.apart)
        }

    def all_changes(self, large: bool = True) -> list[Change]:
        """A function or a module that came later is taken for a cache, which will be filled again."""
        found = [*self.changes(), *(self.changes(large=True) if large else ())]
        self.taken = {place: taken for place, taken in self.taken.items() if large and not callable(taken[0])}
        kept = (x for x in found if not isinstance(x[2], str) or masked(x[2], str(x[0][-1])) == x[2])  # no secrets
        return [*kept, *self.outlasting()]

    def count_as_changed(self, changes: Iterable[Change]) -> None:
        for place, how, *_ in changes:
            if how in ("state", "in place") and place in self.first:
                self.first[place] = []
            elif watched := self.holders.get(place if how == "in place" else place[:-1]):
                watched[0][None if how == "in place" else place[-1]] = self

    def copies(self) -> list[Change]:
        """Of the small values that can change in place."""
        wholes = (place for place in (*self.first, *self.holders) if place not in self.large)
        data = [(place, self.built[place]) for place in wholes if is_data(self.built[place])]
        return [x for place, value in data for x in self._packed(place, how_changed(value), value, dict(self.where))]

    def undo(self, copies: list[Change]) -> None:
        for place, how, _ in list(self._changed(large=False)):
            if how in ("new", "deleted") and place[-1] in (members := self.holders[place[:-1]][0]):
                put(self.built, (place[:-1], place[-1]), members[place[-1]])
            elif how == "new":
                delattr(self.built[place[:-1]], place[-1])
        changed = {place for place, *_ in self._changed(large=False)}
        self.load(copy for copy in copies if copy[0] in changed)


class RunGlobals:
    """Those of a group of sessions. What its envs put there as they are made, as into a cache, is not saved."""

    @contextlib.contextmanager
    def starting(self, saved: list[Change]) -> Iterator[None]:
        """The envs are made inside. Their replays may read the saved values, and may change them."""
        self.before = before = SharedState(digests := dict[int, Any]())
        self.copies = before.copies()
        before.load(saved)
        yield
        self.watch = watch = SharedState(digests)
        watch.where = {key: place for key, place in watch.where.items() if before.where.get(key) == place}
        watch.count_as_changed(saved)
        watch.load(saved)

    def changes(self, large: bool = True) -> list[Change]:
        return self.watch.all_changes(large)

    def put_back(self) -> None:
        """For a process that goes on to start another group."""
        self.before.undo(self.copies)


def named(changes: Iterable[Change]) -> str:
    return ", ".join(dict.fromkeys(".".join(map(str, place[:2])) for place, *_ in changes))
