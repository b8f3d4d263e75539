"""Spaces that release 1.0 laid out in another way than later ones do."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class OddSpaces(gym.Env):
    def __init__(self):
        frames, cube = Box(0, 255, (2, 4, 4, 3), np.uint8), Box(0, 1, (3, 3, 3), bool)
        self.observation_space = Dict(action_mask=MultiBinary(3), cube=cube, frames=frames)
        self.action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        return self.look(), float(action), bool(self.np_random.random() < 0.1), False, {}

    def look(self):
        random = self.np_random
        frames = random.integers(3, size=(2, 4, 4, 3), dtype=np.uint8)
        return {"action_mask": np.ones(3, np.int8), "cube": random.random((3, 3, 3)) < 0.5, "frames": frames}
