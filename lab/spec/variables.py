"""`${variables}` in a spec. They are filled in after parsing, so a value cannot change the spec's structure."""

import re
from collections.abc import Mapping
from typing import Any

from lab.core.errors import SpecError
from lab.spec.plain import MAX_TEXT, walk

_VARIABLE = re.compile(r"\$\{(\w+)\}")


def variables_in(raw: Any) -> dict[str, str]:
    """Each variable, with a path at which it is used."""
    return {name: path for path, value in walk(raw) if isinstance(value, str) for name in _VARIABLE.findall(value)}


def substitute(raw: Any, values: Mapping[str, Any]) -> Any:
    """A variable that is a whole value takes its value's type. Inside longer text it becomes text."""
    longest = max((len(str(value)) for value in values.values()), default=0)
    if longest * sum(value.count("${") for _, value in walk(raw) if isinstance(value, str)) > MAX_TEXT:
        raise SpecError(f"its variables would expand to more than {MAX_TEXT:,} characters. Use shorter values.")

    def filled(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: filled(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [filled(inner) for inner in item]
        if not isinstance(item, str):
            return item
        if (whole := _VARIABLE.fullmatch(item)) and whole[1] in values:
            return _whole_if_possible(values[whole[1]])
        return _VARIABLE.sub(lambda found: str(_whole_if_possible(values.get(found[1], found[0]))), item)

    return filled(raw)


def _whole_if_possible(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
