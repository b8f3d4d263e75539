"""PettingZoo's turn-based games of two players, as seen by one of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from lab.core.errors import SpecError
from lab.core.state import State
from lab.env.base import Step
from lab.env.boundary import EnvFault
from lab.env.copy import Copy
from lab.env.gym_copies import GymCopies
from lab.env.layers import parts
from lab.env.team import Game
from lab.spaces.masks import KEYS, mask_in

MOST_MOVES = 10_000
Rival = Callable[[np.ndarray, int, int], np.ndarray]
"""The rivals' actions for all copies' frames, from the frame of the run and the count of their moves within it."""


class Duel(Game):
    """The learner takes either seat at random, and the rival plays at random.

    With a `random_share` below 1, the other episodes leave the rival's moves to the caller, as steps of their own.
    """

    lab_form, random_share = "duel", 1.0

    def __init__(self, game: Any, masked: bool) -> None:
        super().__init__(game, masked)
        if len(self.names) != 2:
            raise SpecError(
                f"env.name: a turn-based game needs two players, and this has {len(self.names)}. "
                "If they move at once, name its parallel_env."
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.begin(seed)
        self.me, self.rival = self.names[:: 1 if self.np_random.random() < 0.5 else -1]
        self.plays_at_random, self.lead = self.np_random.random() < self.random_share, 0.0
        self.ending: tuple[Any, bool, bool, dict[str, Any]] | None = None
        observation, _, terminated, truncated, info = self._play_on(0.0)
        return self.reset() if terminated or truncated else (observation, info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._play_on(self._move(action))

    def _move(self, action: Any) -> float:
        self.adapted.step(action)
        mine, theirs = (float(self.adapted.rewards.get(name, 0)) for name in (self.me, self.rival))
        self.lead += mine - theirs
        return mine

    def _play_on(self, reward: float) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Either player may be done before the other. The game is played out, since the last moves may pay both."""
        game = self.adapted
        for _ in range(MOST_MOVES):
            done = {name for name in self.names if game.terminations.get(name, True) or game.truncations.get(name)}
            if self.me in done and not self.ending:
                cut = bool(game.truncations.get(self.me))
                self.ending = game.observe(self.me), bool(game.terminations.get(self.me, not cut)), cut, self._info()
            if len(done) == 2:
                break
            if (mover := game.agent_selection) in done:
                game.step(None)  # how PettingZoo takes a player out
                continue
            self.rival_to_move, observation = mover == self.rival, game.observe(mover)
            mask = mask_in(self.with_mask(mover, game.infos.get(mover, {})))
            masks = {} if mask is None else {KEYS[0]: mask}
            if not (self.rival_to_move and self.plays_at_random):
                return observation, reward, False, False, self._info() | masks
            reward += self._move(self.random_action(observation, masks))
        if not self.ending:
            raise EnvFault("step", f"the turn did not come back to {self.me!r} in {MOST_MOVES:,} moves.")
        self.rival_to_move, (observation, terminated, truncated, info) = False, self.ending
        return observation, reward, terminated, truncated, info | {"win": self.lead > 0, "loss": self.lead < 0}

    def _info(self) -> dict[str, Any]:
        """The learner's, whoever is to move."""
        return {key: value for key, value in self.adapted.infos.get(self.me, {}).items() if key not in KEYS}


class DuelCopy(Copy):
    def step(self, action: Any, frame: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        """A time limit counts the learner's moves, and waits for the reply, so that the last observation is its own."""
        if self.rival_to_move:
            self.steps -= 1
            for limit in (part for part in parts(self.env) if isinstance(part, TimeLimit)):
                vars(limit)["_elapsed_steps"] -= 1
        reward, terminated, truncated, info = super().step(action, frame)
        return reward, terminated, truncated and not self.rival_to_move, info

    @property
    def rival_to_move(self) -> bool:
        return bool(vars(self.env.unwrapped)["rival_to_move"])


class DuelCopies(GymCopies):
    """A step is the learner's move, then all the rivals' at once. Both are recorded, so a replay needs no rival."""

    kind = DuelCopy

    def __init__(self, rival: Rival, random_share: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rival, make = rival, self.make

        def with_rival() -> Any:
            (env := make()).set_wrapper_attr("random_share", random_share)
            return env

        self.make = with_rival

    def reset(self, seeds: Sequence[int], statistics: Sequence[State]) -> np.ndarray:
        return self._openings(super().reset(seeds, statistics))

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        lost = super().load(saved, frames)
        frames[:] = self._openings(frames)
        return lost

    def step(self, actions: np.ndarray) -> Step:
        return self._replies(super().step(actions), 1)

    def _openings(self, frames: np.ndarray) -> np.ndarray:
        no = np.zeros(len(frames), np.bool_)
        return self._replies(Step(frames, np.zeros(len(frames)), no, no, no, frames), 0).obs

    def _replies(self, step: Step, turn: int) -> Step:
        """What follows the end of an episode belongs to the next."""
        while True:
            live = self.live.copy()
            waiting = np.array([on and self.copies[index].rival_to_move for index, on in enumerate(live)])  # type: ignore[attr-defined]
            if not waiting.any():
                return step
            self.live[:] = waiting
            reply = super().step(self.rival(step.obs, self.frame, turn))
            self.live[:] = np.where(waiting, self.live, live)
            counts, info, turn = waiting & ~step.restarted, dict(step.info or {}), turn + 2
            for key, values in (reply.info or {}).items():
                info[key] = np.where(counts & ~np.isnan(values), values, info.get(key, np.nan))
            step = Step(
                np.where(counts[:, None], reply.next_obs, step.next_obs),
                step.reward + np.where(counts, reply.reward, 0),
                step.terminated | (counts & reply.terminated),
                step.truncated | (counts & reply.truncated),
                step.restarted | (counts & reply.restarted),
                obs=np.where(waiting[:, None], reply.obs, step.obs),
                info=info,
            )
