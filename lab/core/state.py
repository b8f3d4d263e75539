"""Captures and restores everything that changes during training, as values that `torch.load` reads safely."""

import copy
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

State = dict[str, Any]
_PLAIN = (bool, int, float, str, type(None))
_UNSAVED = "<not saved>"


class Stateful:
    """An object with state that goes into checkpoints. Its class and each base declare their own share.

    A user's subclass needs no declaration. Its other attributes are saved under their own names if they are numbers,
    text, tensors, arrays, random generators, anything with `state_dict` and `load_state_dict`, or plain lists, tuples,
    deques and dicts of those.
    """

    stored: ClassVar[str] = ""
    """The names in a checkpoint, between spaces. They are part of its format: after a rename, write name=attribute."""
    unsaved: ClassVar[tuple[str, ...]] = ()
    """Attributes of a user's subclass to leave out."""
    by_row: ClassVar[str] = ""
    """The attributes that a round of some sessions alone narrows to their rows."""
    listed: ClassVar[str] = ""
    """The stored lists that have an entry, or several, for each session."""

    def state_dict(self) -> State:
        return {name: capture(value) for name, value in self.saved_attributes().items()}

    def load_state_dict(self, state: State) -> None:
        for name, fresh in self.undeclared().items():
            if name not in state and isinstance(fresh, list | deque | dict):
                warnings.warn(
                    f"{type(self).__name__}.{name} held objects that a checkpoint cannot, so it starts afresh. "
                    "Keep numbers, arrays and tensors in it, in plain lists, tuples and dicts.",
                    stacklevel=1,
                )
        attributes = _stored(type(self))
        for name, saved in state.items():
            if name in attributes or self.is_undeclared(name):
                attribute = attributes.get(name, name)
                setattr(self, attribute, restore(getattr(self, attribute, None), saved))

    def tensors(self) -> Iterator[Tensor]:
        """The live tensors among the saved attributes, however deep."""
        return tensors_in(self.saved_attributes())

    def saved_attributes(self) -> dict[str, Any]:
        """By their names in a checkpoint."""
        return {name: getattr(self, attribute) for name, attribute in _stored(type(self)).items()} | self.undeclared()

    def undeclared(self) -> dict[str, Any]:
        """The state that a user's subclass has added."""
        if not _is_users(cls := type(self)):
            return {}
        known = {*_stored(cls).values(), *declared(cls, "unsaved")}
        return {name: value for name, value in vars(self).items() if name not in known and _is_state(value)}

    def is_undeclared(self, name: str) -> bool:
        return _is_users(type(self)) and name not in _stored(type(self))

    def row_attributes(self, sessions: int) -> Iterator[tuple[object, str]]:
        """Each owner and name of `by_row`, however deep."""
        yield from ((self, name) for name in declared(type(self), "by_row"))
        for part in self.saved_attributes().values():
            if isinstance(part, Stateful):
                yield from part.row_attributes(sessions)


def _declared(cls: type, kind: str) -> tuple[str, ...]:
    shares = (share for base in reversed(cls.__mro__) if isinstance(share := vars(base).get(kind), str | tuple | list))
    return tuple(
        dict.fromkeys(name for share in shares for name in (share.split() if isinstance(share, str) else share))
    )


declared: Callable[[type, str], tuple[str, ...]] = cache(_declared)


def _stored(cls: type) -> dict[str, str]:
    return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in declared(cls, "stored")}


def _is_users(cls: type) -> bool:
    return not cls.__module__.startswith("lab.")


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_generator(value: Any) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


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


def capture(value: Any) -> Any:
    """`value` as plain values and tensors. Tensors and arrays are not copied."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.detach()
    if has_state_dict(value):
        return capture(value.state_dict())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"__array__": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if is_generator(value):
        return capture(generator_state(value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {capture(key): capture(item) for key, item in value.items()}
    for kind in (tuple, set, list, deque):
        if isinstance(value, kind):
            return (list if kind is deque else kind)(map(capture, value))
    if isinstance(value, int | float | str):  # a subclass, such as an enum's member, would have to be unpickled
        return str.__str__(value) if isinstance(value, str) else value + 0
    if isinstance(value, torch.dtype | torch.device):
        return value
    warnings.warn(
        f"A state_dict holds a {type(value).__name__}, which a checkpoint cannot, so that starts afresh at a resume. "
        "Keep numbers, text, arrays and tensors in it, in lists, tuples and dicts.",
        stacklevel=1,
    )
    return _UNSAVED


def restore(current: Any, saved: Any) -> Any:
    """The value that `saved` captured. `current` is filled in place where it fits, so that views of it stay valid."""
    if isinstance(saved, str) and saved == _UNSAVED and current is not None:
        return current
    if has_state_dict(current):
        current.load_state_dict(saved if isinstance(current, Stateful) else restore(current.state_dict(), saved))
        return current
    if is_generator(current):
        set_generator_state(current, restore(None, saved))
        return current
    if isinstance(saved, Tensor):
        if not isinstance(current, Tensor):
            return saved.clone()
        if (current.shape, current.dtype) != (saved.shape, saved.dtype):
            return saved.to(current.device, copy=True)
        current.detach().copy_(saved)
        return current
    if isinstance(saved, dict) and "__array__" in saved:
        array = saved["__array__"].numpy()
        fits = isinstance(current, np.ndarray) and (current.shape, current.dtype) == (array.shape, array.dtype)
        if fits and current.flags.writeable:
            current[...] = array
            return current
        return array.copy()
    if isinstance(saved, dict):
        known = current if isinstance(current, dict) else {}
        restored = copy.copy(known)  # of the same kind, such as a defaultdict
        restored.clear()
        for key, item in saved.items():
            restored[key] = restore(known.get(key), item)
        return restored
    if isinstance(current, deque):
        return deque((restore(None, item) for item in saved), current.maxlen)
    if isinstance(saved, list | tuple):
        matching = isinstance(current, list | tuple) and len(current) == len(saved)
        return type(saved)(restore(current[i] if matching else None, item) for i, item in enumerate(saved))
    return saved


def _is_state(value: Any) -> bool:
    if type(value) is dict:
        return all(isinstance(key, _PLAIN) and _is_state(item) for key, item in value.items())
    if type(value) in (list, tuple, deque):
        return all(map(_is_state, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, (*_PLAIN, Tensor, np.generic)) or has_state_dict(value) or is_generator(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach()
    elif isinstance(value, Stateful):
        yield from value.tensors()
    elif isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
