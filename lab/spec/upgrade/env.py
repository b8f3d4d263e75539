"""The `env` block."""

import difflib
import re

from lab.core import registry
from lab.core.errors import SpecError
from lab.spec.env_options import EnvOptions, is_atari
from lab.spec.upgrade.draft import Draft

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


def upgrade_env(draft: Draft) -> None:
    env = draft.block("env")
    if isinstance(env.get("name"), str) and not draft.get("meta.imports"):  # imports may register any id
        env["name"] = _current_id(draft, env["name"])
    _normalize_state(draft)
    draft.ignore("env", ["unity"])
    for key in [key for key in env if key not in EnvOptions.model_fields]:
        if key in _CONSTRUCTOR_KEYS and draft.version != 4:
            draft.move(f"env.{key}", f"env.kwargs.{key}")
        elif draft.version and not _is_typo(key):
            if draft.version == 4 or key == "device":
                draft.ignore("env", [key])
            else:
                draft.fill("env.kwargs", {key: env.pop(key)})
                draft.renamed[f"env.{key}"] = f"env.kwargs.{key}"
                draft.note(f"env.{key}", "goes to the env's constructor, as env.kwargs would send it.")
    draft.renamed |= {f"env.{key}": f"env.kwargs.{key}" for key in _CONSTRUCTOR_KEYS}
    if draft.version:
        _slm_defaults(draft)


def _current_id(draft: Draft, name: str) -> str:
    if name in registry.components("env"):
        return name
    if name in _SUCCESSORS:
        draft.note("env.name", f"{name} is retired, so {_SUCCESSORS[name]} is used.")
    elif name in _NEAREST:
        draft.note("env.name", f"{name} is retired, so {_NEAREST[name]} is used. Their scores do not compare.")
    else:
        for pattern, reason in _GONE.items():
            if re.fullmatch(pattern, name) and not _is_in_gymnasium(name):
                raise SpecError(f"env.name: {name} cannot run: {reason}. Choose another env.")
    return (_SUCCESSORS | _NEAREST).get(name, name)


def _is_in_gymnasium(name: str) -> bool:
    import gymnasium

    return name in gymnasium.registry


def _is_typo(key: str) -> bool:
    return bool(difflib.get_close_matches(key.lower()[:100], [*EnvOptions.model_fields, "normalize_state"], 1, 0.78))


def _normalize_state(draft: Draft) -> None:
    if is_atari(draft.get("env.name")):
        draft.ignore("env", ["normalize_state"])
        return
    if draft.get("env.normalize_state"):
        draft.note("env.normalize_state", "runs as normalize_obs, with a mean and a variance for each feature.")
    draft.move("env.normalize_state", "env.normalize_obs")


def _slm_defaults(draft: Draft) -> None:
    env = draft.block("env")
    draft.drop_nulls("env")
    if is_atari(env.get("name")) and draft.version == 4:
        draft.fill("env", {"frame_op": None, "reward_scale": None})
    elif is_atari(env.get("name")):
        clips = env.get("num_envs", 1) != 1  # v5 clips the rewards of vector envs only
        draft.fill("env", {"life_loss_info": False, "reward_scale": "sign" if clips else None})
    if draft.version == 4 and not env.get("frame_op"):
        draft.disregard("env", "frame_op_len")
