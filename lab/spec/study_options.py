"""The keys of the `study` block."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from lab.core.options import Options, count_up_to, key_error
from lab.spec.meta_options import MAX_SESSIONS
from lab.spec.plain import walk

_DEPTHS = {"agent": 3, "env": 2, "meta": 2}
"""A block that is written nested changes its keys one by one, down to this depth."""


def _labelled(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(label, str) for label in value):
        value = dict.fromkeys(value)
    if not isinstance(value, dict):
        return value
    for label, overrides in value.items():
        if not label.strip() or not label.isprintable():
            raise ValueError(f"a label should be some text on one line (it is {label!r:.40})")
        if not isinstance(overrides, dict | None):
            raise key_error(label, 'should be a block of overrides, such as {"agent.algorithm.gamma": 0.9}, or {}.')
    return {
        label: dict(pair for item in (own or {}).items() for pair in _dotted(*item)) for label, own in value.items()
    }


def _dotted(path: str, value: Any, nested: bool = False) -> Iterator[tuple[str, Any]]:
    depth = _DEPTHS.get(path.partition(".")[0], 0) + path.startswith("meta.eval")
    if isinstance(value, dict) and (nested or "." not in path) and path.count(".") + 1 < depth:
        for key, inner in value.items():
            yield from _dotted(f"{path}.{key}", inner, True)
    else:
        yield path, value


Labelled = Annotated[dict[str, dict[str, Any]], BeforeValidator(_labelled, dict[str, dict[str, Any]] | list[str])]


class StudyOptions(Options):
    """What the study mode trains: every variant on every env."""

    variants: Labelled = {}
    """Each label's overrides, by dotted path. `search` gives it a search block of its own."""
    envs: Labelled = {}
    """The same for each env. Its label is its `env.name`, unless its overrides set one."""
    tuning: Literal["each_env", "once"] = "each_env"
    """With a search block: choose a variant's values for each env, or once for all, by their mean rank."""
    tuning_sessions: Annotated[int, *count_up_to(MAX_SESSIONS)] | None = None
    """Sessions in each trial of the tuning. Null: `meta.max_session`, as it was when the study began."""


def complete_from_study(raw: dict[str, Any], study: StudyOptions, folder: Path) -> list[str]:
    """A spec may leave its env and its algorithm to its study. Returns the texts there that may name a class."""
    for label, own in list(study.envs.items())[:1] if isinstance(raw.setdefault("env", {}), dict) else ():
        raw["env"].setdefault("name", own.get("env.name", label))
    for own in list(study.variants.values())[:1] if isinstance(raw.setdefault("agent", {}), dict) else ():
        if named := own.get("agent.algorithm.name", own.get("agent.algorithm")):
            raw["agent"].setdefault("algorithm", named.get("name", named) if isinstance(named, dict) else named)
    blocks = [value for _, value in walk(raw.get("study")) if isinstance(value, dict)]
    for own in (block for block in blocks if isinstance(block.get("meta.init_from"), str)):
        if (folder / own["meta.init_from"]).exists():
            own["meta.init_from"] = str(folder / own["meta.init_from"])
    return [
        text
        for block in blocks
        for key, value in block.items()
        for text in (key, *(value if isinstance(value, list) else [value]))
        if isinstance(text, str)
    ]
