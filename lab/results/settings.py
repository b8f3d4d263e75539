"""Specs as values by dotted path, and how several of them differ."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def frozen(value: Any) -> Hashable:
    """A JSON value as a key, which ignores the order of a block and takes 1 for 1.0."""
    if isinstance(value, dict):
        return frozenset((key, frozen(item)) for key, item in value.items())
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    paths = dict.fromkeys(path for own in settings for path in own)
    return [path for path in paths if any(own.get(path, ...) != settings[0].get(path, ...) for own in settings)]
