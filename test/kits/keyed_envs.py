"""An env with a Dict observation, in which any key can be made to differ while all else stays the same."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

IMAGE = Box(0, 255, (5, 5, 3), np.uint8)
SPACES = {
    "paired": Dict(policy=Box(-1, 1, (3,)), critic=Box(-1, 1, (3,))),
    "camera": Dict(policy=IMAGE, critic=Box(-1, 1, (3,))),
    "masked": Dict(policy=Box(-1, 1, (2,)), critic=Box(-1, 1, (3,)), action_mask=MultiBinary(3)),
    "many": Dict(a=Box(-1, 1, (2,)), b=Box(-1, 1, (3,)), c=Dict(x=Discrete(3), y=Box(-1, 1, (1,))), d=IMAGE, e=IMAGE),
}


class Keyed(gym.Env):
    """Actions change nothing that it does. The keys in `altered` get other values."""

    def __init__(self, space="paired", continuous=False, altered=()):
        self.observation_space, self.altered = SPACES[space], altered
        self.action_space = Box(-1, 1, (2,)) if continuous else Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        assert "action_mask" not in self.seen or self.seen["action_mask"][action]
        luck = self.np_random.random()
        return self._observe(), self.np_random.normal(), luck < 0.1, luck > 0.9, {}

    def _observe(self):
        self.seen = {}
        for key, space in self.observation_space.items():
            space.seed(int(self.np_random.integers(2**30)) + (key in self.altered))
            self.seen[key] = space.sample()
        if "action_mask" in self.seen:
            self.seen["action_mask"] = np.int8(np.arange(3) == self.np_random.integers(3))
        return self.seen


def keyed(space="paired", continuous=False, altered=(), **env):
    kwargs = {"space": space, "continuous": continuous, "altered": list(altered)}
    return {"name": "keyed_envs:Keyed", "kwargs": kwargs, "num_envs": 2, **env}
