"""Envs that step all their copies in one array operation."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lab.compile.arrays import compiled_on
from lab.core import registry
from lab.core.state import State, capture, restore
from lab.env.attributes import EnvAttributes
from lab.env.make import decoded
from lab.env.pool import RESTARTED, TERMINATED, TRUNCATED, Adapter
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions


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
    return bool(attributes.all_changes())


class ArrayAdapter(Adapter):
    """Its envs' whole state is an array, their generators, and the attributes of the `ArrayEnv`."""

    def reset(self, seeds: Sequence[int], statistics: State) -> None:
        options, setup, count, self.seeds = self.options, self.pool.setup, len(seeds), seeds
        own_limit = gym.registry[options.name].max_episode_steps if options.name in gym.registry else None
        self.dynamics, self.limit = setup.make(), min(options.max_t or own_limit or 2**62, setup.cut_at or 2**62)
        self.randoms = [np.random.default_rng(seed) for seed in seeds]  # as Gymnasium seeds its envs
        self.state = np.asfortranarray([self.dynamics.start(random) for random in self.randoms])
        self.attributes = EnvAttributes({} if setup.cut_at else {0: self.dynamics}, self.pool.digests)
        self.ages, self.info = np.zeros(count, np.int64), np.full((len(self.pool.keys), count), np.nan)
        self.notes: list[str] = []
        self.arrays: tuple[np.ndarray, ...] = ()
        self.gives_info, self.fresh = False, self.frames.copy()
        self._write(self.dynamics, self.state, self.frames)

    def step(self, actions: np.ndarray) -> None:
        if not self.arrays:
            self.arrays = (actions.copy(), self.state, self.live, self.ages, self.reward, self.flags)
            self.arrays += (self.frames, self.info)
            if self.pool.setup.compiled:
                self.program = compiled_on(self.dynamics, self._advance, self.arrays, self.notes)
        self.arrays[0][...] = actions
        if not (self.program and self.program()):
            self._advance(self.dynamics, *self.arrays, randoms=self.randoms, all_live=bool(self.live.all()))
        if self.gives_info:
            self.log(dict(zip(self.pool.keys, self.info, strict=True)), 0, len(actions))
        if 1 in self.ended.tobytes():
            for index in (ended := self.ended.nonzero()[0].tolist()):
                self.state[index], self.ages[index] = self.dynamics.start(self.randoms[index]), 0
            self.last[:] = self.frames
            self._write(self.dynamics, self.state, self.fresh)
            for index in ended:  # the others keep their bits
                self.frames[index] = self.fresh[index]

    def _advance(self, dynamics: ArrayEnv, *arrays: Any, randoms: Any = None, all_live: bool = False) -> None:
        """In place, so that it can be compiled. That goes without generators, so an env that draws stays in NumPy."""
        actions, state, live, ages, reward, flags, frames, values = arrays
        before = state if all_live else state.copy()
        reward[:], flags[TERMINATED], *more = dynamics.advance(state, self.spaces.actions.nested(actions), randoms)
        ages += 1
        flags[TRUNCATED] = (ages >= self.limit) | more[0] if more else ages >= self.limit
        for row, key in enumerate(self.pool.keys if len(more) > 1 else ()):
            self.gives_info, values[row] = True, more[1].get(key, np.nan)
        if not all_live:
            state[:], reward[:] = np.where(live[:, None], state, before), np.where(live, reward, 0.0)
            flags[:] = flags & live
        flags[RESTARTED:] = flags[TERMINATED] | flags[TRUNCATED]
        self._write(dynamics, state, frames)

    def save(self) -> list[Any]:
        changes = self.attributes.all_changes()
        rows = zip(self.state.tolist(), self.ages.tolist(), self.randoms, self.seeds, strict=True)
        return [(*capture(row), changes) for row in rows]

    def load(self, saved: Sequence[Any]) -> bool:
        frames = self.frames.copy()
        self.reset([own[3] if own else 0 for own in saved], {})  # so that its attributes begin as they did
        for index, (state, age, generator, *_) in ((index, own) for index, own in enumerate(saved) if own):
            self.state[index], self.ages[index] = state, age
            restore(self.randoms[index], generator)
        self.attributes.load(next(filter(None, saved))[4])
        self.frames[:] = frames
        return True

    def _write(self, dynamics: ArrayEnv, state: np.ndarray, frames: np.ndarray) -> None:
        self.spaces.write(dynamics.observe(state), dynamics.action_mask(state), frames)
