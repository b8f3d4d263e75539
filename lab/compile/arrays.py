"""Compiles a function that is written in NumPy, by handing it tensors that pass for arrays."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from lab.compile.checking import Outline
from lab.compile.guards import Guards, Watch
from lab.compile.program import Program
from lab.compile.recording import Recorder, Recording, mapped
from lab.core.errors import Untraceable, describe_with_place

_RENAMED = {"absolute": "abs", "power": "pow", "invert": "bitwise_not", "equal": "eq", "rint": "round"}
_FUNCTIONS = ("where", "clip", "stack", "concatenate", "sum", "mean", "any", "all", "zeros_like", "ones_like")


class Disguised(NDArrayOperatorsMixin):
    """What it lacks raises, and the function then stays in NumPy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        self.dtype: np.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, out: Any = ()) -> "Disguised":
        # NumPy says which types it would compute in, since torch's rules differ.
        kinds = [type(x) if type(x) in (int, float) else np.result_type(getattr(x, "dtype", x)) for x in inputs]
        types = getattr(function, "resolve_dtypes" if method == "__call__" else "")((*kinds, None))
        tensors = [_tensor(x, kind) for x, kind in zip(inputs, types, strict=False)]
        result = getattr(torch, _RENAMED.get(function.__name__, function.__name__))(*tensors)
        return Disguised(out[0].tensor.copy_(result) if out else result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Disguised":
        name = _FUNCTIONS[_FUNCTIONS.index(function.__name__)]
        if name in ("where", "clip"):
            values = args[name == "where" :]
            kind = np.result_type(*(getattr(x, "dtype", x) for x in values if x is not None))
            args = (*args[: name == "where"], *(None if x is None else _tensor(x, kind) for x in values))
        args = mapped(mapped(args, np.ndarray, torch.tensor), Disguised, lambda x: x.tensor)
        return Disguised(getattr(torch, name)(*args, **kwargs))

    def __getitem__(self, index: Any) -> "Disguised":
        return Disguised(self.tensor[mapped(index, Disguised, lambda x: x.tensor)])

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, Disguised) and index.shape == self.shape and np.isscalar(value):
            self.tensor.masked_fill_(index.tensor, value)  # type: ignore[arg-type]
        elif all(isinstance(part, int | slice) or part is ... for part in (index if type(index) is tuple else [index])):
            source = _tensor(value, self.dtype)
            overlaps = source.untyped_storage() is self.tensor.untyped_storage()  # NumPy reads it all before it writes
            self.tensor[index].copy_(source.clone() if overlaps else source)
        else:
            _refuse()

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
        return Disguised(_tensor(self, np.dtype(dtype)).clone())

    def reshape(self, *shape: int) -> "Disguised":
        return Disguised(self.tensor.reshape(shape))

    def copy(self) -> "Disguised":
        return self.astype(self.dtype)


def take(values: np.ndarray, rows: Any) -> Any:
    """`values[rows]`, also where `rows` is being compiled. A program reads `values` as they are when it runs."""
    if isinstance(rows, np.ndarray):
        return values.take(rows, 0)
    return Disguised(torch.from_dlpack(values).index_select(0, rows.tensor.flatten()).unflatten(0, rows.shape))


def _tensor(value: Any, dtype: np.dtype) -> Tensor:
    if isinstance(value, Disguised):
        return value.tensor.to(getattr(torch, dtype.name))
    return torch.from_numpy(np.array(value, dtype))


def _refuse() -> None:
    raise TypeError("its values are not known yet")


class ArrayProgram:
    """`function(subject, *arrays)`, which works in place, as a native program."""

    def __init__(self, subject: Any, twin: Any, function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> None:
        """The first call is made on `twin`, since it may change that."""
        self.subject, self.function, self.arrays = subject, function, arrays
        expected, watch = [values.copy() for values in arrays], Watch(twin)
        with watch.running():
            function(twin, *expected)
        watch.require_no_change()
        watch.roots = {id(subject): ("self", subject)}
        recording = self._record()
        self.program, self.outline, self.guards = Program(recording, 1), Outline(recording), Guards(watch)
        with _put_back(arrays):
            self.program.run()
            if not all(np.allclose(*pair, 1e-5, 1e-6, equal_nan=True) for pair in zip(arrays, expected, strict=True)):
                raise Untraceable("its program gave other results than NumPy")

    def __call__(self) -> bool:
        """It does nothing, and returns False, once a Python value that the function read has changed."""
        if self.guards.change():
            return False
        self.program.run()
        return True

    def verify(self) -> None:
        if not self.guards.change():
            self.outline.verify(self._record, type(self.subject).__name__)

    def _record(self) -> Recording:
        disguised = [Disguised(torch.from_numpy(values)) for values in self.arrays]
        with _put_back(self.arrays):
            return Recorder().run(lambda: self.function(self.subject, *disguised) or [])


@contextmanager
def _put_back(arrays: Sequence[np.ndarray]) -> Iterator[None]:
    before = [values.copy() for values in arrays]
    try:
        yield
    finally:
        for values, kept in zip(arrays, before, strict=True):
            values[...] = kept


def compiled_on(
    subject: Any, function: Callable[..., Any], arrays: Sequence[np.ndarray], notes: list[str] | None = None
) -> ArrayProgram | None:
    """If it cannot be compiled, the reason goes into `notes`."""
    try:
        return ArrayProgram(subject, copy.deepcopy(subject), function, arrays)
    except Exception as error:  # whatever a tensor lacks of an array
        reason = error if isinstance(error, Untraceable) else f"tracing met {describe_with_place(error)}"
        (notes if notes is not None else []).append(f"meta.compile: {type(subject).__name__} runs in NumPy: {reason}.")
        return None


def compiled_like(function: Callable[..., Sequence[Any]], *examples: Any) -> Callable[..., Sequence[np.ndarray]]:
    """A function of arrays that changes nothing, for a first argument of this shape. It may stay as it is."""
    inputs = [np.array(values) for values in examples]
    outputs = [np.array(values) for values in function(*inputs)]

    def fill(_: None, *arrays: Any) -> None:
        for place, values in zip(arrays[len(inputs) :], function(*arrays[: len(inputs)]), strict=True):
            place[...] = values

    def call(*arguments: Any) -> Sequence[np.ndarray]:
        if arguments[0].shape != inputs[0].shape:
            return function(*arguments)
        for place, values in zip(inputs, arguments, strict=False):
            place[...] = values
        return [values.copy() for values in outputs] if run() else function(*arguments)

    try:
        run = ArrayProgram(owner := getattr(function, "__self__", None), owner, fill, [*inputs, *outputs])
    except Exception:  # as with pixels, whose copying is all the cost anyway
        return function
    return call
