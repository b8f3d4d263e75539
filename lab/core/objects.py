"""What an object holds, as checkpoints and the compiler's guards see it."""

import csv
import io
import logging
import random
import re
import threading
from collections.abc import Callable, MappingView
from concurrent.futures import Executor
from functools import cache, partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.core.errors import SpecError
from lab.core.options import Options

SCALARS = (bool, int, float, str, type(None))
SETTINGS = (Options, type, ModuleType, PurePath, re.Pattern, np.dtype, torch.dtype, torch.device)
SETTINGS += (logging.Logger, io.IOBase, type(threading.Lock()), type(threading.RLock()))  # type: ignore[assignment]
SETTINGS += (random.SystemRandom, Executor, type(csv.writer(io.StringIO())), MappingProxyType, MappingView)  # type: ignore[assignment]
"""These hold nothing that training changes, so a resume builds them again."""
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class Unsavable(SpecError):
    """A value has state that cannot be read, as a generator does."""

    def __init__(self, kind: str, owner: str = "", path: tuple[str, ...] = ()) -> None:
        super().__init__(kind, owner, path)

    def __str__(self) -> str:
        kind, owner, path = self.args
        return (
            f"{'.'.join((owner, *path))} holds a value of type {kind}, which a checkpoint cannot. Keep numbers, text, "
            "arrays, tensors and containers of those, or give their owner state_dict and load_state_dict. If a resume "
            f"may build it afresh, add unsaved = {path[:1]} to {owner}."
        )


def _declared(cls: type, kind: str) -> tuple[str, ...]:
    shares = (share for base in reversed(cls.__mro__) if isinstance(share := vars(base).get(kind), str | tuple | list))
    return tuple(name for share in shares for name in (share.split() if isinstance(share, str) else share))


declared: Callable[[type, str], tuple[str, ...]] = cache(_declared)


def package_of(kind: type) -> str:
    return str(getattr(kind, "__module__", "builtins")).partition(".")[0]


def is_closed(thing: Any) -> bool:
    """Whether its class lists in `stored` all that changes in it."""
    return isinstance(getattr(type(thing), "stored", None), str)


def attributes(thing: Any) -> dict[str, Any] | None:
    """What an object holds, by name: a function holds the variables that it closed over. None if that is hidden."""
    if not callable(thing) and hasattr(thing, "__dict__") and not declared(type(thing), "__slots__"):  # the usual case
        return None if _hides_state(type(thing)) else dict(vars(thing))  # type: ignore[arg-type]
    if isinstance(thing, FunctionType):
        return dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
    names = [name for name in declared(type(thing), "__slots__") if not name.startswith("__")]
    if isinstance(thing, MethodType | BuiltinMethodType | MethodWrapperType):
        return {"__self__": thing.__self__}
    if isinstance(thing, partial):
        names += ["func", "args", "keywords"]
    elif isinstance(thing, CellType):
        return {} if thing == CellType() else {"cell_contents": thing.cell_contents}
    elif not (names or hasattr(thing, "__dict__")) or _hides_state(type(thing)):  # type: ignore[arg-type]
        return {} if callable(thing) else None
    return {name: getattr(thing, name) for name in names if hasattr(thing, name)} | getattr(thing, "__dict__", {})


@cache
def _hides_state(cls: type) -> bool:
    """Whether a base class is written in C, with fields of its own, as under a DataFrame."""
    room = {base: base.__basicsize__ - base.__base__.__basicsize__ for base in cls.__mro__ if base.__base__}
    return any(size > 8 * (2 + len(vars(base).get("__slots__", ()))) for base, size in room.items())


def saved_attributes(thing: Any) -> dict[str, Any]:
    if is_closed(thing):
        return {name: getattr(thing, name) for name in declared(type(thing), "stored")}
    if (held := attributes(thing)) is None:
        raise Unsavable(type(thing).__name__)
    left_out = ("_built", *declared(type(thing), "unsaved"))
    return {name: value for name, value in held.items() if name not in left_out}


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_generator(value: Any) -> bool:
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)
