"""Finds the Python values that a traced function reads. Its program is right only while they stay as they were."""

import cProfile
import io
import random
import sys
import sysconfig
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from operator import getitem, is_
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.core.errors import Untraceable
from lab.core.objects import SCALARS, SETTINGS, attributes, generator_state, is_closed, is_generator
from lab.core.state import capture

_FOUNDATIONS = frozenset(("torch", "numpy", "pydantic", "typing_extensions", *sys.stdlib_module_names))
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib"))
_EFFECTS = ("print", "open", "write", "breakpoint")
MODULE_PLUMBING = frozenset((*vars(nn.Module()), "_flat_weights", "_flat_weight_refs", "_recipe"))
MOST_SUMMED = 2**16
"""In bytes. A larger array is left to `Compiler.verify`, since reading it would take longer than the program."""
_ABSENT, _ONE_AT_A_TIME = object(), threading.RLock()
_BUILTINS: dict[str, Any] = {"getattr": getattr, "vars": vars}


class _Read(NamedTuple):
    label: str
    space: Any
    """A namespace or a container, which has the value at `key`."""
    key: Any
    value: Any


class _Attributes:
    """A live view of those of an object that has no `__dict__`."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __getitem__(self, name: str) -> Any:
        return getattr(self.thing, name, _ABSENT)

    def __len__(self) -> int:
        return len(attributes(self.thing) or ())


class Watch:
    """Follows one real call. It may have read whatever its code names, starting from `subject`, from each torch
    module that ran, and from the code's globals. Objects that declare `stored` vouch for themselves.
    """

    def __init__(self, subject: object, state: Iterable[object] = ()) -> None:
        """The arrays of `state` are in the program, which sees them change."""
        self.state = set(map(id, state))
        self.subject, self.roots = subject, {id(subject): ("self", subject)}
        self.names, self.codes = set[str](), set[CodeType]()
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}
        self.first_held: dict[int, tuple[Any, set[Any]]] = {}
        """Each object that was reached, and the names that it had then."""
        self.before: dict[tuple[int, Any], Any] = {}
        self.effect, self.busy, self.reads_all = "", False, False
        self.builtins: list[dict[str, Any]] = []
        self.thread = threading.get_ident()
        self.lent: set[int] = set()
        """The modules of nets, whose mode is set for each call."""

    @contextmanager
    def running(self) -> Iterator[None]:
        earlier, generators = sys.getprofile(), _global_generators()
        with _ONE_AT_A_TIME:
            sys.setprofile(self._note)
            try:
                yield
            finally:
                earlier.enable() if isinstance(earlier, cProfile.Profile) else sys.setprofile(earlier)
                for names in self.builtins:
                    names.update(_BUILTINS)
        if _global_generators() != generators:
            self.effect = "it draws from a global random generator"

    def require_no_change(self) -> None:
        """A program could not repeat what the call did to Python's side."""
        for place, read in self.reads().items():
            if self.before.get(place, _ABSENT) != _summary(read.value):
                raise Untraceable(f"it changes {read.label}")
            if _is_opaque(read.value):
                raise Untraceable(f"it uses {read.label}, a {type(read.value).__name__}, whose state is hidden")
        if self.effect:
            raise Untraceable(self.effect)

    def _getattr(self, thing: Any, name: str, *default: Any) -> Any:
        """It stands in for `getattr`, since a name that is built as the code runs is in none of its constants."""
        self._note_names(thing, [name])
        return _BUILTINS["getattr"](thing, name, *default)

    def _vars(self, *things: Any) -> Any:
        held = _BUILTINS["vars"](*things) if things else sys._getframe(1).f_locals
        self._note_names(things and things[0], () if things and isinstance(things[0], nn.Module) else held)
        return held

    def _note_names(self, thing: Any, names: Iterable[str]) -> None:
        ours = threading.get_ident() == self.thread and not self.busy  # the builtins are every thread's
        if ours and id(thing) in self.first_held and not self.names.issuperset(names):
            self.names.update(names)
            self._note_values()

    def _note_values(self) -> None:
        """Before the code that names them can change them."""
        self.busy = True
        for place, read in self.reads().items():
            if place not in self.before and place[1] in self.first_held.setdefault(place[0], (None, {place[1]}))[1]:
                self.before[place] = _summary(read.value)
        self.busy = False

    def _note(self, frame: FrameType, event: str, called: object) -> None:
        code, package = frame.f_code, _package(frame)
        if self.busy or frame.f_globals.get("__package__") == __package__:  # the compiler itself
            return
        if event == "c_call" and package not in _FOUNDATIONS and getattr(called, "__name__", "") in _EFFECTS:
            self.effect = f"it calls {called.__name__}"  # type: ignore[attr-defined]
        if event != "call":
            return
        if not _BUILTINS.keys().isdisjoint(code.co_names) and frame.f_builtins.get("vars") is _BUILTINS["vars"]:
            self.builtins.append(frame.f_builtins)
            frame.f_builtins.update(getattr=self._getattr, vars=self._vars)
        if package == "logging" and frame.f_back and _package(frame.f_back) not in _FOUNDATIONS:
            self.effect = "it logs"
        owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
        new_root = isinstance(owner, nn.Module) and id(owner) not in self.roots
        watched = new_root or id(owner) in self.first_held
        if is_closed(owner) or (code in self.codes and not new_root) or (package in _FOUNDATIONS and not watched):
            return
        if new_root:
            self.roots[id(owner)] = type(owner).__name__, owner
            self.lent |= {id(owner)} - self.first_held.keys()
        self.codes.add(code)
        self.names.update(code.co_names, code.co_freevars, (text for text in code.co_consts if type(text) is str))
        if package not in _FOUNDATIONS and (watched or not code.co_filename.startswith(_INSTALLED)):
            self.globals |= {(id(frame.f_globals), name): frame.f_globals for name in code.co_names}
        self.reads_all |= "__dict__" in code.co_names and package not in _FOUNDATIONS
        self._note_values()

    def reads(self) -> dict[tuple[int, Any], _Read]:
        """As things stand, by their holder's id and their key."""
        found: dict[tuple[int, Any], _Read] = {}
        self.holders: dict[int, Any] = {}

        def read(holder: Any, label: str, space: Any, key: Any, value: Any) -> None:
            if id(value) not in self.state:
                found[id(holder), key] = _Read(label, space, key, value)
                visit(value, label)

        def visit(thing: Any, label: str) -> None:
            if type(thing) in SCALARS or id(thing) in self.holders or (held := _insides(thing)) is None:
                return
            contained = isinstance(thing, dict | list | tuple | deque)
            if isinstance(thing, nn.Module) and id(thing) not in self.lent:
                held["training"] = thing.training
            own = getattr(thing, "__dict__", {})
            space = thing if contained else own if held.keys() <= own.keys() else _Attributes(thing)
            if isinstance(thing, FunctionType):  # its cells never change, but what they hold may
                for name in held.keys() & self.names:
                    visit(held[name], name)
                if thing.__code__ in self.codes:
                    for part in filter(None, (thing.__defaults__, thing.__kwdefaults__, vars(thing))):
                        visit(part, thing.__name__)
                return
            self.holders[id(thing)] = space
            self.first_held.setdefault(id(thing), (thing, set(held)))
            for key, value in held.items():
                if key == "cell_contents":
                    read(thing, label, space, key, value)
                elif (
                    contained
                    or key in self.names
                    or (self.reads_all and not isinstance(thing, type | ModuleType))
                    or key in ("__self__", "func", "args", "keywords")
                ):
                    read(thing, f"{label}[{key!r}]" if contained else f"{label}.{key}", space, key, value)
            if contained and own and not is_closed(thing):
                visit(own, label)
            for cls in () if contained else type(thing).__mro__[:-1]:
                visit(cls, cls.__name__)

        for label, root in list(self.roots.values()):
            visit(root, label)
        for (_, name), space in self.globals.items():
            self.first_held.setdefault(id(space), (space, set(space)))
            if name in space:
                read(space, name, space, name, space[name])
        return found


def _package(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__") or ""
    return "collections" if name.startswith("namedtuple_") else name.partition(".")[0]


def _insides(thing: Any) -> dict[Any, Any] | None:
    """None for what counts as a whole."""
    if isinstance(thing, dict | list | tuple | deque):
        return dict(thing if isinstance(thing, dict) else enumerate(thing))
    if isinstance(thing, ModuleType | type):
        home = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
        name, file = getattr(home, "__name__", ""), getattr(home, "__file__", None) or ""
        if name.partition(".")[0] in _FOUNDATIONS or (home is thing and file.startswith(_INSTALLED)):
            return None
        return {key: value for key, value in vars(thing).items() if not key.startswith("__")}
    if isinstance(thing, (Tensor, *SETTINGS)) or is_closed(thing) or is_generator(thing):
        return None
    held = attributes(thing)
    return {key: held[key] for key in held.keys() - MODULE_PLUMBING} if held and isinstance(thing, nn.Module) else held


def _is_opaque(value: Any) -> bool:
    known = isinstance(value, (Tensor, dict, list, tuple, set, deque, Enum, *SETTINGS)) or is_generator(value)
    hidden = not known and attributes(value) is None and hasattr(value, "__dict__")
    return hidden or (isinstance(value, Iterator | io.IOBase) and not is_closed(value) and not attributes(value))


def _is_whole_and_mutable(value: Any) -> bool:
    return isinstance(value, np.ndarray | set | bytearray) or is_generator(value)


def _summary(value: Any) -> Any:
    """Equal for equal values. A tensor counts by where it is, since a program reads what it holds."""
    if isinstance(value, (*SCALARS, bytes, bytearray, np.generic)):
        return repr(value)
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(np.ascontiguousarray(value).data) if value.size else 0
    if is_generator(value):
        return repr(capture(generator_state(value)))
    if isinstance(value, dict | list | tuple | deque):
        return type(value), len(value)  # its items are reads of their own
    return frozenset(value) if isinstance(value, set) else id(value)


def _global_generators() -> Any:
    numpy = np.random.get_state()
    return random.getstate(), _summary(numpy[1]), numpy[2:], _summary(torch.get_rng_state().numpy())  # type: ignore[index]


class Guards:
    """What a call read, as it was."""

    def __init__(self, watch: Watch) -> None:
        self.watch, reads = watch, watch.reads()
        self.summaries = [(read.label, _summary(read.value)) for read in reads.values()]
        self.kept = reads  # so that no other object takes the id of one of these
        self._prepare(reads)

    def _prepare(self, reads: dict[tuple[int, Any], _Read]) -> None:
        """Code that a class or a module holds is left to `Compiler.verify`, since it hardly ever changes."""
        code = (FunctionType, type, ModuleType, property, classmethod, staticmethod, type(len))
        spaces = {id(space) for space in self.watch.globals.values()}
        quick = [
            read
            for read in reads.values()
            if not isinstance(read.space, tuple)
            and not (isinstance(read.value, code) and (id(read.space) in spaces or type(read.space) is not dict))
        ]
        self.spaces, self.keys, self.values = ([getattr(read, part) for read in quick] for part in _Read._fields[1:])
        self.sized = [
            space for space in self.watch.holders.values() if isinstance(space, dict | list | deque | _Attributes)
        ]
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self.addresses = list(map(Tensor.data_ptr, self.tensors))
        self.sizes = list(map(len, self.sized))
        wholes = (read.value for read in reads.values() if _is_whole_and_mutable(read.value))
        self.whole = [(value, _summary(value)) for value in wholes if getattr(value, "nbytes", 0) <= MOST_SUMMED]

    def change(self) -> str | None:
        """The label of a value that has changed. It is asked at every step, and mostly finds the very same objects."""
        try:
            if (
                list(map(len, self.sized)) == self.sizes
                and all(map(is_, map(getitem, self.spaces, self.keys), self.values))
                and list(map(Tensor.data_ptr, self.tensors)) == self.addresses
                and not (self.whole and any(_summary(value) != summary for value, summary in self.whole))
            ):
                return None
        except LookupError:
            pass
        reads = self.watch.reads()
        now = [(read.label, _summary(read.value)) for read in reads.values()]
        for label, _ in (*now, *self.summaries) if now != self.summaries else ():
            if _of(label, now) != _of(label, self.summaries):
                return label
        self._prepare(reads)
        return None


def _of(label: str, summaries: list[tuple[str, Any]]) -> list[Any]:
    """Two modules of one class give the same labels."""
    return [summary for other, summary in summaries if other == label]
