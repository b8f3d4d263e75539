"""Chooses a learner and its settings from the env's spaces, its time limit, the budget and the rest of the spec.

It never looks at the env's name or at a clock. Its choices are only defaults, so any key that is written wins.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lab.algorithm.stride import Stride
from lab.core.processes import apart
from lab.env.inspection import Findings, inspect_env
from lab.env.make import load_env_code
from lab.env.options import EnvOptions
from lab.spaces.observations import GOALS, Observations

AUTO = "Auto"
MANY_FRAMES, MANY_ENVS = 5_000_000, 256
LEAST_IMAGE, LARGE_IMAGE = 100, 36 * 36
"""In cells."""
REPLAY_BYTES = 2**30


@dataclass
class Choices:
    algorithm: str
    reasons: list[str]
    blocks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """As `Algorithm.defaults` gives them."""

    def add(self, reason: str, **blocks: dict[str, Any]) -> None:
        self.reasons.append(reason)
        for name, values in blocks.items():
            self.blocks.setdefault(name, {}).update(values)


def is_auto(name: Any) -> bool:
    return name is None or (isinstance(name, str) and name.strip().lower() == AUTO.lower())


def choose(env: EnvOptions, agent: dict[str, dict[str, Any]], demos: bool) -> Choices:
    """`agent` has the keys that are written in each of its blocks."""
    found = _inspected(env)
    layout, goals = found.spaces.observations, found.spaces.observations.by_key.keys() >= set(GOALS)
    choices = _learner(env, found, needs_replay=demos or goals or _written_for_stride(agent))
    if (limit := found.time_limit) and limit > 1000:
        gamma = round(min(0.997, 1 - 10 / limit), 4)
        choices.add(f"gamma {gamma}, since an episode may last {limit:,} steps.", algorithm={"gamma": gamma})
    if "type" not in agent["net"] and "hid_layers" not in agent["net"]:
        _choose_net(choices, layout)
    if choices.algorithm == "Stride":
        _choose_memory(choices, env, layout, goals and "name" not in agent["memory"])
    if demos:
        choices.add("A share of each batch from agent.demos.")
    return choices


def _inspected(env: EnvOptions, goals: bool = False) -> Findings:
    load_env_code(env.name)
    return apart(partial(inspect_env, env, goals=goals), f"env.name: {env.name}")


def _written_for_stride(agent: dict[str, dict[str, Any]]) -> bool:
    own = {*Stride.Options.model_fields, *Stride.NetOptions.model_fields} - {"gamma"}
    return bool(agent["memory"] or own & agent["algorithm"].keys() or "polyak_coef" in agent["net"])


def _learner(env: EnvOptions, found: Findings, needs_replay: bool) -> Choices:
    if not found.spaces.actions.bounded:
        return Choices("PPO", ["PPO, since the actions have no bounds to squash them between."])
    if not needs_replay and (env.max_frame >= MANY_FRAMES or env.num_envs >= MANY_ENVS):
        sizes = f"{env.max_frame:,} frames on {env.num_envs:,} env(s)"
        return Choices("PPO", [f"PPO, which spends far less time on a frame, since the budget is {sizes}."])
    return Choices("Stride", [f"Stride, which replays each frame many times, since there are {env.max_frame:,}."])


def _choose_net(choices: Choices, layout: Observations) -> None:
    cells = max((math.prod(leaf.shape[1:]) for leaf in layout.leaves if len(leaf.shape) == 3), default=0)
    if cells >= LEAST_IMAGE:
        net = {"type": "ConvNet", "fc_hid_layers": [256 if cells >= LARGE_IMAGE else 128]}
        choices.add("Convolutions, since the observation has an image.", net=net)


def _choose_memory(choices: Choices, env: EnvOptions, layout: Observations, goals: bool) -> None:
    frame_bytes = layout.frame_size * (1 if layout.pixel_count else 4)
    if (size := REPLAY_BYTES // frame_bytes) < Stride.defaults(env.num_envs, env.max_frame)["memory"]["max_size"]:
        choices.add(f"A replay of {size:,} frames, which take 1 GB.", memory={"max_size": size})
    if goals:
        obstacles = ["env.frame_skip sums its rewards."] if env.frame_skip > 1 else _inspected(env, goals=True).doubts
        if obstacles:
            choices.add(f"No hindsight, though it has goals: {obstacles[0]}")
        else:
            choices.add("Hindsight, since it is a goal env.", memory={"name": "HindsightReplay", "n_step": 1})
