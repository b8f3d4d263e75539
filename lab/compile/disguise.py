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

_UFUNCS: dict[str, Callable[..., Tensor]] = {
    "absolute": torch.abs,
    "power": torch.pow,
    "invert": torch.bitwise_not,
    "equal": torch.eq,
    "rint": torch.round,
    "positive": torch.clone,
    "radians": torch.deg2rad,
    "degrees": torch.rad2deg,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}
"""Those that torch names or computes otherwise."""
_AS_IN_TORCH = (
    *("argmax", "argmin", "cumsum", "zeros_like", "ones_like", "full_like"),
    *("moveaxis", "swapaxes", "broadcast_to"),
)
_JOINING = ("stack", "concatenate", "column_stack", "hstack", "vstack")


def _selected(conditions: Sequence[Any], choices: Sequence[Any], default: Any = 0) -> Any:
    return (
        np.where(conditions[0], choices[0], _selected(conditions[1:], choices[1:], default)) if conditions else default
    )


def _clipped(x: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Any:
    for bound, function in ((bounds.get("min", a_min), np.maximum), (bounds.get("max", a_max), np.minimum)):
        x = x if bound is None else function(x, bound)
    return np.positive(x, out=out) if out is not None else x


_FORMULAS: dict[str, Callable[..., Any]] = {
    "amax": lambda x, *rest, **keywords: x.max(*rest, **keywords),
    "amin": lambda x, *rest, **keywords: x.min(*rest, **keywords),
    "vdot": lambda a, b: (a * b).sum(),
    "norm": lambda x, *, axis=None, keepdims=False: np.sqrt((x * x).sum(axis, keepdims)),
    "dot": lambda a, b: a @ b if max(a.ndim, b.ndim) <= 2 else _refuse(),
    "empty_like": lambda *arguments, **keywords: np.zeros_like(*arguments, **keywords),
    "expand_dims": lambda x, axis: Disguised(x.tensor.unsqueeze(axis)),
    "roll": lambda x, shift, axis: Disguised(x.tensor.roll(shift, axis)),
    "take_along_axis": lambda x, places, axis: Disguised(x.tensor.gather(axis, x.places(places, axis))),
    "select": _selected,
    "clip": _clipped,
}


class Tracing(NamedTuple):
    device: torch.device
    constants: dict[Any, Tensor]
    """Each goes to a GPU once, since a CUDA graph cannot copy from the host."""


tracing: ContextVar[Tracing | None] = ContextVar("tracing", default=None)


class Disguised(NDArrayOperatorsMixin):
    """What it lacks raises, and the function then stays in NumPy. With no axes it is a number, which never changes."""

    natural = False
    """Whether it is known to hold nothing below 0."""
    source: tuple[Tensor, int] | None = None
    """The entry that a number was copied from, and how often that had been written to."""
    known: np.ndarray | None = None
    """What it was made of, if that is a constant."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim, self.size = tensor, tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.dtype: np.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, out: Any = ()) -> Any:
        if any(isinstance(x, _Flagged) for x in inputs):
            return NotImplemented
        # NumPy says which types it would compute in, since torch's rules differ.
        kinds, name = [type(x) if type(x) in (int, float) else as_array(x).dtype for x in inputs], function.__name__
        types = getattr(function, "resolve_dtypes" if method == "__call__" else "")((*kinds, None))
        tensors = [self._tensor(x, kind) for x, kind in zip(inputs, types, strict=False)]
        values = (_UFUNCS.get(name) or getattr(torch, name))(*tensors)
        result = Disguised(out[0].tensor.copy_(values) if out and out[0].ndim else values)
        result.natural = name == "remainder" and type(inputs[1]) is int and inputs[1] > 0 and not values.ndim
        return result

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
        if name != "select" and not isinstance(first, Disguised):
            first = Disguised(self._tensor(first))
        return _FORMULAS[name](first, *rest, **kwargs) if name in _FORMULAS else getattr(first, name)(*rest, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if (masked := self._masked(parts)) is not None:
            return _Flagged(parts[0], Disguised(masked.clone()))
        if isinstance(index, Disguised) and index.dtype.kind == "i":
            return self.take(index, 0) if index.natural else self.take(Disguised(self.places(index, 0)), 0)
        found = self.tensor[mapped(index, Disguised | np.ndarray, self._tensor)]  # type: ignore[arg-type]
        number = Disguised(found if found.ndim else found.clone())
        number.source = None if found.ndim else (found, found._version)
        return number

    def __setitem__(self, index: Any, value: Any) -> None:
        parts = index if type(index) is tuple else (index,)
        flagged = isinstance(value, _Flagged) and value.flags is parts[0]
        source = self._tensor(value.whole if flagged else value, self.dtype)
        if source.untyped_storage() is self.tensor.untyped_storage():  # NumPy reads it all before it writes
            source = source.clone()
        if (place := self._masked(parts)) is not None:
            if source.ndim != place.ndim if flagged else source.ndim > place.ndim - parts[0].ndim:
                _refuse()  # it has an entry for each flag that is set
            place.copy_(torch.where(parts[0].tensor[(..., *[None] * (place.ndim - parts[0].ndim))], source, place))
        elif isinstance(index, Disguised | np.ndarray) and index.dtype.kind == "i":
            source = source.expand((*index.shape, *self.shape[1:])).reshape(index.size, *self.shape[1:])
            self.tensor.index_copy_(0, self.places(index, 0).reshape(-1), source)
            torch.autograd.graph.increment_version(self.tensor)  # even where a recording passes over it
        elif _is_basic(parts):
            self.tensor[index].copy_(source)
        else:
            lists = [self._tensor(x) if as_array(x).dtype.kind == "i" else _refuse() for x in parts]
            self.tensor.index_put_(lists, source)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Disguised"]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, *_: Any, **__: Any) -> Any:
        return self.known if self.known is not None and not self.tensor._version else _refuse()

    def __bool__(self) -> bool:
        raise TypeError("a program cannot branch on a value, as `if` and `assert` do. Use np.where")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} has no compiled form")

    @property
    def T(self) -> "Disguised":
        return Disguised(self.tensor.t())

    def astype(self, dtype: Any, copy: bool = True) -> "Disguised":
        return Disguised(self.tensor.to(_dtype(dtype), copy=copy))

    def reshape(self, *shape: Any) -> "Disguised":
        return Disguised(self.tensor.reshape(*shape or [()]))

    def squeeze(self, axis: int | None = None) -> "Disguised":
        return Disguised(self.tensor.squeeze() if axis is None else self.tensor.squeeze(axis))

    def flatten(self) -> "Disguised":
        return self.copy().reshape(-1)

    def ravel(self) -> "Disguised":
        return Disguised(self.tensor.ravel())

    def view(self, dtype: Any) -> "Disguised":
        return Disguised(self.tensor.view(_dtype(dtype)))

    def copy(self) -> "Disguised":
        return Disguised(self.tensor.clone(memory_format=torch.contiguous_format))

    def take(self, rows: Any, axis: int | None = None) -> "Disguised":
        """Along an axis, it takes no negative places."""
        if axis is None:
            return self.reshape(-1)[rows]
        found = self.tensor.index_select(axis, self._tensor(rows, np.dtype(np.int64)).reshape(-1))
        return Disguised(found.reshape((*self.shape[:axis], *rows.shape, *self.shape[axis:][1:])))

    def places(self, index: Any, axis: int) -> Tensor:
        """With those below 0 counted from the end."""
        places = self._tensor(index, np.dtype(np.int64))
        return places if getattr(index, "natural", False) else places.add(places < 0, alpha=self.shape[axis])

    def round(self, decimals: int = 0) -> Any:
        return self.copy() if self.dtype.kind != "f" else np.rint(self * 10.0**decimals) / 10.0**decimals

    def _reduced(self, name: str, axis: Any = None, keepdims: bool = False) -> "Disguised":
        values = self.tensor.double() if name == "mean" and self.dtype.kind != "f" else self.tensor
        return Disguised(getattr(values, name)(tuple(range(self.ndim)) if axis is None else axis, keepdim=keepdims))

    sum, mean, any, all, max, min = map(partial(partialmethod, _reduced), ("sum", "mean", "any", "all", "amax", "amin"))
    clip, dot, argmax, argmin, cumsum = (
        partialmethod(lambda *arguments, function, **keywords: function(*arguments, **keywords), function=function)
        for function in (np.clip, np.dot, np.argmax, np.argmin, np.cumsum)
    )

    def _masked(self, parts: tuple[Any, ...]) -> Tensor | None:
        """If the index begins with flags, the view that it would give if all were set."""
        flags = isinstance(parts[0], Disguised) and parts[0].dtype == bool and _is_basic(parts[1:])
        return self.tensor[(slice(None),) * parts[0].ndim + parts[1:]] if flags else None

    def _alike(self, values: Sequence[Any]) -> list[Tensor]:
        kind = np.result_type(*(x if type(x) in (int, float) else as_array(x).dtype for x in values))
        return [self._tensor(x, kind) for x in values]

    def _tensor(self, value: Any, dtype: np.dtype | None = None) -> Tensor:
        if isinstance(value := as_array(value), Disguised):
            return value.tensor if dtype is None else value.tensor.to(_dtype(dtype))
        return constant(np.array(value, dtype), self.tensor.device)


class _Flagged(NDArrayOperatorsMixin):
    """`x[flags]`, whose length is not known. It is worked out for the `whole`, to be assigned under the same flags."""

    def __init__(self, flags: Disguised, whole: Disguised) -> None:
        self.flags, self.whole = flags, whole

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, out: Any = ()) -> "_Flagged":
        def whole(x: Any) -> Any:
            alike = isinstance(x, _Flagged) and x.flags is self.flags and x.whole.ndim == self.whole.ndim
            return x.whole if alike else _refuse() if isinstance(x, _Flagged) or as_array(x).ndim else x

        elementwise = method == "__call__" and not function.signature
        found = function(*map(whole, inputs), **{"out": whole(out[0])} if out else {}) if elementwise else _refuse()
        return _Flagged(self.flags, found)

    def __array__(self, *_: Any, **__: Any) -> Any:
        _refuse()

    __bool__ = __array__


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


def as_array(values: Any) -> Any:
    """As `np.asarray`. The rows of one tensor, in their order, are copied as one."""
    if isinstance(values, Disguised) or not found_in(values, Disguised):
        return values if isinstance(values, Disguised) else np.asarray(values)
    parts = list(map(as_array, values))
    if len(parts) > 1 and all(isinstance(part, Disguised) for part in parts):
        rows = [x.source[0] if x.source and x.source[0]._version == x.source[1] else x.tensor for x in parts]
        places = [(id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()) for x in rows]
        (storage, start, shape, strides), size = places[0], math.prod(rows[0].shape)
        if places == [(storage, start + row * size, shape, strides) for row in range(len(parts))]:
            return Disguised(rows[0].as_strided((len(parts), *shape), (size, *strides))).copy()
    return np.stack(parts)


def _is_basic(index: tuple[Any, ...]) -> bool:
    return all(isinstance(part, int | np.integer | slice) or part is ... for part in index)


def _dtype(kind: Any) -> torch.dtype:
    return getattr(torch, np.dtype(kind).name)


def _refuse() -> Any:
    raise TypeError("it needs an array's values in Python, and a program has none there")
