"""Options with a value for each row, which let trials that differ in them share a batch. See `options.PerRow`."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.core.options import Options, per_row_keys

Block = TypeVar("Block", bound=Options)
Column = float | np.ndarray
"""One number, or `[S, 1]`."""


class RowsDiffer(Exception):
    """The code cannot serve several trials at once. They are then trained apart."""


class RowNumber:
    """Acts as a number. Beside a tensor or an array, each row's value goes with that row, whatever the other axes.

    `values` is `[S]`, or has no axis if all rows agree. It is a tensor only if it changes while a program reads it.
    """

    stored = ""  # it is a setting, even where an algorithm keeps it as an attribute

    def __init__(self, values: Any) -> None:
        self.values = values

    def beside(self, other: Any) -> Any:
        values = self.values
        if values.ndim and other.ndim:
            if other.ndim == 1 or (len(other) > 1 and len(other) % len(values)):
                raise RowsDiffer(f"an option that differs between trials meets the shape {tuple(other.shape)}")
            if (copies := len(other) // len(values)) > 1:  # twin nets
                values = values[np.arange(len(other)) // copies]
            values = values.reshape(-1, *[1] * (other.ndim - 1))
        if isinstance(other, np.ndarray):
            values = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
            return values.astype(other.dtype) if other.dtype.kind == values.dtype.kind == "f" else values
        kind = other.dtype if other.is_floating_point() else torch.float32
        if isinstance(values, Tensor):
            return values.to(other.device, kind if values.is_floating_point() else values.dtype)
        kind = {"f": kind, "b": torch.bool}.get(values.dtype.kind, torch.int64)
        return _constant(tuple(values.ravel().tolist()), kind, other.device).view(values.shape)

    def combine(self, function: Callable[..., Any], other: Any, reflected: bool) -> Any:
        pair: tuple[Any, ...]
        if isinstance(other, Tensor | np.ndarray) and (other.ndim or not self.values.ndim):
            pair, kind = (self.beside(other), other), None
        elif isinstance(other, RowNumber | Tensor | np.ndarray | np.number | int | float):
            pair, kind = (self.values, other.values if isinstance(other, RowNumber) else other), RowNumber
            # Python adds truth values as 0 and 1, where arrays take their logical or.
            pair = tuple(x * 1 if getattr(x, "dtype", None) in (np.bool_, torch.bool) else x for x in pair)
            if live := [side for side in pair if isinstance(side, Tensor)]:
                pair = tuple(RowNumber(x).beside(live[0].new_ones(())) if hasattr(x, "ndim") else x for x in pair)
        else:
            return NotImplemented
        result = function(*(pair[::-1] if reflected else pair))
        return kind(result) if kind else result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def call(convert: Callable[[Any], Any]) -> Any:
            return function(*map(convert, args), **{key: convert(value) for key, value in (kwargs or {}).items()})

        def as_tensor(value: Any) -> Any:
            if isinstance(value, int | float) and function.__name__.startswith(("clamp", "clip")):
                value = RowNumber(np.float64(value))  # both bounds have to be of one kind
            return value.beside(widest) if isinstance(value, RowNumber) else value

        tensors = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)]
        widest = max(tensors, key=lambda value: (value.ndim, value.is_floating_point()), default=None)
        if widest is not None and not widest.ndim and function.__name__ in _REFLECTED and args[0] is widest:
            return args[1].combine(_REFLECTED[function.__name__], widest, True)
        if widest is not None and widest.ndim:
            try:
                return call(as_tensor)
            except TypeError:  # an argument that has to be a Python number
                pass
        return call(lambda value: float(value) if isinstance(value, RowNumber) else value)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        widest = max((x for x in inputs if isinstance(x, np.ndarray)), key=np.ndim, default=np.zeros(()))
        result = getattr(function, method)(
            *(x.beside(widest) if isinstance(x, RowNumber) else x for x in inputs), **keywords
        )
        return result if widest.ndim else RowNumber(result)

    def __float__(self) -> float:
        return float(self._only(self.values))

    def __bool__(self) -> bool:
        return bool(self._only(self.values != 0))

    def __neg__(self) -> "RowNumber":
        return RowNumber(-self.values)

    def __abs__(self) -> "RowNumber":
        return RowNumber(abs(self.values))

    def __repr__(self) -> str:
        return f"RowNumber({self.values})"

    @staticmethod
    def _only(values: Any) -> Any:
        if len(distinct := set(values.reshape(-1).tolist())) > 1:
            raise RowsDiffer("an option that differs between trials is needed as one Python number")
        return distinct.pop()


@lru_cache(256)
def _constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, since a CUDA graph cannot copy from the host."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def _operator(name: str, reflected: bool) -> Callable[[RowNumber, Any], Any]:
    return lambda self, other: self.combine(getattr(operator, name), other, reflected)


for _name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(RowNumber, f"__{_name}__", _operator(_name, False))
    setattr(RowNumber, f"__r{_name}__", _operator(_name, True))
_REFLECTED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class RowBlocks:
    """A schedule for each row."""

    def __init__(self, blocks: Sequence[Options]) -> None:
        self.distinct = list({id(block): block for block in blocks}.values())
        places = {id(block): index for index, block in enumerate(self.distinct)}
        self.moves = any(dict(block)["name"] != "no_decay" for block in self.distinct)
        self.rows, self.index = np.arange(len(blocks)), np.array([places[id(block)] for block in blocks])


def evaluated(block: Any, function: Callable[[Any], Column]) -> Column:
    """`function` of a schedule, or of each row's."""
    if not isinstance(block, RowBlocks):
        return function(block)
    table = np.array([function(one) for one in block.distinct], float)
    return table[block.index, block.rows] if table.ndim > 1 else table[block.index, None]


def column(number: Any) -> Column:
    if isinstance(number, RowNumber):
        return number.values[:, None] if number.values.ndim else float(number)
    return number


def in_use(weight: Any) -> bool:
    """Whether any row's is other than 0."""
    return bool(np.any(weight.values) if isinstance(weight, RowNumber) else weight)


def merged(blocks: Sequence[Block], made: list[RowNumber]) -> Block:
    """One block for all rows, from that of each, which must have the same `fixed_part`. What agrees stays plain."""

    def merge(values: Sequence[Any]) -> Any:
        first, agree = values[0], all(value == values[0] for value in values)
        if isinstance(first, Options) and not first.varies_whole:
            return merged(values, made)
        if isinstance(first, Options):
            return first if agree else RowBlocks(values)
        if isinstance(first, tuple):
            return first if agree else tuple(map(merge, zip(*values, strict=True)))
        if not _is_number(first) or agree:
            return first
        made.append(RowNumber(np.array(values, float)))
        return made[-1]

    changes = {key: merge([getattr(block, key) for block in blocks]) for key in per_row_keys(type(blocks[0]))}
    changes = {key: value for key, value in changes.items() if value is not getattr(blocks[0], key)}
    return blocks[0].model_copy(update=changes) if changes else blocks[0]


def fixed_part(block: Options) -> Hashable:
    """Equal for blocks that can be merged."""

    def outline(value: Any) -> Hashable:
        if isinstance(value, Options):
            return "a schedule" if value.varies_whole else fixed_part(value)
        if isinstance(value, tuple):
            return tuple(map(outline, value))
        return "a number" if _is_number(value) else repr(value)

    free = per_row_keys(type(block))
    return type(block), block.model_dump_json(exclude=set(free)), tuple(outline(getattr(block, key)) for key in free)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
