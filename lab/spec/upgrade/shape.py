"""The outline of an SLM Lab spec: v4's lists, `body` and `spec_params`, and how variables name a run."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from lab.core.errors import SpecError
from lab.spec.upgrade.draft import Draft

MAX_EXPANSIONS = 10_000


def expansions(name: str, raw: Any, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The values of each spec that v4's `spec_params` stands for, by name. A value in `given` replaces its list."""
    lists = raw.get("spec_params") if isinstance(raw, dict) else None
    if not lists:
        return {name: {}}
    if not isinstance(lists, dict) or not all(isinstance(values, list) and values for values in lists.values()):
        raise SpecError('spec_params: should give each variable a list of values, such as {"env": ["CartPole-v1"]}.')
    lists = {key: [given[key]] if key in given else values for key, values in lists.items()}
    count = math.prod(map(len, lists.values()))
    if count > MAX_EXPANSIONS:
        raise SpecError(f"spec_params: stands for more than {MAX_EXPANSIONS:,} specs. Shorten its lists.")
    return {
        "_".join([name[:200], *(f"{value!s:.100}" for value in values)]): dict(zip(lists, values, strict=True))
        for values in itertools.product(*lists.values())
    }


def name_suffix(variables: Mapping[str, Any]) -> str:
    """As in v5, `-s env=ALE/Pong-v5` adds `_pong` to the run's name."""
    env = variables.get("env")
    return "_" + env.rpartition("/")[2].partition("-")[0].lower() if isinstance(env, str) else ""


def unlisted(path: str) -> str:
    """A v4 path, such as `env.0.name`, without its index."""
    return re.sub(r"^(agent|env)(\.0|\[0\])(?=\.)", r"\1", path)


def reshape(draft: Draft) -> None:
    """Tells which dialect this is, and gives it today's outline."""
    raw = draft.raw
    for key in ("agent", "env"):
        if isinstance(listed := raw.get(key), list) and listed:
            if len(listed) > 1:
                raise SpecError(
                    f"{key}: lists {len(listed)}, but multi-agent and multi-env specs cannot run. Keep one."
                )
            draft.version, raw[key] = 4, listed[0]
    agent = draft.block("agent")
    if isinstance(agent.get("name"), str) and "algorithm" in agent:
        draft.ignore("agent", ["name"])
        if "memory" in agent and "net" in agent:  # SLM Lab needs all of these
            draft.version = draft.version or 5
    raw.pop("spec_params", None)
    if draft.version:
        draft.ignore("", ["body"])
