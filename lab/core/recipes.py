"""Types that keep their state out of sight: how each is taken apart into plain data, and put together again."""

import array
import ast
import datetime
import itertools
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cache
from operator import attrgetter
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from lab.core.objects import SCALARS, Unsavable, package_of

Recipe = tuple[Callable[[Any], Any], Callable[[Any], Any]]
_MOST_ITEMS = 10_000
"""Of an iterator, which is saved with all that it has yet to give."""
_MAKERS = vars(itertools) | {make.__name__: make for make in (iter, reversed, zip, enumerate)}
_BY_TYPE: dict[type, Recipe] = {
    range: (attrgetter("start", "stop", "step"), lambda x: range(*x)),
    slice: (attrgetter("start", "stop", "step"), lambda x: slice(*x)),
    datetime.timedelta: (lambda x: (x.days, x.seconds, x.microseconds), lambda x: datetime.timedelta(*x)),
    array.array: (lambda x: (x.typecode, x.tolist()), lambda x: array.array(*x)),
    **{kind: (kind.hex, kind.fromhex) for kind in (bytes, bytearray)},
    **{kind: (str, kind) for kind in (complex, Decimal, Fraction)},
    **{kind: (str, kind.fromisoformat) for kind in (datetime.date, datetime.time)},
    datetime.datetime: (lambda x: (str(x), x.fold, getattr(x.tzinfo, "key", None)), lambda x: _datetime(*x)),
}


def _recipe(kind: type) -> Recipe | None:
    if (package := package_of(kind)) == "pandas":
        return next((found for base, found in _of_pandas().items() if issubclass(kind, base)), None)
    if package in ("builtins", "itertools") and issubclass(kind, Iterator):
        return _iterator_parts, _iterator
    return _BY_TYPE.get(kind)


recipe: Callable[[type], Recipe | None] = cache(_recipe)


def _datetime(text: str, fold: int, zone: str | None) -> datetime.datetime:
    moment = datetime.datetime.fromisoformat(text)
    return moment.replace(fold=fold, tzinfo=ZoneInfo(zone) if zone else moment.tzinfo)


def _iterator_parts(iterator: Any) -> tuple[Any, ...]:
    """Only of one over numbers and text, since copies of other items would not be the objects that others hold."""

    def is_fixed(part: Any) -> bool:
        if isinstance(part, list | tuple | range | np.ndarray):
            return len(part) <= _MOST_ITEMS and all(map(is_fixed, part))
        return isinstance(part, (*SCALARS, np.generic)) or (isinstance(part, Iterator) and bool(recipe(type(part))))

    try:
        make, *parts = _counted(iterator) if type(iterator) is itertools.count else iterator.__reduce__()
    except (TypeError, ValueError):  # a generator, or from Python 3.14 on, the rest of itertools
        make = None
    if make not in _MAKERS.values() or not is_fixed(parts):
        raise Unsavable(type(iterator).__name__)
    return make.__name__, *parts


def _counted(count: Iterator[Any]) -> tuple[Any, ...]:
    """From Python 3.14 on, a count tells its state only in its text, such as `count(7, 2)`."""
    return itertools.count, ast.literal_eval(repr(count).removeprefix("count")[:-1] + ",)")


def _iterator(parts: tuple[Any, ...]) -> Any:
    iterator: Any = _MAKERS[parts[0]](*parts[1])
    if parts[2:] and parts[2] is not None:
        iterator.__setstate__(parts[2])
    return iterator


def _of_pandas() -> dict[Any, Recipe]:
    """A table is a list, so that its rows are never taken for sessions."""
    import pandas as pd

    def values(x: Any) -> tuple[Any, str]:
        native = isinstance(x.dtype, np.dtype) and x.dtype != object
        return x.to_numpy() if native else x.array if x.dtype == "category" else x.tolist(), str(x.dtype)

    def series(saved: Any, index: Any = None, name: Any = None) -> Any:
        return pd.Series(saved[0], dtype=saved[1], name=name).set_axis(range(len(saved[0])) if index is None else index)

    def frame(columns: Any, index: Any, names: Any) -> Any:
        table = pd.DataFrame(dict(enumerate(map(series, columns))), range(len(index)))
        return table.set_axis(index).set_axis(names, axis=1)

    def moment(text: str, unit: Any, zone: str | None) -> Any:
        return (pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)).as_unit(unit)

    return {
        pd.DataFrame: (lambda x: [[values(own) for _, own in x.items()], x.index, x.columns], lambda x: frame(*x)),
        pd.Series: (lambda x: [values(x), x.index, x.name], lambda x: series(*x)),
        pd.RangeIndex: (attrgetter("start", "stop", "step", "name"), lambda x: pd.RangeIndex(*x[:3], name=x[3])),
        pd.MultiIndex: (lambda x: [[*x.levels], [*x.codes], None, [*x.names]], lambda x: pd.MultiIndex(*x)),
        pd.DatetimeIndex: (lambda x: [pd.Series(x), x.freqstr], lambda x: pd.DatetimeIndex(*x)),
        pd.Index: (lambda x: [pd.Series(x, dtype=x.dtype)], lambda x: pd.Index(x[0], x[0].dtype, tupleize_cols=False)),
        pd.Categorical: (attrgetter("codes", "categories", "ordered"), lambda x: pd.Categorical.from_codes(*x)),
        pd.Timestamp: (lambda x: (x.isoformat(), x.unit, getattr(x.tz, "key", None)), lambda x: moment(*x)),
        pd.Timedelta: (attrgetter("asm8"), pd.Timedelta),
        pd.Period: (lambda x: (str(x), x.freqstr), lambda x: pd.Period(*x)),
        type(pd.NA): (str, lambda _: pd.NA),
        type(pd.NaT): (str, lambda _: pd.NaT),
    }
