"""Envs of the kinds that applied users have, each with a known answer."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv
from pettingzoo import AECEnv, ParallelEnv

import lab


class Steps(gym.Env):
    """Observes its step, pays `pay` for each, and ends after three. `level` is for a curriculum."""

    def __init__(self, pay=1.0, terminates=False, text=False, size=1):
        self.observation_space, self.action_space = Box(0, 3, (size,)), Discrete(2)
        self.pay, self.terminates, self.text, self.level, self.size = pay, terminates, text, 0.0, size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.cost = 0, 0
        return np.zeros(self.size, np.float32), {}

    def step(self, action):
        self.count += 1
        info = {"count": "x" if self.text else self.count, "level": self.level, "deep": {"cost": action}}
        info |= {"is_success": True, "late": {"fee": 5}} if (over := self.count == 3) else {}
        seen = np.full(self.size, self.count, np.float32)
        return seen, self.pay * (1 + self.level), over and self.terminates, over and not self.terminates, info


class Adapting(gym.Wrapper):
    """Makes its env's level the latest evaluation's length, plus a thousandth of the frame."""

    def on_progress(self, progress):
        self.env.unwrapped.level = (progress.evaluation or {}).get("length", 0) + progress.frame / 1000


class StepsVector(SyncVectorEnv):
    def __init__(self, num_envs, mode="NextStep", **kwargs):
        super().__init__([lambda: Steps(**kwargs)] * num_envs, autoreset_mode=mode)


class AdaptingVector(StepsVector):
    def on_progress(self, progress):
        self.set_attr("level", float(progress.training))


class StepsArray(lab.ArrayEnv):
    def __init__(self, pay=1.0):
        self.pay = pay

    def start(self, random):
        return np.zeros(1)

    def advance(self, state, action, randoms):
        state += 1
        over = state[:, 0] == 3
        return (
            np.full(len(state), self.pay),
            over & False,
            over,
            {"count": state[:, 0], "is_success": np.where(over, 1.0, np.nan)},
        )


class Guess(gym.Env):
    """One step: it shows a bit, and pays 1 for each part of the action that answers it. Choice 2 is forbidden."""

    SPACES = {
        "dict": Dict({"pick": Discrete(3, start=5), "more": Tuple([Box(0, 4, (1,)), Discrete(2)])}),
        "parts": MultiDiscrete([2, 3]),
    }

    def __init__(self, kind="dict"):
        self.kind, self.action_space = kind, self.SPACES[kind]
        self.observation_space = Dict({"bit": Discrete(2), "noise": Box(0, 1, (2,))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self._seen()

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.kind == "dict":
            (amount, flag), pick = action["more"], action["pick"] - 5
            reward = 1 - abs(amount[0] - (1 + 2 * self.bit)) / 2
        else:
            (flag, pick), reward = action, 1
        assert pick != 2
        seen, info = self._seen()
        return seen, reward + (flag == self.bit) + (pick != self.bit), True, False, info

    def _seen(self):
        flags = np.ones(2, np.int8), np.array([1, 1, 0], np.int8)
        mask = {"more": (None, flags[0]), "pick": flags[1]} if self.kind == "dict" else flags
        return {"bit": self.bit, "noise": np.zeros(2, np.float32)}, {"action_mask": mask}


class GuessArray(lab.ArrayEnv):
    def __init__(self, kind):
        assert kind == "parts"

    def start(self, random):
        return np.array([random.integers(2)], float)

    def advance(self, state, action, randoms):
        return 1.0 + (action[:, 0] == state[:, 0]) + (action[:, 1] != state[:, 0]), np.ones(len(state), bool)

    def observe(self, state):
        return {"bit": state[:, 0].astype(int), "noise": np.zeros((len(state), 2))}

    def action_mask(self, state):
        return np.tile([1, 1, 1, 1, 0], (len(state), 1))


class Relay(ParallelEnv):
    """Agent a plays steps 1 and 2, and b plays 2 to 4. Each sees a bit and its steps left, and gets 1 for the bit."""

    possible_agents, metadata = ["a", "b"], {}

    def __init__(self, unlike=False):
        self.unlike = unlike

    def observation_space(self, agent):
        return Box(0, 3, (3 if self.unlike and agent == "b" else 2,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.random, self.left, self.agents = np.random.default_rng(seed), {"a": 2}, ["a"]
        return self._seen(), {"a": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards = {name: float(actions[name] == self.bits[name]) for name in self.agents}
        self.left = {name: self.left[name] - 1 for name in self.agents}
        self.left |= {"b": 3} if self.left.get("a") == 1 else {}
        self.agents = [name for name, left in self.left.items() if left]
        over = {name: not left for name, left in self.left.items()}
        return (
            self._seen(),
            rewards,
            over,
            dict.fromkeys(over, False),
            {name: {"alive": 1, "own": {"b": np.array([name == "b"])}} for name in over},
        )

    def _seen(self):
        self.bits = {name: self.random.integers(2) for name in self.left}
        return {name: np.array([self.bits[name], left], np.float32) for name, left in self.left.items()}


class Nim(AECEnv):
    """Take one or two of seven sticks, and win with the last. Leaving a multiple of three wins."""

    possible_agents, metadata = ["first", "second"], {}

    def observation_space(self, agent):
        return Dict({"observation": Discrete(8), "action_mask": Box(0, 1, (2,), np.int8)})

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.sticks = self.possible_agents[:], "first", 7
        self.rewards, self.terminations, self.truncations = (dict.fromkeys(self.agents, 0) for _ in range(3))
        self.infos = {name: {} for name in self.agents}

    def observe(self, agent):
        return {"observation": self.sticks, "action_mask": np.array([1, self.sticks > 1], np.int8)}

    def step(self, action):
        self.sticks -= action + 1
        assert self.sticks >= 0
        if not self.sticks:
            self.rewards = {name: 1 if name == self.agent_selection else -1 for name in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = "second" if self.agent_selection == "first" else "first"


lab.register(StepsArray, "ArraySteps"), lab.register(Steps, "ArraySteps")
lab.register(GuessArray, "ArrayGuess"), lab.register(Guess, "ArrayGuess")
