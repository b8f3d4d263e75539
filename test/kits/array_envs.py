"""Array envs as users write them, each with the Gymnasium env that gives its spaces."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import lab

PRICES = np.sin(np.arange(24.0)) + 2


def with_spaces(observations, actions):
    """Registers the array env, and one copy of it as a Gymnasium env."""

    def register(cls):
        class One(gym.Env):
            def __init__(self):
                self.observation_space, self.action_space = copy.deepcopy((observations, actions))

            def reset(self, *, seed=None, options=None):
                super().reset(seed=seed)
                self.dynamics = cls()
                self.state = np.array([self.dynamics.start(self.np_random)])
                return self.look()

            def step(self, action):
                reward, over, *more = self.dynamics.advance(self.state, np.array([action]), [self.np_random])
                seen, info = self.look()
                info |= {key: values[0] for key, values in more[1].items()} if more else {}
                return seen, float(reward[0]), bool(over[0]), bool(more and more[0][0]), info

            def look(self):
                seen, mask = self.dynamics.observe(self.state.copy()), self.dynamics.action_mask(self.state)
                own = {key: x[0] for key, x in seen.items()} if isinstance(seen, dict) else seen[0]
                return own, {} if mask is None else {"action_mask": mask[0]}

        lab.register(cls.__name__)(One)
        return lab.register(cls.__name__)(cls)

    return register


@with_spaces(Box(-np.inf, np.inf, (3,)), Box(-2, 2, (1,)))
class NoisyBattery(lab.ArrayEnv):
    """It looks up tables, makes arrays and fills them, draws twice in a step, and logs a cost."""

    def __init__(self):
        self.wear = np.linspace(0, 1, 24)

    def start(self, random):
        return np.array([random.uniform(0, 5), random.integers(12)])

    def advance(self, state, action, randoms):
        hour, noise = state[:, 1].astype(int), np.array([random.normal(0, 0.1, 2) for random in randoms])
        demand = np.array([random.poisson(1.5) for random in randoms], float)
        state[:, 0] = (state[:, 0] + action[:, 0] - 0.2 * demand + noise[:, 0]).clip(0, 5)
        state[:, 1] += 1
        reward = np.zeros(len(state))
        reward -= (PRICES[hour] + noise[:, 1]) * action[:, 0]
        reward[state[:, 0] == 0] = -5
        return reward, state[:, 0] == 5, state[:, 1] == 23, {"cost": self.wear[hour]}

    def observe(self, state):
        seen = np.empty((len(state), 3))
        seen[:, :2], seen[:, 2] = state / 10, PRICES[state[:, 1].astype(int)]
        return seen


@with_spaces(Dict({"cell": Discrete(6), "fuel": Box(0, 1, (1,))}), Discrete(3))
class SlipperyGrid(lab.ArrayEnv):
    """It has a Dict observation with a Discrete part, a mask, and one draw in a step."""

    def start(self, random):
        return np.array([random.integers(3), 40])

    def advance(self, state, action, randoms):
        moves = np.array([random.random() > 0.2 for random in randoms])
        state[:, 0] += moves * (action - 1)
        state[:, 1] -= 1
        return (state[:, 0] == 5) * 1.0, (state[:, 0] == 5) | (state[:, 1] == 0)

    def observe(self, state):
        return {"cell": state[:, 0], "fuel": state[:, 1:] / 40}

    def action_mask(self, state):
        return np.stack([state[:, 0] > 0, state[:, 0] >= 0, state[:, 0] < 5], 1)


@with_spaces(Box(-np.inf, np.inf, (2,)), Discrete(2))
class Overflowing(lab.ArrayEnv):
    """The copies that start above a half pay infinity at their 150th step."""

    def start(self, random):
        return np.array([0, random.random()])

    def advance(self, state, action, randoms):
        state[:, 0] += 1
        return np.where((state[:, 0] == 150) & (state[:, 1] > 0.5), np.inf, 1.0), state[:, 0] < 0


def poles(num_envs):
    return gym.make_vec("CartPole-v1", num_envs)


@with_spaces(Box(-np.inf, np.inf, (2,)), Discrete(2))
class MovingGoal(lab.ArrayEnv):
    """Its `start` sets, now and then, what its `advance` reads."""

    goal = 0.0

    def start(self, random):
        if random.random() < 0.1:
            self.goal = random.random()
        return np.zeros(2)

    def advance(self, state, action, randoms):
        state += 1
        return self.goal + action, state[:, 0] == 3


@with_spaces(Box(-np.inf, np.inf, (1,)), Discrete(2))
class ShortTable(lab.ArrayEnv):
    def start(self, random):
        return np.zeros(1, int)

    def advance(self, state, action, randoms):
        state += 1
        return PRICES[state[:, 0]], state[:, 0] < 0
