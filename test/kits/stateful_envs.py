"""Envs that keep state from one episode to the next in plain attributes, and have no `state_dict`.

Each episode has two steps, and its return is the number of episodes that began before it.
"""

import array
import collections
import dataclasses
import itertools

import gymnasium as gym
import numpy as np
import pandas as pd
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
    """`holder` says where it counts. Its simulator is a generator, which only a replay can put back."""

    observation_space, action_space, count = SEEN, ACTIONS, 0

    def __init__(self, holder="number", size=1000, secret=None):
        self.holder, self.secret, self.data = holder, secret, np.arange(size, dtype=float)
        self.counter, self.visited, self.loader, self.table = collections.Counter(), set(), Loader(), np.zeros(1)
        self.cursor, self.books, self.hidden = Cursor(self.data), {"data": self.data, "at": 0}, itertools.count()
        self.task, self.tasks = None, [Loader() for _ in range(9)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.simulator, self.pay = (over for over in (False, True)), getattr(self, f"_by_{self.holder}")()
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


class Job:
    def __init__(self, number):
        self.number, self.loader = number, Loader()


class Unusual(Walk):
    """It counts in holders that are no plain data."""

    def __init__(self, holder, size=3):
        super().__init__(holder)
        self.units = itertools.cycle(range(10)) if holder == "cycle" else None  # Python 3.14 cannot save one
        self.tens, self.frame = -1, pd.DataFrame({"n": np.zeros(size)})
        self.today, self.parity, self.queue = pd.Timestamp("2024-01-01"), self._even, [Job(0), Job(1), Job(2)]
        self.task, self.job, self.epoch, self.gone, count = self.tasks[0], None, iter([]), True, -1

        def bump():
            nonlocal count
            count += 1
            return count

        self.bump, self.settings = bump, collections.UserDict(count=array.array("i", [-1]))

    def _by_cycle(self):
        self.tens += (unit := next(self.units)) == 0
        return 10 * self.tens + unit

    def _by_epochs(self):
        if (unit := next(self.epoch, None)) is None:
            self.tens, self.epoch, unit = self.tens + 1, iter(np.arange(1, 10)), 0
        return 10 * self.tens + unit

    def _by_frame(self):
        self.frame.loc[0, "n"] += 1
        return self.frame.n[0] - 1

    def _by_date(self):
        self.today += pd.Timedelta(days=1)
        return self.today.day_of_year - 2

    def _by_method(self):
        return self.parity()

    def _even(self):
        self.parity, self.tens = self._odd, self.tens + 1
        return 2 * self.tens

    def _odd(self):
        self.parity = self._even
        return 2 * self.tens + 1

    def _by_closure(self):
        return self.bump()

    def _by_library_types(self):
        self.settings["count"][0] += 1
        return self.settings["count"][0]

    def _by_pointer(self):
        self.task.at += 1
        self.task = self.tasks[(self.tasks.index(self.task) + 1) % 9]
        return 9 * self.tasks[-1].at + self.tasks.index(self.task) - 1

    def _by_queue(self):
        self.queue.append(Job(self.queue[-1].number + 1))
        return self.queue.pop(0).number

    def _by_late_objects(self):
        if self._by_number() == 1:
            self.job = Job(0)
            del self.gone
        if self.job:
            self.job.loader.at += 1
        return 0 if hasattr(self, "gone") else self.job.loader.at


class Streaming(Walk):
    """From episode `since` on, it has a generator or a lambda that no reset makes anew."""

    def __init__(self, since=0, swaps=False):
        super().__init__()
        self.since, self.swaps, self.stream = since, swaps, None

    def reset(self, **how):
        if self.count == self.since:
            self.stream = (lambda: 0) if self.swaps else (n for n in range(10**6))
        return super().reset(**how)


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
