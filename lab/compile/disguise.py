"""Tensors that pass for arrays, so that code which is written in NumPy can be recorded, or run on a GPU."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial, partialmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from lab.compile.mirrors import fetch, mirror_of
from lab.compile.recording import found_in, mapped

_RENAMED = {"absolute": "abs", "power": "pow", "invert": "bitwise_not", "equal": "eq", "rint": "round"}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "any": "any", "all": "all", "max": "amax", "min": "amin"}
_AS_IN_TORCH = ("argmax", "argmin", "cumsum", "zeros_like", "ones_like", "full_like", "moveaxis", "broadcast_to")
_JOINING = ("stack", "concatenate", "column_stack", "hstack")


class Tracing(NamedTuple):
    device: torch.device
    constants: dict[Any, Tensor]
    """Each goes to a GPU once, since a CUDA graph cannot copy from the host."""


tracing: ContextVar[Tracing | None] = ContextVar("tracing", default=None)


class Disguised(NDArrayOperatorsMixin):
    """What it lacks raises, and the function then stays in NumPy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim, self.size = tensor, tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.dtype: np.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, out: Any = ()) -> "Disguised":
        # NumPy says which types it would compute in, since torch's rules differ.
        kinds = [type(x) if type(x) in (int, float) else _array(x).dtype for x in inputs]
        types = getattr(function, "resolve_dtypes" if method == "__call__" else "")((*kinds, None))
        tensors = [self._tensor(x, kind) for x, kind in zip(inputs, types, strict=False)]
        result = getattr(torch, _RENAMED.get(function.__name__, function.__name__))(*tensors)
        return Disguised(out[0].tensor.copy_(result) if out else result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name, (first, *rest) = function.__name__, args
        if name == "where":
            flagged, others = self._alike(rest)
            return Disguised(torch.where(self._tensor(first, np.dtype(bool)), flagged, others))
        if name in _JOINING:
            return Disguised(getattr(torch, name)(self._alike(first), *rest, **kwargs))
        if name in _AS_IN_TORCH:
            kwargs = {key: _dtype(value) if key == "dtype" else value for key, value in kwargs.items()}
            return Disguised(getattr(torch, name)(first.tensor, *rest, **kwargs))
        if name == "vdot":
            return (first * rest[0]).sum()
        if name == "norm":
            return np.sqrt((first * first).sum(*() if not rest else _refuse(), **kwargs))
        whole = first if isinstance(first, Disguised) else Disguised(self._tensor(first))
        return getattr(whole, {"amax": "max", "amin": "min"}.get(name, name))(*rest, **kwargs)

    def __getitem__(self, index: Any) -> "Disguised":
        if isinstance(index, Disguised) and index.dtype.kind == "i" and index.ndim != 1:
            return self[index.reshape(-1)].reshape(*index.shape, *self.shape[1:])
        return Disguised(self.tensor[mapped(index, Disguised | np.ndarray, self._tensor)])  # type: ignore[arg-type]

    def __setitem__(self, index: Any, value: Any) -> None:
        source, parts = self._tensor(value, self.dtype), index if type(index) is tuple else (index,)
        if source.untyped_storage() is self.tensor.untyped_storage():  # NumPy reads it all before it writes
            source = source.clone()
        if isinstance(index, Disguised | np.ndarray) and index.dtype.kind == "i":
            places, source = self._tensor(index, np.dtype(np.int64)), source.expand(*index.shape, *self.shape[1:])
            self.tensor.index_copy_(0, places.reshape(-1), source.reshape(index.size, *self.shape[1:]))
        elif isinstance(mask := parts[0], Disguised) and mask.dtype == bool and _is_basic(parts[1:]):
            place = self.tensor[(slice(None),) * mask.ndim + parts[1:]]
            if source.ndim > place.ndim - mask.ndim:  # it has an entry for each flag that is set
                _refuse()
            place.copy_(torch.where(mask.tensor[(..., *[None] * (place.ndim - mask.ndim))], source, place))
        elif _is_basic(parts):
            self.tensor[index].copy_(source)
        else:
            self.tensor.index_put_(
                [self._tensor(x) if _array(x).dtype.kind == "i" else _refuse() for x in parts], source
            )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Disguised"]:
        return map(Disguised, self.tensor.unbind())

    def __array__(self, *_: Any, **__: Any) -> Any:
        _refuse()

    __bool__ = __array__

    @property
    def T(self) -> "Disguised":
        return Disguised(self.tensor.t())

    def astype(self, dtype: Any) -> "Disguised":
        return Disguised(self.tensor.to(_dtype(dtype), copy=True))

    def reshape(self, *shape: Any) -> "Disguised":
        return Disguised(self.tensor.reshape(*shape or [()]))

    def view(self, dtype: Any) -> "Disguised":
        return Disguised(self.tensor.view(_dtype(dtype)))

    def copy(self) -> "Disguised":
        return self.astype(self.dtype)

    def take(self, rows: Any, axis: int) -> "Disguised":
        """Unlike NumPy's, it takes no negative places."""
        found = self.tensor.index_select(axis, self._tensor(rows, np.dtype(np.int64)).reshape(-1))
        return Disguised(found.reshape((*self.shape[:axis], *rows.shape, *self.shape[axis:][1:])))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        values = self if min is None else np.maximum(self, min)
        return values if max is None else np.minimum(values, max)

    def round(self) -> Any:
        return np.rint(self) if self.dtype.kind == "f" else self.copy()

    def _reduced(self, name: str, axis: Any = None, keepdims: bool = False) -> "Disguised":
        values = self.tensor.double() if name == "mean" and self.dtype.kind != "f" else self.tensor
        return Disguised(getattr(values, name)(tuple(range(self.ndim)) if axis is None else axis, keepdim=keepdims))

    sum, mean, any, all, max, min = map(partial(partialmethod, _reduced), _REDUCTIONS.values())

    def _alike(self, values: Sequence[Any]) -> list[Tensor]:
        kind = np.result_type(*(x if type(x) in (int, float) else _array(x).dtype for x in values))
        return [self._tensor(x, kind) for x in values]

    def _tensor(self, value: Any, dtype: np.dtype | None = None) -> Tensor:
        if isinstance(value := _array(value), Disguised):
            return value.tensor if dtype is None else value.tensor.to(_dtype(dtype))
        return constant(np.array(value, dtype), self.tensor.device)


def constant(values: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cpu" or not (now := tracing.get()):
        return torch.from_numpy(values).to(device, non_blocking=True)
    if (key := (values.dtype, values.shape, values.tobytes())) not in now.constants:
        now.constants[key] = torch.from_numpy(values).to(device)
    return now.constants[key]


def possibly(flags: Any) -> bool:
    """Whether any is set. While tracing it may always be, so what follows has to be harmless where none is."""
    return isinstance(flags, Disguised) or 1 in flags.tobytes()


def resident(array: np.ndarray) -> Any:
    """The array itself, or what passes for it on a GPU."""
    return array if (mirror := mirror_of(array)) is None else Disguised(mirror)


def to_host(values: Any) -> np.ndarray:
    return values.tensor.numpy(force=True) if isinstance(values, Disguised) else fetch(values)


class Lookup(np.ndarray):
    """A constant array, which may be looked up at places that are not known yet."""

    def __getitem__(self, index: Any) -> Any:
        for place in found_in(index, Disguised):
            return Disguised(constant(np.array(self, subok=False), place.tensor.device))[index]
        return super().__getitem__(index)


class TracedNumPy:
    """Stands in for `np` in traced code. NumPy cannot hand over the calls that make an array."""

    def __getattr__(self, name: str) -> Any:
        real, now = getattr(np, name), tracing.get()
        if now and name in ("zeros", "ones", "empty", "full"):
            real = np.zeros if name == "empty" else real  # or its leftovers would be a constant that keeps changing
            return lambda *arguments, **keywords: Disguised(constant(real(*arguments, **keywords), now.device).clone())
        return partial(_made_of, real) if name in ("array", "asarray") else real


def _made_of(real: Callable[..., Any], values: Any, dtype: Any = None, **keywords: Any) -> Any:
    if not found_in(values, Disguised):
        return real(values, dtype, **keywords)
    array = _array(values)
    return (
        array
        if real is np.asarray and np.dtype(dtype or array.dtype) == array.dtype
        else array.astype(dtype or array.dtype)
    )


def _array(values: Any) -> Any:
    """As `np.asarray`. The rows of one tensor, in their order, are that tensor again."""
    if isinstance(values, Disguised) or not found_in(values, Disguised):
        return values if isinstance(values, Disguised) else np.asarray(values)
    first = (parts := list(map(_array, values)))[0]
    if len(parts) > 1 and all(isinstance(part, Disguised) for part in parts) and first.tensor.is_contiguous():
        places = [
            (id(x.tensor.untyped_storage()), x.tensor.storage_offset(), x.shape, x.tensor.stride()) for x in parts
        ]
        (storage, start, shape, strides), size = places[0], math.prod(first.shape)
        if places == [(storage, start + row * size, shape, strides) for row in range(len(parts))]:
            return Disguised(first.tensor.as_strided((len(parts), *shape), (size, *strides)).clone())
    return np.stack(parts)


def _is_basic(index: tuple[Any, ...]) -> bool:
    return all(isinstance(part, int | np.integer | slice) or part is ... for part in index)


def _dtype(kind: Any) -> torch.dtype:
    return getattr(torch, np.dtype(kind).name)


def _refuse() -> Any:
    raise TypeError("its values are not known yet")
