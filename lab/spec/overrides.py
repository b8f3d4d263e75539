"""Changes a spec as it is written: sets dotted paths, and fills in `${variables}`.

Variables are filled in after parsing, so a value cannot change the spec's structure.
"""

import re
from collections.abc import Mapping
from typing import Any

import pydash

from lab.core.errors import SpecError
from lab.net.optimizers import OPTIMIZERS
from lab.ops.losses import LOSSES
from lab.ops.schedules import RATE_SCHEDULERS
from lab.spec.plain import MAX_DEPTH, MAX_TEXT, walk
from lab.spec.spec import AGENT_KEYS

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_NAMED_MODELS: tuple[Any, ...] = (*OPTIMIZERS, *RATE_SCHEDULERS, *LOSSES)
_NAMED_BLOCKS = {model.__name__: model for model in _NAMED_MODELS}


def set_paths(raw: dict[str, Any], values: Mapping[str, Any]) -> None:
    """A map as the value replaces the block at its path."""
    changes = [(_keys(path), value) for path, value in values.items()]
    for keys, value in changes:
        if keys[-1] == "name" and len(keys) == 4:
            _forget_block_defaults(_block_at(raw, keys[:-1]), value)
    for keys, value in changes:
        block = _block_at(raw, keys[:-1])
        block[_slot(block, keys)] = value


def swapped_blocks(raw: dict[str, Any], values: Mapping[str, Any]) -> list[str]:
    """The blocks whose defaults belong to a component that `values` swap for another."""
    swapped = [
        f"agent.{part}"
        for part, key in AGENT_KEYS.items()
        for value in (values[path] for path in (f"agent.{part}", f"agent.{part}.{key}") if path in values)
        if (value.get(key) if isinstance(value, dict) else value) != pydash.get(raw, ["agent", part, key])
    ]
    return [f"agent.{part}" for part in AGENT_KEYS] if "agent" in values or "agent.algorithm" in swapped else swapped


def _keys(path: str) -> list[str]:
    keys = re.sub(r"\[(\d+)\]", r".\1", path).split(".")
    if not all(keys) or len(keys) > MAX_DEPTH:
        raise SpecError(f"{path!r:.80} is not a dotted path, such as env.max_frame.")
    return keys


def _block_at(raw: dict[str, Any], keys: list[str]) -> Any:
    """The block or list at `keys`. It is made if it is missing, and spelled out if it is in short form."""
    block: Any = raw
    for depth, key in enumerate(keys, 1):
        slot = _slot(block, keys[:depth])
        inner = block[slot] if isinstance(block, list) else block.get(slot)
        has_short_form = key in AGENT_KEYS or key.endswith("_spec") or isinstance(block, list)
        if inner is None:
            inner = {}
        elif isinstance(inner, str) and has_short_form:
            inner = {AGENT_KEYS.get(key, "name"): inner}
        elif isinstance(inner, int | float) and key.endswith("_spec"):
            inner = {"start_val": inner}
        elif not isinstance(inner, dict | list):
            raise SpecError(f"{'.'.join(keys[:depth])}: is {inner!r:.40}, which has no keys to set.")
        block[slot] = inner
        block = inner
    return block


def _slot(block: Any, keys: list[str]) -> Any:
    if isinstance(block, dict):
        return keys[-1]
    if keys[-1] not in map(str, range(len(block))):
        raise SpecError(f"{'.'.join(keys)}: there is no such item in this list of {len(block)}. Set the whole list.")
    return int(keys[-1])


def _forget_block_defaults(block: Any, name: Any) -> None:
    """An optimiser, loss or scheduler that changes its name loses the keys that it had by default."""
    model = isinstance(block, dict) and block.get("name") != name and _NAMED_BLOCKS.get(str(block.get("name")))
    if model and set(block) >= set(model.model_fields):
        for key, field in model.model_fields.items():
            if block[key] == (list(field.default) if isinstance(field.default, tuple) else field.default):
                del block[key]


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
