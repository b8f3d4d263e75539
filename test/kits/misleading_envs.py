"""Envs with known answers, on which a careless measure or boundary gives another."""

import dataclasses

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv, ParallelEnv

import lab

ONE = Box(-np.inf, np.inf, (1,))
NOTHING = np.zeros(1, np.float32)


class Steps(gym.Env):
    """Pays 1 for each of `length` steps. A subclass changes `pay`, `tell` or `look`."""

    observation_space, action_space = ONE, Discrete(2)

    def __init__(self, length=1, **settings):
        self.length = length
        vars(self).update(settings)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.bit = 0, int(self.np_random.integers(2))
        return self.look(), {}

    def step(self, action):
        self.t += 1
        return self.look(), float(self.pay(action)), self.t == self.length, False, self.tell()

    def pay(self, action):
        return 1

    def look(self):
        return NOTHING

    def tell(self):
        return {"cost": 1}


class Luck(Steps):
    def pay(self, action):
        return self.np_random.normal()


class Gamble(Steps):
    def pay(self, action):
        return 100 * self.bit if action else 8


class Reading(Steps):
    """Shows a bit on top of `offset`, and pays for naming it."""

    observation_space, offset = Box(-np.inf, np.inf, (1,), np.float64), 100

    def look(self):
        return np.array([self.offset + self.bit], np.float64)

    def pay(self, action):
        return action == self.bit


class ShortOrLong(Steps):
    """Half of the episodes cost 1, and the others 99."""

    def reset(self, **how):
        found = super().reset(**how)
        self.length = 99 if self.bit else 1
        return found

    def pay(self, action):
        return -1


class Staged(Steps):
    """Only the easy stage pays."""

    difficulty = 0.0

    def pay(self, action):
        return self.difficulty < 0.5


class Rarely(Steps):
    def tell(self):
        return {"rare": 1.0} if self.np_random.random() < 0.3 else {}


class LateDraw(Steps):
    def pay(self, action):
        return np.random.random() if self.t > 20 else 0


class LateMask(Steps):
    """Forbids action 1 from its 20th step on, and only then has a mask."""

    def tell(self):
        return {"action_mask": [True, False]} if self.t >= 20 else {}

    def pay(self, action):
        return -int(self.t > 20 and action == 1)


class Orders(Steps):
    """Its mask is flat, in the order that the parts are listed in. It allows only verb 0, item 2 and the bits 1, 0."""

    action_space = Dict([("verb", Discrete(2)), ("item", Discrete(3)), ("bits", MultiBinary(3))])

    def __init__(self, nested=False):
        super().__init__(3)
        mask = {"verb": np.int8([1, 0]), "item": np.int8([0, 0, 1]), "bits": np.int8([1, 0, 2])}
        self.action_masks = lambda: mask if nested else np.concatenate(list(mask.values()))

    def pay(self, action):
        assert (action["verb"], action["item"], *action["bits"][:2]) == (0, 2, 1, 0)
        return action["bits"][2]


class Unsorted(Steps):
    """Gymnasium puts item first, and the mask has verb first."""

    action_space = Dict({"verb": Discrete(2), "item": Discrete(3)})

    def action_masks(self):
        return [1, 0, 1, 0, 0]


class MaskFromReset(Steps):
    """Only the action that its bit names is allowed."""

    def look(self):
        setattr(self, self.member, np.arange(2) == self.bit)
        return NOTHING

    def pay(self, action):
        return action == self.bit


class Forwarding(MaskFromReset):
    """Has `action_masks` only through `__getattr__`, as a thin cover over a simulator does."""

    member = "held"

    def __getattr__(self, name):
        if name != "action_masks":
            raise AttributeError(name)
        return lambda: self.held


class Frozen(Steps):
    config = dataclasses.make_dataclass("Config", ["slope"], frozen=True)(0.0)


class Lever(Steps):
    def __init__(self, bound=1):
        super().__init__()
        self.action_space = Box(-bound, bound, (1,))


class Keyed(Steps):
    def __init__(self, api_key, weights=None):
        assert api_key.endswith("-hunter2"), f"{api_key} was refused"
        assert weights is None or (weights.dtype, *weights) == (np.float32, 1, np.inf)
        super().__init__()


class Bequest(ParallelEnv):
    """Agent a moves once and leaves. When the game ends two steps later, a is paid 5 if its move was 1."""

    possible_agents, metadata = ["a", "b"], {}

    def observation_space(self, agent):
        return ONE

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", "b"], 0
        return {"a": NOTHING + 1, "b": NOTHING}, {"a": {}, "b": {}}

    def step(self, actions):
        self.t, self.move = self.t + 1, actions.get("a", getattr(self, "move", 0))
        over = {name: name == "a" or self.t == 3 for name in self.agents}
        self.agents = [name for name, done in over.items() if not done]
        rewards = {"b": 0.0} | ({"a": 5.0 * self.move} if self.t == 3 else {})
        return dict.fromkeys(over, NOTHING), rewards, over, dict.fromkeys(over, False), {name: {} for name in over}


class Legacy(Bequest):
    """Agent a moves twice, and sees nothing of its first move, which alone is paid for when the game ends."""

    def step(self, actions):
        self.t, self.move = self.t + 1, self.move if self.t else actions["a"]
        over = {name: self.t == (2 if name == "a" else 6) for name in self.agents}
        self.agents = [name for name, done in over.items() if not done]
        rewards = {"b": 0.0} | ({"a": 5.0 * self.move} if self.t == 6 else {})
        return dict.fromkeys(over, NOTHING), rewards, over, dict.fromkeys(over, False), {name: {} for name in over}


class SaysItOnce(Bequest):
    """Both stay among the agents, and are flagged only at the step at which they finish."""

    def step(self, actions):
        self.t += 1
        over = {"a": self.t == 1, "b": self.t == 3}
        return dict.fromkeys(over, NOTHING), dict.fromkeys(over, 0), over, dict.fromkeys(over, False), {}


class Uneven(AECEnv):
    """In turns, a is done after 2 moves worth 3 each, and b after 6 worth 1."""

    possible_agents, metadata = ["a", "b"], {}
    observation_space, action_space = Bequest.observation_space, Bequest.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.left, self.agent_selection = ["a", "b"], {"a": 2, "b": 6}, "a"
        self.terminations, self.truncations, self.rewards, self._cumulative_rewards = (
            dict.fromkeys("ab", 0) for _ in range(4)
        )
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return NOTHING

    def step(self, action):
        if self.terminations[me := self.agent_selection]:
            self._was_dead_step(action)
        else:
            self.left[me] -= 1
            self.rewards = dict.fromkeys(self.agents, 0) | {me: 3 if me == "a" else 1}
            self.terminations[me] = not self.left[me]
        self.agent_selection = next((name for name in self.agents if name != me), me)


@lab.register
class Pretrained(torch.nn.Module):
    """A frozen layer and a trained one, both loaded with 0.25."""

    def __init__(self, options, inputs):
        super().__init__()
        self.frozen, self.tuned = torch.nn.Linear(inputs.size, 4).requires_grad_(False), torch.nn.Linear(4, 4)
        for values in self.parameters():
            values.data.fill_(0.25)

    def forward(self, x):
        return self.tuned(self.frozen(x))
