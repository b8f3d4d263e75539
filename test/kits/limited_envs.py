"""A task with a known constrained optimum, and rules for it."""

import gymnasium as gym
import numpy as np

STEPS = 10


def optimum(limit):
    """The most that can be earned for this mean cost: by taking just the offers above 1 - limit / STEPS."""
    return limit * (1 - limit / STEPS / 2)


class Offers(gym.Env):
    """Each step offers a reward from 0 to 1. Taking all of it, or a share, costs as much of a unit."""

    def __init__(self, kind="Discrete", euros=1.0, tonnes=1.0, least=0.0, bonus=0.0, size=1, silent=False):
        self.euros, self.tonnes, self.least, self.bonus, self.silent = euros, tonnes, least, bonus, silent
        self.observation_space = gym.spaces.Box(0, 1, (size,))
        self.action_space = gym.spaces.Box(0, 1, (1,)) if kind == "Box" else gym.spaces.Discrete(2)
        self.metadata = {"observation_names": ["offer <b>", "noise"][:size], "action_names": ["taken"]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def look(self):
        self.seen = self.np_random.random(self.observation_space.shape, np.float32)
        return self.seen

    def step(self, action):
        taken, self.steps = float(np.ravel(action)[0]), self.steps + 1
        reward = self.euros * taken * float(self.seen[0]) + self.bonus
        info = {} if self.silent else {"cost": self.tonnes * (taken + self.least), "offered": float(self.seen[0])}
        return self.look(), reward, False, self.steps == STEPS, info


def take_all(observation):
    return 1


def choosy(observation):
    return int(observation[0] > 0.7)


def by_chance(observation):
    return np.random.randint(2)


class FirstTwo:
    def reset(self):
        self.left = 2

    def act(self, observation):
        self.left -= 1
        return int(self.left >= 0)


def broken(observation):
    raise KeyError("tariff")


def wild(observation):
    return 7


class Coins(gym.Env):
    """Pays for guessing a toss, and a sum drawn at the reset. Both come from NumPy's global generator."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, prize=1.0, masked=False):
        self.prize, self.info = prize, {"action_mask": np.array([1, 0], np.int8)} if masked else {}

    def reset(self, *, seed=None, options=None):
        self.luck, self.steps = np.random.normal(), 0
        return 0, self.info

    def step(self, action):
        won, self.steps = np.random.randint(2) == action, self.steps + 1
        np.random.random(int(action) * (not self.prize))  # its later draws depend on the action
        return 0, self.luck / 3 + self.prize * won, False, self.steps == STEPS, self.info


def first_allowed(observation, action_mask):
    return action_mask.argmax()


def fussy(observation):
    return 0 if observation[0] < 0.9999 else 7
