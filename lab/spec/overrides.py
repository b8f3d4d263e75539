"""Changes a spec by dotted paths."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydash

from lab.core.errors import SpecError
from lab.net.optimizers import OPTIMIZERS
from lab.ops.losses import LOSSES
from lab.ops.schedules import RATE_SCHEDULERS
from lab.spec.plain import MAX_DEPTH
from lab.spec.resolve import AGENT_KEYS, resolve

_NAMED_MODELS: tuple[Any, ...] = (*OPTIMIZERS, *RATE_SCHEDULERS, *LOSSES)
_NAMED_BLOCKS = {model.__name__: model for model in _NAMED_MODELS}


def apply_overrides(raw: dict[str, Any], values: Mapping[str, Any], folder: Path | None) -> None:
    """Sets each path in `raw`. A map as the value replaces the block at its path."""
    changes = [(_keys(path), value) for path, value in values.items()]
    _forget_component_defaults(raw, changes, folder)
    for keys, value in changes:
        if keys[-1] == "name" and len(keys) == 4:
            _forget_block_defaults(_block_at(raw, keys[:-1]), value)
    for keys, value in changes:
        block = _block_at(raw, keys[:-1])
        block[_slot(block, keys)] = value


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


def _forget_component_defaults(raw: dict[str, Any], changes: list[tuple[list[str], Any]], folder: Path | None) -> None:
    """In a filled-in spec, a component that is swapped for another takes its defaults with it."""
    swapped = set()
    for keys, value in changes:
        if len(keys) in (2, 3) and keys[0] == "agent" and (selector := AGENT_KEYS.get(keys[1])):
            chosen = value.get(selector) if isinstance(value, dict) else value
            if keys[2:] in ([], [selector]) and chosen != pydash.get(raw, ["agent", keys[1], selector]):
                swapped.add(keys[1])
    if not swapped or not (defaults := _defaults_if_filled_in(raw, folder)):
        return
    for part in AGENT_KEYS if "algorithm" in swapped else swapped:
        block = raw["agent"].get(part) or {}
        for key, default in defaults["agent"].get(part, {}).items():
            if key in block and block[key] == default:
                del block[key]
    if "algorithm" in swapped:
        usual = resolve({"agent": {"algorithm": raw["agent"]["algorithm"]["name"]}, "env": raw["env"]}).to_dict()
        for path in ("agent.memory.name", "agent.net.type", "meta.distributed"):
            if pydash.get(raw, path) == pydash.get(usual, path):
                pydash.unset(raw, path)


def _defaults_if_filled_in(raw: dict[str, Any], folder: Path | None) -> dict[str, Any] | None:
    """The spec that the names of `raw`'s components give on their own. None if `raw` was written by hand."""
    with contextlib.suppress(SpecError):
        spec = resolve(raw, folder=folder)
        if spec.to_dict()["agent"] == raw["agent"]:
            agent = {}
            for part, selector in AGENT_KEYS.items():
                if choice := getattr(spec, part):
                    fields = type(choice.options).model_fields | type(choice.added).model_fields
                    required = [key for key, field in fields.items() if field.is_required()]
                    agent[part] = pydash.pick(raw["agent"][part], selector, *required)
            defaults = resolve(raw | {"agent": agent}, folder=folder).to_dict()
            for part, block in agent.items():
                defaults["agent"][part] = pydash.omit(defaults["agent"][part], *block)
            return defaults
    return None
