"""Scores the sessions of a group while they train, and a random policy to set them against."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np
import torch

from lab.agent import Agent
from lab.env.base import Fault
from lab.env.batch import EnvBatch, Episode
from lab.ops.streams import Streams
from lab.policy.greedy import Pulse, greedy_episodes
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec

RANDOM_EPISODES = 100
INSPECTION_STEPS = 8
MakeEnvs = Callable[[int, int], EnvBatch]
"""From the envs for each session, and the steps at which to cut an episode that has not ended."""


def evaluate(
    agent: Agent, make_envs: MakeEnvs, seeds: Sequence[int], episodes: int, live: Sequence[bool], pulse: Pulse
) -> tuple[list[list[Episode]], dict[int, Fault]]:
    """Each live session's greedy episodes, on new envs seeded from `seeds`, and the faults of those that failed."""
    options = agent.spec.meta.eval
    played: list[list[Episode]] = [[] for _ in seeds]
    with contextlib.closing(make_envs(min(episodes, options.num_envs), options.max_t)) as envs:
        for episode in greedy_episodes(agent, envs, seeds, episodes, live, pulse):
            played[episode.session].append(episode)
        return played, envs.take_faults()


def mean_columns(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each over the episodes that have it."""
    rows = [episode.columns for episode in episodes]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}


def spare_steps(spec: Spec) -> tuple[int, int]:
    """The steps for trying the env, and for scoring a random policy. Together they are at most a tenth of the run."""
    frames = spec.session_frames * spec.meta.max_session
    inspection = min(INSPECTION_STEPS, frames // 10)
    one_task = spec.meta.random_baseline and not (spec.meta.eval.env or spec.env.curriculum)
    return inspection, min(frames // 10 - inspection, max(2500, frames // 50)) * one_task


def random_return(spec: Spec, spaces: Spaces, max_steps: int, pulse: Pulse) -> float | None:
    """The mean return of uniformly random actions, over 100 episodes or as many as end within `max_steps`."""
    random, layout = Streams([0]), spaces.observations
    with contextlib.closing(EnvBatch(spec.env, spaces, 1, 1)) as envs:
        envs.reset([0])
        outputs = torch.zeros(1, spaces.agents, spaces.actions.size)
        while len(envs.ended) < RANDOM_EPISODES and envs.steps < max_steps and envs.live.all():
            pulse()
            if layout.mask_size:
                outputs = torch.from_numpy(np.where(layout.floats(envs.obs)[..., layout.feature_count :], 0, -np.inf))
            envs.step(spaces.actions.uniform(outputs, random).numpy())
        return float(np.mean([episode.score for episode in envs.ended])) if envs.ended else None
