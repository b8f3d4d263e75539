"""An env: walk to the far end of a slippery corridor."""

from typing import Any

import gymnasium as gym
import numpy as np

import lab

LENGTH = 8
SLIP = 0.1


@lab.register
class Corridor(gym.Env):
    """Action 0 steps back and action 1 steps on. The last cell pays 1. `env.kwargs` can set `slip`."""

    def __init__(self, slip: float = SLIP) -> None:
        self.slip = slip
        self.observation_space = gym.spaces.Box(0, 1, (1,))
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(LENGTH // 2))  # drawing from np_random lets a run resume exactly
        return np.float32([self.cell / LENGTH]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.np_random.random() >= self.slip:
            self.cell = max(0, self.cell + 2 * action - 1)
        arrived = self.cell == LENGTH
        return np.float32([self.cell / LENGTH]), float(arrived), arrived, False, {}
