"""Reads a model that Stable-Baselines3 saved, from its weights and its plain JSON. Its pickles are never opened."""

import copy
import io
import json
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from pydash import get
from torch import Tensor

from lab.agent import Agent
from lab.core.errors import SpecError, blaming, describe
from lab.core.processes import torch_threads
from lab.env.inspection import inspect_env
from lab.net.base import ACTIVATIONS
from lab.policy.saved import SavedPolicy
from lab.spaces.actions import Actions
from lab.spaces.observations import Observations
from lab.spaces.spaces import Spaces
from lab.spec.load import spec_from_dict
from lab.store.user_code import take_snapshot

LARGEST = 2**30
"""Of a member of the archive, in bytes."""
CLONE = "To carry it over, save its play as an .npz and clone that, as docs/sb3.md describes."
Layers = list[tuple[Tensor, Tensor]]


class _Family(NamedTuple):
    algorithm: str
    activation: str
    actor: tuple[str, ...]
    """Where the linear layers of the net that acts are kept, in their order."""


_FAMILIES = {
    "stable_baselines3.common.policies": _Family("PPO", "tanh", ("mlp_extractor.policy_net", "action_net")),
    "stable_baselines3.dqn.policies": _Family("DQN", "relu", ("q_net.q_net",)),
    "stable_baselines3.sac.policies": _Family("SAC", "relu", ("actor.latent_pi", "actor.mu")),
    "stable_baselines3.td3.policies": _Family("TD3", "relu", ("actor.mu",)),
}


class Archive:
    """Making one refuses what cannot be read, by name."""

    def __init__(self, file: Path) -> None:
        self.data, self.weights = _read(file)
        module, options = str(get(self.data, "policy_class.__module__")), self.data.get("policy_kwargs") or {}
        if not (family := _FAMILIES.get(module)):
            raise SpecError(
                f"its policy is from {module:.80}. Only those of PPO, A2C, DQN, SAC and TD3 can be read. {CLONE}"
            )
        written = re.fullmatch(r"<class 'torch\.nn\.[\w.]*\.(\w+)'>", str(options.get("activation_fn")))
        self.activation = written[1].lower() if written else options.get("activation_fn", family.activation)
        extractor = str(options.get("features_extractor_class", "stable_baselines3.FlattenExtractor"))
        obstacles = {
            "a CnnPolicy, or a features extractor with weights": any(
                "features_extractor" in key for key in self.weights
            ),
            f"features_extractor_class {extractor:.80}": not re.search(
                r"stable_baselines3.*(Flatten|Combined)Ex", extractor
            ),
            "use_sde": self.data.get("use_sde"),
            f"activation_fn {self.activation!s:.80}": str(self.activation) not in ACTIVATIONS,
        }
        for name in (name for name, holds in obstacles.items() if holds):
            raise SpecError(f"it was trained with {name}, and only plain MLP policies can be read. {CLONE}")
        self.actor = self._layers(*family.actor)
        twins = [own for index in range(100) if (own := self._layers(f"critic.qf{index}"))]
        self.critics = [self._layers("mlp_extractor.value_net", "value_net")] if family.algorithm == "PPO" else twins
        self.critics *= 1 + (len(twins) == 1)  # the lab's come in pairs
        self.algorithm = "A2C" if family.algorithm == "PPO" and "clip_range" not in self.data else family.algorithm
        self.statistics = _statistics(file, self.data)

    def _layers(self, *places: str) -> Layers:
        keys = [key for place in places for key in self.weights if re.fullmatch(rf"{place}(\.\d+)?\.weight", key)]
        return [
            (self.weights[key].double(), self.weights[key.removesuffix("weight") + "bias"].double()) for key in keys
        ]

    def blocks(self) -> dict[str, Any]:
        """The keys of a spec that its weights fit."""

        def net(layers: Layers) -> dict[str, Any]:
            return {"hid_layers": [len(bias) for _, bias in layers[:-1]], "hid_layers_activation": self.activation}

        agent: dict[str, Any] = {"algorithm": {"name": self.algorithm}, "net": net(self.actor)}
        agent |= (
            {"critic_net": net(self.critics[0])} if self.critics and net(self.critics[0]) != net(self.actor) else {}
        )
        agent["algorithm"] |= {"num_critics": len(self.critics)} if self.algorithm == "SAC" else {}
        env = {"normalize_obs": bool(self.statistics), "normalize_reward": False, "action_mask": False}
        return {"agent": agent, "env": env | ({"clip_obs": float(self.statistics["clip"])} if self.statistics else {})}


@torch_threads(1)
def imported(file: Path, env: Any) -> SavedPolicy:
    """`env` is an env, or whatever `env.name` takes, or a whole `env` block."""
    with blaming(str(file)):
        model = Archive(file)
        if env is None:
            raise SpecError("does not say which env it was trained on. Give env=..., or -s env.name=...")
        raw, frame = model.blocks(), int(model.data.get("num_timesteps") or 0)
        raw["env"] = _env_block(env) | raw["env"]
        raw["agent"]["algorithm"] |= {"gamma": model.data.get("gamma", 0.99)}
        if model.algorithm in ("DQN", "TD3"):  # as its `predict` explores
            level = model.data.get("exploration_rate", 0.0)
            raw["agent"]["algorithm"]["explore_var_spec"] = {"name": "no_decay", "start_val": level}
    spec = spec_from_dict(raw | {"name": file.stem}, source=str(file))
    with blaming(str(file)), take_snapshot(spec.to_dict()) as code:
        if isinstance(env, gym.Env):
            spaces = Spaces(Observations.of(env.observation_space), Actions.of(env.action_space))
        else:
            spaces = inspect_env(spec.env, steps=0).spaces
        _require_same_spaces(model, spaces)
        leaves = tuple(replace(leaf, origin=()) for leaf in spaces.observations.leaves)
        agent = Agent(spec, spaces := replace(spaces, observations=replace(spaces.observations, leaves=leaves)), [0])
        weights: dict[str, Any] = agent.weights(0) | {"attributes": {}}
    for copies, nets in zip(weights["nets"], ([_actor(model, spaces.actions)], model.critics), strict=False):
        for state, layers in zip(copies, nets, strict=False):
            keys = [key for key in state if key.endswith((".weight", ".bias"))]
            state |= {key: x.float() for key, x in zip(keys, (x for layer in layers for x in layer), strict=True)}
    for key in (key for key in weights["nets"][0][0] if key.endswith(".log_std")):
        weights["nets"][0][0][key] = (model.weights["log_std"] - _scaling(spaces.actions)[1].log()).float()
    if model.statistics:
        mean, variance = (torch.tensor(model.statistics[name]).flatten() for name in ("mean", "var"))
        weights["normalizer"] = {"mean": mean.float(), "std": (variance + 1e-8).sqrt().float(), "count": max(1, frame)}
    unit = 1.0 if model.statistics is None else None  # VecNormalize may have scaled its rewards too
    return SavedPolicy(spec.to_dict(), spaces, 0, frame, weights, str(file), {}, False, code, unit)


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with zipfile.ZipFile(file) as archive:
            if max(archive.getinfo(name).file_size for name in ("data", "policy.pth")) > LARGEST:
                raise ValueError("it unpacks to over 1 GB")
            weights = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
            return dict(json.loads(archive.read("data"))), {key: torch.as_tensor(x) for key, x in weights.items()}
    except Exception as error:
        cause = "its policy.pth holds more than weights" if "weights_only" in str(error) else describe(error)
        raise SpecError(
            f"is not a model as Stable-Baselines3 saves it ({cause:.200}). Save it with model.save."
        ) from None


def _normalised(file: Path, data: Mapping[str, Any]) -> bool:
    """Under VecNormalize, PPO and A2C keep an observation as the env gave it, beside the one that the net saw.

    The others always keep two, so only the pickle that the RL Zoo or a checkpoint callback leaves gives them away.
    """
    given, seen = (get(data, [name, ":serialized:"]) for name in ("_last_original_obs", "_last_obs"))
    names = f"{file.stem}/vecnormalize.pkl", re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", file.stem, count=1)
    return any((file.parent / name).exists() for name in names) or (
        "buffer_size" not in data and bool(given) and given != seen
    )


def _statistics(file: Path, data: Mapping[str, Any]) -> dict[str, np.ndarray] | None:
    """None without VecNormalize, and empty where that changed only the rewards."""
    if not (beside := file.with_suffix(".vecnormalize.npz")).exists():
        if _normalised(file, data):
            raise SpecError(
                "it was trained with VecNormalize, whose statistics are a pickle. Where you can load that, as v, run "
                f"numpy.savez({beside.name!r}, mean=v.obs_rms.mean, var=v.obs_rms.var, clip=v.clip_obs), and put "
                "the file beside the model. If v.norm_obs is False, save it with no arrays."
            )
        return None
    try:
        with np.load(beside) as arrays:
            return {name: arrays[name].astype(float) for name in ("mean", "var", "clip") if arrays.files}
    except Exception as error:
        raise SpecError(f"{beside.name} should hold the arrays mean, var and clip ({describe(error)}).") from None


def _env_block(env: Any) -> dict[str, Any]:
    if hasattr(env, "num_envs") and not isinstance(env, type):
        raise SpecError("env: is a vector env. Give one of its envs, or the id.")
    if not isinstance(env, gym.Env):
        return dict(env) if isinstance(env, Mapping) else {"name": env}
    if not (made := env.spec) or made.id not in gym.registry or made.additional_wrappers:
        return {"name": partial(copy.deepcopy, env)}
    kwargs = {key: x for key, x in made.kwargs.items() if key != "render_mode"}
    limit = {"max_t": made.max_episode_steps} if made.max_episode_steps != gym.spec(made.id).max_episode_steps else {}
    return {"name": made.id, "kwargs": kwargs} | limit


def _require_same_spaces(model: Archive, spaces: Spaces) -> None:
    layout, actions, fix = (
        spaces.observations,
        spaces.actions,
        "Give the env with the wrappers that it was trained with.",
    )
    if layout.pixel_count:
        raise SpecError(f"this env shows images, and only policies that read vectors can be read. {CLONE}")
    reads, gives = model.actor[0][0].shape[1], len(model.actor[-1][1])
    wanted = len(actions.choices) if actions.kind == "MultiBinary" else actions.size
    if reads != layout.feature_count or (model.statistics and model.statistics["mean"].size != reads):
        raise SpecError(f"it reads {reads} numbers, and this env's observations have {layout.feature_count}. {fix}")
    if gives != wanted or f".{actions.kind}'" not in str(get(model.data, ["action_space", ":type:"])):
        raise SpecError(f"its {gives} outputs do not fit this env's {actions.kind} actions of size {wanted}. {fix}")
    for side in ("low", "high") if actions.continuous else ():
        text = str(get(model.data, ["action_space", side]))
        theirs = [float(x) for x in re.findall(r"-?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?)", text)]
        if len(theirs) == wanted and not np.allclose(theirs, getattr(actions, side), rtol=1e-4):
            raise SpecError(f"the {side} bound of its actions is {text:.60}, and this env's is another. {fix}")


def _scaling(actions: Actions) -> tuple[Tensor, Tensor]:
    centre, radius, *_ = actions.scaling
    return torch.tensor(centre).double().flatten(), torch.tensor(radius).double().flatten()


def _actor(model: Archive, actions: Actions) -> Layers:
    """With its last layer as the lab's head reads it."""
    *hidden, (weight, bias) = model.actor
    if model.algorithm == "SAC":
        weight = torch.cat([weight, model.weights["actor.log_std.weight"]])
        bias = torch.cat([bias, model.weights["actor.log_std.bias"]])
    elif actions.kind == "MultiBinary":  # a logit for each flag becomes one for off and one for on
        weight, bias = (torch.stack([0 * x, x], 1).flatten(0, 1) for x in (weight, bias))
    elif actions.continuous and model.algorithm != "TD3":  # its means are in the env's units, and ours span ±1
        centre, radius = _scaling(actions)
        weight, bias = weight / radius[:, None], (bias - centre) / radius
    return [*hidden, (weight, bias)]
