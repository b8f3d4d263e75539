"""Captures and restores everything that changes during training, as values that `torch.load` reads safely."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial, reduce
from types import FunctionType, MethodType
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn

from lab.core import snapshot
from lab.core.objects import (
    GENERATORS,
    SCALARS,
    SETTINGS,
    Unsavable,
    attributes,
    declared,
    generator_state,
    has_state_dict,
    is_closed,
    is_generator,
    saved_attributes,
    set_generator_state,
)
from lab.core.recipes import recipe

State = dict[str, Any]
ARRAY, CLASS, REBUILT = "__array__", "__class__", "<not saved>"
"""A saved array is {ARRAY: tensor}, and another type {CLASS: name, "value": contents}. REBUILT holds a place."""

_BESIDES = "__besides__"
_holders: ContextVar[frozenset[int]] = ContextVar("holders", default=frozenset())


class Stateful:
    """An object whose attributes go into checkpoints, under their own names."""

    unsaved: ClassVar[tuple[str, ...]] = ()
    """The attributes to leave out. Those of the base classes are left out too."""
    stored: ClassVar[str | None] = None
    """If set, only these attributes, between spaces, are saved, and the compiler does not watch the object."""
    not_by_row: ClassVar[tuple[str, ...]] = ()
    """The tensors and arrays that do not lead with the session axis."""

    def state_dict(self) -> State:
        state = state_of(self, self.saved_attributes())
        return state | ({"not_by_row": common} if (common := declared(type(self), "not_by_row")) else {})

    def load_state_dict(self, state: State) -> None:
        fill(self, vars(self).get("_built", {}) | state)

    def saved_attributes(self) -> dict[str, Any]:
        return saved_attributes(self)

    def note_settings(self) -> None:
        """Call it once built. A number that never changes is then not saved, so that it follows a changed spec."""
        _class.cache_clear()  # a notebook may have defined its classes anew
        self._built = {name: value for name, value in self.saved_attributes().items() if type(value) in SCALARS}


def capture(value: Any) -> Any:
    """`value` as plain values and tensors. Tensors and arrays are not copied. Raises Unsavable."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if id(value) in _holders.get():
        return REBUILT
    if isinstance(value, Tensor):
        gathered = isinstance(value, nn.Parameter) and value.grad is not None
        return (
            {CLASS: _name(kind), "value": value.detach(), "attributes": {"grad": value.grad}}
            if gathered
            else value.detach()
        )
    if kind in (list, tuple):
        return kind(map(capture, value))
    if kind is dict and all(type(key) in SCALARS for key in value):
        return {key: capture(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, SETTINGS):
        return REBUILT
    if isinstance(value, nn.ModuleList):  # it may have an entry for each session
        return capture(list(value))
    if has_state_dict(value):
        return capture(_outline(value))
    if (contents := _contents(value)) is REBUILT:
        return REBUILT
    own = state_of(value, vars(value)) if isinstance(value, dict | list | deque) and hasattr(value, "__dict__") else {}
    return {CLASS: _name(kind), "value": contents} | ({"attributes": own} if own else {})


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _contents(value: Any) -> Any:
    if known := recipe(type(value)):
        return capture(known[0](value))
    if is_generator(value):
        return capture(generator_state(value))
    if isinstance(value, Enum):
        return capture(value.value)
    if isinstance(value, np.ndarray | np.generic):
        items = value.astype(np.int64) if value.dtype.kind in "mM" else value
        return dtype_to_descr(value.dtype), capture(items.tolist())
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return [*capture(list(value.items())), *([_name(factory)] if isinstance(factory, type) else [])]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return capture(list(value)), getattr(value, "maxlen", None)
    if isinstance(value, int | float | str):
        return str.__str__(value) if isinstance(value, str) else value + 0
    state = state_of(value, saved_attributes(value))
    return state if state or (type(value).__new__ is object.__new__ and not is_closed(value)) else REBUILT


def state_of(owner: Any, held: dict[str, Any], elsewhere: Iterable[int] = ()) -> State:
    """These attributes of it, as they are saved. It leaves out whatever holds `owner`, or has an id in `elsewhere`."""
    state, outer = {}, _holders.set(_holders.get().union(elsewhere, [id(owner)]))
    built = getattr(owner, "__dict__", {}).get("_built", {})
    try:
        for name, value in held.items():
            if (saved := capture(value)) is not REBUILT and not (name in built and equal(built[name], saved)):
                state[name] = saved
    except Unsavable as error:
        kind, inner, path = error.args
        if inner and (is_closed(owner) or not path):
            raise
        raise Unsavable(kind, type(owner).__name__, (name, *path)) from None
    finally:
        _holders.reset(outer)
    return state


def restore(current: Any, saved: Any) -> Any:
    """The value that `saved` captured. `current` is filled in place where it fits, so that views of it stay valid."""
    if type(saved) is str and saved == REBUILT and current is not None:
        return current
    if isinstance(current, nn.ModuleList) and isinstance(saved, list):
        _restored(current, saved)
        return current
    if has_state_dict(current) and saved is not None:
        state = saved if isinstance(current, Stateful) else restore(_outline(current), saved)
        for path, value in state.pop(_BESIDES, {}).items() if isinstance(current, nn.Module) else ():
            *holders, name = path.split(".")
            setattr(reduce(getattr, holders, current), name, value)
        current.load_state_dict(state)
        return current
    if is_generator(current) and saved is not None and CLASS not in (saved if isinstance(saved, dict) else ()):
        return _rebuilt(current, type(current), saved)  # as formats 1 and 2 have it
    if isinstance(saved, Tensor):
        if not isinstance(current, Tensor):
            return saved.clone()
        if (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved.to(current.device, copy=True)
        current.detach().copy_(saved)
        return current
    if isinstance(saved, dict) and ARRAY in saved:
        array = saved[ARRAY].numpy(force=True)
        fits = isinstance(current, np.ndarray) and (current.shape, current.dtype) == (array.shape, array.dtype)
        if fits and current.flags.writeable:
            current[...] = array
            return current
        return array.copy()
    if isinstance(saved, dict) and CLASS in saved:
        same = type(current).__qualname__ == saved[CLASS].partition(":")[2]
        value = _rebuilt(current if same else None, type(current) if same else _class(saved[CLASS]), saved["value"])
        for name, item in saved.get("attributes", {}).items():
            setattr(value, name, restore(getattr(value, name, None), item))
        return value
    if isinstance(saved, dict):
        return _refilled(current if isinstance(current, dict) else {}, list(saved.items()))
    if isinstance(saved, list | tuple):
        return _rebuilt(current, deque if isinstance(current, deque) else type(saved), (saved, None))
    return saved


def _outline(thing: Any) -> Any:
    """A module's `state_dict` lacks its settings and its gradients, which training may change too."""
    state = thing.state_dict()
    if isinstance(thing, nn.Module):
        held = ((f"{path}.{key}", x) for path, part in thing.named_modules() for key, x in vars(part).items())
        besides = {path.lstrip("."): x for path, x in held if type(x) in SCALARS and "._" not in path}
        grads = {f"{path}.grad": x.grad for path, x in thing.named_parameters() if x.grad is not None}
        return {**state, _BESIDES: besides | grads}
    return dict(state) if isinstance(state, dict) else state


def _rebuilt(current: Any, kind: Any, contents: Any) -> Any:
    if known := recipe(kind):
        return known[1](restore(None, contents))
    if issubclass(kind, nn.Parameter):
        return kind(contents.clone()) if current is None else restore(current, contents)
    if issubclass(kind, GENERATORS):
        state = restore(None, contents)
        if current is None:
            current = kind(getattr(np.random, state["bit_generator"])()) if kind is np.random.Generator else kind()
        set_generator_state(current, state)
        return current
    if issubclass(kind, np.ndarray | np.generic):
        array = np.array(restore(None, contents[1]), descr_to_dtype(contents[0]))
        return array if issubclass(kind, np.ndarray) else array[()]
    if issubclass(kind, Enum | int | float | str):
        return kind(restore(None, contents))
    if issubclass(kind, dict):
        factory = [_class(name) for name in contents[-1:] if isinstance(name, str)]
        return _refilled(kind(*factory) if current is None else current, contents[: len(contents) - len(factory)])
    if issubclass(kind, list | tuple | set | frozenset | deque):
        saved, limit = contents
        had = current if isinstance(current, list | tuple) and len(current) == len(saved) else [None] * len(saved)
        items = _restored(had, saved)
        if type(current) is kind and isinstance(current, list | set | deque):
            current.clear()
            (current.update if isinstance(current, set) else current.extend)(items)
            return current
        if type(current) is kind and had is current and all(a is b for a, b in zip(items, current, strict=True)):
            return current
        return kind(items, limit) if issubclass(kind, deque) else getattr(kind, "_make", kind)(items)
    if current is None and issubclass(kind, FunctionType | MethodType | partial):
        return REBUILT  # by whatever made it
    return fill(kind.__new__(kind) if current is None else current, contents)


def _refilled(current: dict[Any, Any], pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    fresh = current.default_factory if isinstance(current, defaultdict) and current.default_factory else lambda: None
    keys = [restore(None, key) for key, _ in pairs]
    items = _restored([current[key] if key in current else fresh() for key in keys], [item for _, item in pairs])
    current.clear()
    for key, item in zip(keys, items, strict=True):
        current[key] = item
    return current


def _restored(currents: Iterable[Any], saved: Iterable[Any]) -> list[Any]:
    """Places that began with one object, and have come to differ, each get their own."""
    first: dict[int, Any] = {}
    items = []
    for current, value in zip(currents, saved, strict=True):
        earlier = value if type(current) in SCALARS else first.setdefault(id(current), value)
        items.append(restore(current if earlier is value or equal(earlier, value) else copy.deepcopy(current), value))
    return items


def fill(thing: Any, state: State) -> Any:
    """Restores some attributes."""
    held, left_out = attributes(thing) or {}, ("not_by_row", *declared(type(thing), "unsaved"))
    names = [name for name in state if name not in left_out]
    for name, value in zip(names, _restored(map(held.get, names), map(state.get, names)), strict=True):
        if value is not REBUILT and value is not held.get(name, held):
            object.__setattr__(thing, name, value)
    return thing


@cache
def _class(name: str) -> type:
    """One that the program has defined already: nothing is imported, and no constructor runs on saved values."""
    module, _, title = name.partition(":")
    found = [cls for cls in _subclasses(object) if cls.__qualname__ == title and not hasattr(cls, "__del__")]
    found = list(filter(snapshot.current().defines, found)) or found  # another project may have a class of that name
    found = [cls for cls in found if _last_part(cls.__module__) == _last_part(module)] or found
    if not found:
        raise ValueError(f"the checkpoint holds a {title}, which the run's code does not define")
    return next((cls for cls in reversed(found) if cls.__module__ == module), found[-1])


def _last_part(module: Any) -> str:
    return str(module).rpartition(".")[2]  # a class written in C may have a descriptor in place of a name


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in list[type](type.__subclasses__(cls)):
        yield subclass
        yield from _subclasses(subclass)


def equal(a: Any, b: Any) -> bool:
    """Of two captured values."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == (b := b.to(a.device))) | (a.isnan() & b.isnan())).all())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and type(a) is type(b):
        return len(a) == len(b) and all(map(equal, a, b))
    return type(a) is type(b) and (a == b or (a != a and b != b))


def tensors_in(saved: Any) -> Iterator[Tensor]:
    """Those of a captured value."""
    if isinstance(saved, Tensor):
        yield saved
    elif isinstance(saved, dict | list | tuple):
        for item in saved.values() if isinstance(saved, dict) else saved:
            yield from tensors_in(item)


def copied(saved: Any) -> Any:
    """A captured value that shares no memory with what is live, on the CPU."""
    if isinstance(saved, dict):
        return {key: copied(item) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(map(copied, saved))
    return saved.to("cpu", copy=True) if isinstance(saved, Tensor) else saved
