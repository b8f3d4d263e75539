"""What the parsers share, and the plain JSON values that their results and a Python caller's are turned into."""

import math
import numbers
import os
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from lab.core.errors import SpecError
from lab.spec.objects import Name, Namer

MAX_DEPTH = 64
MAX_VALUES = 50_000
_LARGEST_ARRAY = 1000
"""Of those that an env is given. A larger one is stored with the run's code, and not spelled out in its spec."""
MAX_TEXT = 10_000_000
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
TOO_MANY = f"holds more than {MAX_VALUES:,} values, counting each use of an alias. Split it up."


class Block(dict[Any, Any]):
    """A parsed block that remembers which keys were written more than once."""

    def __init__(self, pairs: Any = ()) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]


def syntax_error(text: str, line: int, column: int, problem: str) -> SpecError:
    """`line` and `column` count from 1."""
    written = "".join(text.split("\n")[line - 1 : line])
    if re.search("[“”‘’]", written):
        problem += ". Replace the curly quotes with straight ones"
    excerpt = written[max(0, column - 40) : column + 20].strip()
    return SpecError(f"line {line}, column {column}: {problem}{f' (near {excerpt!r})' if excerpt else ''}.")


def plain(value: Any, namer: Namer | None = None) -> Any:
    """A copy that shares nothing with `value`, and in which no block appears twice.

    With a `namer`, classes, functions and large arrays become names.
    """
    values = characters = 0

    def copy(item: Any, path: tuple[str, ...]) -> Any:
        nonlocal values, characters
        values += 1
        characters += (len(item) if isinstance(item, str) else 0) + (len(path[-1]) if path else 0)
        if len(path) > MAX_DEPTH:
            raise SpecError(TOO_DEEP)
        if values > MAX_VALUES:
            raise SpecError(TOO_MANY)
        if characters > MAX_TEXT:
            raise SpecError(f"holds more than {MAX_TEXT:,} characters, counting each use of an alias. Split it up.")
        if namer and not _is_data(item, _is_argument(path)) and (name := namer(item, path)) is not None:
            return name
        if type(item).__module__ == "numpy" and hasattr(item, "size"):
            if item.size > MAX_VALUES:
                raise SpecError(
                    f"{_dotted(path)}: has over {MAX_VALUES:,} values. Save it in a file, and pass its path."
                )
            is_array = _is_argument(path) and item.ndim and item.dtype.kind in "biuf"
            item = {"$array": item.tolist(), "dtype": item.dtype.name} if is_array else item.tolist()
        elif isinstance(item, tuple) and _is_argument(path):
            item = {"$tuple": list(item)}  # an env gets what the caller gave
        if isinstance(item, Mapping):
            return {_key(key, path): copy(inner, (*path, str(key))) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [copy(inner, (*path, str(index))) for index, inner in enumerate(item)]
        return _scalar(item, path)

    return copy(value, ())


def _is_data(item: Any, is_argument: bool) -> bool:
    """Whether JSON holds it. An env's argument has to come back from there as it was."""
    if type(item).__module__ == "numpy" and getattr(item, "shape", None):
        return bool(0 < item.size <= _LARGEST_ARRAY and item.dtype.kind in "biuf" and (item == item).all())
    if isinstance(item, Name) or (is_argument and isinstance(item, Enum)):
        return False
    if is_argument and isinstance(item, Mapping):
        return type(item) in (dict, Block, OrderedDict) and all(isinstance(key, str) for key in item)
    if is_argument and isinstance(item, list | tuple):
        return type(item) in (list, tuple) and len(item) <= MAX_VALUES // 2
    usual = str | os.PathLike | numbers.Real | Mapping | list | tuple | None
    return (isinstance(item, usual) or type(item).__name__ in ("bool", "bool_", "ndarray")) and bool(item == item)


def _is_argument(path: tuple[str, ...]) -> bool:
    """Of an env or a wrapper, and neither spelled out already nor a search's list of values."""
    keys = ".".join(path).split(".")
    return "kwargs" in keys[:-1] and "$array" not in keys and keys[-1] != "$tuple" and "__" not in keys[-1]


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value inside `value`, blocks and lists included, with its dotted path."""
    yield path, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(inner, f"{path}.{key}" if path else str(key))


def search_leaves(block: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Of a `search` block: each dotted path with its suffix, and its arguments."""
    for key, value in block.items():
        nests = isinstance(value, dict) and "__" not in str(key)
        yield from search_leaves(value, f"{prefix}{key}.") if nests else [(f"{prefix}{key}", value)]


def _key(key: Any, path: tuple[str, ...]) -> str:
    if not isinstance(key, str):
        raise SpecError(f"{_dotted(path)}: the key {key!r:.40} should be text. Put it in quotes.")
    return str(_scalar(key, path))


def _scalar(item: Any, path: tuple[str, ...]) -> Any:
    if item is None or isinstance(item, bool):
        return item
    if isinstance(item, str | os.PathLike):
        text = str.__str__(item) if isinstance(item, str) else os.fsdecode(item)
        if text.encode(errors="replace").decode() != text:
            raise SpecError(f"{_dotted(path)}: {text!r:.40} is not valid Unicode. Type it again.")
        return text
    if isinstance(item, numbers.Real):
        number = int(item) if isinstance(item, numbers.Integral) else float(item)
        if isinstance(number, float) and math.isinf(number) and "kwargs" in ".".join(path).split(".")[:-1]:
            return {"$float": str(number)}  # JSON has no infinity, which envs often take as a bound
        if not abs(number) <= sys.float_info.max:
            raise SpecError(f"{_dotted(path)}: should be a finite number.")
        return number
    raise SpecError(
        f"{_dotted(path)}: this key takes a JSON value, and not a {type(item).__name__}. "
        "Only names of components, and the kwargs of an env or a wrapper, take Python objects."
    )


def _dotted(path: tuple[str, ...]) -> str:
    return ".".join(path)[:200] or "the spec"
