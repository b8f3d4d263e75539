"""A wrapper: every step costs something."""

from typing import SupportsFloat

import gymnasium as gym

import lab


@lab.register
class StepCost(gym.RewardWrapper):
    def __init__(self, env: gym.Env, cost: float = 0.01) -> None:
        super().__init__(env)
        self.cost = cost

    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) - self.cost
