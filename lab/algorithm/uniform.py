"""The baseline that learns nothing."""

from typing import Any

import numpy as np
from torch import Tensor

from lab.algorithm.base import Algorithm
from lab.algorithm.setup import Setup
from lab.core import options as base_options
from lab.core.registry import register
from lab.memory.base import Transition
from lab.ops.streams import Streams


@register
class Random(Algorithm):
    """Uniformly random actions, in training and in evaluation."""

    Options = base_options.Options
    NetOptions = None
    action_kinds = (*Algorithm.action_kinds, "Dict or Tuple")
    has_greedy = False

    def __init__(self, options: base_options.Options, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("policy")

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {"env": {"normalize_obs": False, "normalize_reward": False}}

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return self.actions.uniform(outputs, random)

    def observe(self, transition: Transition[np.ndarray]) -> bool:
        return False

    def idle_settings(self) -> dict[str, str]:
        seen = ("image_downsize", "grayscale", "frame_op", "frame_op_len", "normalize_obs", "clip_obs")
        keys = (*seen, "reward_scale", "normalize_reward", "clip_reward")
        return {f"env.{key}": "Random reads neither observations nor rewards" for key in keys}
