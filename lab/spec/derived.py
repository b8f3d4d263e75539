"""Defaults that follow other keys, such as PPO's `time_horizon` does `env.num_envs`, when those are set anew."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pydash

from lab.spec.idle import is_default
from lab.spec.load import spec_from_dict
from lab.spec.resolve import AGENT_KEYS
from lab.spec.spec import Spec

_META = ("meta.log_frequency", "meta.eval.frequency", "meta.eval.max_t", "meta.distributed")
_SELECTORS = {f"agent.{part}.{selector}" for part, selector in AGENT_KEYS.items()}


def derived_paths(spec: Spec) -> list[str]:
    """The keys that nobody wrote. In a spec that has every key filled in, those that hold their default."""
    filled = replace(spec, search=None, study=None).to_dict()
    blocks = [*(f"agent.{part}" for part in filled["agent"] if part in AGENT_KEYS), "env"]
    absent = [path for at in blocks for path in _absent(pydash.get(filled, at), pydash.get(spec.written, at), at)]
    if absent:
        return [
            *sorted(set(absent) - {"agent.algorithm.name"}),
            *(path for path in _META if not pydash.has(spec.written, path)),
        ]
    keys = (f"{at}.{key}" for at in blocks for key in pydash.get(filled, at))
    return [path for path in (*keys, *_META) if is_default(filled, path, path)]


def as_written(spec: Spec, derived: Collection[str]) -> dict[str, Any]:
    """Without those keys, or its study."""
    raw = replace(spec, study=None).to_dict()
    for path in derived:
        pydash.unset(raw, path)
    return raw


def with_derived(spec: Spec, derived: Collection[str], values: Mapping[str, Any]) -> Spec:
    """`spec` with a value set at each dotted path, the `derived` keys worked out afresh, and no search."""
    touched = {_option(path) for path in values}
    # Swapping a component takes its defaults with it, and that needs them all in place.
    swapped = any(path in _SELECTORS or path.removeprefix("agent.") in AGENT_KEYS for path in values)
    kept = ("agent.", "meta.distributed") if swapped else ()
    raw = as_written(
        replace(spec, search=None), [p for p in derived if _option(p) not in touched and not p.startswith(kept)]
    )
    with warnings.catch_warnings(action="ignore"):  # they would come again for every trial
        return spec_from_dict(raw, values, source=spec.source)


def _option(path: str) -> str:
    """The key of a component, of `env` or of `meta` that the path lies in."""
    keys = path.replace("[", ".").split(".")
    return ".".join(keys[: 3 if keys[0] == "agent" or keys[1:2] == ["eval"] else 2])


def _absent(filled: dict[str, Any], written: Any, at: str) -> Iterator[str]:
    written = written if isinstance(written, dict) else {}
    for key, value in filled.items():
        if key not in written:
            yield f"{at}.{key}"
        elif key.endswith("_spec") and isinstance(value, dict) and isinstance(written[key], dict):
            yield from _absent(value, written[key], f"{at}.{key}")
