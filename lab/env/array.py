"""Envs that step all their copies in one array operation."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lab.compile.arrays import CPU, ArrayProgram, arrays_of, compiled_on, put_back, stays_in_numpy
from lab.compile.checking import Stale
from lab.compile.disguise import possibly
from lab.compile.mirrors import fetch, mirrors, send
from lab.compile.tape import on_host, spoil
from lab.core import registry
from lab.core.errors import Untraceable
from lab.core.state import State, capture, restore
from lab.env.attributes import EnvAttributes
from lab.env.draws import AHEAD, DrawsAhead
from lab.env.info import expose_nans
from lab.env.make import decoded
from lab.env.options import EnvOptions
from lab.env.pool import RESTARTED, TERMINATED, TRUNCATED, Adapter
from lab.ops.streams import Streams
from lab.spaces.spaces import Spaces

_STARTS_AHEAD, _TRIED_STEPS = 64, 8
"""How many first states each copy may draw ahead, and over how many steps a new program is compared with NumPy."""


class ArrayEnv:
    """The dynamics of a Gymnasium env on a state array `[N, D]`. Register it under that env's name.

    The Gymnasium env still gives the spaces, the time limit and the rendering. Its constructor may take `env.kwargs`.
    """

    def start(self, random: np.random.Generator) -> np.ndarray:
        """One copy's first state `[D]`, from that copy's generator."""
        raise NotImplementedError

    def advance(self, state: np.ndarray, action: np.ndarray, randoms: Sequence[np.random.Generator]) -> tuple[Any, ...]:
        """Moves `state` on in place. `randoms` are the copies' own.

        Returns the rewards and terminations `[N]`; then, if it has them, the truncations, and a dict of `info`.
        """
        raise NotImplementedError

    def observe(self, state: np.ndarray) -> Any:
        """An array, or a dict of them, with a row for each copy."""
        return state

    def action_mask(self, state: np.ndarray) -> np.ndarray | None:
        return None


def find_array_env(options: EnvOptions, spaces: Spaces | None = None) -> Callable[[], ArrayEnv] | None:
    """What makes the array version of the env, if there is one and the spec asks for nothing that it lacks."""
    cls, kwargs = registry.components("array_env").get(options.name), decoded(options.kwargs, "env.kwargs")
    if not (cls and options.is_bare) or (spaces and spaces.needs_single_copies):
        return None
    masked = spaces and spaces.observations.mask_size and not spaces.observations.mask_path
    try:
        inspect.signature(cls).bind(**kwargs)
    except TypeError:
        return None
    if masked and cls.action_mask is ArrayEnv.action_mask:
        return None
    if options.log_info and spaces:
        _, _, *more = first_step(cls(**kwargs), spaces)
        if len(more) < 2 or options.log_info.keys() - more[1].keys():
            return None
    return lambda: cls(**decoded(options.kwargs, "env.kwargs"))


def first_step(dynamics: ArrayEnv, spaces: Spaces) -> tuple[Any, ...]:
    random, actions = np.random.default_rng(0), spaces.actions
    action = actions.nested(actions.to_env(np.zeros((1, *actions.shape), actions.dtype)))
    return dynamics.advance(np.array([dynamics.start(random)]), action, [random])


def keeps_state(dynamics: ArrayEnv, spaces: Spaces) -> bool:
    """Whether it changes its own attributes. Sessions must not share such an object."""
    attributes = EnvAttributes({0: dynamics})
    with contextlib.suppress(Exception):  # its sessions will say what is wrong
        first_step(dynamics, spaces)
        for random in [np.random.default_rng(0)] * _STARTS_AHEAD:
            dynamics.start(random)
    return bool(attributes.all_changes())


class ArrayAdapter(Adapter):
    """Its envs' whole state is an array, their generators, and the attributes of the `ArrayEnv`.

    Compiled, it draws the first states of episodes ahead, and Python has a part only when an env runs out of those.
    One that draws as it steps, or changes its attributes, needs Python at each reset, so that all keeps its order.
    """

    keeps_info = True
    notes: list[str]

    def reset(self, seeds: Sequence[int], statistics: State) -> None:
        options, setup, count, self.seeds = self.options, self.pool.setup, len(seeds), seeds
        if self.programs:
            self._reseed()
            return
        own_limit = gym.registry[options.name].max_episode_steps if options.name in gym.registry else None
        self.dynamics, self.limit = setup.make(), min(options.time_limit or own_limit or 2**62, setup.cut_at or 2**62)
        self.randoms = [np.random.default_rng(seed) for seed in seeds]  # as Gymnasium seeds its envs
        self.state = np.asfortranarray([self.dynamics.start(random) for random in self.randoms])
        self.attributes = EnvAttributes({} if setup.cut_at else {0: self.dynamics}, self.pool.digests)
        self.ages, self.left = np.zeros((2, count), np.int64)
        self.starts = np.zeros((count * _STARTS_AHEAD, *self.state.shape[1:]), self.state.dtype)
        """First states that were drawn ahead. Each env has `left` of them from its row in `shares`, the next last."""
        self.shares, self.needy = np.arange(count) * _STARTS_AHEAD, np.zeros(count, np.bool_)
        self.fresh, self.notes = self.frames.copy(), list[str]()
        self.draws: DrawsAhead | None = None
        self.programs: list[ArrayProgram] = []
        self.ahead, self.untried, self.steady = 1, setup.compiled, True
        self._write(self.dynamics, self.state, self.frames)

    def _reseed(self) -> None:
        """In place, for another evaluation."""
        self._settle(envs := range(len(self.seeds)))
        self.randoms[:], self.ages[:], self.left[:] = map(np.random.default_rng, self.seeds), 0, 0
        self.state[:] = [self.dynamics.start(random) for random in self.randoms]
        self._refill(envs)
        self._write(self.dynamics, self.state, self.frames)

    @property
    def in_programs(self) -> bool:
        """One that changes its attributes needs Python to look at them before each step."""
        return self.untried or (self.steady and bool(self.programs))

    def step(self) -> None:
        if self.untried:
            self._compile()
        if not (self.programs and self.programs[0]()):
            self._give_up()
            self._on_host(partial(self._advance, self.dynamics, self.randoms))
        if self.ahead == 1 or self.pool.setup.device == CPU:  # see `prepare`
            self._on_host(self._restock, self.needy)
        if not (self.programs and self.programs[1](self.ended)):
            self._give_up()
            self._on_host(partial(self._restart, self.dynamics), self.ended)

    def prepare(self, steps: int) -> int:
        """A CUDA graph cannot pause, so each env gets a start for every step."""
        if self.ahead == 1 or self.pool.setup.device == CPU:
            return 1 if self.untried else steps
        np.less(fetch(self.left), steps := min(steps, self.ahead // 2), out=self.needy)
        self.pool.attempt(self, self._restock)
        send(self.left)
        send(self.starts)
        return steps

    def _on_host(self, function: Callable[[], None], when: np.ndarray | None = None) -> None:
        arrays = arrays_of(self._owners, bulk=True) if mirrors else ()
        on_host(partial(self.pool.attempt, self, function), when, arrays, arrays)

    def _compile(self) -> None:
        self.untried, device = False, self.pool.setup.device
        action, twin = copy.deepcopy((self.spaces.actions.nested(self.actions), self.dynamics))
        self.steady = not keeps_state(copy.deepcopy(twin), self.spaces)
        try:
            if not (self.steady or device == CPU):
                raise Untraceable("it changes its attributes")
            draws = DrawsAhead(
                self.randoms, lambda randoms: self._log(twin.advance(self.state.copy(), action, randoms))
            )
        except Exception as error:
            self.notes.append(stays_in_numpy(self.dynamics, error))
            return
        self.draws = draws if draws.calls else None
        self._refill(range(len(self.randoms)))
        for function in (self._advance, self._restart):
            if not (program := compiled_on(self.dynamics, function, (), self.notes, self._owners, device)):
                self._give_up()
                return
            self.programs.append(program)
        if self._strays():
            self.notes.append(stays_in_numpy(self.dynamics, Untraceable("its program gave other results than NumPy")))
            self._give_up()
        elif self.steady and not (self.draws or self.pool.setup.cut_at):
            self.ahead = _STARTS_AHEAD
        self.prepare(_STARTS_AHEAD)

    def _strays(self) -> bool:
        """Tries some steps of random play, since a first one often leaves much at 0."""
        state, actions, random = self.programs[0].state, self.spaces.actions, Streams(self.seeds[:1], block=0)
        before, outputs = [fetch(values).copy() for values in state], torch.zeros(1, len(self.state), actions.size)
        try:
            for _ in range(_TRIED_STEPS):
                put_back([self.actions], [actions.to_env(actions.uniform(outputs, random).numpy()[0])])
                if self.programs[0].strays():
                    return True
                self.programs[0].program.run()
                if fetch(self.ended).any():
                    break
        except IndexError:  # NumPy raised too, as for an action that a mask forbids
            pass
        finally:
            put_back(state, before)
        return False

    def verify(self) -> None:
        if self.ahead > 1 and self.attributes.all_changes():
            raise Stale(f"{type(self.dynamics).__name__}.start has changed an attribute, and was called ahead")
        for program in self.programs:
            program.verify()

    @property
    def _owners(self) -> list[Any]:
        return [self, self.draws, self.pool]

    def _give_up(self) -> None:
        for label in filter(None, [program.change() for program in self.programs[:1]]):
            self.notes.append(stays_in_numpy(self.dynamics, Untraceable(f"it reads {label}, which has changed")))
        if self.programs or self.draws:
            spoil()
            self._settle(range(len(self.randoms)))
            self.programs, self.draws, self.ahead = [], None, 1

    def _advance(self, dynamics: ArrayEnv, randoms: Any = None) -> None:
        state, live, flags = self.state, self.live, self.flags
        before = state if (all_live := not possibly(~live)) else state.copy()
        step = partial(dynamics.advance, state, self.spaces.actions.nested(self.actions))
        results = self.draws.lend(step) if self.draws else step(randoms)
        self.reward[:], flags[TERMINATED], *more = results
        self.ages += 1
        flags[TRUNCATED] = (self.ages >= self.limit) | more[0] if more else self.ages >= self.limit
        self._log(results)
        if not all_live:
            state[:], self.reward[:] = _where(live, state, before), np.where(live, self.reward, 0.0)
            flags[:RESTARTED] &= live
        flags[RESTARTED:] = flags[TERMINATED] | flags[TRUNCATED]
        self.needy[:] = self.ended > self.left
        if self.draws:
            self.needy |= self.draws.used == AHEAD
        self._write(dynamics, state, self.frames)

    def _log(self, results: tuple[Any, ...]) -> None:
        info = results[3] if len(results) > 3 else {}
        for key in self.pool.keys:
            if key in info or key in self.pool.info:
                self.pool.info_of(key)[self.rows] = info.get(key, np.nan)
            if key in info and key in self.options.constraints:
                expose_nans(self.pool.info[key][self.rows])

    def _restock(self) -> None:
        for env in (needy := self.needy.nonzero()[0].tolist()):
            self._settle([env])
            if not self.draws or self.ended[env] > self.left[env]:
                share, left = self.starts[env * _STARTS_AHEAD :], self.left.item(env)
                new = list(map(self.dynamics.start, [self.randoms[env]] * (self.ahead - left)))
                share[: self.ahead], self.left[env] = [*new[::-1], *share[:left]], self.ahead
        self._refill(needy)

    def _restart(self, dynamics: ArrayEnv) -> None:
        ended = self.ended
        self.left -= ended
        self.state[:] = _where(ended, self.starts.take(self.shares + self.left % _STARTS_AHEAD, 0), self.state)
        self.ages[ended], self.last[:] = 0, self.frames
        self._write(dynamics, self.state, self.fresh)
        self.frames[:] = _where(ended, self.fresh, self.frames)  # the others keep their bits

    def _settle(self, envs: Iterable[int]) -> None:
        for env in envs if self.draws else ():
            self.draws.settle(env)  # type: ignore[union-attr]

    def _refill(self, envs: Iterable[int]) -> None:
        for env in envs if self.draws else ():
            self.draws.refill(env)  # type: ignore[union-attr]

    def save(self) -> list[Any]:
        for array in arrays_of([self, self.draws]):
            fetch(array)
        self._settle(envs := range(len(self.randoms)))
        changes, starts = self.attributes.all_changes(), np.split(self.starts, len(envs))
        rows = zip(self.state.tolist(), self.ages.tolist(), self.randoms, self.seeds, strict=True)
        saved = [
            (*capture(row), changes, own[:left].tolist())
            for row, own, left in zip(rows, starts, self.left, strict=True)
        ]
        self._refill(envs)
        for array in arrays_of([self.draws], bulk=True):
            send(array)
        return saved

    def load(self, saved: Sequence[Any]) -> bool:
        frames = self.frames.copy()
        self.reset([own[3] if own else 0 for own in saved], {})  # so that its attributes begin as they did
        for env, (state, age, generator, _, _, starts) in ((env, own) for env, own in enumerate(saved) if own):
            self.state[env], self.ages[env], self.left[env] = state, age, len(starts)
            self.starts[env * _STARTS_AHEAD :][: len(starts)] = starts or 0
            restore(self.randoms[env], generator)
        self.attributes.load(next(filter(None, saved))[4])
        self.frames[:] = frames
        return True

    def _write(self, dynamics: ArrayEnv, state: np.ndarray, frames: np.ndarray) -> None:
        self.spaces.write(dynamics.observe(state), dynamics.action_mask(state), frames)


def _where(flags: np.ndarray, flagged: np.ndarray, others: np.ndarray) -> np.ndarray:
    """By rows."""
    return np.where(flags.reshape(-1, *[1] * (others.ndim - 1)), flagged, others)
