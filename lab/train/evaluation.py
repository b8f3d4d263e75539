"""Scores the sessions of a group while they train, and a random policy to set them against."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lab.agent import Agent
from lab.core.state import State
from lab.env.batch import EnvBatch
from lab.env.pool import Fault
from lab.ops.streams import Streams
from lab.policy.scoring import LONGEST, Pulse, Totals, add_to, greedy_episodes, means, most_steps
from lab.results.settings import ENDLESS
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.train.session_record import Session

_RANDOM_EPISODES = 100
_INSPECTION_STEPS = 8
USUAL_EPISODES, GOAL_EPISODES = 10, 100
"""For a verdict where the spec has no evaluations; and to confirm `meta.stop_at_return`."""
_UNFINISHED_SHARE = 0.25
CUT = (
    f"{{env}}: an evaluation episode did not end in {LONGEST:,} steps, so its episodes are cut at {ENDLESS:,}. "
    "Set env.max_t to the length that you mean, or meta.eval.max_t to cut only evaluations."
)
_MakeEnvs = Callable[[int, int], EnvBatch]
"""From the envs for each session, and the steps at which to cut an episode that has not ended."""


class _Scores(NamedTuple):
    """By row."""

    means: dict[int, dict[str, float]]
    faults: dict[int, Fault]


def evaluate(
    agent: Agent,
    make_envs: _MakeEnvs,
    sessions: dict[int, Session],
    seeds: Sequence[int],
    statistics: Sequence[State],
    episodes: int,
    pulse: Pulse,
) -> _Scores:
    """Plays the `sessions`, which are by row, on new envs. One whose episode turns out endless plays again."""
    spec, scores = agent.spec, _Scores({}, {})
    width = (agent.spaces.tensors and agent.spaces.fixed_width) or min(episodes, spec.meta.eval.num_envs)
    for endless in (False, True):
        totals: dict[int, Totals] = {row: {} for row, session in sessions.items() if session.endless == endless}
        if not totals:
            continue
        live, cut_at = [row in totals for row in range(len(seeds))], most_steps(spec, endless)
        with contextlib.closing(make_envs(width, cut_at)) as envs:
            for episode in greedy_episodes(agent, envs, seeds, episodes, live, pulse, statistics):
                add_to(totals[episode.session], episode.columns)
                if episode.length == cut_at == LONGEST and not spec.meta.eval.max_t:
                    sessions[episode.session].endless, envs.live[episode.session] = True, False
            scores.faults.update(envs.take_faults())
        scores.means.update({row: means(own) for row, own in totals.items()})
    return _Scores({row: own for row, own in scores.means.items() if row not in scores.faults}, scores.faults)


def training_misleads(spec: Spec, spaces: Spaces, ages: np.ndarray, episodes: int, frame: int) -> bool:
    """Whether a session's returns cannot stand for a score: of another task, picked, or of the short episodes.

    `ages` are the lengths of its episodes that have not ended.
    """
    if spaces.adapts or spec.meta.stop_at_return is not None:
        return True
    return bool(episodes and ages.sum() > _UNFINISHED_SHARE * frame and ages.max() > (frame - ages.sum()) / episodes)


def spare_steps(spec: Spec) -> tuple[int, int]:
    """The steps for trying the env, and for scoring a random policy. Together they are at most a tenth of the run."""
    frames = spec.session_frames * spec.meta.max_session
    inspection = min(_INSPECTION_STEPS, frames // 10)
    one_task = spec.meta.random_baseline and not (spec.meta.eval.env or spec.env.curriculum)
    return inspection, min(frames // 10 - inspection, max(2500, frames // 50)) * one_task


def random_return(spec: Spec, spaces: Spaces, max_steps: int, pulse: Pulse) -> float | None:
    """The mean return of uniformly random actions, over 100 episodes or as many as end within `max_steps`."""
    random, layout = Streams([0]), spaces.observations
    with contextlib.closing(EnvBatch(spec.env, spaces, 1, 1)) as envs:
        envs.reset([0])
        outputs = torch.zeros(1, spaces.agents, spaces.actions.size)
        while len(envs.ended) < _RANDOM_EPISODES and envs.steps < max_steps and envs.live.all():
            pulse()
            if layout.mask_size:
                outputs = torch.from_numpy(np.where(layout.floats(envs.obs)[..., layout.feature_count :], 0, -np.inf))
            envs.step(spaces.actions.uniform(outputs, random).numpy())
        return float(np.mean([episode.score for episode in envs.ended])) if envs.ended else None
