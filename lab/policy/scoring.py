"""How well a policy does: the one measure behind scores, goals, rungs, populations, the best policy and `eval`.

Its greedy episodes are played on the final task, in shares that are fixed beforehand. Each use gives seeds of its own,
so that the episodes which chose something are never those that report it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from lab.agent import Agent
from lab.algorithm.base import Algorithm
from lab.core.state import State
from lab.env.batch import EnvBatch, Episode
from lab.env.info import UNASKED
from lab.ops.streams import Purpose, Streams, derive_seed, env_seed
from lab.results.settings import ENDLESS
from lab.spec.spec import Spec

LONGEST = 150_000
"""An episode that no limit ends gets this many steps. Once one has needed more, they get `ENDLESS`."""
Pulse = Callable[[], None]
"""Called before each vector step. It may raise, to abandon the episodes."""
Totals = dict[str, list[float]]
"""For each column, its sum over some episodes, and how many of them had it."""


def most_steps(spec: Spec, endless: bool) -> int:
    """Where an episode is cut."""
    if spec.meta.eval.max_t:
        return spec.meta.eval.max_t
    return limit + 1 if (limit := spec.eval_env.time_limit) else ENDLESS if endless else LONGEST


def greedy_episodes(
    agent: Agent,
    envs: EnvBatch,
    seeds: Sequence[int],
    episodes: int,
    live: Sequence[bool],
    pulse: Pulse,
    statistics: Sequence[State] = (),
) -> Iterator[Episode]:
    """Each env plays a share fixed beforehand. Taking the first episodes to end would favour short ones."""
    algorithm, width = agent.algorithm, envs.width
    remaining = np.outer(live, [len(range(env, episodes, width)) for env in range(width)])
    actor = agent.new_actor(envs.shape[1])
    random = Streams([derive_seed(seed, Purpose.EVALUATION_POLICY) for seed in seeds], agent.device)
    with _sparing_training(algorithm, envs.shape[1]):
        envs.live[:] = remaining > 0
        envs.reset([env_seed(seed, Purpose.EVALUATION_ENV, env) for seed in seeds for env in range(width)], statistics)
        while envs.live.any():
            pulse()
            if algorithm.has_greedy:
                envs.step(agent.greedy(envs.obs, envs.first))
            else:
                algorithm.begin_episodes(envs.first)
                envs.step(algorithm.act(actor.outputs(envs.obs, envs.first), random).numpy(force=True))
            for episode in envs.ended:
                remaining[episode.session, episode.env] -= 1
                envs.live[episode.session, episode.env] &= remaining[episode.session, episode.env] > 0
                yield episode
            envs.ended.clear()


def by_column(episodes: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    """The values of the episodes that have each column. If any says whether it succeeded, the silent ones did not."""
    rows = list(episodes)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, 0.0) for row in rows if name in row or _is_success(name)] for name in names}


def add_to(totals: Totals, episode: Mapping[str, float]) -> None:
    for name, value in episode.items():
        own = totals.get(name) or totals.setdefault(name, [0, 0])
        own[0] += value
        own[1] += 1


def means(totals: Totals) -> dict[str, float]:
    """Of what `by_column` would give, without keeping the episodes."""
    return {name: x / (totals["return"][1] if _is_success(name) else n) for name, (x, n) in totals.items()}


def _is_success(column: str) -> bool:
    return column.removeprefix("info.") in UNASKED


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
