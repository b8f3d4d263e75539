"""Ordinary Gymnasium envs, stepped one after another."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from lab.env.base import Copies, Fault, Step
from lab.env.make import make_env
from lab.errors import describe_with_place
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions, is_atari

NOBODY = -1
_KEEPS_ITS_WORLD = "gymnasium.envs.box2d.bipedal_walker"
Marker = Callable[[int], None]
"""Told which copy's code is about to run, so that if it takes the process down, the culprit is known."""


class _Copy:
    """One env, and what it takes to put it back without pickling it: how its episode began, and the actions since."""

    def __init__(self, options: EnvOptions, seed: int, cut_at: int | None) -> None:
        self.env, self.atari = make_env(options), is_atari(options.name)
        if cut_at:
            self.env = TimeLimit(self.env, cut_at)
        self.seed = seed
        self.beginning: dict[str, Any] = {}
        self.actions = bytearray()

    def start(self) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=self.seed)

    def restart(self) -> tuple[Any, dict[str, Any]]:
        core = self.env.unwrapped
        self.beginning = {"generator": core.np_random.bit_generator.state}
        if self.atari:
            from lab.env.atari import emulator_state

            self.beginning["emulator"] = emulator_state(core)
        if type(core).__module__ == _KEEPS_ITS_WORLD:
            _renew_world(core)
        self.actions.clear()
        return self.env.reset()

    def replay(self, beginning: dict[str, Any], actions: np.ndarray) -> tuple[Any, dict[str, Any]] | None:
        """Where the episode had got to, or None if it no longer gets that far."""
        observation, info = self.start()
        if beginning:
            self.env.unwrapped.np_random.bit_generator.state = beginning["generator"]
            if self.atari:
                from lab.env.atari import restore_emulator

                restore_emulator(self.env.unwrapped, beginning["emulator"])
            observation, info = self.restart()
        self.actions += actions.tobytes()
        for action in _each(actions):
            try:
                observation, _, terminated, truncated, info = self.env.step(action)
            except Exception:  # an episode that has gone another way may forbid the action
                return None
            if terminated or truncated:
                return None
        return observation, info


class GymCopies(Copies):
    """A copy that raises is stopped and reported, and the others go on."""

    def __init__(
        self, options: EnvOptions, spaces: Spaces, count: int, mark: Marker, cut_at: int | None = None
    ) -> None:
        super().__init__(count)
        self.options, self.spaces, self.mark, self.cut_at = options, spaces, mark, cut_at
        self.copies: dict[int, _Copy] = {}

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        frames = self._blank_frames()
        for index in np.flatnonzero(self.live).tolist():
            with self._guard(index):
                self.copies[index] = _Copy(self.options, seeds[index], self.cut_at)
                self.spaces.observations.write(*self.copies[index].start(), frames[index])
        return frames

    def step(self, actions: np.ndarray) -> Step:
        count, write, mark = len(actions), self.spaces.observations.write, self.mark
        next_obs = obs = self._blank_frames()
        reward, (terminated, truncated, restarted) = np.zeros(count), np.zeros((3, count), np.bool_)
        life_ends, record, width = self.options.life_loss_info, actions.tobytes(), actions.nbytes // count
        for index, (live, action) in enumerate(zip(self.live.tolist(), _each(actions), strict=True)):
            if not live:
                continue
            copy = self.copies[index]
            mark(index)
            try:
                copy.actions += record[index * width : (index + 1) * width]
                observation, reward[index], over, cut, info = copy.env.step(action)
                write(observation, info, next_obs[index])
                if over or cut:
                    terminated[index], truncated[index], restarted[index] = over, cut, True
                if life_ends and info.get("life_lost"):
                    terminated[index] = True
            except Exception as error:
                self._fail(index, "step", error)
        mark(NOBODY)
        if np.count_nonzero(restarted):
            obs = next_obs.copy()
            for index in np.flatnonzero(restarted).tolist():
                with self._guard(index):
                    write(*self.copies[index].restart(), obs[index])
        return Step(next_obs, reward, terminated, truncated, restarted, obs)

    def save(self) -> list[Any]:
        return [
            (copy.seed, copy.beginning, np.frombuffer(bytes(copy.actions), np.uint8)) if live and copy else None
            for live, copy in zip(self.live, map(self.copies.get, range(len(self.live))), strict=True)
        ]

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        actions, write = self.spaces.actions, self.spaces.observations.write
        dtype = np.int64 if actions.kind == "Discrete" else actions.env_dtype
        replayed, lost = self._blank_frames(), np.zeros(len(frames), np.bool_)
        for index in np.flatnonzero(self.live).tolist():
            seed, beginning, record = saved[index]
            with self._guard(index):
                copy = self.copies[index] = _Copy(self.options, seed, self.cut_at)
                reached = copy.replay(
                    beginning, np.frombuffer(record.tobytes(), dtype).reshape(-1, *actions.env_shape).copy()
                )
                if reached:
                    write(*reached, replayed[index])
                if not reached or not np.array_equal(replayed[index], frames[index]):
                    lost[index] = True
                    write(*copy.restart(), frames[index])
        return lost

    def close(self) -> None:
        for copy in self.copies.values():
            with contextlib.suppress(Exception):
                copy.env.close()

    def _blank_frames(self) -> np.ndarray:
        return np.zeros((len(self.live), self.spaces.observations.frame_size), self.spaces.observations.dtype)

    @contextlib.contextmanager
    def _guard(self, index: int) -> Iterator[None]:
        self.mark(index)
        try:
            yield
        except Exception as error:
            self._fail(index, "reset", error)
        self.mark(NOBODY)

    def _fail(self, index: int, field: str, error: Exception) -> None:
        self.live[index] = False
        self.faults.append(Fault(index, field, f"{field} raised {describe_with_place(error)}"))


def _renew_world(walker: Any) -> None:
    """A used Box2D world orders its contacts by its past, so an episode in one could not be replayed by itself."""
    walker._destroy()
    walker.world = type(walker.world)()


def _each(actions: np.ndarray) -> Any:
    """Each copy's action: a plain int, or an array that the env may change."""
    if actions.ndim == 1:
        return actions.tolist() if actions.dtype == np.int64 else [np.array(action) for action in actions]
    return actions
