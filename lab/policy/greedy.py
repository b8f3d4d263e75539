"""Whole episodes without learning: the one loop behind evaluation, `eval`, `enjoy` and videos."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lab.agent import Agent
from lab.algorithm.base import Algorithm
from lab.env.batch import EnvBatch, Episode
from lab.ops.streams import Purpose, Streams, derive_seed, env_seed

Pulse = Callable[[], None]
"""Called before each vector step. It may raise, to abandon the episodes."""


def greedy_episodes(
    agent: Agent, envs: EnvBatch, seeds: Sequence[int], episodes: int, live: Sequence[bool], pulse: Pulse
) -> Iterator[Episode]:
    """Each env plays a share fixed beforehand. Taking the first episodes to end would favour short ones."""
    algorithm, width = agent.algorithm, envs.width
    remaining = np.outer(live, [len(range(env, episodes, width)) for env in range(width)])
    actor = agent.new_actor(envs.shape[1])
    random = Streams([derive_seed(seed, Purpose.EVALUATION_POLICY) for seed in seeds], agent.device)
    with _sparing_training(algorithm, envs.shape[1]):
        envs.live[:] = remaining > 0
        envs.reset([env_seed(seed, Purpose.EVALUATION_ENV, env) for seed in seeds for env in range(width)])
        while envs.live.any():
            pulse()
            outputs = actor.outputs(envs.obs, envs.first)
            algorithm.begin_episodes(envs.first)
            action = algorithm.greedy(outputs) if algorithm.has_greedy else algorithm.act(outputs, random)
            envs.step(action.numpy(force=True))
            for episode in envs.ended:
                remaining[episode.session, episode.env] -= 1
                envs.live[episode.session, episode.env] &= remaining[episode.session, episode.env] > 0
                yield episode
            envs.ended.clear()


@contextlib.contextmanager
def _sparing_training(algorithm: Algorithm, width: int) -> Iterator[None]:
    """Training is in the middle of its own episodes, and of the random numbers that its net draws."""
    kept, calls = algorithm.episode_state, algorithm.actor.stack.calls.clone()
    algorithm.episode_state = kept.new_zeros(len(kept), width, kept.shape[-1])
    try:
        yield
    finally:
        algorithm.episode_state = kept
        algorithm.actor.stack.calls.copy_(calls)
