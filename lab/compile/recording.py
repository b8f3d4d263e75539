"""Records the tensor operations of one call of a function, those of its backward pass included."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lab.compile.views import Buffer, View
from lab.core.errors import Untraceable

aten = torch.ops.aten
_NESTED = (tuple, list, dict)


class Call(NamedTuple):
    """With a View for each tensor. An operation that only makes a view needs no call."""

    operation: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: tuple[View | None, ...]


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)


def mapped(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """`value` with each `kind` in it replaced, however deep."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([mapped(item, kind, function) for item in value])
    return {key: mapped(item, kind, function) for key, item in value.items()} if isinstance(value, dict) else value


def found_in(value: Any, kind: type) -> list[Any]:
    found, waiting = [], [value]
    while waiting:
        if isinstance(item := waiting.pop(), kind):
            found.append(item)
        elif isinstance(item, _NESTED):
            waiting += item.values() if isinstance(item, dict) else item
    return found[::-1]


class DispatchMode(TorchDispatchMode):
    """The base of a mode that sees each of torch's operations, and does not make torch import its own compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that import takes longer than all the rest


class Recorder(DispatchMode):
    def __init__(self, skipped: Sequence[Any] = ()) -> None:
        """The `skipped` operations work in place. They are noted, and not carried out."""
        super().__init__()
        self.recording, self.skipped = Recording(), skipped
        self.buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()

    def given(self, values: Tensor) -> Tensor:
        """Marks a contiguous tensor with a storage of its own as the next input."""
        self.recording.inputs.append(view := self._view(values, made=True))
        self.recording.calls = [call for call in self.recording.calls if view not in call.results]
        return values

    def run(self, function: Callable[[], Sequence[Tensor]]) -> Recording:
        with _TensorsStayTensors(), self:
            results = [values.resolve_neg() for values in function()]
        self.recording.outputs = list(map(self._view, results))
        return self.recording

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is aten.lift_fresh.default:  # a constant, which the function may go on to change
            operation = aten.clone.default
        kwargs, tags = kwargs or {}, operation.tags
        if operation.namespace == "prims":  # of a decomposition; each is written in the usual operations too
            with self:
                return operation.impl_aten(*args, **kwargs)
        if operation.is_view or operation is aten._unsafe_view.default or torch.Tag.inplace_view in tags:
            return self._viewed(operation, args, kwargs)
        if torch.Tag.nondeterministic_seeded in tags:
            raise Untraceable("it draws from torch's generator, and not from self.random")
        if torch.Tag.data_dependent_output in tags:
            raise Untraceable(f"it turns a tensor into a Python value ({operation.__name__})")
        by_number = operation is aten.index.Tensor and all(x is None or x.dtype != torch.bool for x in args[1])
        if torch.Tag.dynamic_output_shape in tags and not by_number:
            raise Untraceable(f"the shape of a result ({operation.__name__}) depends on a tensor's values")
        arguments, keywords = mapped((args, kwargs), Tensor, self._view)
        result = args[0] if operation in self.skipped else operation(*args, **kwargs)
        several = result if isinstance(result, list | tuple) else (result,)
        results = tuple(self._view(one, made=True) if isinstance(one, Tensor) else None for one in several)
        self.recording.calls.append(Call(operation, arguments, keywords, results))
        return result

    def _viewed(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """In inference mode, `reshape`, `to` and their like arrive whole. They claim to be views, and may copy."""
        result, sources = operation(*args, **kwargs), {id(one.untyped_storage()) for one in found_in(args, Tensor)}
        if all(id(one.untyped_storage()) in sources for one in found_in(result, Tensor)):
            return result
        with self:
            if (result := operation.decompose(*args, **kwargs)) is NotImplemented:
                raise Untraceable(f"it copies a tensor where a view was expected ({operation.__name__})")
        return result

    def _view(self, values: Tensor, made: bool = False) -> View:
        if (storage := values.untyped_storage()) not in self.buffers:
            self.buffers[storage] = Buffer(storage.nbytes(), None if made else storage)
        if self.buffers[storage].nbytes != storage.nbytes():
            raise Untraceable("it resizes a tensor")
        return View.of(values, self.buffers[storage])


def decomposed(call: Call) -> list[Call]:
    """The same in simpler operations, where torch's table has them. Large tensors are better left to its kernels."""
    views = found_in(call, View)
    if call.operation not in decomposition_table or any(math.prod(view.shape[1:]) > 2**20 for view in views):
        return []
    memory = {view.buffer: torch.zeros(view.buffer.nbytes, dtype=torch.uint8).untyped_storage() for view in views}
    recorder = Recorder()
    recorder.buffers.update({storage: buffer for buffer, storage in memory.items()})
    _, arguments, keywords, results = mapped(call, View, lambda view: view.tensor(memory[view.buffer]))
    try:
        with recorder, torch.no_grad():
            found = decomposition_table[call.operation](*arguments, **keywords)
            for out, values in zip(results, found if isinstance(found, list | tuple) else (found,), strict=True):
                if out is not None and out is not values and out.numel():
                    out.copy_(values)
    except Exception:  # it does not cover these arguments
        return []
    calls, most = recorder.recording.calls, 16 * max(math.prod(view.shape) for view in views)
    return [] if any(math.prod(view.shape) > most for view in found_in(calls, View)) else calls  # as cumsum's squares


class _TensorsStayTensors(TorchFunctionMode):
    """What leaves for Python, or is kept beside a tensor, would be a constant in the program."""

    LEAVING = ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "__repr__")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) == "backward":
            raise Untraceable("it calls backward, and not self.descend")
        copied = name in ("tensor", "as_tensor", "asarray", "new_tensor") and isinstance(
            args[-1] if args else 0, list | tuple
        )
        if name in self.LEAVING or (copied and found_in(args[-1], Tensor)):
            raise Untraceable(f"it turns a tensor into a Python value ({name.strip('_')})")
        if name == "one_hot" and (count := (*args, *(kwargs or {}).values(), -1)[1]) > 0:  # torch's reads the values
            return args[0].new_zeros(*args[0].shape, count).scatter(-1, args[0].unsqueeze(-1), 1)
        return function(*args, **(kwargs or {}))
