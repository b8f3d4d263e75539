"""Training on envs that are already vectorised. Each session has one of its own."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode
from pydash import get

from lab.core.errors import describe_with_place
from lab.core.state import State, capture, has_state_dict, restore
from lab.env import boundary
from lab.env.base import Copies, Fault, Step
from lab.env.boundary import EnvFault
from lab.env.carried import OwnGlobals
from lab.env.info import logged_keys, numbers_in
from lab.env.make import make_vector
from lab.env.statistics import Statistics
from lab.env.vector import Lanes, lane, require_idle
from lab.spaces.masks import KEYS, mask_in
from lab.spaces.spaces import Columns, Spaces
from lab.spec.env_options import EnvOptions


class _Vector(NamedTuple):
    lanes: Lanes
    globals: OwnGlobals
    statistics: Statistics


class VectorCopies(Copies):
    """A copy that resets at its next step is idle for that step."""

    def __init__(
        self, options: EnvOptions, spaces: Spaces, count: int, width: int, mark: Callable[[int], None]
    ) -> None:
        super().__init__(count)
        self.options, self.spaces, self.width, self.mark = options, spaces, width, mark
        self.vectors: dict[int, _Vector] = {}  # by its first copy
        self.waiting, self.keys = np.zeros(count, np.bool_), logged_keys(options, spaces.form)

    def reset(self, seeds: Sequence[int], statistics: Sequence[State]) -> np.ndarray:
        self.seeds, self.frames = list(seeds), self.spaces.observations.blank(len(self.live))

        def begin(rows: slice) -> None:
            with (own := OwnGlobals(self.spaces.global_generators, seed := seeds[rows.start])):
                lanes = Lanes(make_vector(self.options, self.width, seed), self.options)
                lanes.assume(self.spaces)
                self.vectors[rows.start] = _Vector(lanes, own, Statistics(lanes.envs, self.options, self.spaces))
                self.vectors[rows.start].statistics.load(statistics[rows.start])
                self._write(*lanes.reset(seed), self.frames[rows])

        self._each_session("reset", begin)
        return self.frames

    def step(self, actions: np.ndarray) -> Step:
        layout, count, idle = self.spaces.observations, len(self.live), self.waiting & self.live
        obs, next_obs, values = layout.blank(count), layout.blank(count), Columns()
        reward, (terminated, truncated, renewed) = np.zeros(count), np.zeros((3, count), np.bool_)

        def advance(rows: slice) -> None:
            lanes, own_globals, _ = self.vectors[rows.start]
            with own_globals:
                step = lanes.step(self.spaces.actions.nested(actions[rows]))
                require_idle(step, idle[rows])
                reward[rows], terminated[rows], truncated[rows] = step[1:4]
                self._write(step.obs, step.info, obs[rows])
                next_obs[rows], ended = obs[rows], terminated[rows] | truncated[rows]
                for key in self.keys:
                    if (found := numbers_in(step.info, key, self.options, self.width)) is not None:
                        column = values.setdefault(key, np.full(count, math.nan))
                        column[rows] = np.where(_givers(step.info, key) & ~idle[rows], found, math.nan)
                for index, (last, told) in step.endings.items():
                    renewed[at := rows.start + index], next_obs[at] = True, self.frames[rows][index]
                    if last is not None:  # or else the one before it is the nearest that there is
                        self._write(last, told, next_obs[at])
                    for key in self.keys:
                        found = numbers_in(told, key, self.options)
                        values.setdefault(key, np.full(count, math.nan))[at] = math.nan if found is None else found[0]
                if lanes.mode == AutoresetMode.DISABLED and ended.any():
                    self._write(*lanes.reset(None, ended), fresh := obs[rows].copy())
                    obs[rows][ended], renewed[rows] = fresh[ended], ended

        self._each_session("step", advance)
        ended = (terminated | truncated) & self.live
        self.frames, self.waiting = obs, ended & ~renewed
        columns = {"idle": idle} if self.spaces.idles else None
        return Step(next_obs, reward, terminated | idle, truncated, ended | idle, obs, None, values, columns, ended)

    def statistics(self, copy: int) -> State:
        return self.vectors[copy].statistics.state() if copy in self.vectors else {}

    def save(self) -> list[Any]:
        def kept(index: int) -> Any:
            vector = self.vectors.get(index) if self.live[index] else None
            state = restore(None, capture(vector.lanes.envs)) if vector and has_state_dict(vector.lanes.envs) else None
            own_globals = vector and vector.globals.state()
            return self.seeds[index], bool(self.waiting[index]), state, own_globals, self.statistics(index)

        return list(map(kept, range(len(self.live))))

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        """Without a `state_dict`, it starts afresh from another seed, or it would play its first episodes again."""
        seeds, waiting, states, own_globals, statistics = zip(*saved, strict=True)
        fresh = self.reset([(seed + self.frame * 7919) % 2**31 for seed in seeds], statistics)
        lost = self.live & np.repeat([state is None for state in states[:: self.width]], self.width)
        self.seeds, self.waiting, self.frames, frames[lost] = (
            list(seeds),
            np.array(waiting) & ~lost,
            frames,
            fresh[lost],
        )
        for start, vector in self.vectors.items():
            if not lost[start]:
                vector.statistics.load(statistics[start])
                restore(vector.lanes.envs, capture(states[start]))
                vector.globals.load(own_globals[start])
        return lost

    def close(self) -> None:
        for vector in self.vectors.values():
            with contextlib.suppress(Exception):
                vector.lanes.envs.close()

    def _write(self, observation: Any, info: dict[str, Any], frames: np.ndarray) -> None:
        masks = mask_in(info) if self.options.action_mask else None
        if masks is not None and frames.ndim > 1 and not _all_give_all(info, KEYS):
            masks = np.fromiter((mask_in(lane(info, index)) for index in range(self.width)), object, self.width)
        boundary.write(self.spaces, observation, masks, frames)

    def _each_session(self, call: str, function: Callable[[slice], None]) -> None:
        for start in range(0, len(self.live), self.width):
            if self.live[rows := slice(start, start + self.width)].all():
                self.mark(start)
                try:
                    function(rows)
                except EnvFault as fault:
                    self.faults.append(Fault(start, fault.field, str(fault)))
                except (Exception, SystemExit) as error:
                    self.faults.append(Fault(start, call, f"{call} raised {describe_with_place(error)}"))
                else:
                    continue
                self.live[rows] = False
        self.mark(-1)


def _givers(info: Mapping[str, Any], key: str) -> Any:
    parent, _, leaf = key.rpartition(".")
    return info.get(f"_{key}", True) if key in info else get(info, f"{parent}._{leaf}", True)


def _all_give_all(info: Mapping[str, Any], keys: Any) -> bool:
    """Gymnasium fills in zeros for a copy that gave nothing."""
    given = [key for key in keys if key in info]
    return all(np.all(_givers(info, key)) for key in given) and all(
        _all_give_all(info[key], info[key]) for key in given if isinstance(info[key], Mapping)
    )
