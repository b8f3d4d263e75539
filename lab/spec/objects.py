"""Gives names to the classes, functions and data that a Python caller has put in a spec, which itself stays JSON.

They are registered as the caller's, and so go into the run's snapshot like any class of a script.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from lab.core import registry
from lab.core.code_files import digest
from lab.core.errors import SpecError
from lab.core.hashing import hash_of, script_folder

_PLACES: dict[str, registry.Kind] = {
    r"\bkwargs\.": "object",
    r"\bwrappers(\.\d+)*(\.name)?$": "wrapper",
    r"\benv(\.name)?(\.\d+)?$|^study\.envs\.\d+$": "env",
}


class Name(str):
    """It keeps what it stands for, so that a loaded spec means the same after another has used that name."""

    kind: registry.Kind
    thing: Any


class Namer:
    """For one spec, within which two things never share a name."""

    def __init__(self) -> None:
        self.names: dict[tuple[str, str], Name] = {}

    def __call__(self, thing: Any, path: Sequence[str]) -> Any:
        """None for what cannot stand at this path."""
        if isinstance(thing, Name):
            return self._register(thing.kind, thing.thing, str(thing))
        where = re.sub(r"__[a-z_]+", "", ".".join(path))
        if "meta.baselines." in where and callable(thing):
            return self._register("object", thing, f"{getattr(thing, '__name__', '').strip('<>') or 'my'}_rule")
        kind = next((kind for place, kind in _PLACES.items() if re.search(place, where)), None)
        if kind == "object":
            key = re.findall(r"[^.]+", where.rstrip("0123456789."))[-1]
            return {"$object": self._register(kind, thing, _tagged(key, thing))}
        if kind == "env" and not isinstance(thing, type) and hasattr(thing, "step"):
            raise SpecError(
                f"{where}: is one env, and each seed and each evaluation needs its own. Give its class, with "
                "env.kwargs, or a function that makes it, such as lambda: MyEnv(size=5)."
            )
        own = getattr(getattr(thing, "func", thing), "__name__", "")
        if not (isinstance(thing, type) or (kind and callable(thing))):
            return None
        if thing is getattr(gym.wrappers, own, None) or (not kind and thing.__module__.startswith("torch.")):
            return own  # such as an activation, a loss or an optimiser
        if not kind or (isinstance(thing, type) and hasattr(thing, "advance") and not issubclass(thing, gym.Env)):
            try:
                kind = registry.kind_of(thing)
            except SpecError as error:
                raise SpecError(f"{where}: {error}") from None
        known = [
            name
            for name, other in registry.components(kind).items()
            if other is thing and not re.search(r"_[0-9a-f]{8}$", name)
        ]
        if known and known[0] in registry.shipped(kind):
            return own if own in known else known[0]
        if not (known or isinstance(thing, type) or getattr(thing, "__qualname__", "").isidentifier()):
            own = _tagged(own if own.isidentifier() else f"my_{kind}", thing)  # a lambda, a closure or a partial
        return self._register(kind, thing, known[0] if known else own)

    def _register(self, kind: registry.Kind, thing: Any, wanted: str) -> Name:
        shipped = {name.lower() for name in (*registry.shipped(kind), *vars(gym.wrappers))}
        for text in (wanted + f"_{count}" * (count > 1) for count in itertools.count(1)):
            taken = self.names.get((kind, text.lower()))
            if text.lower() not in shipped and (taken is None or taken.thing is thing):
                break
        name = self.names[kind, text.lower()] = Name(text)
        name.kind, name.thing = kind, thing
        if registry.components(kind).get(text) is not thing:
            registry.register(thing, text, kind=kind)
        return name


def _tagged(stem: str, thing: Any) -> str:
    """What has no name of its own is named by its content, so that a saved spec cannot come to mean another's."""
    hashed, script = hash_of("main", "value", thing, script_folder())
    return f"{stem}_{(hashed or digest(script))[:8]}"
