"""A cost with a limit that is not finite fails its session. Taken as absent, it would seem to keep the limit."""

import math

import gymnasium as gym
import numpy as np
import pretend_gpu
import pytest
import torch
from group_kit import hasty, raw_spec
from pretend_gpu import with_pretend_gpu

import lab
from lab.env.batch import EnvBatch
from lab.env.info import costs_in
from lab.env.inspection import inspect_env
from lab.env.options import EnvOptions
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

BAD_STEP = 11


class Toll(gym.Env):
    """A step costs 1, but action 1 costs `bad` at one step of the episode."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, bad):
        self.bad = float(bad)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        cost = self.bad if action and self.steps == BAD_STEP else 1.0
        return np.float32([self.steps]), 0.0, self.steps == 20, False, {"cost": cost}


class TollArray(lab.ArrayEnv):
    def __init__(self, bad):
        self.bad = float(bad)

    def start(self, random):
        return np.zeros(1)

    def advance(self, state, action, randoms):
        state += 1
        steps = state[:, 0]
        return 0 * steps, steps == 20, steps < 0, {"cost": np.where((action == 1) & (steps == BAD_STEP), self.bad, 1.0)}


class TollTensors:
    device, single_observation_space, single_action_space = "cpu", Toll.observation_space, Toll.action_space

    def __init__(self, bad, num_envs):
        self.bad, self.num_envs, self.steps = float(bad), num_envs, torch.zeros(num_envs)

    def get_observations(self):
        return self.steps[:, None]

    def step(self, action):
        self.steps = (self.steps + 1) % 20
        cost = torch.where((action == 1) & (self.steps == BAD_STEP), self.bad, 1.0)
        return self.get_observations(), 0 * self.steps, self.steps == 0, {"cost": cost}


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


KINDS = {
    "plain": {"name": "Toll", "array_env": False},
    "in a step that a wrapper hides": {"name": "Toll", "wrappers": ["Twice"]},
    "array": {"name": "Toll"},
    "tensors": {"name": f"{__name__}:TollTensors"},
}


@pytest.fixture(autouse=True)
def registered():
    for name, cls in (("Toll", Toll), ("Toll", TollArray), ("Twice", Twice)):
        lab.register(name)(cls)


def played(kind, bad, keys, **how):
    """Two sessions of two envs, of which only the last takes action 1."""
    options = EnvOptions(**KINDS[kind], **keys, kwargs={"bad": bad})
    envs = EnvBatch(options, inspect_env(options).spaces, 2, 2, **how)
    envs.reset([1, 2, 3, 4])
    for _ in range(20):
        envs.step(np.array([[0, 0], [0, 1]]))
    return envs


@pytest.mark.parametrize("bad", ["nan", "inf"])
@pytest.mark.parametrize("how", [{}, {"compiled": True}, {"cut_at": 100}], ids=["eager", "compiled", "evaluation"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_stops_its_own_session_in_every_kind_of_env(kind, how, bad):
    envs = played(kind, bad, {"constraints": {"cost": 5}}, **how)
    [(session, fault)] = envs.take_faults().items()
    assert (session, fault.env, fault.field) == (1, 1, "info") and "finite" in fault.message
    assert {episode.info["info.cost"] for episode in envs.ended if episode.session == 0} == {20}
    assert not envs.fallbacks()


@pytest.mark.slow
@with_pretend_gpu
def test_it_is_found_on_a_gpu():
    for kind in ("array", "tensors"):
        envs = played(kind, "nan", {"constraints": {"cost": 5}}, compiled=True, device=pretend_gpu.card.device)
        assert {session: fault.field for session, fault in envs.take_faults().items()} == {1: "info"}
        assert not envs.fallbacks()


@pytest.mark.parametrize("kind", KINDS)
def test_without_a_limit_a_nan_counts_as_absent(kind):
    envs = played(kind, "nan", {"log_info": {"cost": "sum"}})
    assert not envs.has_faults and [episode.info["info.cost"] for episode in envs.ended[:4]] == [20, 20, 20, 19]


def test_it_is_found_within_a_loop():
    env = {"name": "Toll", "kwargs": {"bad": "nan"}, "constraints": {"cost": 5}, "num_envs": 16}
    spec = resolve(raw_spec(hasty("DQN") | {"training_start_step": 10_000}, env))
    (group := SessionGroup(spec, spaces_of(spec), [0], compiled=True)).start()
    group.due = 1000
    while not group.finished and group.frame < 1000:
        group.step(1000)
    assert group.rounds.loops and group.sessions[0].frame == 16 * BAD_STEP and "info" in group.sessions[0].failure


def test_recorded_costs_keep_it_so_that_the_demonstrations_are_refused():
    np.testing.assert_equal(costs_in({"a": math.nan, "b": math.inf}, ["a", "b", "c"]), [math.nan, math.inf, 0])
