"""PettingZoo's parallel envs. Each agent that may ever play has a seat, and one policy acts for all."""

from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lab.env import boundary
from lab.env.base import Step
from lab.env.copy import Copy
from lab.env.gym_copies import GymCopies
from lab.errors import SpecError
from lab.spaces.masks import KEYS, mask_in


class Game(gym.Env[Any, Any]):
    """A PettingZoo env with the spaces of one agent. Each episode is seeded, so that it can be replayed."""

    def __init__(self, game: Any) -> None:
        self.adapted, self.names = game, list(game.possible_agents)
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

    def begin(self, seed: int | None) -> Any:
        super().reset(seed=seed)
        return self.adapted.reset(seed=int(self.np_random.integers(2**31)))

    def random_action(self, observation: Any, info: dict[str, Any]) -> Any:
        mask = mask_in(observation if isinstance(observation, dict) and observation.keys() & set(KEYS) else info)
        if mask is not None and isinstance(self.action_space, gym.spaces.Discrete):
            return int(self.action_space.start + self.np_random.choice(np.flatnonzero(mask)))
        self.action_space.seed(int(self.np_random.integers(2**31)))
        return self.action_space.sample()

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


class Team(Game):
    """Observations and actions are lists, by seat. An empty seat shows the last that it saw, and its action is ignored.

    The reward, and each number in `info`, is the mean over the seats.
    """

    lab_form = "team"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.begin(seed)
        first = self.adapted.agents[0]
        self.seen = dict.fromkeys(self.names, (observations[first], infos.get(first, {})))
        return self._see(observations, infos)

    def step(self, action: Sequence[Any]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acted = self._flags(self.adapted.agents)
        actions = {name: own for name, own, acts in zip(self.names, action, acted, strict=True) if acts}
        observations, rewards, terminations, truncations, infos = self.adapted.step(actions)
        reward = np.array([boundary.as_reward(rewards.get(name, 0.0)) for name in self.names])
        over, cut = (
            self._flags(name for name in flags if flags[name]) & acted for flags in (terminations, truncations)
        )
        staying = acted & self._flags(self.adapted.agents) & ~over & ~cut
        seen, info = self._see(observations, infos)
        info["seats"], ended = Seats(reward, over | ~(staying | cut), cut, acted, staying), not self.adapted.agents
        return seen, float(reward.mean()), ended and not cut.any(), ended and bool(cut.any()), info

    def _flags(self, names: Iterable[Any]) -> np.ndarray:
        chosen = set(names)
        return np.array([name in chosen for name in self.names])

    def _see(self, observations: dict[Any, Any], infos: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        self.seen |= {name: (observations[name], infos.get(name, {})) for name in self.names if name in observations}
        info = _mean([infos[name] for name in self.names if infos.get(name)] or [{}])
        return [self.seen[name][0] for name in self.names], info | {
            "infos": [self.seen[name][1] for name in self.names]
        }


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
        return self.seen[0], self.info | self.info["infos"][0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        others = map(self.env.get_wrapper_attr("random_action"), self.seen[1:], self.info["infos"][1:])
        self.seen, reward, terminated, truncated, self.info = self.env.step([action, *others])
        self.has_gaps |= not self.info["seats"].acted.all()
        return self.seen[0], reward, terminated, truncated, self.info | self.info["infos"][0]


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
        still = Seats(np.zeros(agents), *np.zeros((2, agents), np.bool_), *np.ones((2, agents), np.bool_))
        rows = (self.copies[index].seats if live else still for index, live in enumerate(self.live))  # type: ignore[attr-defined]
        seats, ended = Seats(*map(np.concatenate, zip(*rows, strict=True))), step.restarted.repeat(agents)
        return step._replace(
            reward=seats.reward,
            terminated=seats.terminated,
            truncated=seats.truncated | (ended & seats.staying),
            restarted=ended | ~seats.staying,
            obs=step.obs.copy(),
            idle=~seats.acted,
            ended=step.restarted,
        )
