"""Envs that keep state from one episode to the next in plain attributes, and have no `state_dict`.

Each episode has two steps, and its return is the number of episodes that began before it.
"""

import collections
import dataclasses
import itertools

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import AECEnv, ParallelEnv

import lab

SEEN, ACTIONS, NOTHING = Box(0, np.inf, (1,)), Discrete(2), np.zeros(1, np.float32)


@dataclasses.dataclass
class Cursor:
    data: np.ndarray | None = None
    at: int = 0


class Loader:
    at = 0


class Walk(gym.Env):
    """`holder` says where it counts. Its simulator is an iterator, which only a replay can put back."""

    observation_space, action_space, count = SEEN, ACTIONS, 0

    def __init__(self, holder="number", size=1000, secret=None):
        self.holder, self.secret, self.data = holder, secret, np.arange(size, dtype=float)
        self.counter, self.visited, self.loader, self.table = collections.Counter(), set(), Loader(), np.zeros(1)
        self.cursor, self.books, self.hidden = Cursor(self.data), {"data": self.data, "at": 0}, itertools.count()
        self.task, self.tasks = None, [Loader() for _ in range(9)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.simulator, self.pay = iter([False, True]), getattr(self, f"_by_{self.holder}")()
        return NOTHING, {}

    def step(self, action):
        return NOTHING, self.pay / 2, next(self.simulator), False, {}

    def _by_number(self):
        self.count += 1
        return self.count - 1

    def _by_counter(self):
        self.counter["episodes", 1] += 1
        return self.counter.total() - 1

    def _by_set(self):
        self.visited.add(len(self.visited))
        return len(self.visited) - 1

    def _by_dataclass(self):
        self.cursor.at += 1
        return self.cursor.data[self.cursor.at - 1]

    def _by_dict(self):
        self.books["at"] += 1
        return self.books["data"][self.books["at"] - 1]

    def _by_object(self):
        self.loader.at += 1
        return self.loader.at - 1

    def _by_new_object(self):
        self.loader, before = Loader(), self.loader
        self.loader.at = before.at + 1
        return before.at

    def _by_objects(self):
        self.task = self.tasks[self._by_number() % 9]
        self.task.at += 1
        return sum(task.at for task in self.tasks) - 1

    def _by_array(self):
        self.table += 1
        return self.table[0] - 1

    def _by_view(self):
        self.window = self.data[self._by_number() :][:5]
        return self.window[0] + self.data[0]

    def _by_iterator(self):
        return next(self.hidden)


class Forgetful(Walk):
    unsaved = ("count",)


class Counted(gym.Wrapper):
    episodes = -1

    def reset(self, **how):
        self.episodes += 1
        return self.env.reset(**how)

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, self.episodes / 2, *rest


class Plain(Walk):
    """All of its state is in its attributes."""

    def reset(self, **how):
        self.t = 0
        return super().reset(**how)

    def step(self, action):
        self.t += 1
        return NOTHING, self.pay / 2, self.t == 2, False, {}


def vector(num_envs=1, mode="NextStep", kind="Plain"):
    return SyncVectorEnv([globals()[kind]] * num_envs, autoreset_mode=mode)


class Batched(VectorEnv):
    single_observation_space, single_action_space = SEEN, ACTIONS
    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs):
        self.num_envs, self.steps = num_envs, np.zeros(num_envs, int)
        self.observation_space, self.action_space = batch_space(SEEN, num_envs), batch_space(ACTIONS, num_envs)

    def reset(self, *, seed=None, options=None):
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.steps += 1
        return self.reset()[0], (self.steps - 1) // 2 / 2, self.steps % 2 == 0, self.steps < 0, {}


class Players:
    possible_agents, metadata, games = ["a", "b"], {}, -1

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return ACTIONS

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.games, self.t = ["a", "b"], "a", self.games + 1, 0
        self.terminations, self.truncations, self.rewards = (dict.fromkeys("ab", 0) for _ in range(3))
        self.infos = {"a": {}, "b": {}}
        return dict.fromkeys("ab", NOTHING), self.infos


class Together(Players, ParallelEnv):
    def step(self, actions):
        self.t += 1
        over, paid = dict.fromkeys("ab", self.t == 2), dict.fromkeys("ab", self.games / 2)
        return dict.fromkeys("ab", NOTHING), paid, over, self.truncations, self.infos


class InTurns(Players, AECEnv):
    def observe(self, agent):
        return NOTHING

    def step(self, action):
        self.t, self.agent_selection = self.t + 1, "ab"[(self.t + 1) % 2]
        self.terminations = dict.fromkeys("ab", self.t == 4)
        self.rewards = dict.fromkeys("ab", self.games * (self.t == 4))


lab.register("WalkArray")(type("WalkWithArrays", (Walk,), {}))


@lab.register("WalkArray")
class WalkArray(lab.ArrayEnv):
    """It counts in two digits, the last of which comes back to where it began."""

    def __init__(self):
        self.twos = self.ones = 0

    def start(self, random):
        episode = 2 * self.twos + self.ones
        self.twos, self.ones = divmod(episode + 1, 2)
        return np.array([0.0, episode])

    def advance(self, state, action, randoms):
        state[:, 0] += 1
        return state[:, 1] / 2, state[:, 0] == 2

    def observe(self, state):
        return state[:, :1] * 0
