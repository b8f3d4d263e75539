"""Writes what a script or a notebook has defined as the source of a module, which rebuilds that and runs nothing else.

Classes and functions are stored as their source, and all that they read as its value at this moment.
"""

import __future__

import ast
import base64
import contextlib
import copy
import copyreg
import dataclasses
import hashlib
import inspect
import linecache
import os
import pickle
import random
import re
import sys
from abc import ABCMeta
from collections.abc import Iterator
from functools import cached_property, reduce
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lab.core.secrecy import masked
from lab.core.sources import LARGEST_DATA_FILE, compiled, definitions_in, globals_read, prefixes, text_of

SCRIPTS = ("__main__", "__mp_main__", "__script__")
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Unstorable(Exception):
    """Says which thing, and why."""


class _Circle(Unstorable):
    pass


class Script:
    """With `to_compare`, it leaves out what differs between two runs of one task, such as a generator's state."""

    def __init__(self, folder: Path, to_compare: bool = False) -> None:
        self.folder, self.to_compare, self.lazy, self.defines = folder, to_compare, False, False
        self.lines: list[str] = []
        self.made: dict[int, tuple[Any, str | None]] = {}  # each thing's variable, or None while it is being written
        self.bound: dict[str, str] = {}
        self.later: list[tuple[str, Any]] = []
        self.scope: dict[str, Any] = {}

    def __bytes__(self) -> bytes:
        return "\n".join(["from __future__ import annotations"] * self.lazy + self.lines + [""]).encode()

    def add(self, kind: str, name: str, thing: Any) -> None:
        """A registered class, an env id, or a name of `__main__`."""
        if kind == "id":
            if isinstance(thing.entry_point, str):  # a package that registers ids itself goes first
                self.lines.append(f"import {re.split('[.:]', thing.entry_point)[0]} as _")
            given = (f"{x.name}={self.value(getattr(thing, x.name))}" for x in dataclasses.fields(thing) if x.init)
            last = f"{self.value(gym.register)}({', '.join(given)})"
        elif kind == "main":
            last = f"{name} = {self.value(thing)}"
        else:
            told = f", kind={kind!r}" * _lacks_kind(kind, thing)
            last = f"__import__('lab').register({self.value(thing)}, {name!r}{told})"
        while self.later:
            self._bind(*self.later.pop())
        self.lines.append(last)
        if sum(map(len, self.lines)) > LARGEST_DATA_FILE * 4 / 3:
            raise Unstorable("the data that it reads from variables is over 10 MB")

    def value(self, thing: Any, name: str = "") -> str:
        """An expression for it, once the lines that this needs have been written."""
        if type(thing) is str and masked(thing, name) != thing:
            raise Unstorable(f"{name or 'a text in it'} looks like a secret")
        if isinstance(thing, str | Path) and (inner := self._within_folder(thing)):
            return f"{self.value(type(thing))}({self.value(Path)}(__file__).parent / {inner!r})"
        if type(thing) is bytes and len(thing) > 1000:
            text = repr(hashlib.sha256(thing).digest() if self.to_compare else base64.b64encode(thing))
            return f"{self.value(base64.b64decode)}({text})"
        if isinstance(thing, np.ndarray) and thing.nbytes > LARGEST_DATA_FILE and not self.to_compare:
            raise Unstorable(f"{name or 'an array'} holds over 10 MB")
        if thing is None or thing is ... or type(thing) in (bool, int, str, bytes):
            return repr(thing)
        if type(thing) in (float, complex):
            return repr(thing) if np.isfinite(thing) else f"{type(thing).__name__}('{thing}')"
        if type(thing) is tuple:
            return f"({''.join(f'{self.value(item, name)}, ' for item in thing)})"
        if self.to_compare and isinstance(thing, _GENERATORS):
            return "None"
        if id(thing) not in self.made:
            self.made[id(thing)] = thing, None
            try:
                self.made[id(thing)] = thing, self._write(thing, name)
            except BaseException:
                del self.made[id(thing)]
                raise
        if not (variable := self.made[id(thing)][1]):
            raise _Circle(f"{name or type(thing).__name__} refers to itself")
        return variable

    def _within_folder(self, path: str | Path) -> str | None:
        """A path of the project moves with it."""
        inside = str(path).startswith(f"{self.folder}{os.sep}") or str(path) == str(self.folder)
        return Path(path).relative_to(self.folder).as_posix() if inside and os.path.exists(path) else None  # noqa: PTH110

    def _new(self, name: str, line: str) -> str:
        variable = f"_{re.sub('[^A-Za-z0-9]', '', name) or 'value'}_{len(self.lines)}"
        self.lines.append(line.replace("$", variable, 1))
        return variable

    def _write(self, thing: Any, name: str) -> str:
        name = name or "value"
        if isinstance(thing, ModuleType):
            if thing.__name__ in SCRIPTS or sys.modules.get(thing.__name__) is not thing:
                raise Unstorable(f"{name} is a module that cannot be imported by its name")
            return self._new(name, f"import {thing.__name__} as $")
        if path := _import_path(thing):
            top, _, rest = path[1].partition(".")
            return self._new(top, f"from {path[0]} import {top} as $") + f".{rest}" * bool(rest)
        self.defines = True
        if isinstance(thing, type) or inspect.isfunction(thing) or hasattr(type(thing), "cache_info"):
            return self._define(thing)
        if type(thing) is dict:
            text = f"{{{', '.join(f'{self.value(k)}: {self.value(x, str(k))}' for k, x in thing.items())}}}"
        elif type(thing) in (list, set, frozenset):
            items = ", ".join(self.value(x, name) for x in (thing if type(thing) is list else sorted(thing, key=repr)))
            text = f"[{items}]" if type(thing) is list else f"{type(thing).__name__}([{items}])"
        elif type(thing) is torch.Tensor:
            values = self.value(thing.numpy(force=True), name)
            text = f"{self.value(torch.tensor)}({values}, requires_grad={thing.requires_grad})"
        elif type(thing) is np.ndarray and thing.dtype.kind in "biuf" and thing.ndim == 1 and thing.size < 100:
            text = f"{self.value(np.array)}({self.value(tuple(thing.tolist()))}, {thing.dtype.name!r})"
        else:
            return self._rebuild(thing, name)
        return self._new(name, f"$ = {text}")

    def _rebuild(self, thing: Any, name: str) -> str:
        """Any other object, by the recipe that `copy` follows."""
        try:
            own = copyreg.dispatch_table.get(type(thing))
            make, arguments, state, items, pairs = (*(own(thing) if own else thing.__reduce_ex__(4)), *[None] * 3)[:5]
            call = f"{self.value(make)}(*{self.value(tuple(arguments or ()), name)})"
        except (TypeError, ValueError, RuntimeError, pickle.PicklingError):
            raise Unstorable(f"{name} holds a {type(thing).__name__}, which is not plain data") from None
        rest = [f".append({self.value(item)})" for item in items or ()]
        rest += [f"[{self.value(key)}] = {self.value(item, str(key))}" for key, item in pairs or ()]
        if state is not None and hasattr(thing, "__setstate__"):
            rest.append(f".__setstate__({self.value(copy.copy(state) if type(state) is dict else state)})")
        elif state is not None:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            rest += [f".__dict__.update({self.value(dict(attributes))})"] if attributes else []
            rest += [f".{key} = {self.value(item, key)}" for key, item in slots.items()]
        variable = self._new(name, f"$ = {call}")
        self.lines += [variable + line for line in rest]
        return variable

    def _bind(self, name: str, thing: Any) -> None:
        text = self.value(thing, name)
        if name not in self.bound:
            self.lines.append(f"{name} = {text}")
        if self.bound.setdefault(name, text) != text:
            raise Unstorable(f"{name} means two things in the code that it uses")

    def _define(self, thing: Any) -> str:
        if isinstance(thing, type) and "_field_defaults" in vars(thing) and not _annotated(thing):
            made = self.value((thing.__name__, thing._fields)), self.value(tuple(thing._field_defaults.values()))  # type: ignore[attr-defined]
            return self._new(thing.__name__, "$ = __import__('collections').namedtuple(*{}, defaults={})".format(*made))
        inner = thing if isinstance(thing, type) or _is_own_code(thing) else inspect.unwrap(thing)
        functions = list(_methods(thing)) if isinstance(thing, type) else [inner]
        if not all(map(inspect.isfunction, functions)):
            raise Unstorable(f"{thing.__name__} has no source")
        scope = self.scope = functions[0].__globals__ if functions else self.scope or vars(sys.modules["__main__"])
        self.lazy |= any(one.__code__.co_flags & _LAZY_ANNOTATIONS for one in functions)
        node: Any = self._class(thing, functions) if isinstance(thing, type) else self._function(thing, inner)
        cells = (
            pair for one in functions for pair in zip(one.__code__.co_freevars, one.__closure__ or (), strict=True)
        )
        free = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
        free = {name: self.value(x, name) for name, x in free.items() if x is not thing or name != thing.__name__}
        own = getattr(node, "name", "function")
        text = ast.unparse(node) if hasattr(node, "name") else f"{own} = {ast.unparse(node)}"
        if free:  # a closure
            text = ast.unparse(_around(node, own, list(free)))
        for name in (
            name for name in globals_read(text) if name in scope and not re.fullmatch(r"_\w+_\d+|__name__", name)
        ):
            try:
                self._bind(name, scope[name])
            except _Circle:
                self.later.append((name, scope[name]))
            for path in re.findall(rf"\b{name}((?:\.\w+)+)", text) if inspect.ismodule(scope[name]) else ():
                inside = [x for x in prefixes(scope[name].__name__ + path)[1:] if x in sys.modules]  # a submodule
                self.lines += [f"import {x} as _" for x in inside[-1:] if not self.to_compare]
        self.lines.append(f"\n{text}\n")
        variable = self._new(own, f"$ = {own}({', '.join(free.values())})" if free else f"$ = {own}")
        self.lines += [f"{own} = {self.bound[own]}"] if own in self.bound else []
        return variable

    def _expression(self, thing: Any, name: str = "") -> ast.expr:
        return ast.parse(self.value(thing, name), mode="eval").body

    def _function(self, thing: Any, inner: Any) -> ast.AST:
        node = copy.deepcopy(_definition(inner.__code__)[-1])
        if thing is inner:  # its decorators have returned it, or it is what they were given
            node.decorator_list = []
        elif not getattr(node, "decorator_list", None):
            raise Unstorable(f"{thing.__name__} has been wrapped by something other than a decorator")
        self._fix_defaults(node, inner)
        return node

    def _fix_defaults(self, node: Any, function: Any) -> None:
        """They were worked out when it was defined, from variables that may have changed since."""
        named = function.__kwdefaults__ or {}
        node.args.defaults = [self._expression(x) for x in function.__defaults__ or ()]
        node.args.kw_defaults = [
            self._expression(named[x.arg]) if x.arg in named else None for x in node.args.kwonlyargs
        ]

    def _class(self, cls: type, methods: list[Any]) -> ast.AST:
        """Its statement, with the bases and attributes that it has now. A dataclass or a model derives its own."""
        plain = type(cls) in (type, ABCMeta) and "__dataclass_fields__" not in vars(cls) and tuple not in cls.__bases__
        node: Any = ast.parse(f"class {cls.__name__}: pass").body[0]
        if methods or not plain:
            node = copy.deepcopy(_definition(methods[0].__code__)[-2] if methods else _statement_of(cls))
        node.decorator_list = [x for x in node.decorator_list if not plain and "register" not in ast.unparse(x)]
        bases = vars(cls).get("__orig_bases__", cls.__bases__)
        # A name may mean another class by now, as after `class Reach(Reach)`. A dotted one is the public way to it.
        if not issubclass(cls, tuple | dict) or not node.bases:
            written = [x if isinstance(x, ast.Attribute) else None for x in node.bases] + [None] * len(bases)
            node.bases = [x or self._expression(base) for x, base in zip(written, bases, strict=False)]
        left = {name: x for name, x in _members(cls) if inspect.isfunction(x) or not re.match("__|_abc_|_is_p", name)}
        for line in node.body:
            target = getattr(line, "name", None) or getattr(line, "target", None) or getattr(line, "targets", [None])[0]
            if (name := getattr(target, "id", target)) not in left or not isinstance(name, str):
                continue
            if isinstance(line, ast.FunctionDef) and not line.decorator_list:
                if left[name] in methods and left[name].__code__.co_firstlineno == line.lineno:
                    self._fix_defaults(line, left.pop(name))
                continue
            held = left.pop(name)
            if getattr(line, "value", None) and name != "metadata" and (plain or not isinstance(line.value, ast.Call)):
                with contextlib.suppress(Unstorable):  # such as a property, which its source makes again
                    line.value = self._expression(held, name)
        for name, held in left.items() if plain else ():
            if not (inspect.ismemberdescriptor(held) or name.startswith(f"_{cls.__name__}__")):
                node.body += ast.parse(f"{name} = {self.value(held, name)}").body
        return node


def _lacks_kind(kind: str, thing: Any) -> bool:
    """Whether no base class tells `register` what it is."""
    by_base = isinstance(thing, type) and any(re.match("gymnasium|pettingzoo", x.__module__) for x in thing.__mro__)
    return kind == "object" or (kind in ("env", "wrapper") and not by_base)


def _around(node: Any, name: str, free: list[str]) -> ast.AST:
    """A function that makes a closure."""
    maker: Any = ast.parse(f"def {name}({', '.join(free)}): return {name}").body[0]
    maker.body[:0] = [node] if hasattr(node, "name") else ast.parse(f"{name} = {ast.unparse(node)}").body
    return maker


def _import_path(thing: Any) -> tuple[str, str] | None:
    """The module and the name that give it. The shortest are the likeliest to be public."""
    names = [name for key in ("__qualname__", "__name__") if isinstance(name := getattr(thing, key, None), str)]
    names += [str(thing).rpartition(".")[2]] * isinstance(thing, torch.dtype)
    module = str(getattr(thing, "__module__", None) or type(thing).__module__)
    for home in prefixes(module) if module not in SCRIPTS else ():
        for name in names:
            with contextlib.suppress(AttributeError, KeyError):
                if reduce(getattr, name.split("."), sys.modules[home]) is thing:
                    return home, name
    return None


def _is_own_code(function: Any) -> bool:
    """As against a library's wrapper around it."""
    inner = inspect.unwrap(function)
    return inspect.isfunction(function) and function.__globals__ is getattr(inner, "__globals__", function.__globals__)


def _members(cls: type) -> list[tuple[str, Any]]:
    """Without the function that Python 3.14 makes of its annotations, which has no source of its own."""
    return [(name, member) for name, member in vars(cls).items() if not name.startswith("__annotate")]


def _methods(cls: type) -> Iterator[Any]:
    """Those that were written in its statement."""
    for _, member in _members(cls):
        if isinstance(member, property | cached_property):
            member = member.fget if isinstance(member, property) else member.func
        function = inspect.unwrap(member) if inspect.isroutine(member) else None
        owners = function.__code__.co_qualname.split(".")[-2:] if inspect.isfunction(function) else []
        if owners[:-1] == [cls.__name__] and owners[-1] != "<lambda>":
            yield function


def _definition(code: CodeType) -> list[Any]:
    """The statement that compiles to just this code, so never one that was edited since."""
    for path in definitions_in(text_of(code.co_filename)):
        node, module = path[-1], path[0]
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if (first, getattr(node, "name", "<lambda>")) != (code.co_firstlineno, code.co_name):
            continue
        if isinstance(node, ast.Lambda):  # a line may have several
            span = node.body.lineno, node.body.end_lineno, node.body.col_offset, node.body.end_col_offset
            if span not in code.co_positions():
                continue
        alone = ast.Module([line for line in module.body if line.lineno <= node.lineno][-1:], [])  # as IPython runs it
        flags = code.co_flags & _LAZY_ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        if code in compiled(alone, flags) or code in compiled(module, flags):
            return path
    raise Unstorable(f"the source of {code.co_qualname} cannot be found, or has been edited since it ran")


def _annotated(cls: type) -> list[str]:
    if sys.version_info >= (3, 14):  # where annotations are worked out on demand, which may fail
        import annotationlib

        return list(annotationlib.get_annotations(cls, format=annotationlib.Format.STRING))
    return list(inspect.get_annotations(cls))


def _statement_of(cls: type) -> ast.AST:
    """Of a class that has no method to go by: the latest that has its name and its fields."""
    cells = [name for name, entry in linecache.cache.items() if len(entry) > 1 and entry[1] is None]
    for file in (getattr(sys.modules.get(cls.__module__), "__file__", None) or "<string>", *reversed(cells)):
        for path in reversed(definitions_in(text_of(file))):
            if [getattr(node, "name", "") for node in path[1:]] == cls.__qualname__.replace(".<locals>", "").split("."):
                fields = [ast.unparse(line.target) for line in path[-1].body if isinstance(line, ast.AnnAssign)]
                if fields == _annotated(cls):
                    return path[-1]
    raise Unstorable(f"the source of {cls.__qualname__} cannot be found")
