"""Plays a saved policy's episodes, on the env that it knows or on a changed one."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from lab.agent.policy import Policy
from lab.agent.saved import SavedPolicy
from lab.errors import RunError, SpecError, describe
from lab.ops.streams import Purpose, derive_seed
from lab.spaces.actions import Actions
from lab.spaces.observations import Observations
from lab.spec.load import spec_from_dict

CHANGEABLE = (
    *("env.name", "env.kwargs", "env.wrappers", "env.max_t", "env.frame_skip"),
    *("meta.seed", "meta.eval.max_t", "meta.imports"),
)
"""The keys that change how episodes go, and leave the policy as it is."""
Env = gym.Env[Any, Any]


@dataclass
class Episode:
    number: int
    seed: int
    score: float = 0.0
    length: int = 0
    cut: bool = False
    """Whether it reached `meta.eval.max_t` without the env ending it."""


def with_overrides(saved: SavedPolicy, overrides: Mapping[str, Any]) -> SavedPolicy:
    if not overrides:
        return saved
    for path in overrides:
        if not any(path == key or path.startswith((f"{key}.", f"{key}[")) for key in CHANGEABLE):
            raise SpecError(f"--set {path}: cannot apply to a saved policy; only {', '.join(CHANGEABLE)} can.")
    changed = spec_from_dict(saved.acting_spec(), overrides, source="--set").to_dict()
    changed["meta"]["imports"] = list(dict.fromkeys([*saved.spec["meta"]["imports"], *changed["meta"]["imports"]]))
    return replace(saved, spec=changed)


def open_env(saved: SavedPolicy, render_mode: str | None = None) -> Env:
    """Raises SpecError unless the env can be made, and the policy fits it."""
    options = saved.spec["env"]
    try:
        env = saved.make_env(render_mode)
    except SpecError:
        raise
    except Exception as error:
        raise SpecError(f"{saved.source}: env: {options['name']} could not be made: {describe(error)}") from error
    layout = Observations.of(env.observation_space, 0, options["image_downsize"], options["grayscale"])
    if layout.leaves != saved.spaces.observations.leaves or Actions.of(env.action_space) != saved.spaces.actions:
        env.close()
        raise SpecError(
            f"{saved.source}: env: the observations or actions of this {options['name']} are not those that the policy "
            "was trained on. Use an env with the same spaces."
        )
    return env


def score(saved: SavedPolicy, count: int) -> Iterator[Episode]:
    """`count` episodes, several at a time, in the order that they end."""
    with contextlib.ExitStack() as stack:
        width = min(count, saved.spec["meta"]["eval"]["num_envs"])
        yield from play(saved, [stack.enter_context(open_env(saved)) for _ in range(width)], count)


def play(
    saved: SavedPolicy, envs: Sequence[Env], count: int, watch: Callable[[], None] = lambda: None
) -> Iterator[Episode]:
    """Greedy episodes, each from a seed of its own that training never used. `watch` is called at every new state."""
    policy, meta, space = Policy(saved), saved.spec["meta"], envs[0].observation_space
    waiting = (Episode(number, derive_seed(meta["seed"], Purpose.EVALUATION_ENV, number)) for number in range(count))
    playing: dict[int, Episode] = {}
    observations: list[Any] = [None] * len(envs)
    masks = np.ones((len(envs), saved.spaces.actions.size), np.bool_)
    batch: Any = create_empty_array(space, len(envs))

    def arrive(row: int, observation: Any, info: dict[str, Any]) -> None:
        observations[row] = observation
        if saved.masked:
            mask = info.get("action_mask", 1)
            masks[row] = np.concatenate(mask, axis=None) if isinstance(mask, tuple) else np.ravel(mask)
        watch()

    def begin(row: int) -> None:
        if episode := next(waiting, None):
            playing[row] = episode
            policy.reset([row])
            with _blaming_env(saved, episode):
                observation, info = envs[row].reset(seed=episode.seed)
            arrive(row, observation, info)

    for row in range(len(envs)):
        begin(row)
    while playing:
        actions = policy.act(concatenate(space, observations, batch), action_mask=masks if saved.masked else None)
        for row, episode in list(playing.items()):
            action = int(actions[row]) if saved.spaces.actions.kind == "Discrete" else actions[row, ...]
            with _blaming_env(saved, episode):
                observation, reward, terminated, truncated, info = envs[row].step(action)
                episode.score += float(reward)
            episode.length += 1
            episode.cut = not (terminated or truncated) and episode.length >= meta["eval"]["max_t"]
            arrive(row, observation, info)
            if terminated or truncated or episode.cut:
                yield playing.pop(row)
                begin(row)


@contextlib.contextmanager
def _blaming_env(saved: SavedPolicy, episode: Episode) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = f"{saved.spec['env']['name']}, episode {episode.number}, step {episode.length}"
        raise RunError(f"{where}: the env raised {describe(error)}") from error
