"""Chooses a learner and its settings from the env's spaces, its time limit, the budget and the rest of the spec.

It never looks at the env's name or at a clock. Its choices are only defaults, so any key that is written wins.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lab.algorithm.stride import Stride, StrideOptions
from lab.core.processes import apart
from lab.env.inspection import Findings, inspect_env
from lab.env.make import load_env_code
from lab.env.options import EnvOptions
from lab.net.conv import GRID_ROWS, NATURE_ROWS, NATURE_SIDE
from lab.spaces.actions import Actions
from lab.spaces.observations import GOALS, Observations
from lab.spaces.spaces import Spaces

AUTO = "Auto"
_MANY_FRAMES, _MANY_ENVS = 5_000_000, 256
_LEAST_IMAGE, _MIDDLING_IMAGE = 10, 16
"""In cells along the shorter side."""
_WIDTH, _FRAME_WORK, _WORKED_FRAMES = 128, 450_000, 500_000
"""Stride's updates for a frame may take this many multiplications for each sample, or about a millisecond of a core.
A run of more frames spreads the work of this many."""
_LONGEST_WATCHED = 600
_REPLAY_BYTES = 2**30


@dataclass
class Recipe:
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


def choose(env: EnvOptions, agent: dict[str, dict[str, Any]], demos: bool) -> Recipe:
    """`agent` has the keys that are written in each of its blocks."""
    found = _inspected(env)
    layout, goals = found.spaces.observations, found.spaces.observations.by_key.keys() >= set(GOALS)
    recipe = _learner(env, found, needs_replay=demos or goals or _written_for_stride(agent))
    if limit := found.time_limit:
        gamma = round(1 - 1 / min(200, max(20, limit / 3)), 3)
        recipe.add(f"gamma {gamma}, since episodes are cut after {limit:,} steps.", algorithm={"gamma": gamma})
    work = _choose_net(recipe, layout, written=bool({"type", "hid_layers"} & agent["net"].keys()))
    if recipe.algorithm == "Stride":
        _choose_pace(recipe, env, found.spaces.actions, work * (env.frame_op_len or 1))
        _choose_steps(recipe, found.spaces)
        _choose_memory(recipe, env, layout, goals and "name" not in agent["memory"] and not env.constraints)
    if demos:
        recipe.add("A share of each batch from agent.demos.")
    return recipe


def _inspected(env: EnvOptions, goals: bool = False) -> Findings:
    load_env_code(env.name)
    return apart(partial(inspect_env, env, goals=goals, watched=_LONGEST_WATCHED), f"env.name: {env.name}")


def _written_for_stride(agent: dict[str, dict[str, Any]]) -> bool:
    own = {*Stride.Options.model_fields, *Stride.NetOptions.model_fields} - {"gamma"}
    return bool(agent["memory"] or own & agent["algorithm"].keys() or "polyak_coef" in agent["net"])


def _learner(env: EnvOptions, found: Findings, needs_replay: bool) -> Recipe:
    if not found.spaces.actions.bounded:
        return Recipe("PPO", ["PPO, since the actions have no bounds to squash them between."])
    if not needs_replay and (env.max_frame >= _MANY_FRAMES or env.num_envs >= _MANY_ENVS):
        sizes = f"{env.max_frame:,} frames on {env.num_envs:,} env(s)"
        return Recipe("PPO", [f"PPO, which spends far less time on a frame, since the budget is {sizes}."])
    return Recipe("Stride", [f"Stride, which learns the most from each of the {env.max_frame:,} frames."])


def _choose_net(recipe: Recipe, layout: Observations, written: bool) -> int:
    """Returns about how many multiplications take one frame to the first hidden layer."""
    images = [leaf.shape for leaf in layout.leaves if len(leaf.shape) == 3]
    side = min((min(shape[1:]) for shape in images), default=0)
    if written or side < _LEAST_IMAGE:
        return _WIDTH * sum(leaf.size for leaf in layout.leaves)
    rows = NATURE_ROWS if side >= NATURE_SIDE else [[16, 4, 2, 1, 1]] if side >= _MIDDLING_IMAGE else GRID_ROWS
    net = {"type": "ConvNet", "conv_hid_layers": rows, "fc_hid_layers": [_WIDTH * (2 if side >= NATURE_SIDE else 1)]}
    recipe.add("Convolutions, since the observation has an image.", net=net)
    width, kernel, stride, *_ = rows[0]
    return sum(width * h * w // stride**2 * (channels * kernel**2 + _WIDTH) for channels, h, w in images) * len(rows)


def _choose_pace(recipe: Recipe, env: EnvOptions, actions: Actions, first_layer: int) -> None:
    outputs = StrideOptions().atoms * (1 + sum(actions.choices))
    work = (first_layer + _WIDTH * (_WIDTH + outputs)) * (12 if actions.reals else 5)  # the passes of an update
    if (frames := math.ceil(work / _FRAME_WORK * max(1, env.max_frame / _WORKED_FRAMES))) > 1:
        frames, memory = min(frames, 8), {"batch_size": 64} if frames > 8 else {}
        pace = {"training_frequency": frames, "training_iter": max(1, env.num_envs // frames)}
        recipe.add(f"One update for {frames} frames, to bound its time.", algorithm=pace, memory=memory)


def _choose_steps(recipe: Recipe, spaces: Spaces) -> None:
    """Held noise and n-step returns both carry a policy far, and both blur what each action did."""
    if (reals := spaces.actions.reals) > 1:
        longest, steps = max(4, 64 // reals**2), min(3, max(1, 10 // reals))
        reason = f"Strides of up to {longest} steps and {steps}-step returns, since an action has {reals} numbers."
        recipe.add(reason, algorithm={"longest_stride": longest}, memory={"n_step": steps})
    if all(leaf.kind == "one_hot" for leaf in spaces.observations.leaves):
        recipe.add("1-step returns, since the states can be counted.", memory={"n_step": 1})


def _choose_memory(recipe: Recipe, env: EnvOptions, layout: Observations, goals: bool) -> None:
    frame_bytes = layout.frame_size * (1 if layout.pixel_count else 4)
    if (size := _REPLAY_BYTES // frame_bytes) < Stride.defaults(env.num_envs, env.max_frame)["memory"]["max_size"]:
        recipe.add(f"A replay of {size:,} frames, which take 1 GB.", memory={"max_size": size})
    if goals:
        obstacles = ["env.frame_skip sums its rewards."] if env.frame_skip > 1 else _inspected(env, goals=True).doubts
        if obstacles:
            recipe.add(f"No hindsight, though it has goals: {obstacles[0]}")
        else:
            recipe.add("Hindsight, since it is a goal env.", memory={"name": "HindsightReplay", "n_step": 1})
