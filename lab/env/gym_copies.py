"""Ordinary Gymnasium envs, stepped one after another."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lab.core.state import State
from lab.env.base import Copies, Fault, Step
from lab.env.boundary import EnvFault
from lab.env.copy import Copy, MakeEnv
from lab.env.curriculum import Progress
from lab.env.info import keys_to_read, numbers_in
from lab.env.make import make_env
from lab.spaces.spaces import Columns, Spaces
from lab.spec.env_options import EnvOptions

NOBODY = -1
Marker = Callable[[int], None]
"""Told which copy's code is about to run, so that if it hangs or takes the process down, the culprit is known."""


class GymCopies(Copies):
    """A copy with a fault is stopped and reported, and the others go on."""

    kind = Copy

    def __init__(
        self,
        options: EnvOptions,
        spaces: Spaces,
        count: int,
        mark: Marker,
        cut_at: int | None = None,
        make: MakeEnv | None = None,
    ) -> None:
        super().__init__(count)
        self.options, self.spaces, self.mark = options, spaces, mark
        self.make, self.cut_at = make or partial(make_env, options, told=False), cut_at
        self.keys = keys_to_read(options, spaces.form)
        self.copies: dict[int, Copy] = {}

    def reset(self, seeds: Sequence[int], statistics: Sequence[State]) -> np.ndarray:
        frames = self._blank_frames()
        for index in np.flatnonzero(self.live).tolist():
            with self._guard(index):
                self.copies[index] = self._new_copy(seeds[index])
                self.copies[index].start(frames[index], self._progress(index), statistics[index])
        return frames

    def step(self, actions: np.ndarray) -> Step:
        count, mark = len(actions), self.mark
        next_obs = obs = self._blank_frames()
        reward, (terminated, truncated, restarted) = np.zeros(count), np.zeros((3, count), np.bool_)
        values: Columns = {}
        columns = {name: np.zeros((count, *shape), dtype) for name, shape, dtype in self.spaces.goal_columns}
        life_ends, record, width = self.options.life_loss_info, actions.tobytes(), actions.nbytes // count
        for index, (live, action) in enumerate(zip(self.live.tolist(), self.spaces.actions.each(actions), strict=True)):
            if not live:
                continue
            copy = self.copies[index]
            mark(index)
            try:
                copy.actions += record[index * width : (index + 1) * width]
                reward[index], over, cut, info = copy.step(action, next_obs[index])
                if info:
                    self._read_info(info, index, values)
                if copy.goals:
                    copy.goals.write(columns, index)
            except EnvFault as fault:
                self._fail(index, fault)
                continue
            if over or cut:
                terminated[index], truncated[index], restarted[index] = over, cut, True
            if life_ends and info.get("life_lost"):
                terminated[index] = True
        mark(NOBODY)
        env_return = np.full(count, math.nan) if self.options.wrappers else None
        if np.count_nonzero(restarted):
            obs = next_obs.copy()
            for index in np.flatnonzero(restarted).tolist():
                copy = self.copies[index]
                if copy.tally and env_return is not None:
                    env_return[index] = copy.tally.total
                with self._guard(index):
                    copy.restart(obs[index], self._progress(index))
        return Step(next_obs, reward, terminated, truncated, restarted, obs, env_return, values, columns)

    def _read_info(self, info: dict[str, Any], seat: int, values: Columns) -> None:
        for key in self.keys:
            if (found := numbers_in(info, key, self.options)) is not None:
                if key not in values:
                    values[key] = np.full(len(self.live) * self.spaces.agents, math.nan)
                values[key][seat] = found[0]

    def statistics(self, copy: int) -> State:
        return self.copies[copy].statistics.state() if copy in self.copies else {}

    def save(self) -> list[Any]:
        return [self.copies[index].save() if live else None for index, live in enumerate(self.live)]

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        replayed, lost = self._blank_frames(), np.zeros(len(frames), np.bool_)
        for index in np.flatnonzero(self.live).tolist():
            seed, beginning, record, present = saved[index]
            with self._guard(index):
                copy = self.copies[index] = self._new_copy(seed)
                reached = copy.replay(beginning, record, present, replayed[index])
                if not reached or not np.array_equal(replayed[index], frames[index]):
                    lost[index] = True
                    copy.restart(frames[index], self._progress(index))
        return lost

    def close(self) -> None:
        for index, copy in self.copies.items():
            self.mark(index)
            with contextlib.suppress(Exception):
                copy.env.close()
        self.mark(NOBODY)

    def _new_copy(self, seed: int) -> Copy:
        return self.kind(self.make, self.options, self.spaces, seed, self.cut_at)

    def _progress(self, index: int) -> Progress:
        if self.evaluations is None:
            return Progress.final(self.options)
        return Progress(self.frame, self.options.max_frame, self.evaluations[index], True)

    def _blank_frames(self) -> np.ndarray:
        layout = self.spaces.observations
        return np.zeros((len(self.live), self.spaces.agents * layout.frame_size), layout.dtype)

    @contextlib.contextmanager
    def _guard(self, index: int) -> Iterator[None]:
        self.mark(index)
        try:
            yield
        except EnvFault as fault:
            self._fail(index, fault)
        self.mark(NOBODY)

    def _fail(self, index: int, fault: EnvFault) -> None:
        self.live[index] = False
        self.faults.append(Fault(index, fault.field, str(fault)))
