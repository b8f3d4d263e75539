"""Finds what a traced program would freeze: Python values that its function changes, or reads while others do."""

import logging
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from lab.core.state import generator_state, is_generator

_LIBRARIES = frozenset(("lab", "torch", "numpy", "pydantic", "typing_extensions", *sys.stdlib_module_names))
_EFFECTS = ("print", "open", "write", "breakpoint")
_PLAIN = frozenset((int, float, str, bool, type(None)))
_DEPTH = 6


class Value(NamedTuple):
    """One entry of a namespace, as it was."""

    label: str
    namespace: Mapping[str, Any]
    name: str
    summary: Any

    def has_changed(self) -> bool:
        """It is asked at every step. An object that counts by its identity is the usual case."""
        return id(value := self.namespace.get(self.name)) != self.summary and bool(_summary(value) != self.summary)


class Watch:
    """The Python side of an object whose method is to be traced, with the user's classes and modules behind it."""

    def __init__(self, subject: object) -> None:
        self.subject, self.names = subject, set[str]()
        self.ran_users_code, self.effect = False, ""
        self.tensors: list[Tensor] = []
        """Those that it can reach."""
        self.before = self._values(None)
        self.generators = _global_generators()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Notes each name that is used by the user's code, or an algorithm's, that runs inside."""

        def note(frame: FrameType, event: str, called: object) -> None:
            code, module = frame.f_code, frame.f_globals.get("__name__", "")
            if event == "c_call" and _is_users(module) and (name := getattr(called, "__name__", "")) in _EFFECTS:
                self.effect = f"it calls {name}"
            elif (
                event == "call"
                and module == "logging"
                and frame.f_back
                and _is_users(frame.f_back.f_globals.get("__name__"))
            ):
                self.effect = "it logs"
            if event == "call" and ((own := _is_users(module)) or module.startswith("lab.algorithm")):
                self.ran_users_code |= own
                self.names.update(code.co_names, code.co_freevars, (c for c in code.co_consts if isinstance(c, str)))

        earlier = sys.getprofile()
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(earlier)

    def change(self) -> str | None:
        """What the call did to Python's side, if anything."""
        if _global_generators() != self.generators:
            return "it draws from a global random generator"
        known = {value.label for value in self.before}
        changed = [value for value in self.before if value.has_changed()]
        changed += [value for value in self._values(None) if value.label not in known]
        return f"it changes {changed[0].label}" if changed else self.effect or None

    def guards(self) -> list[Value]:
        """What it may have read. A program is right only for as long as none of these has changed."""
        names = self.names - {"metrics"}  # another method may add columns of its own to them
        return self._values(names) if self.ran_users_code or _is_users_class(type(self.subject)) else []

    def _values(self, names: set[str] | None) -> list[Value]:
        """With `names`, only what is reached through them. Without, all but the insides of the lab's own parts."""
        found: list[Value] = []
        seen: set[int] = set()

        def visit(thing: Any, label: str, depth: int) -> None:
            if id(thing) in seen or depth > _DEPTH:
                return
            seen.add(id(thing))
            if isinstance(thing, Tensor):
                self.tensors.append(thing)
            elif isinstance(thing, dict | list | tuple | deque):
                for item in thing.values() if isinstance(thing, dict) else thing:
                    visit(item, f"{label}[...]", depth + 1)
            for prefix, namespace in _namespaces(thing, label, whole=names is not None or thing is self.subject):
                for name in list(namespace) if names is None else names:
                    if name in namespace and not name.startswith("__"):
                        found.append(Value(prefix + name, namespace, name, _summary(namespace[name])))
                        visit(namespace[name], prefix + name, depth + 1)
                if (
                    names
                    and (unset := names.difference(namespace))
                    and (thing is self.subject or _is_users_class(type(thing)))
                ):
                    found.append(Value(f"an attribute of {label}", _FirstOf(namespace, unset), "", _summary(None)))
            if thing is self.subject or _is_users_class(type(thing)):
                for function in _functions_of(type(thing)):
                    visit(function, label, depth)

        visit(self.subject, "self", 0)
        return found


def _namespaces(thing: Any, label: str, whole: bool) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(thing, FunctionType):
        if _is_users(thing.__module__):
            yield "", _Named(thing.__globals__, _names_in(thing.__code__))
            yield "", _Closure(thing)
    elif isinstance(thing, ModuleType):
        if _is_users(thing.__name__) and "site-packages" not in str(vars(thing).get("__file__")):
            yield f"{label}.", vars(thing)
    elif isinstance(thing, type):
        yield from ((f"{cls.__name__}.", vars(cls)) for cls in thing.__mro__ if _is_users_class(cls))
    elif isinstance(thing, BaseModel) and thing.model_config.get("frozen"):
        return
    elif not hasattr(thing, "__dict__"):
        if _is_users_class(type(thing)) and hasattr(thing, "__slots__") and not isinstance(thing, tuple):
            yield f"{label}.", _Slots(thing)
    elif not isinstance(thing, Tensor | MethodType | logging.Logger):
        own = whole or not type(thing).__module__.startswith("lab.")
        yield from [(f"{label}.", vars(thing)), *_namespaces(type(thing), label, whole)] if own else ()


class _Named(Mapping[str, Any]):
    """A live view of some of a module's names."""

    def __init__(self, namespace: dict[str, Any], names: set[str]) -> None:
        self.namespace, self.names = namespace, names

    def __getitem__(self, name: str) -> Any:
        return self.namespace[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names & self.namespace.keys())

    def __len__(self) -> int:
        return len(self.names & self.namespace.keys())


class _Closure(_Named):
    """The same for the variables that a function has closed over."""

    def __init__(self, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        super().__init__(cells, set(cells))

    def __getitem__(self, name: str) -> Any:
        return self.namespace[name].cell_contents


class _Slots(_Named):
    """The same for an object without a `__dict__`."""

    def __init__(self, thing: Any) -> None:
        names = {name for cls in type(thing).__mro__ for name in getattr(cls, "__slots__", ()) if hasattr(thing, name)}
        super().__init__(dict.fromkeys(names), names)
        self.thing = thing

    def __getitem__(self, name: str) -> Any:
        return getattr(self.thing, name) if name in self.names else self.namespace[name]


class _FirstOf(_Named):
    """Whichever of some names has been set since, as over a class's default. Its size tells that cheaply."""

    def __init__(self, namespace: Any, names: set[str]) -> None:
        super().__init__(namespace, names)
        self.size = len(namespace)

    def __getitem__(self, _: str) -> Any:
        return None if len(self.namespace) == self.size else next(iter(self), None)


def _summary(value: Any) -> Any:
    """Equal for equal Python values. A tensor counts by where it is, since a program reads what it holds."""
    if type(value) in _PLAIN:
        return value if value == value else "NaN"
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    if isinstance(value, int | float | str | bytes | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, hash(value.tobytes())
    if isinstance(value, dict):
        return [(key, _summary(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque | set):
        return list(map(_summary, value))
    if is_generator(value):
        return _summary(state.numpy() if isinstance(state := generator_state(value), Tensor) else state)
    return repr(value) if type(value).__module__ == "itertools" else id(value)


def _global_generators() -> Any:
    return _summary([random.getstate(), np.random.get_state(legacy=False), torch.default_generator])


def _functions_of(cls: type) -> Iterator[Callable[..., Any]]:
    for base in filter(_is_users_class, cls.__mro__):
        for member in vars(base).values():
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(function, FunctionType):
                yield getattr(function, "__wrapped__", function)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_users(module: str | None) -> bool:
    return not (module or "").startswith("namedtuple_") and (module or "").partition(".")[0] not in _LIBRARIES


def _is_users_class(cls: type) -> bool:
    return _is_users(cls.__module__)
