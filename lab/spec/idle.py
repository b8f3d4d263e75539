"""Settings that have no effect: which of them were chosen, and how that is said."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydash

from lab.core.errors import SpecError, SpecWarning
from lab.core.options import Options
from lab.ops.schedules import Schedule
from lab.spec.resolve import resolve
from lab.spec.spec import Spec

Reasons = dict[str, str]
"""Spec paths, each with why it has no effect. A reason follows "since" or "where"."""


def idle_in_blocks(spec: Spec) -> Reasons:
    """The paths that other keys of their own block leave without effect, whatever their values."""
    reasons: Reasons = {}
    for path, block in _blocks(spec):
        idle = block.idle_keys()
        if isinstance(block, Schedule) and block.name != "no_decay" and block.end_val in (None, block.start_val):
            idle = dict.fromkeys(("name", "start_step", "end_step"), "end_val does not differ from start_val")
        reasons |= {f"{path}.{key}": reason for key, reason in idle.items()}
    return reasons


def chosen(spec: Spec, reasons: Mapping[str, str]) -> Reasons:
    """Those paths whose value is not what this spec would get if it left them out."""
    bare_env = spec.env.model_copy(update={"kwargs": {}, "wrappers": []})  # no default depends on these
    blocks, written = _blocks(spec), replace(spec, env=bare_env, search=None, study=None).to_dict()
    found: Reasons = {}
    for path in sorted(reasons):  # a block comes before its keys, and speaks for them
        parent, _, key = path.rpartition(".")
        models = [block for where, block in blocks if where == parent]
        given = any(key in block.model_fields_set for block in models) if models else pydash.has(written, path)
        if given and not any(path.startswith(f"{outer}.") for outer in found) and _differs_from_default(written, path):
            found[path] = reasons[path]
    return found


def warn_of(spec: Spec, reasons: Mapping[str, str], searched: bool = False) -> None:
    for path, reason in reasons.items():
        text = f"search.{path}: has no effect where" if searched else f"{path}: has no effect, since"
        warnings.warn(f"{spec.source}: {text} {reason}.", SpecWarning, stacklevel=1)


def is_default(written: dict[str, Any], path: str, left_out: str) -> bool:
    """Defaults come from the algorithm and from other keys, so only resolving can tell."""
    without = copy.deepcopy(written)
    pydash.unset(without, left_out)
    without["meta"]["imports"] = []  # they have run, and nothing lies beside the null device to run in their place
    with contextlib.suppress(SpecError):
        return bool(pydash.get(resolve(without, folder=Path(os.devnull)).to_dict(), path) == pydash.get(written, path))
    return False


def _differs_from_default(written: dict[str, Any], path: str) -> bool:
    """A schedule or optimiser that has a name takes nothing from the default one, so it is also left out whole."""
    parent = path.rpartition(".")[0]
    return not any(is_default(written, path, left_out) for left_out in [path, *[parent] * parent.endswith("_spec")])


def _blocks(spec: Spec) -> list[tuple[str, Options]]:
    agent = {"algorithm": spec.algorithm, "memory": spec.memory, "net": spec.net, "critic_net": spec.critic_net}
    tops = [
        (f"agent.{key}", part) for key, choice in agent.items() if choice for part in (choice.options, choice.added)
    ]
    return [item for path, block in (*tops, ("env", spec.env), ("meta", spec.meta)) for item in _nested(block, path)]


def _nested(block: Options, path: str) -> Iterator[tuple[str, Options]]:
    yield path, block
    for key, value in block:
        if isinstance(value, Options):
            yield from _nested(value, f"{path}.{key}")
