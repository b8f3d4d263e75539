"""SLM Lab's outline (v4's lists, `body` and `spec_params`), and its `env`, `meta` and `search` blocks."""

import difflib
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from lab.core import registry
from lab.core.errors import SpecError
from lab.env.options import EnvOptions, is_atari
from lab.spec.plain import search_leaves
from lab.spec.slm.agent import translate_agent
from lab.spec.slm.draft import Draft

_MAX_EXPANSIONS = 10_000
_SUCCESSORS = {
    "Pendulum-v0": "Pendulum-v1",
    "LunarLander-v2": "LunarLander-v3",
    "LunarLanderContinuous-v2": "LunarLanderContinuous-v3",
    "BipedalWalker-v2": "BipedalWalker-v3",
    "BipedalWalkerHardcore-v2": "BipedalWalkerHardcore-v3",
    "VideoPinball-v0": "ALE/VideoPinball-v5",
}
_ROBOTS = (
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "Walker2d", "Reacher", "InvertedPendulum", "InvertedDoublePendulum"),
)  # fmt: skip
_NEAREST = {old: f"{robot}-v5" for robot in _ROBOTS for old in (f"Roboschool{robot}-v1", f"{robot}BulletEnv-v0")}
_GONE = {
    r"Roboschool\w+-v\d": "Roboschool is retired, and MuJoCo has no such task",
    r"Unity\w+-v\d|gridworld|3dball|2DBall|tennis": "it is a Unity env, which Gymnasium does not have",
    r"playground/.*": "MuJoCo Playground runs on JAX, and is not a Gymnasium env",
}
_CONSTRUCTOR_KEYS = ("continuous", "repeat_action_probability")
_WRITTEN_AT_RUN_TIME = (
    *("experiment", "trial", "session", "experiment_ts", "git_sha", "cuda_offset", "ckpt", "resume", "random_seed"),
)  # fmt: skip


def expansions(name: str, raw: Any, given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The values of each spec that v4's `spec_params` stands for, by name. A value in `given` replaces its list."""
    lists = raw.get("spec_params") if isinstance(raw, dict) else None
    if not lists:
        return {name: {}}
    if not isinstance(lists, dict) or not all(isinstance(values, list) and values for values in lists.values()):
        raise SpecError('spec_params: should give each variable a list of values, such as {"env": ["CartPole-v1"]}.')
    lists = {key: [given[key]] if key in given else values for key, values in lists.items()}
    count = math.prod(map(len, lists.values()))
    if count > _MAX_EXPANSIONS:
        raise SpecError(f"spec_params: stands for more than {_MAX_EXPANSIONS:,} specs. Shorten its lists.")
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
        draft.ignore("agent", "name")
        if "memory" in agent and "net" in agent:  # SLM Lab needs all of these
            draft.version = draft.version or 5
    raw.pop("spec_params", None)
    if draft.version:
        draft.ignore("", "body")


def translate(draft: Draft) -> None:
    """Turns the keys of a draft that has today's outline into today's."""
    for step in (_env, translate_agent, _meta, _search):
        step(draft)


def _env(draft: Draft) -> None:
    env = draft.block("env")
    if isinstance(env.get("name"), str):
        env["name"] = _current_id(draft, env["name"])
    if is_atari(env.get("name")):
        draft.ignore("env", "normalize_state")
    else:
        if env.get("normalize_state"):
            draft.note("env.normalize_state", "runs as normalize_obs, with a mean and a variance for each feature.")
        draft.move("env.normalize_state", "env.normalize_obs")
    draft.ignore("env", "unity")
    for key in [key for key in env if key not in EnvOptions.model_fields]:
        if key in _CONSTRUCTOR_KEYS and draft.version != 4:
            draft.move(f"env.{key}", f"env.kwargs.{key}")
        elif draft.version and not _is_typo(key):
            if draft.version == 4 or key == "device":
                draft.ignore("env", key)
            else:
                draft.fill("env.kwargs", {key: env.pop(key)})
                draft.renamed[f"env.{key}"] = f"env.kwargs.{key}"
                draft.note(f"env.{key}", "goes to the env's constructor, as env.kwargs would send it.")
    draft.renamed |= {f"env.{key}": f"env.kwargs.{key}" for key in _CONSTRUCTOR_KEYS}
    if draft.version:
        draft.drop_nulls("env")
        draft.fill("env", {"normalize_obs": False, "normalize_reward": False})
        if is_atari(env.get("name")) and draft.version == 4:
            draft.fill("env", {"frame_op": None, "reward_scale": None})
        elif is_atari(env.get("name")):
            clips = env.get("num_envs", 1) != 1  # v5 clips the rewards of vector envs only
            draft.fill("env", {"life_loss_info": False, "reward_scale": "sign" if clips else None})
        draft.disregard("env", frame_op_len=draft.version == 4 and not env.get("frame_op"))


def _current_id(draft: Draft, name: str) -> str:
    registered = name in gymnasium.registry
    if name in registry.components("env") or (registered and draft.get("meta.imports")):  # they may register any id
        return name
    if successor := (_SUCCESSORS | _NEAREST).get(name):
        caveat = " Their scores do not compare." * (name in _NEAREST)
        draft.note("env.name", f"{name} is retired, so {successor} is used.{caveat}")
    for pattern, reason in () if successor or registered else _GONE.items():
        if re.fullmatch(pattern, name):
            raise SpecError(f"env.name: {name} cannot run: {reason}. Choose another env.")
    return successor or name


def _is_typo(key: str) -> bool:
    return bool(difflib.get_close_matches(key.lower()[:100], [*EnvOptions.model_fields, "normalize_state"], 1, 0.78))


def _meta(draft: Draft) -> None:
    meta = draft.block("meta")
    # `eval_frequency` counts only with `rigorous_eval`, which plays one episode in each evaluation env.
    if rigorous := draft.take("meta.rigorous_eval"):
        counts_envs = draft.version != 5 and rigorous is not True
        draft.move("meta.eval_frequency", "meta.eval.frequency")
        episodes = rigorous if counts_envs else draft.get("env.num_envs") or 1
        draft.fill("meta.eval", {"frequency": 10_000, "episodes": episodes})
    elif draft.take("meta.eval_frequency") is not None:
        draft.ignored.append("meta.eval_frequency (without rigorous_eval; ours is meta.eval.frequency)")
    draft.move("meta.num_cpus", "meta.search_resources.cpu")
    if draft.version == 4:
        draft.move("meta.num_gpus", "meta.search_resources.gpu")
    draft.ignore("meta", "num_gpus")
    if draft.version:
        draft.ignore("meta", "search", "train_mode")
        draft.ignore("meta", *(key for key in meta if key in _WRITTEN_AT_RUN_TIME or key.endswith("prepath")))
        draft.drop_nulls("meta")
    if draft.version == 5 and draft.raw.get("search"):
        draft.fill("meta", {"search_sampler": "tpe"})


def _search(draft: Draft) -> None:
    """The block follows the keys that it targets. What is wrong with it is for the search to say."""
    search = draft.block("search")
    for key in ("agent", "env"):
        if isinstance(listed := search.get(key), list) and len(listed) == 1:
            search[key] = listed[0]
    written, upgraded = dict(search_leaves(search)), {}
    for path, arguments in written.items():
        leaf = unlisted(path)
        if any(_targets(leaf, moot) for moot in draft.unsearchable):
            draft.ignored.append(f"search.{path}")
        else:
            renamed = (new + leaf.removeprefix(old) for old, new in draft.renamed.items() if _targets(leaf, old))
            upgraded[next(renamed, leaf)] = arguments
    if list(upgraded) != list(written):
        draft.raw["search"] = upgraded


def _targets(leaf: str, path: str) -> bool:
    return leaf.startswith((f"{path}.", f"{path}__"))
