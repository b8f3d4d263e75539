"""Envs that take and give tensors, in the manner of rsl_rl's and of Isaac Lab's. A point has to reach the origin."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict


class Groups:
    """As a TensorDict, which is no dict."""

    def __init__(self, **groups):
        self.groups = groups

    def items(self):
        return self.groups.items()


class Points:
    num_actions, max_episode_length = 2, 6

    def __init__(self, num_envs=4, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.place, self.age = torch.zeros(num_envs, 2, device=device), torch.zeros(num_envs, device=device)
        self.restart(self.age == 0)

    def restart(self, which):
        self.place = torch.where(which[:, None], (torch.rand(self.num_envs, 2) * 2 - 1).to(self.device), self.place)
        self.age = self.age * ~which

    def get_observations(self):
        return Groups(policy=self.place, critic=torch.cat([self.place, self.age[:, None] / 6], 1))

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device.type == torch.device(self.device).type
        self.place, self.age = self.place + 0.3 * actions.clamp_(-1, 1), self.age + 1
        distance, late = self.place.norm(dim=1), self.age >= self.max_episode_length
        dones = late | (distance > 1.6)
        self.restart(dones)
        extras = {"time_outs": late, "cost": torch.ones_like(distance), "log": {"distance": distance.mean()}}
        return self.get_observations(), 2 - distance, dones.long(), extras


class Simulator(gym.Env):
    """A process can hold only one, and its state is hidden in a closure that cannot be saved."""

    open_ones = []

    def __init__(self, num_envs, device="cpu"):
        if self.open_ones:
            raise RuntimeError("a simulation context exists already")
        self.open_ones.append(1)
        self.num_envs, self.device, self.engine = num_envs, device, Points(num_envs, device)
        self.single_action_space = Box(-np.inf, np.inf, (2,))
        self.single_observation_space = Dict(policy=Box(-np.inf, np.inf, (2,)), critic=Box(-np.inf, np.inf, (3,)))

    unsaved = ("engine",)

    def reset(self, seed=None, options=None):
        self.engine.restart(self.engine.age >= 0)
        return dict(self.engine.get_observations().items()), {}

    def step(self, action):
        seen, reward, dones, extras = self.engine.step(action)
        return dict(seen.items()), reward, dones.bool() & ~extras["time_outs"], extras["time_outs"], {}

    def close(self):
        self.open_ones.clear()


class Lazy(Points):
    """Its first step makes a buffer and a view of it, which a checkpoint holds as two tensors."""

    def step(self, actions):
        if not hasattr(self, "past"):
            self.past = torch.zeros(self.num_envs, 4)
            self.latest = self.past[:, :2]
        self.latest += actions
        return super().step(self.past[:, :2])
