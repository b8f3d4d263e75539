"""Plays a saved policy's episodes, on the env that it knows or on a changed one."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from lab.agent import Agent
from lab.core.errors import RunError, SpecError, describe_with_place
from lab.env import boundary
from lab.env.batch import EnvBatch
from lab.env.generators import GLOBAL_GENERATORS, OwnGlobals, Reseeded, reseed
from lab.env.make import form_of
from lab.env.options import EnvOptions
from lab.env.rules import Driven
from lab.ops.streams import Purpose, env_seed
from lab.policy.saved import SavedPolicy
from lab.policy.scoring import Totals, add_to, greedy_episodes, means, most_steps
from lab.spaces.actions import Actions
from lab.spaces.observations import Observations
from lab.spaces.spaces import Spaces
from lab.spec.load import spec_from_dict

CHANGEABLE = (
    *("env.name", "env.kwargs", "env.wrappers", "env.max_t", "env.frame_skip", "env.curriculum", "env.log_info"),
    *("meta.seed", "meta.eval.max_t", "meta.imports"),
)
"""The keys that change how episodes go, and leave the policy as it is."""
Env = gym.Env[Any, Any]


@dataclass
class PlayedEpisode:
    number: int
    seed: int
    score: float = 0.0
    length: int = 0
    cut: bool = False
    """Whether it was ended here, and not by the env."""
    info: dict[str, float] = field(default_factory=dict)


class Moment(NamedTuple):
    """A new state of an env, and the step that led there. The first of an episode has no action."""

    env: Env
    observation: Any
    info: dict[str, Any]
    action: Any = None
    reward: float = 0.0
    terminated: bool = False


Watch = Callable[[Moment], None]


def with_overrides(saved: SavedPolicy, overrides: Mapping[str, Any]) -> SavedPolicy:
    """They apply to the env that it was evaluated on."""
    spec = copy.deepcopy(saved.spec)
    if (changes := spec["meta"]["eval"].pop("env", {})) or spec["env"].get("curriculum"):
        spec["env"] = EnvOptions.model_validate(spec["env"]).for_evaluation(changes)
        saved = replace(saved, spec=spec)
    if not overrides:
        return saved
    for path in overrides:
        if not any(path == key or path.startswith((f"{key}.", f"{key}[")) for key in CHANGEABLE):
            raise SpecError(f"--set {path}: cannot apply to a saved policy; only {', '.join(CHANGEABLE)} can.")
    with saved.code:
        changed = spec_from_dict(saved.acting_spec(), overrides, source="--set").to_dict()
    changed["meta"]["imports"] = list(dict.fromkeys([*saved.spec["meta"]["imports"], *changed["meta"]["imports"]]))
    return replace(saved, spec=changed)


def open_env(saved: SavedPolicy, render_mode: str | None = None) -> Env:
    """Raises SpecError unless the env can be made, and the policy fits it."""
    options = saved.spec["env"]
    try:
        with OwnGlobals(GLOBAL_GENERATORS, 0):
            env = saved.make_env(render_mode)
    except SpecError:
        raise
    except (Exception, SystemExit) as error:
        kind = RunError if isinstance(error, SystemExit) else SpecError
        raise kind(f"{saved.source}: env: {options['name']} could not be made: {describe_with_place(error)}") from error
    agents = len(env.get_wrapper_attr("names")) if form_of(env) == "team" else 1
    spaces = Spaces(Observations.of(env.observation_space), Actions.of(env.action_space))
    if not saved.spaces.of_same_env(spaces) or agents != saved.spaces.agents:
        env.close()
        raise SpecError(
            f"{saved.source}: env: the observations or actions of this {options['name']} are not those that the policy "
            "was trained on. Use an env with the same spaces."
        )
    return env


def play(
    saved: SavedPolicy,
    count: int,
    watch: Watch | None = None,
    make: Callable[[SavedPolicy], Env] = open_env,
    first_seed: int | None = None,
) -> Iterator[PlayedEpisode]:
    """Greedy episodes, each from a seed of its own that training never used, in the order that they end.

    Several are played at a time, unless they are watched. `first_seed` replays an episode that has been seen.
    """
    width = 1 if watch or saved.spaces.one_in_a_process else min(count, saved.spec["meta"]["eval"]["num_envs"])
    with contextlib.ExitStack() as stack:
        yield from _play_in(saved, [stack.enter_context(make(saved)) for _ in range(width)], count, watch, first_seed)


def _play_in(
    saved: SavedPolicy, envs: list[Env], count: int, watch: Watch | None, first_seed: int | None
) -> Iterator[PlayedEpisode]:
    agent = saved.build_agent(maskable=False)
    seed = agent.spec.session_seed(saved.session)  # sessions that shared their episodes would seem to agree
    if not all(values.isfinite().all() for net in saved.weights["nets"][0] for values in net.values()):
        raise RunError(f"{saved.source}: its weights are not finite, so training had diverged. Try another policy.")
    seeds = [env_seed(seed, Purpose.EVALUATION_ENV, number) for number in range(count)]
    seeds[0] = seeds[0] if first_seed is None else first_seed
    rounds = [_Rounds(env, seeds, range(row, count, len(envs)), watch) for row, env in enumerate(envs)]
    makers = iter(rounds)
    batch = _batch(saved, agent, len(envs), lambda: next(makers))

    def require_no_fault() -> None:
        for fault in batch.take_faults().values():
            env = rounds[fault.env]
            episode = env.finished if fault.field != "reset" and not env.playing.length else env.playing
            raise RunError(
                f"{saved.spec['env']['name']}, episode {episode.number}, step {episode.length}: {fault.message}"
            )

    with torch.no_grad():
        for ended in greedy_episodes(agent, batch, [seed], count, [True], require_no_fault):
            require_no_fault()
            yield replace(rounds[ended.env].finished, score=ended.score, info=ended.info)
    require_no_fault()


def driven(saved: SavedPolicy, rule: str | None) -> Env:
    """Its env, in which any `rule` acts in its place."""
    with saved.code:
        return Driven(open_env(saved), rule, saved.spaces) if rule else open_env(saved)


def mean_scores(saved: SavedPolicy, seed: int, episodes: int, rule: str | None = None) -> dict[str, float]:
    """On the very episodes that an evaluation plays from this seed. A `rule` acts in the policy's place."""

    def make() -> Env:
        env = driven(saved, rule)
        return env if form_of(env) in ("team", "turn_based") else Reseeded(env, GLOBAL_GENERATORS)

    def require_no_fault() -> None:
        for fault in batch.take_faults().values():
            raise RunError(f"{rule or saved.source}, on {saved.spec['env']['name']}: {fault.message}")

    agent, totals = saved.build_agent(maskable=False), Totals()
    width = 1 if saved.spaces.one_in_a_process else min(episodes, agent.spec.meta.eval.num_envs)
    with contextlib.closing(batch := _batch(saved, agent, width, make)), torch.no_grad():
        for episode in greedy_episodes(agent, batch, [seed], episodes, [True], require_no_fault):
            add_to(totals, episode.columns)
        require_no_fault()
    return means(totals)


def _batch(saved: SavedPolicy, agent: Agent, width: int, make: Callable[[], Env]) -> EnvBatch:
    """Its envs have their statistics already, and nothing is learned from them."""
    spaces = replace(saved.spaces, global_generators=GLOBAL_GENERATORS, observation_wrappers=(), goal_columns=())
    return EnvBatch(agent.spec.env, spaces, 1, width, cut_at=most_steps(agent.spec, saved.endless), make=make)


class _Rounds(gym.Wrapper[Any, Any, Any, Any]):
    """Plays the episodes with these numbers, each from its own seed."""

    def __init__(self, env: Env, seeds: Sequence[int], numbers: range, watch: Watch | None) -> None:
        super().__init__(env)
        self.waiting = (PlayedEpisode(number, seeds[number]) for number in numbers)
        self.watch, self.playing = watch, PlayedEpisode(numbers[0], 0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.finished = self.playing
        if episode := next(self.waiting, None):  # else nobody will act on it, and the first state will do again
            self.playing = episode
            reseed(GLOBAL_GENERATORS, episode.seed)
            self.first = self.env.reset(seed=episode.seed)
            if self.watch:
                self.watch(Moment(self.env, *self.first))
        return self.first

    def step(self, action: Any) -> Any:
        self.playing.length += 1
        taken = self.watch and copy.deepcopy(action)  # the env may change it
        observation, reward, terminated, truncated, info = boundary.step(self.env, action)
        self.playing.cut = not (terminated or truncated)
        if self.watch:
            self.watch(Moment(self.env, observation, info, taken, reward, terminated))
        return observation, reward, terminated, truncated, info
