"""What traced NumPy code is lent in the place of `np` and of its constant arrays, which cannot hand a call over."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lab.compile.disguise import Disguised, as_array, constant, tracing
from lab.compile.recording import found_in


class Lookup(np.ndarray):
    """A constant array, which may be looked up at places that are not known yet."""

    def __getitem__(self, index: Any) -> Any:
        for place in found_in(index, Disguised):
            return Disguised(constant(np.array(self, subok=False), place.tensor.device))[index]
        return super().__getitem__(index)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if isinstance(indices, Disguised) and not axis and (out, mode) == (None, "raise"):
            return (self.reshape(-1) if axis is None else self)[indices]
        return super().take(indices, axis, out, mode)


class TracedNumPy:
    def __getattr__(self, name: str) -> Any:
        real = np.zeros if name == "empty" else getattr(np, name)  # leftovers would be a constant that keeps changing
        if tracing.get() and name in ("zeros", "ones", "empty", "full"):
            return partial(_to_fill, real)
        return (
            partial(_made, real)
            if tracing.get() and name in ("array", "asarray", "eye", "arange", "linspace")
            else real
        )


def _to_fill(real: Callable[..., Any], *arguments: Any, **keywords: Any) -> Disguised:
    values, now = real(*arguments, **keywords), tracing.get()
    made = Disguised(constant(values, now.device).clone())  # type: ignore[union-attr]
    made.known = values.copy()
    made.known.flags.writeable = False
    return made


def _made(real: Callable[..., Any], values: Any, *rest: Any, **keywords: Any) -> Any:
    if real not in (np.array, np.asarray) or not found_in(values, Disguised):
        return real(values, *rest, **keywords).view(Lookup)
    array = as_array(values)
    return array.astype([*rest, keywords.get("dtype")][0] or array.dtype, copy=real is np.array)
