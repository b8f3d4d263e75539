"""PettingZoo's parallel envs. Each agent that may ever play has a seat, and one policy acts for all."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lab.core.errors import SpecError
from lab.core.state import Stateful
from lab.env import boundary
from lab.env.base import Step
from lab.env.boundary import EnvFault
from lab.env.copy import Copy
from lab.env.gym_copies import GymCopies
from lab.env.layers import owner_of
from lab.memory.base import Transition
from lab.spaces.actions import Actions
from lab.spaces.masks import KEYS, allowed_action, mask_in
from lab.spaces.spaces import Columns


class Game(gym.Env[Any, Any]):
    """A PettingZoo env with the spaces of one agent. Each episode is seeded, so that it can be replayed."""

    def __init__(self, game: Any, masked: bool) -> None:
        if not hasattr(game, "possible_agents"):
            game.reset(seed=0)
        self.adapted, self.names, self.masked = (
            game,
            list(getattr(game, "possible_agents", None) or game.agents),
            masked,
        )
        self.observation_space, self.action_space = (
            game.observation_space(self.names[0]),
            game.action_space(self.names[0]),
        )
        self.metadata, self.render_mode = dict(getattr(game, "metadata", {})), getattr(game, "render_mode", None)
        for name in self.names:
            for kind in ("observation_space", "action_space"):
                if (own := getattr(game, kind)(name)) != getattr(self, kind):
                    raise SpecError(
                        f"env.name: the agents share one policy, but the {kind} of {name!r} is {own}, and that of "
                        f"{self.names[0]!r} is {getattr(self, kind)}. Add a wrapper that pads them to env.wrappers."
                    )
        self.actions = Actions.of(self.action_space)
        owners = ((owner_of(game, key), key) for key in KEYS[::-1] if masked)
        self.masks = next(((own, key) for own, key in owners if callable(getattr(own, key, None))), None)

    def begin(self, seed: int | None) -> Any:
        super().reset(seed=seed)
        return self.adapted.reset(seed=int(self.np_random.integers(2**31)))

    def with_mask(self, name: Any, info: dict[str, Any]) -> dict[str, Any]:
        """Adds what `action_masks` gives: that takes the agent, or gives all agents' masks, or the mover's."""
        if not self.masks or mask_in(info) is not None:
            return info
        method = getattr(*self.masks)
        mask = method(name) if inspect.signature(method).parameters else method()
        if isinstance(mask, Mapping) and mask.keys() & set(self.names):
            mask = mask.get(name)
        elif isinstance(mask, np.ndarray | list) and len(mask) and np.shape(mask[0]) == (self.actions.size,):
            mask = mask[(self.names if len(mask) == len(self.names) else self.adapted.agents).index(name)]
        return info | {KEYS[0]: mask}

    def random_action(self, observation: Any, info: dict[str, Any]) -> Any:
        mask = mask_in(observation if isinstance(observation, dict) and observation.keys() & set(KEYS) else info)
        if mask is None or not (self.masked or self.actions.kind == "Discrete"):
            self.action_space.seed(int(self.np_random.integers(2**31)))
            return self.action_space.sample()
        return allowed_action(self.actions, mask, self.np_random)

    def render(self) -> Any:
        return self.adapted.render()

    def close(self) -> None:
        self.adapted.close()


class Seats(NamedTuple):
    """What a step did to each seat."""

    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    acted: np.ndarray
    staying: np.ndarray
    playing: np.ndarray
    """Whether it acts at the next step."""


class Team(Game):
    """Observations and actions are lists, by seat. An empty seat shows the last that it saw, and its action is ignored.

    The reward, and each number in `info`, is the mean over the seats.
    """

    lab_form = "team"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.begin(seed)
        first = self.adapted.agents[0]
        self.seen = dict.fromkeys(self.names, (observations[first], infos.get(first, {})))
        self.done: set[Any] = set()  # some envs keep these among their agents
        self.doubtful: set[Any] | None = set()  # those whose flags fell again, until one is seen to play on
        return self._see(observations, infos)

    def step(self, action: Sequence[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acted, present = self.playing, set(self.adapted.agents)
        actions = {name: own for name, own in zip(self.names, action, strict=True) if name in present}
        observations, rewards, terminations, truncations, infos = self.adapted.step(actions)
        reward = np.array([boundary.as_reward(rewards.get(name, 0.0)) for name in self.names])
        over, cut = ({name for name in flags if flags[name]} for flags in (terminations, truncations))
        self._note_endings(over | cut, present, terminations.keys(), rewards)
        seen, info = self._see(observations, infos)
        staying, truncated, ended = acted & self.playing, self._flags(cut) & acted, not self.playing.any()
        terminated = (self._flags(over) & acted) | ~(staying | truncated)
        info |= {"seats": Seats(reward, terminated, truncated, acted, staying, self.playing), "told": infos}
        return seen, float(reward.mean()), ended and not truncated.any(), ended and bool(truncated.any()), info

    def _note_endings(self, ended: set[Any], present: set[Any], told: Iterable[Any], rewards: dict[Any, Any]) -> None:
        """An agent whose flag falls again has been revived, unless the env only meant to say it once."""
        before, self.done = self.done, self.done.difference(told) & present | ended
        if self.doubtful is None or any(name in ended or rewards.get(name) for name in self.doubtful):
            self.doubtful = None
            return
        self.doubtful |= (before - self.done) & present
        if self.doubtful and self.done | self.doubtful >= set(self.adapted.agents) > self.done:
            raise EnvFault(
                "step",
                f"every agent has been done, but {min(self.doubtful, key=str)!r} is no longer flagged so. Keep "
                "its flag True, or take it out of agents. To revive it, leave it out of agents for a step.",
            )

    def _flags(self, names: Iterable[Any]) -> np.ndarray:
        chosen = set(names)
        return np.array([name in chosen for name in self.names])

    def _see(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        for name in set(self.adapted.agents).difference(self.names):
            raise EnvFault("step", f"the agent {name!r} has no seat. List all that may ever play in possible_agents.")
        self.playing = self._flags(self.adapted.agents) & ~self._flags(self.done)
        for name, plays in zip(self.names, self.playing, strict=True):
            if name in observations:
                own = infos.get(name, {})
                self.seen[name] = observations[name], self.with_mask(name, own) if plays else own
        info = _mean([infos[name] for name in self.names if infos.get(name)] or [{}])
        seen, told = zip(*(self.seen[name] for name in self.names), strict=True)
        return list(seen), info | {"infos": list(told)}


def _mean(values: list[Any]) -> Any:
    """Of numbers, however deep in dicts. Anything else is the first agent's."""
    if all(isinstance(own, dict) for own in values):
        return {key: _mean([own[key] for own in values if key in own]) for key in dict.fromkeys(chain(*values))}
    numbers = [np.asarray(own) for own in values if isinstance(own, int | float | np.generic | np.ndarray)]
    if len(numbers) == len(values) and all(own.size == 1 and own.dtype.kind in "biuf" for own in numbers):
        return fmean(own.item() for own in numbers)
    return values[0]


class FirstSeat(gym.Wrapper[Any, Any, Any, Any]):
    """A team as an ordinary env, to be checked as one. The other agents play at random."""

    has_gaps = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.seen, self.info = self.env.reset(seed=seed)
        return self.seen[0], self._first_info()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        others = map(self.env.get_wrapper_attr("random_action"), self.seen[1:], self.info["infos"][1:])
        self.seen, reward, terminated, truncated, self.info = self.env.step([action, *others])
        self.has_gaps |= not self.info["seats"].acted.all()
        return self.seen[0], reward, terminated, truncated, self._first_info()

    def _first_info(self) -> dict[str, Any]:
        """With the keys that only other agents have, but never their masks."""
        others = {key: value for own in self.info["infos"] for key, value in own.items() if key not in KEYS}
        return {key: value for key, value in self.info.items() if key not in KEYS} | others | self.info["infos"][0]


class TeamCopy(Copy):
    """Its frame and its action hold those of all seats."""

    def step(self, action: Any, frame: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        outcome = super().step(action, frame)
        self.seats: Seats = outcome[3]["seats"]
        return outcome

    def given(self, action: Any) -> Any:
        return [super(TeamCopy, self).given(own) for own in self.spaces.actions.each(action)]

    def write(self, observation: Any, info: dict[str, Any], frame: np.ndarray) -> None:
        for own in zip(observation, info["infos"], frame.reshape(len(observation), -1), strict=True):
            super().write(*own)


class TeamCopies(GymCopies):
    """Its steps have a row for each seat."""

    kind = TeamCopy

    def step(self, actions: np.ndarray) -> Step:
        count, agents = len(self.live), self.spaces.agents
        step = super().step(actions.reshape(count, agents, *actions.shape[1:]))
        still = Seats(np.zeros(agents), *np.zeros((2, agents), np.bool_), *np.ones((3, agents), np.bool_))
        rows = (self.copies[index].seats if live else still for index, live in enumerate(self.live))  # type: ignore[attr-defined]
        seats, ended = Seats(*map(np.concatenate, zip(*rows, strict=True))), step.restarted.repeat(agents)
        return step._replace(
            reward=seats.reward,
            terminated=seats.terminated,
            truncated=seats.truncated | (ended & seats.staying),
            restarted=ended | ~seats.staying,
            obs=step.obs.copy(),
            columns={"idle": ~seats.acted, "away": ~(seats.playing | ended)},
            ended=step.restarted,
        )

    def _read_info(self, info: dict[str, Any], seat: int, values: Columns) -> None:
        for place, name in enumerate(vars(self.copies[seat].env.unwrapped)["names"], seat * self.spaces.agents):
            super()._read_info(info["told"].get(name) or {}, place, values)


class LatePay(Stateful):
    """Credits an agent with what it is paid after it has left, once a session has seen such pay.

    If it `lingers`, its episode goes on until the game ends or it returns, with moves that do nothing. That suits a
    learner of returns. One that bootstraps would have only its last view to go by, so there its last move is held back
    until then, and takes the place of the seat's idle step as an episode of one step, with all the pay.
    """

    stored = "seen held moves"

    def __init__(self, sessions: int, lingers: bool) -> None:
        self.seen, self.held = np.zeros((2, sessions, 1), np.bool_)
        self.moves: Any = ()
        self.lingers = lingers

    def credited(self, step: Transition[np.ndarray], columns: Columns) -> Transition[np.ndarray]:
        """Changes the column `idle` to match."""
        idle, away, held = columns["idle"], columns["away"], self.held
        self.seen |= (idle & (step.reward != 0)).any(1, keepdims=True)
        if not self.seen.any():
            return step
        leaving, due = self.seen & ~idle & away, held & ~away
        self.held = (held & away) | leaving
        if self.lingers:
            columns["idle"] = idle & ~held
            ends = {"terminated": step.terminated & ~self.held, "truncated": step.truncated & ~self.held}
            return step._replace(first=step.first & ~held, **ends)
        moves = Transition(*self.moves or step)
        moves = moves._replace(reward=moves.reward + held * step.reward)
        self.moves, columns["idle"] = _either(leaving, step, moves), (idle & ~due) | leaving
        step = step._replace(terminated=step.terminated | leaving, truncated=step.truncated & ~leaving)
        return _either(due, moves, step)._replace(first=step.first | leaving)

    def forget(self, seats: np.ndarray) -> None:
        self.held = self.held & ~seats


def _either(flags: np.ndarray, first: Transition[np.ndarray], second: Transition[np.ndarray]) -> Transition[np.ndarray]:
    pairs = zip(first, second, strict=True)
    return Transition(*(np.where(flags.reshape(flags.shape + (1,) * (a.ndim - 2)), a, b) for a, b in pairs))
