"""Envs that are already vectorised. Each session trains on one of its own, and all else uses them one copy wide."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from pydash import get

from lab.env.base import Copies, Fault, Step
from lab.env.boundary import EnvFault
from lab.env.carried import OwnGlobals
from lab.env.info import Values, logged_keys, numbers_in
from lab.errors import describe_with_place
from lab.spaces.masks import mask_in
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions
from lab.state import capture, has_state_dict, restore

MakeVector = Callable[[int, int], VectorEnv]
"""From the number of copies, and a seed for the kind that takes none at a reset."""


def reset_mode(envs: VectorEnv) -> AutoresetMode:
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _is_seeded_when_made(envs: VectorEnv) -> bool:
    return any(cls.__module__.startswith("envpool") for cls in type(envs).__mro__)


def _lane(batch: Any, index: int) -> Any:
    """Of observations, or of an `info` whose `_key` says which copies have `key`."""
    if isinstance(batch, Mapping):
        return {key: _lane(part, index) for key, part in batch.items() if _is_given(batch, key, index)}
    return tuple(_lane(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]


def _is_given(info: Mapping[str, Any], key: Any, index: int) -> bool:
    has_lanes = isinstance(info[key], Mapping | tuple | list) or np.ndim(info[key])
    return bool(has_lanes and not (str(key)[:1] == "_" and key[1:] in info) and info.get(f"_{key}", {index: 1})[index])


def _givers(info: Mapping[str, Any], key: str) -> Any:
    parent, _, leaf = key.rpartition(".")
    return info.get(f"_{key}", True) if key in info else get(info, f"{parent}._{leaf}", True)


def _ending(info: Mapping[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """What a copy's last step really gave, where it has been reset already."""
    own = _lane({key: part for key, part in info.items() if "final_obs" not in key}, index)
    return _lane(info["final_obs"], index), own.get("final_info", own)


class OneCopy(gym.Env[Any, Any]):
    """A vector env of one copy, as an ordinary env. Each episode is seeded, so that it can be replayed."""

    lab_form = "vector"

    def __init__(self, make: MakeVector) -> None:
        self.make, self.adapted = make, make(1, 0)
        self.observation_space, self.action_space = (
            self.adapted.single_observation_space,
            self.adapted.single_action_space,
        )
        self.metadata, self.render_mode = dict(self.adapted.metadata), self.adapted.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        own = None if _is_seeded_when_made(self.adapted) else int(self.np_random.integers(2**31))
        if own is None and seed is not None:
            self.adapted.close()
            self.adapted = self.make(1, seed)
        observation, info = self.adapted.reset(seed=own)
        return _lane(observation, 0), _lane(info, 0)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        empty: Any = create_empty_array(self.action_space)
        batch = concatenate(self.action_space, [action], empty)
        observation, reward, terminated, truncated, info = self.adapted.step(batch)
        reset = (terminated[0] or truncated[0]) and reset_mode(self.adapted) == AutoresetMode.SAME_STEP
        seen, told = _ending(info, 0) if reset else (_lane(observation, 0), _lane(info, 0))
        return seen, reward[0], terminated[0], truncated[0], told

    def render(self) -> Any:
        return None if (frames := self.adapted.render()) is None else frames[0]

    def close(self) -> None:
        self.adapted.close()


class VectorCopies(Copies):
    """A copy that resets at its next step is idle for that step."""

    def __init__(
        self, make: MakeVector, options: EnvOptions, spaces: Spaces, count: int, width: int, mark: Callable[[int], None]
    ) -> None:
        super().__init__(count)
        self.make, self.options, self.spaces, self.width, self.mark = make, options, spaces, width, mark
        self.envs: dict[int, tuple[VectorEnv, OwnGlobals, int]] = {}  # by its first copy
        self.waiting, self.keys = np.zeros(count, np.bool_), logged_keys(options, spaces.form)

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        frames = self.spaces.observations.blank(len(self.live))

        def begin(rows: slice) -> None:
            with (own := OwnGlobals(self.spaces.global_generators, seed := seeds[rows.start])):
                self.envs[rows.start] = (envs := self.make(self.width, seed)), own, seed
                self._write(*envs.reset(seed=None if _is_seeded_when_made(envs) else seed), frames[rows])

        self._each_session("reset", begin)
        return frames

    def step(self, actions: np.ndarray) -> Step:
        layout, count, idle = self.spaces.observations, len(self.live), self.waiting & self.live
        obs, next_obs, values = layout.blank(count), layout.blank(count), Values()
        reward, (terminated, truncated) = np.zeros(count), np.zeros((2, count), np.bool_)

        def advance(rows: slice) -> None:
            envs, own_globals, _ = self.envs[rows.start]
            with own_globals:
                seen, reward[rows], terminated[rows], truncated[rows], info = envs.step(
                    self.spaces.actions.nested(actions[rows])
                )
                self._write(seen, info, obs[rows])
                next_obs[rows], ended, mode = obs[rows], terminated[rows] | truncated[rows], reset_mode(envs)
                for key in self.keys:
                    if (found := numbers_in(info, key, self.options, self.width)) is not None:
                        column = values.setdefault(key, np.full(count, math.nan))
                        column[rows] = np.where(_givers(info, key) & ~idle[rows], found, math.nan)
                for index in np.flatnonzero(ended).tolist() if mode == AutoresetMode.SAME_STEP else ():
                    last, told = _ending(info, index)
                    layout.write(last, told, next_obs[rows][index])
                    for key in self.keys:
                        found = numbers_in(told, key, self.options)
                        values.setdefault(key, np.full(count, math.nan))[rows][index] = (
                            math.nan if found is None else found[0]
                        )
                if mode == AutoresetMode.DISABLED and ended.any():
                    self._write(*envs.reset(options={"reset_mask": ended.copy()}), fresh := obs[rows].copy())
                    obs[rows][ended] = fresh[ended]

        self._each_session("step", advance)
        ended = (terminated | truncated) & ~idle & self.live
        if not self.spaces.idles:
            return Step(next_obs, reward, terminated, truncated, ended, obs, info=values)
        self.waiting, reward[idle] = ended, 0
        return Step(
            next_obs, reward, terminated | idle, truncated & ~idle, ended | idle, obs, None, values, idle, ended
        )

    def save(self) -> list[Any]:
        def kept(index: int) -> Any:
            envs, own_globals, seed = self.envs.get(index, (None, None, 0))
            state = restore(None, capture(envs)) if has_state_dict(envs) and self.live[index] else None
            return seed, bool(self.waiting[index]), state, own_globals and own_globals.state()

        return list(map(kept, range(len(self.live))))

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        """Without a `state_dict`, it starts afresh from another seed, or it would play its first episodes again."""
        fresh = self.reset([(seed + self.frame * 7919) % 2**31 for seed, *_ in saved])
        lost = self.live & np.repeat([state is None for _, _, state, _ in saved[:: self.width]], self.width)
        self.waiting, frames[lost] = np.array([waiting for _, waiting, *_ in saved]) & ~lost, fresh[lost]
        for start, (envs, own_globals, _) in self.envs.items():
            self.envs[start] = envs, own_globals, saved[start][0]
            if not lost[start]:
                restore(envs, capture(saved[start][2]))
                own_globals.load(saved[start][3])
        return lost

    def close(self) -> None:
        for envs, *_ in self.envs.values():
            with contextlib.suppress(Exception):
                envs.close()

    def _write(self, observation: Any, info: dict[str, Any], frames: np.ndarray) -> None:
        self.spaces.observations.write_all(observation, mask_in(info), frames)

    def _each_session(self, call: str, function: Callable[[slice], None]) -> None:
        for start in range(0, len(self.live), self.width):
            if self.live[rows := slice(start, start + self.width)].all():
                self.mark(start)
                try:
                    function(rows)
                except (Exception, SystemExit) as error:
                    message = (
                        str(error) if isinstance(error, EnvFault) else f"{call} raised {describe_with_place(error)}"
                    )
                    self.live[rows] = False
                    self.faults.append(Fault(start, call, message))
        self.mark(-1)
