"""The envs of the runs in format_2/, each of which holds a copy of this file."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv


class Bits(gym.Env):
    observation_space = Dict(achieved_goal=MultiBinary(3), desired_goal=MultiBinary(3))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, 3), dtype=np.int8)
        return self.look(), {}

    def step(self, action):
        self.state[action] ^= 1
        reward = self.compute_reward(self.state, self.goal, {})
        return self.look(), reward, reward == 0, False, {"is_success": reward == 0}

    def look(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(float)

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class Poles(SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([lambda: gym.make("CartPole-v1", max_episode_steps=25)] * num_envs)


class Orders(gym.Env):
    """The parts of its action are not in alphabetical order, and its mask is a dict."""

    observation_space = Box(0, 1, (2,))
    action_space = Dict([("verb", Discrete(2)), ("item", Discrete(3))])
    level = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look()

    def step(self, action):
        assert action["item"] != 0
        observation, info = self.look()
        return observation, action["verb"] + self.level, False, False, info | {"cost": action["item"]}

    def look(self):
        mask = {"verb": np.ones(2, np.int8), "item": np.array([0, 1, 1], np.int8)}
        return self.np_random.random(2, np.float32), {"action_mask": mask}


class Shifts(ParallelEnv):
    """Agent a leaves after 3 steps, and b after 7. Each is paid for naming the bit that it sees."""

    possible_agents, metadata = ["a", "b"], {}

    def observation_space(self, agent):
        return Box(0, 7, (2,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.random, self.left, self.agents = np.random.default_rng(seed), {"a": 3, "b": 7}, ["a", "b"]
        return self.look(), {name: {} for name in self.agents}

    def step(self, actions):
        rewards = {name: float(actions[name] == self.bits[name]) for name in self.agents}
        self.left = {name: self.left[name] - 1 for name in self.agents}
        self.agents = [name for name, left in self.left.items() if left]
        over = {name: not left for name, left in self.left.items()}
        return self.look(), rewards, over, dict.fromkeys(over, False), {name: {"cost": 1} for name in over}

    def look(self):
        self.bits = {name: self.random.integers(2) for name in self.left}
        return {name: np.array([self.bits[name], left], np.float32) for name, left in self.left.items()}
