"""The `kwargs` of an env or a wrapper, with the values that JSON cannot write."""

import inspect
from typing import Any

import numpy as np

from lab.core.errors import SpecError, describe
from lab.core.secrecy import expanded

HINT = 'Where it needs a tuple or an array in place of a list, write {"$tuple": [...]} or {"$array": [...]}.'


def decoded(value: Any, path: str) -> Any:
    """A copy, since an env may change what it is given. `{"$array": [...]}` may have a `dtype` beside it."""
    if isinstance(value, list):
        return [decoded(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return expanded(value, path) if isinstance(value, str) else value
    if value in ({"$float": "inf"}, {"$float": "-inf"}):
        return float(value["$float"])
    block = {key: decoded(item, f"{path}.{key}") for key, item in value.items()}
    for form, keys in (("$tuple", {"$tuple"}), ("$array", {"$array", "dtype"})):
        if form in block:
            if not (isinstance(block[form], list) and keys.issuperset(block)):
                raise SpecError(f'{path}: should be written as {{"{form}": [...]}}, with a list.')
            try:
                return tuple(block[form]) if form == "$tuple" else np.array(block[form], block.get("dtype"))
            except (TypeError, ValueError, OverflowError) as error:
                raise SpecError(f"{path}: is not an array ({describe(error)}). Check its rows and dtype.") from None
    return block


def as_annotated(wrapper: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium's own wrappers say in their signatures where a list stands for a tuple or an array."""
    if not getattr(wrapper, "__module__", "").startswith("gymnasium."):
        return kwargs
    converted = dict(kwargs)
    for name, parameter in inspect.signature(wrapper.__init__).parameters.items():
        if isinstance(value := kwargs.get(name), list):
            wanted = str(parameter.annotation)
            converted[name] = tuple(value) if "tuple" in wanted else np.array(value) if "ndarray" in wanted else value
    return converted


def hint_for(kwargs: dict[str, Any]) -> str:
    def holds_list(value: Any) -> bool:
        return isinstance(value, list) or (isinstance(value, dict) and any(map(holds_list, value.values())))

    return f". {HINT}" if holds_list(kwargs) else ""
