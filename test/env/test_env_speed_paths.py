import contextlib
import multiprocessing
import re
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch

import lab
from lab.env.array import ArrayAdapter
from lab.env.batch import EnvBatch
from lab.env.inspection import inspect_env
from lab.env.options import EnvOptions
from lab.env.parallel import Helpers, ParallelPool, _send
from lab.env.single import SingleAdapter

CLASSIC = ["CartPole-v0", "CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]


@contextlib.contextmanager
def batch(name, processes=1, **options):
    options = EnvOptions(name=name, **options)
    with contextlib.closing(Helpers(processes - 1, [])) as helpers:
        envs = EnvBatch(options, inspect_env(options).spaces, 2, 2, helpers=helpers if helpers.members else None)
        envs.reset([11, 12, 13, 14])
        with contextlib.closing(envs):
            yield envs


def some_actions(envs, random):
    """Mostly along the velocity, which is what reaches the goals and walls of these envs."""
    actions = envs.spaces.actions
    push = np.where(random.random((2, 2)) < 0.7, np.sign(envs.obs[..., -1]), random.uniform(-1, 1, (2, 2)))
    if actions.continuous:
        return np.repeat(push[..., None], actions.size, -1).astype(np.float32)
    return ((push + 1) / 2 * (actions.size - 1)).round().astype(np.int64)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIC)
def test_array_envs_take_the_same_steps_as_gymnasium(name):
    random = np.random.default_rng(0)
    with batch(name) as ours, batch(name, array_env=False) as theirs:
        assert (ours.pool.setup.kind, theirs.pool.setup.kind) == (ArrayAdapter, SingleAdapter)
        for _ in range(650):
            action = some_actions(theirs, random)
            for mine, reference in zip(ours.step(action), theirs.step(action), strict=True):
                np.testing.assert_allclose(mine, reference, atol=1e-4)
        assert len(ours.ended) >= 8
        np.testing.assert_allclose(*([episode[:4] for episode in side.ended] for side in (ours, theirs)), rtol=1e-6)


@pytest.mark.parametrize(
    "asks", [{"kwargs": {"sutton_barto_reward": True}}, {"wrappers": ["TimeAwareObservation"]}, {"frame_skip": 2}]
)
def test_gymnasium_is_used_when_the_spec_asks_for_what_the_array_env_lacks(asks):
    with batch("CartPole-v1", **asks) as envs:
        assert envs.pool.setup.kind is SingleAdapter


def test_an_array_env_truncates_at_max_t():
    with batch("Pendulum-v1", max_t=3) as envs:
        flags = [envs.step(np.zeros((2, 2, 1), np.float32)).truncated.all() for _ in range(6)]
        assert envs.pool.setup.kind is ArrayAdapter
    assert flags == [False, False, True] * 2


@pytest.mark.parametrize("limit", [3, 7])
def test_an_array_env_that_takes_any_argument_truncates_at_max_episode_steps(monkeypatch, limit):
    monkeypatch.setattr("lab.env.classic.Pendulum.__init__", lambda self, **kwargs: None)
    monkeypatch.setattr(gym.registry["Pendulum-v1"], "max_episode_steps", 5)
    with batch("Pendulum-v1", kwargs={"max_episode_steps": limit}) as envs:
        flags = [envs.step(np.zeros((2, 2, 1), np.float32)).truncated.all() for _ in range(limit)]
        assert envs.pool.setup.kind is ArrayAdapter
    assert flags == [False] * (limit - 1) + [True]


def test_parallel_envs_give_the_same_steps_and_share_saved_state_with_serial_ones():
    random = np.random.default_rng(0)
    with batch("CartPole-v1", array_env=False) as serial, batch("CartPole-v1", 3, array_env=False) as parallel:
        assert type(parallel.pool) is ParallelPool
        helpers = [process for process, _, _ in parallel.pool.helpers]
        for step in range(80):
            if step == 40:
                states = serial.state_dict(), parallel.state_dict()
                parallel.load_state_dict(states[0])
                serial.load_state_dict(states[1])
                assert not (serial.inexact or parallel.inexact)
            action = random.integers(2, size=(2, 2))
            for mine, reference in zip(parallel.step(action), serial.step(action), strict=True):
                np.testing.assert_array_equal(mine, reference)
    assert [process.is_alive() for process in helpers] == [False, False]


def test_a_message_to_a_helper_carries_tensors_of_any_type_and_whatever_else_pickle_takes():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        _send(ours, (torch.tensor([7], dtype=torch.uint32), re.compile("a+"), np.add))
        tensor, pattern, function = theirs.recv()
    assert (tensor.tolist(), tensor.dtype, tensor.is_shared()) == ([7], torch.uint32, False)
    assert pattern.pattern == "a+" and function is np.add


@pytest.mark.parametrize(("code", "status"), [(-11, 11), (0xC0000005, 255)], ids=["SIGSEGV", "on Windows"])
def test_a_helper_that_crashes_takes_its_worker_down_with_a_status_that_the_system_takes(monkeypatch, code, status):
    options, dead = EnvOptions(name="CartPole-v1", array_env=False), Helpers(0, [])
    dead.members.append((Mock(exitcode=code), Mock(**{"recv.side_effect": EOFError}), Mock(value=0)))
    envs = EnvBatch(options, inspect_env(options).spaces, 1, 2, helpers=dead)
    monkeypatch.setattr("os._exit", leave := Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit):
        envs.reset([1, 2])
    leave.assert_called_once_with(status)


class Treacle(gym.Env):
    """Slow enough to be worth stepping in parallel. It reports the process that steps it."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, log):
        self.log = log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        import os
        import time

        time.sleep(0.001)
        with open(self.log, "a") as log:  # noqa: PTH123
            print(os.getpid(), file=log)
        return self.np_random.random(1, np.float32), float(action), self.np_random.random() < 0.5, False, {}


@pytest.mark.slow
def test_spare_cores_step_a_slow_env_and_change_no_result(tmp_path, monkeypatch):
    lab.register(Treacle)
    monkeypatch.setattr("lab.train.resources.usable_cores", lambda: 2)
    rows, processes = [], []
    for cores in (1, 2):
        log = tmp_path / f"{cores}.log"
        env = {"name": "Treacle", "kwargs": {"log": str(log)}, "num_envs": 4, "max_frame": 256}
        meta = {"max_session": 1, "cores": cores, "eval": {"episodes": 0}}
        run = lab.run({"agent": {"algorithm": "A2C"}, "env": env, "meta": meta}, data_dir=tmp_path)
        rows.append(run.train.drop(columns="wall_t"))
        steps = log.read_text("utf-8").split()
        processes.append(sum(steps.count(pid) >= 128 for pid in set(steps)))
    assert processes == [1, 2]
    assert rows[0].equals(rows[1])
