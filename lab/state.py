"""Captures and restores everything that changes during training, as values that `torch.load` reads safely."""

import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

State = dict[str, Any]
_PLAIN = (bool, int, float, str, type(None))


class Stateful:
    """An object whose attributes go into checkpoints.

    Saved are numbers, text, tensors, arrays, numpy generators, other `Stateful` objects, and plain lists, tuples,
    deques and dicts of those. Anything else is taken to be configuration. Attribute names are thus part of the
    checkpoint format.
    """

    unsaved: ClassVar[tuple[str, ...]] = ()
    """Attributes to leave out: views, caches, settings, and objects that another owner saves."""

    def state_dict(self) -> State:
        return {name: capture(value) for name, value in self.saved_attributes().items()}

    def load_state_dict(self, state: State) -> None:
        for name, fresh in self.saved_attributes().items():
            if name not in state and isinstance(fresh, list | deque | dict):
                warnings.warn(
                    f"{type(self).__name__}.{name} held objects that a checkpoint cannot, so it starts afresh. "
                    "Keep numbers, arrays and tensors in it, in plain lists, tuples and dicts.",
                    stacklevel=1,
                )
        for name, saved in state.items():
            setattr(self, name, restore(getattr(self, name, None), saved))

    def tensors(self) -> Iterator[Tensor]:
        """The live tensors among the saved attributes, however deep."""
        return _tensors_in(self.saved_attributes())

    def saved_attributes(self) -> dict[str, Any]:
        unsaved = {name for cls in type(self).__mro__ for name in vars(cls).get("unsaved", ())}
        return {name: value for name, value in vars(self).items() if name not in unsaved and _is_state(value)}


def capture(value: Any) -> Any:
    """`value` as plain values and tensors. Tensors and arrays are not copied."""
    if isinstance(value, Stateful):
        return value.state_dict()
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        return {"__array__": torch.from_numpy(np.require(value, requirements=["C", "W"]))}
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {key: capture(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return (tuple if isinstance(value, tuple) else list)(capture(item) for item in value)
    return value


def restore(current: Any, saved: Any) -> Any:
    """The value that `saved` captured. `current` is filled in place where it fits, so that views of it stay valid."""
    if isinstance(current, Stateful):
        current.load_state_dict(saved)
        return current
    if isinstance(current, np.random.Generator):
        current.bit_generator.state = saved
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
        return {key: restore(known.get(key), item) for key, item in saved.items()}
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
    return isinstance(value, (*_PLAIN, Stateful, Tensor, np.generic, np.random.Generator))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.detach()
    elif isinstance(value, Stateful):
        yield from value.tensors()
    elif isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
