"""Small envs and wrappers whose behaviour the tests know exactly."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Counter(gym.Env):
    """Observes `offset` plus the step number, pays 1 a step, and is truncated at `length`."""

    def __init__(self, length=3, offset=0.0, in_place=False, rewards=None):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)
        self.length, self.offset, self.in_place, self.rewards = length, offset, in_place, rewards
        self.array = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.look(), {}

    def step(self, action):
        self.count += 1
        return self.look(), self.rewards[self.count - 1] if self.rewards else 1.0, False, self.count == self.length, {}

    def look(self):
        self.array[0] = self.offset + self.count
        return self.array if self.in_place else self.array.copy()


class Sampler(gym.Env):
    """Observes samples of any space, and keeps the actions that it is given."""

    def __init__(self, observations=None, actions=None):
        self.observation_space = Box(-1, 1, (3,)) if observations is None else copy.deepcopy(observations)
        self.action_space = Discrete(2) if actions is None else actions
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(f"{action!r} is not in {self.action_space}")
        self.received.append(action)
        luck = self.np_random.random()
        return self.observation_space.sample(), 8 * self.np_random.normal(), luck < 0.15, luck > 0.9, {}


class Screen(Sampler):
    def __init__(self, continuous=False):
        super().__init__(Box(0, 255, (6, 6, 3), np.uint8), Box(-1, 1, (2,)) if continuous else None)


class ObeyMask(gym.Wrapper):
    """Raises at an action that the last mask ruled out."""

    def reset(self, **kwargs):
        observation, self.info = self.env.reset(**kwargs)
        return observation, self.info

    def step(self, action):
        if not self.info["action_mask"][action]:
            raise ValueError("a forbidden action")
        *result, self.info = self.env.step(action)
        return *result, self.info


class ScriptedGame(gym.Wrapper):
    """Makes an Atari game pay 10, -5 and 20 and then end, with a life lost at the second step."""

    def reset(self, **kwargs):
        self.script = [(10, False, False), (-5, True, False), (20, False, True)]
        return self.env.reset(**kwargs)

    def step(self, action):
        reward, life_lost, over = self.script.pop(0)
        return self.env.step(action)[0], reward, over, False, {"life_lost": life_lost}
