"""Envs as people write them."""

import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary


class Plain(gym.Env):
    """Episodes of five steps. Each subclass changes one thing."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None, log=None):
        self.observation_space, self.action_space = Box(-9, 9, (1,)), Discrete(3)
        self.render_mode, self.log = render_mode, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.look(), {}

    def step(self, action):
        self.count += 1
        if self.log:
            with Path(self.log).open("a") as file:
                print(os.getpid(), file=file)
        return self.look(), self.pay(action), self.count == 5, False, {}

    def look(self):
        return np.float32([self.count])

    def pay(self, action):
        return 1.0

    def render(self):
        return np.arange(48, dtype=np.uint8).reshape(4, 4, 3)


RESULTS = {
    "reward in an array": lambda o, r, t, u, i: (o, np.array([r]), t, u, i),
    "tensors": lambda o, r, t, u, i: (torch.tensor(o), torch.tensor([r]), torch.tensor(t), torch.tensor(u), i),
    "lists": lambda o, r, t, u, i: [o.tolist(), [1], int(t), 0, None],
    "flags in arrays": lambda o, r, t, u, i: (o[None], np.float32(r), np.array([t]), np.array([u]), i),
    "bare number": lambda o, r, t, u, i: (float(o[0]), True, t, u, i),
    "vector reward": lambda o, r, t, u, i: (o, np.array([r, 2 * r]), t, u, i),
    "no reward": lambda o, r, t, u, i: (o, None, t, u, i),
    "text reward": lambda o, r, t, u, i: (o, "1", t, u, i),
    "four values": lambda o, r, t, u, i: (o, r, t, i),
    "nothing": lambda o, r, t, u, i: None,
    "flags by agent": lambda o, r, t, u, i: (o, r, {"a": t}, u, i),
    "info in a list": lambda o, r, t, u, i: (o, r, t, u, [i]),
    "longer observation": lambda o, r, t, u, i: (np.r_[o, o], r, t, u, i),
    "no last observation": lambda o, r, t, u, i: (None if t else o, r, t, u, i),
    "NaN at the end": lambda o, r, t, u, i: (o * np.nan if t else o, r, t, u, i),
}


class Returning(Plain):
    def __init__(self, result, render_mode=None):
        super().__init__(render_mode)
        self.result = RESULTS[result]

    def step(self, action):
        return self.result(*super().step(action))


class BareReset(Plain):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class Seedless(Plain):
    def reset(self):
        return super().reset()


class OneEpisode(Plain):
    def reset(self, *, seed=None, options=None):
        assert not hasattr(self, "count")
        return super().reset(seed=seed)


class Garbled(Plain):
    def pay(self, action):
        raise ValueError("bad byte \udc80")


class Exits(Plain):
    def __init__(self, hard=False):
        (os._exit if hard else sys.exit)(0)


class Loose(Plain):
    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.observation_space = Dict(a=Box(-9, 9, (1,)), b=Box(-9, 9, (2, 2)))

    def look(self):
        return {"a": 0.5, "b": [1, 2, 3, self.count]}


DRAWS = {"numpy": np.random.random, "python": random.random, "torch": lambda: torch.rand(()).item()}


class Lottery(Plain):
    """Pays from a global generator, which `reseeds` at the first reset if asked."""

    def __init__(self, source="numpy", reseeds=False, pause=0.0, **settings):
        super().__init__(**settings)
        self.draw, self.reseeds, self.pause = DRAWS[source], reseeds, pause

    def reset(self, *, seed=None, options=None):
        if self.reseeds and seed is not None:
            np.random.seed(np.int32(seed))
        return super().reset(seed=seed)

    def pay(self, action):
        time.sleep(self.pause)
        return self.draw()


class Dice:
    def __init__(self, seed):
        self.old, self.plain = np.random.RandomState(seed), random.Random(seed)


class OwnDice(Plain):
    """Its np_random is a RandomState, and it holds two more generators further down."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random, self.dice = np.random.RandomState(seed), Dice(seed + 1)
        self.count = 0
        return self.look(), {}

    def pay(self, action):
        return self.np_random.rand() + self.dice.old.randn() + self.dice.plain.random() + self.action_space.sample()


class Unseeded(Plain):
    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.look(), {}

    def pay(self, action):
        return self.np_random.random()


class StepsSoFar(gym.RewardWrapper):
    """Pays the number of steps that it has ever taken."""

    total = 0

    def reward(self, reward):
        self.total += 1
        return self.total


class SavedSteps(StepsSoFar):
    def state_dict(self):
        return {"total": np.int64(self.total)}

    def load_state_dict(self, state):
        self.total = state["total"]


class HiddenSteps(gym.RewardWrapper):
    """Pays the number of steps that its process has taken in any env."""

    taken, unsaved = itertools.count(), ("taken",)

    def reward(self, reward):
        return next(self.taken)


class Weighed(gym.RewardWrapper):
    def __init__(self, env, weight, pair):
        super().__init__(env)
        assert (weight.dtype, type(pair)) == (np.float32, tuple)
        self.weight = weight

    def reward(self, reward):
        return reward @ self.weight


class Masked(Plain):
    """Raises at a forbidden action. One of its three is allowed."""

    def __init__(self, where, render_mode=None):
        super().__init__(render_mode)
        self.where = where
        if where == "observation":
            self.observation_space = Dict(action_mask=MultiBinary(3), state=self.observation_space)
        if where == "method":
            self.action_masks = lambda: self.allowed().tolist()

    def allowed(self):
        return np.arange(3) == self.count % 3

    def look(self):
        state = super().look()
        return {"action_mask": np.int8(self.allowed()), "state": state} if self.where == "observation" else state

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {} if self.where == "steps only" else self.info()

    def step(self, action):
        if not self.allowed()[action] and (self.count or self.where != "steps only"):
            raise ValueError("a forbidden action")
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_masks": self.allowed()} if self.where in ("info", "steps only") else {}


class OddMask(Plain):
    def __init__(self, mask, box=False):
        super().__init__()
        self.mask, self.action_space = mask, Box(-1, 1, (3,)) if box else self.action_space

    def action_masks(self):
        return self.mask


class Painter(Plain):
    """Draws in floats, and only with a video driver that can. Its metadata has the old Gym's names."""

    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 10}

    def __init__(self, blank=False, render_mode=None):
        super().__init__(render_mode)
        self.blank = blank or os.environ.get("SDL_VIDEODRIVER") == "dummy"

    def render(self):
        return np.eye(4)[..., None].repeat(3, 2) * (0.0 if self.blank else 0.2)


class Busy(Plain):
    """Leaves a thread running, and steps slowly enough to get helpers, each of which starts a process."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        threading.Thread(target=time.sleep, args=(3600,), daemon=False).start()
        (child := multiprocessing.Process(target=time.sleep, args=(0,))).start()
        child.join()

    def pay(self, action):
        time.sleep(0.001)
        return 1.0


class Stuck(Plain):
    """Hangs from the given step of an episode without end, for as long as the file is there."""

    def __init__(self, file, at):
        super().__init__()
        self.file, self.at = Path(file), at

    def step(self, action):
        self.count += 1
        while self.count == self.at and self.file.exists():
            self.file.write_text("stuck")
            time.sleep(0.05)
        return np.float32([0]), 1.0, False, False, {}
