"""Goal envs with known answers."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Line(gym.Env):
    """Moves one place on at each step, and never reaches its goal. It crashes into place 4, at a cost of 10."""

    observation_space = Dict({key: Box(0, 99, (1,)) for key in ("observation", "achieved_goal", "desired_goal")})

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place, self.episodes = 0, 0 if seed is not None else self.episodes + 1
        return self.look(), {}

    def step(self, action):
        self.place += 1
        return self.look(), -1.0 - 10 * (self.place == 4), self.place == 4, False, {}

    def state_dict(self):
        return {"place": self.place, "episodes": self.episodes}

    def load_state_dict(self, state):
        vars(self).update(state)

    def look(self):
        here = 10 * (self.episodes % 5) + self.place
        return {
            "observation": np.float32([self.place]),
            "achieved_goal": np.float32([here]),
            "desired_goal": np.float32([99]),
        }

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(float)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)  # as Gymnasium's mazes have it: wrong on a batch


class NeedsInfo(Line):
    def compute_reward(self, achieved, desired, info):
        return info["effort"]


class BitFlip(gym.Env):
    """The task of Andrychowicz et al. 2017, section 3.1."""

    def __init__(self, bits=12):
        self.observation_space = Dict(achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits))
        self.action_space, self.bits = Discrete(bits), bits

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        return self.look(), {}

    def step(self, action):
        self.state[action] ^= 1
        reward = self.compute_reward(self.state, self.goal, {})
        return self.look(), reward, reward == 0, False, {"is_success": reward == 0}

    def look(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(-1).astype(float)


class Tenth(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 10


class Dial(gym.Env):
    """Turns up or down among 5 places, which are Discrete."""

    observation_space, action_space = Dict(achieved_goal=Discrete(5), desired_goal=Discrete(5)), Discrete(2)

    def __init__(self, bits=None):
        self.shown = int

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.integers(5, size=2)
        return self.look(), {}

    def step(self, action):
        self.place, info = (self.place + 2 * action - 1) % 5, {"effort": action / 4}
        return self.look(), float(self.compute_reward(*self.look().values(), info)), False, False, info

    def look(self):
        return {"achieved_goal": self.shown(self.place), "desired_goal": self.shown(self.goal)}

    def compute_reward(self, achieved, desired, info):
        return -float(achieved != desired)


class Ruler(Dial):
    """Its places are 100 apart, and a goal is reached within 50."""

    observation_space = Dict(achieved_goal=Box(0, 400, (1,)), desired_goal=Box(0, 400, (1,)))

    def __init__(self, bits=None):
        self.shown = lambda place: np.float32([100 * place])

    def compute_reward(self, achieved, desired, info):
        return -(np.abs(achieved - desired).max(-1) > 50).astype(float)


class Effort(Ruler):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info["effort"]


class UnitGoals(gym.ObservationWrapper):
    def observation(self, observation):
        return {key: value / 400 for key, value in observation.items()}


class HalfAGoal(gym.ObservationWrapper):
    def observation(self, observation):
        return observation | {"desired_goal": observation["desired_goal"] / 2}
