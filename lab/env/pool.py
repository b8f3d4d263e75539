"""Many envs behind one call. An `Adapter` for each kind of env writes its results into the arrays of a `Pool`."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lab.compile.arrays import CPU
from lab.compile.mirrors import fetch, mirrors
from lab.core.state import State
from lab.env.boundary import EnvFault, fault_of
from lab.env.curriculum import Progress
from lab.env.info import keys_to_read, numbers_in
from lab.env.options import EnvOptions
from lab.spaces.spaces import Columns, Spaces

NOBODY = -1
Marker = Callable[[int], None]
"""Told which env's code is about to run, so that if it hangs or takes the process down, the culprit is known."""
Opponent = Callable[[np.ndarray, int, int], np.ndarray]
"""The opponents' actions for all envs' frames, from the frame of the run and the count of their moves within it."""
TERMINATED, TRUNCATED, RESTARTED, _ENDED = range(4)
"""The rows of `Pool.flags`, which has a column for each seat: an env, or one of its agents.

A seat is restarted if its next step does not follow from this one: a lost Atari life terminates without that.
It has ended if the episode of its whole env is over."""


class Fault(NamedTuple):
    env: int
    field: str
    """What went wrong: step, reset, observation, reward, info, action or action_mask."""
    message: str
    step: int = 0
    """How many steps its pool had begun."""


class EnvSetup(NamedTuple):
    """How a pool's envs are made."""

    kind: type["Adapter"]
    make: Callable[..., Any]
    options: EnvOptions
    spaces: Spaces
    width: int = 1
    """How many envs each adapter steps."""
    cut_at: int | None = None
    """Where the episodes of an evaluation are cut. Such envs are never saved."""
    compiled: bool = False
    opponent: Opponent | None = None
    columns: Sequence[tuple[str, tuple[int, ...], str]] = ()
    """The name, shape and dtype of each entry of `Pool.columns`."""
    device: torch.device = CPU
    """Where compiled code keeps the arrays."""


class Adapter:
    """Steps one env object, which may stand for several envs. `reset` and `step` write into views of its pool's rows.

    Whatever a method raises stops these envs alone.
    """

    awaits_opponent = False
    keeps_info = False
    """Whether it writes each array of `Pool.info` at every step, so that those can stay."""
    on_device = False
    """Whether it works on the mirrors of the arrays, where they have any."""
    programs: Sequence[Any] = ()
    notes: Sequence[str] = ()
    """Why it has no programs."""

    def __init__(self, pool: "Pool", envs: slice) -> None:
        self.pool, self.envs, self.options, self.spaces = pool, envs, pool.setup.options, pool.setup.spaces
        self.rows = rows = slice(envs.start * self.spaces.agents, envs.stop * self.spaces.agents)
        self.frames, self.last, self.reward = pool.frames[rows], pool.last[rows], pool.reward[rows]
        self.actions, self.flags, self.live = pool.actions[rows], pool.flags[:, rows], pool.live[envs]
        self.terminated, self.truncated, self.restarted, self.ended = self.flags

    @property
    def in_programs(self) -> bool:
        """Whether `step` calls only programs and `on_host`, so that a loop need not pause for it."""
        return False

    def reset(self, seeds: Sequence[int], statistics: State) -> None:
        """Makes the env, with these statistics in its wrappers, and writes `frames`."""
        raise NotImplementedError

    def step(self) -> None:
        """From `actions`, writes `reward`, `flags` and `frames`. An env that ends fills `last`, and is reset."""
        raise NotImplementedError

    def prepare(self, steps: int) -> int:
        """Comes before some steps. Returns how many of them it is ready for."""
        return steps

    def save(self) -> list[Any]:
        """An entry for each of its envs, as `capture` gives it."""
        raise NotImplementedError

    def load(self, saved: Sequence[Any]) -> bool:
        """Stands in for `reset`, and finds in `frames` where the envs were. False if they had to start afresh."""
        raise NotImplementedError

    def statistics(self) -> State:
        """Those of its wrappers."""
        return {}

    def close(self) -> None:
        pass

    def log(self, info: Mapping[str, Any], row: int = 0, count: int = 1) -> None:
        """Reads the logged keys of the `info` of `count` of its rows."""
        pool, start = self.pool, self.rows.start + row
        for key in pool.keys:
            if (key in info or "." in key) and (values := numbers_in(info, key, self.options, count)) is not None:
                pool.info_of(key)[start : start + count] = values


class Pool:
    """Steps its adapters one after another. One with a fault is stopped and reported, and the others go on."""

    def __init__(self, setup: EnvSetup, count: int, mark: Marker = lambda env: None, alike: int = 1) -> None:
        """`mark` need not tell apart the envs in each run of `alike`."""
        self.alike = alike
        self.setup, self.mark, seats, actions = setup, mark, count * setup.spaces.agents, setup.spaces.actions
        self.live = np.ones(count, np.bool_)
        """An env that is not live stands still: its steps bring no reward, and never end."""
        self.faults: list[Fault] = []
        self.progress: tuple[int, list[dict[str, float] | None] | None] = 0, None
        """The frame, and in training the latest evaluation of each env's session."""
        self.frames, self.last = (setup.spaces.observations.blank(seats) for _ in range(2))
        self.actions, self.clock = np.zeros((seats, *actions.env_shape), actions.given_dtype), np.zeros(1, np.int64)
        self.reward, self.flags = np.zeros(seats), np.zeros((4, seats), np.bool_)
        self.env_return = np.full(seats, math.nan)
        """Where an episode has ended, the return beneath the spec's wrappers, if it has any."""
        self.ended, self.keys, self.info = self.flags[_ENDED], keys_to_read(setup.options, setup.spaces.form), Columns()
        self.columns = {name: np.zeros((seats, *shape), kind) for name, shape, kind in setup.columns}
        """For memories. `absent`: the step meant nothing for this seat, and is marked as an episode that ends at once.
        `away`: nor will the next step of this episode. The others are `Spaces.goal_columns`."""
        self.digests: dict[int, Any] = {}
        """Of large attributes, which envs may share, while all are being made or saved."""
        self.adapters = self._adapters()

    def _adapters(self) -> list[Adapter]:
        width = self.setup.width
        return [self.setup.kind(self, slice(at, at + width)) for at in range(0, len(self.live), width)]

    def reset(self, seeds: Sequence[int], statistics: Sequence[State]) -> np.ndarray:
        """`statistics` has those of each env's wrappers."""
        return self._start(lambda adapter: adapter.reset(seeds[adapter.envs], statistics[adapter.envs.start]))

    @property
    def in_programs(self) -> bool:
        return self.setup.kind.keeps_info and all(adapter.in_programs for adapter in self.adapters)

    def take(self, actions: np.ndarray) -> None:
        """Begins a step. Each array has a row for each seat. An env has one seat, or one for each of its agents."""
        self.actions[...], self.reward[...], self.flags[...] = actions, 0, False
        self.clock += 1
        for values in self.columns.values():
            values[...] = 0

    def move(self) -> None:
        """Steps the envs. In `info`, a seat that did not give a key then has NaN."""
        if self.info and not self.setup.kind.keeps_info:
            self.info = {}
        self._move(self.adapters)
        if opponent := self.setup.opponent:
            self._let_opponents_move(opponent, 1)

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        """`take` and `move`, for a pool in another process. Gives the arrays that they write."""
        self.take(actions.reshape(self.actions.shape))
        self.move()
        return self.last, self.frames, self.reward, self.flags, self.env_return, self.info, self.columns

    def crossing(self) -> tuple[Sequence[np.ndarray], Sequence[np.ndarray]]:
        """What `move` reads and what it writes, of that which compiled code keeps on a GPU."""
        if not mirrors or self.setup.kind.on_device:
            return (), ()
        cleared = self.reward, self.flags, *self.columns.values()
        return (self.actions, self.live, self.clock, *cleared), (
            self.frames,
            self.last,
            self.env_return,
            self.live,
            *cleared,
        )

    def info_of(self, key: str) -> np.ndarray:
        return self.info[key] if key in self.info else self.info.setdefault(key, np.full(len(self.reward), math.nan))

    def attempt(self, adapter: Adapter, work: Callable[[], None]) -> None:
        """Does `work` unless all the adapter's envs have stopped. If that raises, it stops them."""
        try:
            if 1 in adapter.live.tobytes():
                work()
        except (Exception, SystemExit) as error:
            self._stop(adapter, fault_of("step", error))

    def save(self) -> list[Any]:
        """An entry for each env."""
        saved = {adapter: adapter.save() for adapter in self.adapters if adapter.live.any()}
        self.digests.clear()
        return [entry for adapter in self.adapters for entry in saved.get(adapter, [None] * self.setup.width)]

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Puts the envs back. Returns the frames, and flags for the envs that had to start a new episode."""
        self.frames[:], lost = frames, np.zeros(len(self.live), np.bool_)
        return self._start(lambda adapter: lost[adapter.envs].fill(not adapter.load(saved[adapter.envs]))), lost

    def statistics(self, wanted: np.ndarray) -> list[State]:
        """Of the wrappers of the envs that are flagged."""
        return [self.adapters[env // self.setup.width].statistics() for env in np.flatnonzero(wanted).tolist()]

    def close(self) -> None:
        for adapter in self.adapters:
            self.mark(adapter.envs.start)
            with contextlib.suppress(Exception):
                adapter.close()
        self.mark(NOBODY)

    def progress_of(self, env: int) -> Progress:
        (frame, evaluations), options = self.progress, self.setup.options
        return Progress(frame, options.max_frame, evaluations[env], True) if evaluations else Progress.final(options)

    def _let_opponents_move(self, opponent: Opponent, turn: int) -> None:
        """In all games at once, until each is the learner's to move."""
        while waiting := [one for one in self.adapters if one.live[0] and one.awaits_opponent]:
            self.actions[...] = opponent(self.frames, self.progress[0], turn)
            self._move(waiting)
            turn += 2

    def _move(self, adapters: Sequence[Adapter]) -> None:
        live, mark = self.live.tobytes(), self.mark
        all_live = 0 not in live
        for adapter in adapters:
            if all_live or 1 in live[adapter.envs]:
                if not (all_live and adapter.envs.start % self.alike):
                    mark(adapter.envs.start)
                try:
                    adapter.step()
                except (Exception, SystemExit) as error:
                    self._stop(adapter, fault_of("step", error))
        mark(NOBODY)

    def _start(self, start: Callable[[Adapter], None]) -> np.ndarray:
        for adapter in (adapter for adapter in self.adapters if adapter.live.any()):
            self.mark(adapter.envs.start)
            try:
                start(adapter)
            except (Exception, SystemExit) as error:
                self._stop(adapter, fault_of("reset", error))
        self.mark(NOBODY)
        self.digests.clear()
        if opponent := self.setup.opponent:
            self._let_opponents_move(opponent, 0)
        return self.frames.copy()

    def _stop(self, adapter: Adapter, fault: EnvFault) -> None:
        envs = adapter.envs.start + np.flatnonzero(adapter.live)
        self.faults += [Fault(env, fault.field, str(fault), fetch(self.clock).item()) for env in envs.tolist()]
        adapter.live[:] = adapter.flags[:] = False
