"""Finds components by the names that specs use."""

import importlib
import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeVar, get_args, overload

from pydantic import BaseModel

from lab.core import snapshot
from lab.core.errors import SpecError
from lab.core.options import Options, match_name
from lab.core.secrecy import VARIABLE, expanded

Kind = Literal["algorithm", "net", "memory", "env", "array_env", "wrapper", "tracker", "object"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Component = TypeVar("Component", bound=type)
Added = TypeVar("Added", bound=Options, covariant=True)

# Importing one of these packages registers what the lab ships of that kind.
_PACKAGES = {
    "algorithm": "lab.algorithm",
    "net": "lab.net",
    "memory": "lab.memory",
    "array_env": "lab.env.classic",
    "tracker": "lab.track",
}
_KIND_OF_BASE: dict[str, Kind] = {
    "lab.algorithm.base.Algorithm": "algorithm",
    "lab.memory.base.Memory": "memory",
    "lab.env.array.ArrayEnv": "array_env",
    "lab.track.base.Tracker": "tracker",
    "torch.nn.modules.module.Module": "net",
    "gymnasium.core.Wrapper": "wrapper",
    "gymnasium.core.Env": "env",
    "gymnasium.vector.vector_env.VectorEnv": "env",
    "pettingzoo.utils.env.ParallelEnv": "env",
    "pettingzoo.utils.env.AECEnv": "env",
}
# Names come in three layers: the base, which nothing displaces; the caller's; and those of the current snapshot.
_base: dict[Kind, dict[str, Any]] = {kind: {} for kind in KINDS}
callers: dict[tuple[str, str], Any] = {}
"""By kind and name."""


@dataclass(frozen=True)
class Choice(Generic[Added]):
    """A component that a spec names. Its block holds the component's own keys, and any that the algorithm adds."""

    name: str
    cls: Any
    options: Options
    added: Added

    def get(self, key: str) -> Any:
        """For the keys that mean the same in any component that has them, such as `seq_len`. None if it has not."""
        return dict(self.options).get(key)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        """Keys that the component lacks are passed over."""
        known = {key: value for key, value in changes.items() if key in type(self.options).model_fields}
        return replace(self, options=self.options.model_copy(update=known))

    def with_secrets(self) -> Any:
        """Its options as the component gets them, with each `${env:NAME}` filled in."""

        def filled(value: Any, key: str) -> Any:
            if isinstance(value, dict):
                return {name: filled(item, key) for name, item in value.items()}
            if type(value) in (list, tuple):
                return type(value)(filled(item, key) for item in value)
            if isinstance(value, BaseModel):
                changes = {name: filled(item, name) for name, item in value if VARIABLE.search(repr(item))}
                return value.model_copy(update=changes) if changes else value
            return expanded(value, f"{self.name}'s {key}") if isinstance(value, str) else value

        return filled(self.options, "")

    def to_dict(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json") | self.added.model_dump(mode="json")


def options_of(component: type) -> type[Options]:
    own = getattr(component, "Options", Options)  # any module may be a net
    if not (isinstance(own, type) and issubclass(own, Options)):
        raise SpecError(f"meta.imports: {component.__name__}.Options should be a subclass of lab.Options.")
    return own


@overload
def register(component: Component, /, *names: str, kind: Kind | None = None) -> Component: ...
@overload
def register(component: str, /, *names: str) -> Callable[[Component], Component]: ...
def register(component: Any, /, *names: str, kind: Kind | None = None) -> Any:
    """Makes a class available to specs: `@register`, `@register("Name", "Alias")` or `register(cls, "Name")`.

    Its base class says what it is: an algorithm, net, memory, env, array env, wrapper or tracker.
    A function that makes an env or wraps one has to be given its `kind`.
    """
    if isinstance(component, str):
        return lambda cls: register(cls, component, *names)
    kind, names = kind or kind_of(component), names or (component.__name__,)
    base, package = shipped(kind), _PACKAGES.get(kind)
    if package and getattr(importlib.import_module(package).__spec__, "_initializing", False):
        base.update(dict.fromkeys(names, component))
        return component
    layer = _layer_of_importer()
    for name in names:
        for taken in (taken for taken in base if taken.lower() == name.lower()):
            raise SpecError(f"The lab's own {kind} is called {taken!r}. Register yours by another name.")
        for key in [key for key in layer if (key[0], key[1].lower()) == (kind, name.lower())]:
            del layer[key]  # a notebook cell that runs again replaces its classes
        layer[kind, name] = component
    return component


def shipped(kind: Kind) -> dict[str, Any]:
    """The base layer: the names that every spec can use, aliases included."""
    if kind in _PACKAGES:
        importlib.import_module(_PACKAGES[kind])
    return _base[kind]


def components(kind: Kind) -> dict[str, Any]:
    """Every name of one kind that is registered here, aliases included."""
    layers = (*snapshot.loaded_classes().items(), *callers.items(), *snapshot.current().classes.items())
    return shipped(kind) | dict({name.lower(): (name, cls) for (of, name), cls in layers if of == kind}.values())


def find(kind: Kind, name: Any) -> tuple[str, Any]:
    """The registered spelling of `name`, and its class. Raises ValueError with a suggestion."""
    known = components(kind)
    name = match_name(name, known)
    return name, known[name]


def _layer_of_importer() -> dict[tuple[str, str], Any]:
    """What a snapshot's code registers is its own. An installed package runs only once, so it registers for all."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(loader := frame.f_globals.get("__loader__"), snapshot.Snapshot):
            return loader.classes
        if frame.f_code.co_name == "<module>":
            break
    return callers


def kind_of(component: Any) -> Kind:
    for base in getattr(component, "__mro__", ()):
        if kind := _KIND_OF_BASE.get(f"{base.__module__}.{base.__name__}"):
            return kind
    raise SpecError(
        f"{component!r} cannot be registered. It must be a subclass of lab.Algorithm, lab.Memory, lab.ArrayEnv, "
        "lab.Tracker, torch.nn.Module, gymnasium.Env or gymnasium.Wrapper."
    )
