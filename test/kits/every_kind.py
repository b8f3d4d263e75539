"""One task with known answers, as every kind of env.

An episode pays 10, 1 and 1, and is then cut. The agent sees the step's number. One of three actions is forbidden.
"""

import types

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

import lab

SEEN, ACTIONS = Box(0, np.inf, (2,)), Discrete(3)
COUNTS_AT_FIRST_SIGHT = []


class Task(gym.Env):
    """`mask` is where the mask is given. Half of the episodes succeed, and the others do not mention success."""

    observation_space, action_space = SEEN, ACTIONS

    def __init__(self, mask="info"):
        self.slope, self.config, self.in_info = 0.0, types.SimpleNamespace(wind=0.0), mask == "info"
        if not self.in_info:
            self.action_masks = self.allowed

    def allowed(self):
        return np.arange(3) != self.forbidden

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.lucky = 0, self.np_random.random() < 0.5
        return self._look({})

    def step(self, action):
        assert action != self.forbidden  # in any copy, whether or not its steps are logged
        self.t += 1
        info = {"cost": 1, "wrong": int(action == self.forbidden), "lucky": self.lucky}
        info |= {"slope": self.slope, "wind": self.config.wind} | ({"is_success": True} if self.lucky else {})
        seen, info = self._look(info)
        return seen, 10.0 if self.t == 1 else 1.0, False, self.t == 3, info

    def _look(self, info):
        self.forbidden = self.np_random.integers(3)
        return np.float32([self.t, 0]), info | ({"action_mask": self.allowed()} if self.in_info else {})


class Counts:
    """For a wrapper: shows how many observations it has seen, as a running mean depends on them."""

    def counted(self, observation):
        if not self.met:
            COUNTS_AT_FIRST_SIGHT.append(self.count)
        self.count, self.met = self.count + 1, {True}
        return observation + np.float32([0, self.count / 1000])


class Counting(gym.ObservationWrapper, Counts):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.met, self.slope = 0, set(), 0.0  # a copy of the env's attribute must not hide it

    observation = Counts.counted


class CountingVector(gym.vector.VectorWrapper, Counts):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.met = 0, set()

    def reset(self, **how):
        observation, info = self.env.reset(**how)
        return self.counted(observation), info

    def step(self, actions):
        observation, *outcome = self.env.step(actions)
        return self.counted(observation), *outcome


class CountingTeam(BaseParallelWrapper, Counts):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.met = 0, set()

    def reset(self, seed=None, options=None):
        observations, infos = self.env.reset(seed=seed)
        return {name: self.counted(own) for name, own in observations.items()}, infos

    def step(self, actions):
        observations, *outcome = self.env.step(actions)
        return {name: self.counted(own) for name, own in observations.items()}, *outcome


class CountingTurns(BaseWrapper, Counts):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.met = 0, set()

    def observe(self, agent):
        return self.counted(self.env.observe(agent))


def vector(mode, mask="info", counting=None, num_envs=1):
    one = (lambda: Counting(Task(mask))) if counting == "inside" else (lambda: Task(mask))
    envs = SyncVectorEnv([one] * num_envs, autoreset_mode=AutoresetMode(mode))
    return CountingVector(envs) if counting == "outside" else envs


def of_fixed_width(mask="info"):
    return vector("NextStep", mask, num_envs=2)


def in_processes(mask="info", num_envs=1):
    return gym.vector.AsyncVectorEnv([lambda: Task(mask)] * num_envs)


class HandWritten(VectorEnv):
    """Resets within the last step, and does not say so. `last` is the key of the last observation, if it gives one."""

    single_observation_space, single_action_space = SEEN, ACTIONS

    def __init__(self, num_envs, last=None, mask="info"):
        self.num_envs, self.last, self.envs = num_envs, last, [Task(mask) for _ in range(num_envs)]
        self.metadata = {}
        self.observation_space, self.action_space = batch_space(SEEN, num_envs), batch_space(ACTIONS, num_envs)
        if mask != "info":
            self.action_masks = lambda: np.stack([env.allowed() for env in self.envs])

    def reset(self, *, seed=None, options=None):
        observations, infos = zip(*(env.reset(seed=seed + k) for k, env in enumerate(self.envs)), strict=True)
        return np.stack(observations), self._joined(infos)

    def step(self, actions):
        rows = []
        for env, action in zip(self.envs, actions, strict=True):
            observation, reward, terminated, truncated, info = env.step(action)
            if truncated:
                last, (observation, fresh) = observation, env.reset()
                info |= fresh | ({self.last: last} if self.last else {})
            rows.append((observation, reward, terminated, truncated, info))
        *arrays, infos = zip(*rows, strict=True)
        return *map(np.array, arrays), self._joined(infos)

    def _joined(self, infos):
        if self.last == "terminal_observation":  # as Stable-Baselines3 has it
            return list(infos)
        joined = {}
        for index, info in enumerate(infos):
            self._add_info(joined, info, index)
        return joined


class Players:
    """Each of two plays a Task of its own, under the game's settings."""

    def __init__(self, mask="info", listed=True):
        self.tasks, self.metadata, self.render_mode = {name: Task(mask) for name in "ab"}, {}, None
        self.slope, self.config = 0.0, {"wind": 0.0}
        if listed:
            self.possible_agents = list(self.tasks)
        if mask != "info":
            self.action_masks = lambda agent: self.tasks[agent].allowed()

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return ACTIONS

    def begin(self, seed):
        self.agents = list(self.tasks)
        for task in self.tasks.values():
            task.slope, task.config.wind = self.slope, self.config["wind"]
        return self.by_name({name: self.tasks[name].reset(seed=seed + k) for k, name in enumerate(self.agents)})

    def by_name(self, results):
        return tuple(dict(zip(results, column, strict=True)) for column in zip(*results.values(), strict=True))


class Together(Players, ParallelEnv):
    def __init__(self, stays=False, **how):
        super().__init__(**how)
        self.stays = stays

    def reset(self, seed=None, options=None):
        return self.begin(seed)

    def step(self, actions):
        outcome = self.by_name({name: self.tasks[name].step(action) for name, action in actions.items()})
        self.agents = [name for name in self.agents if self.stays or not outcome[3][name]]
        return outcome


class InTurns(Players, AECEnv):
    def reset(self, seed=None, options=None):
        (self.seen, self.infos), self.agent_selection = self.begin(seed), "a"
        self.terminations, self.truncations, self.rewards = (dict.fromkeys("ab", 0) for _ in range(3))

    def observe(self, agent):
        return self.seen[agent]

    def step(self, action):
        me, self.rewards = self.agent_selection, dict.fromkeys("ab", 0)
        if action is not None:
            self.seen[me], self.rewards[me], _, self.truncations[me], self.infos[me] = self.tasks[me].step(action)
        self.agent_selection = "b" if me == "a" else "a"


lab.register("EveryKindArray")(type("TaskWithArrays", (Task,), {}))


@lab.register("EveryKindArray")
class TaskArray(lab.ArrayEnv):
    """The state is the step, the forbidden action, and whether the episode succeeds."""

    def __init__(self, mask="info"):
        self.mask = mask

    def start(self, random):
        return np.array([0, random.integers(3), random.random() < 0.5], float)

    def advance(self, state, action, randoms):
        wrong, ones = action == state[:, 1], np.ones(len(state))
        state[:, 0] += 1
        state[:, 1] = (state[:, 1] + 1) % 3
        info = {"cost": ones, "wrong": wrong, "lucky": state[:, 2], "is_success": np.where(state[:, 2], 1, np.nan)}
        return np.where(state[:, 0] == 1, 10.0, 1.0), ones == 0, state[:, 0] == 3, info

    def observe(self, state):
        return state[:, :2] * [1, 0]

    def action_mask(self, state):
        return np.arange(3) != state[:, 1:2]
