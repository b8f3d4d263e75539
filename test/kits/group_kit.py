"""Builds and steps groups of sessions in this process."""

import atexit
import math
from contextlib import ExitStack

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from lab.core import registry
from lab.spec.resolve import resolve
from lab.testing.demos import with_demos
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

torch.set_num_threads(1)

DISCRETE = ["Reinforce", "SARSA", "A2C", "PPO", "SIL", "PPOSIL", "ACER", "DQN", "DDQN", "VanillaDQN", "SAC", "CrossQ"]
DISCRETE += ["QRDQN", "Rainbow", "PQN", "Stride", "BC"]
LEARNERS = [*DISCRETE, "DDPG", "TD3", "TQC", "TD3BC"]
UNTIL_EXIT = ExitStack()
atexit.register(UNTIL_EXIT.close)
BOX = Box(-1, 1, (2,))
RAW = {"normalize_obs": False, "normalize_reward": False}
"""For a test that works out by hand what a net or a memory gets."""


def sampler(observations=None, actions=None, **env):
    return {"name": "known_envs:Sampler", "kwargs": {"observations": observations, "actions": actions}, **env}


def counter(num_envs=1, **kwargs):
    return {"name": "known_envs:Counter", "kwargs": kwargs, "num_envs": num_envs}


def named(block, key="name"):
    return {key: block} if isinstance(block, str) else dict(block)


def raw_spec(algorithm, env="CartPole-v1", meta=None, **agent):
    return shown({"agent": {"algorithm": named(algorithm), **agent}, "env": named(env), "meta": meta or {}})


def shown(raw):
    """Gives an offline algorithm random play of its env."""
    if raw["agent"]["algorithm"]["name"] in ("BC", "TD3BC") and "demos" not in raw["agent"]:
        raw["agent"]["demos"] = UNTIL_EXIT.enter_context(with_demos(resolve(raw))).demos
    return raw


def hasty(algorithm):
    """An algorithm block that learns within a few steps."""
    block = named(algorithm)
    cls = registry.find("algorithm", block["name"])[1]
    short = {"training_start_step": 8, "training_frequency": 4, "training_iter": 1, "replay_ratio": 1}
    short |= {"time_horizon": 8, "minibatch_size": 8, "training_epoch": 2, "quantiles": 4, "atoms": 11}
    return {key: value for key, value in short.items() if key in cls.Options.model_fields} | block


def usual_actions(algorithm):
    return Discrete(3) if algorithm in DISCRETE else BOX


def start(algorithm, env="CartPole-v1", sessions=2, meta=None, **agent):
    spec = resolve(raw_spec(algorithm, env, meta, **agent))
    group = SessionGroup(spec, spaces_of(spec), range(sessions) if isinstance(sessions, int) else sessions)
    group.start()
    return group


@torch.no_grad()
def advance(group, steps):
    until, group.due = group.frame + steps * group.spec.step_frames, math.inf
    while group.frame < until:
        group.step(until)
    group.due = 0
    failures = [session.failure for session in group.sessions if session.failure]
    assert not failures, failures
    return group


@torch.no_grad()
def finish(group):
    """Trains to the end as a worker does, and returns the events."""
    events = []
    while not group.finished:
        if group.step(math.inf) and not group.finished:
            events += group.report()
    return [*events, *group.report("done")]


def reports(events, kind, session=0):
    return [event for event in events if getattr(event, "kind", None) == kind and event.session == session]


def weights(group):
    """[S, P], a copy."""
    return torch.cat([net.stack.params.view(len(group.sessions), -1) for net in group.agent.nets.built], 1)


def gym_envs(group):
    return [copy.env.unwrapped for copy in group.envs.pool.adapters]


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = (np.asarray(x.detach() if torch.is_tensor(x) else x, float) for x in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)
