"""The options of a spec that are whole numbers, or lists of them: sizes, lengths and counts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydash import flatten_deep

from lab.core.options import Options
from lab.spec.spec import Spec

BLOCKS = ("algorithm", "memory", "net", "critic_net")


def sizes_of(spec: Spec) -> dict[str, Any]:
    """By spec path."""
    return {path: value for path, value, _ in _sizes(spec)}


def resized(spec: Spec, sizes: Mapping[str, Any]) -> Spec:
    """Without validating it again, so that no default follows the change."""

    def changed(block: str, options: Options) -> Any:
        paths = {key: f"{block}.{key}" for key, _ in options}
        return options.model_copy(update={key: sizes[path] for key, path in paths.items() if path in sizes})

    parts: dict[str, Any] = {
        name: replace(part, options=changed(f"agent.{name}", part.options), added=changed(f"agent.{name}", part.added))
        for name in BLOCKS
        if (part := getattr(spec, name))
    }
    return replace(spec, env=changed("env", spec.env), **parts)


def capped(spec: Spec, limits: Mapping[str, int]) -> Spec:
    """Paths that the spec lacks are passed over."""
    return resized(spec, {path: min(size, limits[path]) for path, size in sizes_of(spec).items() if path in limits})


def smaller_specs(spec: Spec) -> Iterator[tuple[str, Spec]]:
    """For each size, its path and the spec with that one lowered. Those furthest above their defaults come first."""
    ranked = sorted(_sizes(spec), key=lambda size: (_total(size[1]) / _total(size[2]), _total(size[1])), reverse=True)
    for path, value, default in ranked:
        if default and _total(default) < _total(value):
            yield path, resized(spec, {path: default})
        elif isinstance(value, int) and value > 1:
            yield path, resized(spec, {path: min(value // 2, 64)})


def _sizes(spec: Spec) -> Iterator[tuple[str, Any, Any]]:
    """Each one's path, value and default."""
    parts = ((name, part) for name in BLOCKS if (part := getattr(spec, name)))
    blocks = [(f"agent.{name}", options) for name, part in parts for options in (part.options, part.added)]
    for block, options in (*blocks, ("env", spec.env)):
        for key, value in options:
            if _is_size(value) and (block != "env" or key in ("num_envs", "frame_op_len")):
                default = type(options).model_fields[key].default
                yield f"{block}.{key}", value, default if _is_size(default) else None


def _is_size(value: Any) -> bool:
    return {type(item) for item in flatten_deep([value])} == {int}


def _total(value: Any) -> int:
    return max(1, sum(flatten_deep([value or 1])))
