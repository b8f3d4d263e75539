"""PettingZoo's envs: teams whose agents move at once and share one policy, and turn-based games of two."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lab.core.errors import SpecError
from lab.core.state import Stateful
from lab.env.boundary import EnvFault, as_reward, write
from lab.env.layers import parts
from lab.env.masks import MaskReader
from lab.env.single import SingleAdapter
from lab.memory.base import Transition
from lab.spaces.actions import Actions
from lab.spaces.masks import KEYS, allowed_action, mask_in
from lab.spaces.spaces import Columns

_MOST_MOVES = 10_000


class Game(gym.Env[Any, Any]):
    """A PettingZoo env with the spaces of one agent. Each episode is seeded, so that it can be replayed."""

    unsaved = ("actions", "seen", "ending")

    def __init__(self, game: Any, masked: bool) -> None:
        if not hasattr(game, "possible_agents"):
            game.reset(seed=0)
        self.adapted, self.masked, self.names = game, masked, list(getattr(game, "possible_agents", ()) or game.agents)
        for kind in ("observation_space", "action_space"):
            setattr(self, kind, first := getattr(game, kind)(self.names[0]))
            for name in self.names:
                if (own := getattr(game, kind)(name)) != first:
                    raise SpecError(
                        f"env.name: the agents share one policy, but the {kind} of {name!r} is {own}, and that of "
                        f"{self.names[0]!r} is {first}. Add a wrapper that pads them to env.wrappers."
                    )
        self.metadata, self.render_mode = dict(getattr(game, "metadata", {})), getattr(game, "render_mode", None)
        self.actions, self.masks = Actions.of(self.action_space), MaskReader(game, self.action_space, masked)

    def begin(self, seed: int | None) -> Any:
        super().reset(seed=seed)
        return self.adapted.reset(seed=int(self.np_random.integers(2**31)))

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
    playing: np.ndarray
    """Whether it acts at the next step."""
    infos: list[dict[str, Any]]
    """What the env said at this step alone."""


class Team(Game):
    """Observations, actions and `info["infos"]` are lists, by seat. The reward is the mean over the seats.

    An empty seat shows the last that it saw, and its action is ignored.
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
        reward = np.array([as_reward(rewards.get(name, 0.0)) for name in self.names])
        over, cut = ({name for name in flags if flags[name]} for flags in (terminations, truncations))
        self._note_endings(over | cut, present, terminations.keys(), rewards)
        seen, info = self._see(observations, infos)
        truncated, ended = self._flags(cut) & acted, not self.playing.any()
        terminated = (self._flags(over) & acted) | ~((acted & self.playing) | truncated)
        info["seats"] = Seats(reward, terminated, truncated, acted, self.playing, [infos.get(x) for x in self.names])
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
                self.seen[name] = observations[name], self.masks.added(own, name) if plays else own
        return [own for own, _ in self.seen.values()], {"infos": [own for _, own in self.seen.values()]}


class TeamAdapter(SingleAdapter):
    """It has a row for each seat."""

    def given(self) -> Any:
        return list(self.spaces.actions.each(self.actions.copy()))

    def show(self, observation: Any, info: dict[str, Any]) -> None:
        for seen, told, frame in zip(observation, info["infos"], self.frames, strict=True):
            write(self.spaces, seen, self.mask(told), frame)

    def report(self, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> bool:
        seats: Seats = info["seats"]
        for seat, own in enumerate(seats.infos):
            self.log(own or {}, seat)
        over, staying, columns = terminated or truncated, seats.acted & seats.playing, self.pool.columns
        self.reward[:], self.terminated[:] = seats.reward, seats.terminated
        self.ended[:], self.last[:] = over, self.frames
        self.truncated[:], self.restarted[:] = seats.truncated | (over & staying), over | ~staying
        columns["absent"][self.rows], columns["away"][self.rows] = ~seats.acted, ~(seats.playing | over)
        return over


class TurnBased(Game):
    """A game of two, as one player sees it. The learner takes either seat, and the opponent plays at random.

    With a `random_share` below 1, the other episodes leave the opponent's moves to the caller, as steps of their own.
    """

    lab_form, random_share = "turn_based", 1.0

    def __init__(self, game: Any, masked: bool) -> None:
        super().__init__(game, masked)
        if len(self.names) != 2:
            raise SpecError(
                f"env.name: a turn-based game needs two players, and this has {len(self.names)}. "
                "If they move at once, name its parallel_env."
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.begin(seed)
        self.me, self.opponent = self.names[:: 1 if self.np_random.random() < 0.5 else -1]
        self.plays_at_random, self.lead = self.np_random.random() < self.random_share, 0.0
        self.ending: tuple[Any, bool, bool, dict[str, Any]] | None = None
        observation, _, terminated, truncated, info = self._play_on(0.0)
        return self.reset() if terminated or truncated else (observation, info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._play_on(self._move(action))

    def _move(self, action: Any) -> float:
        self.adapted.step(action)
        mine, theirs = (float(self.adapted.rewards.get(name, 0)) for name in (self.me, self.opponent))
        self.lead += mine - theirs
        return mine

    def _play_on(self, reward: float) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Either player may be done before the other. The game is played out, since the last moves may pay both."""
        game = self.adapted
        for _ in range(_MOST_MOVES):
            done = {name for name in self.names if game.terminations.get(name, True) or game.truncations.get(name)}
            if self.me in done and not self.ending:
                cut = bool(game.truncations.get(self.me))
                self.ending = game.observe(self.me), bool(game.terminations.get(self.me, not cut)), cut, self._info()
            if len(done) == 2:
                break
            if (mover := game.agent_selection) in done:
                game.step(None)  # how PettingZoo takes a player out
                continue
            self.opponent_to_move, observation = mover == self.opponent, game.observe(mover)
            mask = mask_in(self.masks.added(game.infos.get(mover, {}), mover))
            masks = {} if mask is None else {KEYS[0]: mask}
            if not (self.opponent_to_move and self.plays_at_random):
                return observation, reward, False, False, self._info() | masks
            reward += self._move(self._random_action(observation, masks))
        if not self.ending:
            raise EnvFault("step", f"the turn did not come back to {self.me!r} in {_MOST_MOVES:,} moves.")
        self.opponent_to_move, (observation, terminated, truncated, info) = False, self.ending
        return observation, reward, terminated, truncated, info | {"win": self.lead > 0, "loss": self.lead < 0}

    def _info(self) -> dict[str, Any]:
        """The learner's, whoever is to move."""
        return {key: value for key, value in self.adapted.infos.get(self.me, {}).items() if key not in KEYS}

    def _random_action(self, observation: Any, info: dict[str, Any]) -> Any:
        mask = mask_in(observation if isinstance(observation, dict) and observation.keys() & set(KEYS) else info)
        if mask is None or not (self.masked or self.actions.kind == "Discrete"):
            self.action_space.seed(int(self.np_random.integers(2**31)))
            return self.action_space.sample()
        return allowed_action(self.actions, mask, self.np_random)


class SelfPlayAdapter(SingleAdapter):
    """The pool gives it the opponent's moves as steps of their own. They are recorded too, so a replay needs none."""

    @property
    def awaits_opponent(self) -> bool:  # type: ignore[override]
        return bool(self.core.opponent_to_move)

    def make(self) -> Any:
        env = super().make()
        env.unwrapped.random_share = 0 if self.pool.setup.cut_at else self.options.self_play.random_share
        return env

    def step(self) -> None:
        if self.awaits_opponent:  # a time limit counts the learner's moves
            self.age -= 1
            for limit in (part for part in parts(self.env) if isinstance(part, gym.wrappers.TimeLimit)):
                vars(limit)["_elapsed_steps"] -= 1
        super().step()

    def report(self, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> bool:
        """A time limit waits for the reply, so that the last observation is the learner's own."""
        truncated = truncated and not self.awaits_opponent
        if self.ended[0]:  # this move opens the next game
            return terminated or truncated
        return super().report(reward, terminated, truncated, info)


class LatePay(Stateful):
    """Credits an agent with what it is paid after it has left, once a session has seen such pay.

    If it `lingers`, its episode goes on until the game ends or it returns, with moves that do nothing. That suits a
    learner of returns. One that bootstraps would have only its last view to go by, so there its last move is held back
    until then, and takes the place of the seat's absent step as an episode of one step, with all the pay.
    """

    stored = "seen held moves"

    def __init__(self, sessions: int, lingers: bool) -> None:
        self.seen, self.held = np.zeros((2, sessions, 1), np.bool_)
        self.moves: Any = ()
        self.lingers = lingers

    def credited(self, step: Transition[np.ndarray], columns: Columns) -> Transition[np.ndarray]:
        """Changes the column `absent` to match."""
        absent, away, held = columns["absent"], columns["away"], self.held
        self.seen |= (absent & (step.reward != 0)).any(1, keepdims=True)
        if not self.seen.any():
            return step
        leaving, due = self.seen & ~absent & away, held & ~away
        self.held = (held & away) | leaving
        if self.lingers:
            columns["absent"] = absent & ~held
            ends = {"terminated": step.terminated & ~self.held, "truncated": step.truncated & ~self.held}
            return step._replace(first=step.first & ~held, **ends)
        moves = Transition(*self.moves or step)
        moves = moves._replace(reward=moves.reward + held * step.reward)
        self.moves, columns["absent"] = _either(leaving, step, moves), (absent & ~due) | leaving
        step = step._replace(terminated=step.terminated | leaving, truncated=step.truncated & ~leaving)
        return _either(due, moves, step)._replace(first=step.first | leaving)

    def forget(self, seats: np.ndarray) -> None:
        self.held = self.held & ~seats


def _either(flags: np.ndarray, first: Transition[np.ndarray], second: Transition[np.ndarray]) -> Transition[np.ndarray]:
    pairs = zip(first, second, strict=True)
    return Transition(*(np.where(flags.reshape(flags.shape + (1,) * (a.ndim - 2)), a, b) for a, b in pairs))
