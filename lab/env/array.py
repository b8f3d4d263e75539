"""Envs that step all their copies in one array operation."""

import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lab.compile.arrays import compiled_on
from lab.core import registry
from lab.core.state import State
from lab.env.arguments import decoded
from lab.env.base import Copies, Step
from lab.env.info import logged_keys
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


def find_array_env(options: EnvOptions, spaces: Spaces | None = None) -> ArrayEnv | None:
    """The array version of the env, if there is one and the spec asks for nothing that it lacks."""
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
    return cls(**kwargs)


def first_step(dynamics: ArrayEnv, spaces: Spaces) -> tuple[Any, ...]:
    random, actions = np.random.default_rng(0), spaces.actions
    action = actions.nested(actions.to_env(np.zeros((1, *actions.shape), actions.dtype)))
    return dynamics.advance(np.array([dynamics.start(random)]), action, [random])


class ArrayCopies(Copies):
    def __init__(
        self,
        dynamics: ArrayEnv,
        options: EnvOptions,
        spaces: Spaces,
        count: int,
        cut_at: int | None = None,
        compiled: bool = False,
    ) -> None:
        super().__init__(count)
        own_limit = gym.registry[options.name].max_episode_steps if options.name in gym.registry else None
        self.dynamics, self.limit = dynamics, min(options.max_t or own_limit or 2**62, cut_at or 2**62)
        self.steps, self.reward, self.flags = np.zeros(count, np.int64), np.zeros(count), np.zeros((3, count), np.bool_)
        self.compiles, self.options, self.spaces = compiled, options, spaces
        self.info = np.full((len(keys := logged_keys(options, spaces.form)), count), np.nan)
        self.keys = list(keys)
        self.gives_info = False

    def reset(self, seeds: Sequence[int], statistics: Sequence[State] = ()) -> np.ndarray:
        self.randoms = [np.random.default_rng(seed) for seed in seeds]  # as Gymnasium seeds its envs
        self.state = np.asfortranarray([self.dynamics.start(random) for random in self.randoms])
        self.frames = self._observed()
        self.actions: np.ndarray | None = None
        return self.frames.copy()

    def step(self, actions: np.ndarray) -> Step:
        if self.actions is None:
            self.actions = actions.copy()
            self.arrays = (
                self.state,
                self.actions,
                self.live,
                self.steps,
                self.reward,
                self.flags,
                self.frames,
                self.info,
            )
            self.program = self.compiles and compiled_on(self.dynamics, self._advance, self.arrays)
        self.actions[...] = actions
        if not (self.program and self.program()):
            self._advance(self.dynamics, *self.arrays, randoms=self.randoms, all_live=bool(self.live.all()))
        next_obs = obs = self.frames.copy()
        flags, info = self.flags.copy(), dict(zip(self.keys, self.info, strict=True)) if self.gives_info else None
        if len(over := flags[2].nonzero()[0]):
            for index in over.tolist():
                self.state[index], self.steps[index] = self.dynamics.start(self.randoms[index]), 0
            obs = np.where(flags[2, :, None], self._observed(), next_obs)
        return Step(next_obs, self.reward.copy(), flags[0], flags[1], flags[2], obs, None, info)

    def _advance(self, dynamics: ArrayEnv, *arrays: Any, randoms: Any = None, all_live: bool = False) -> None:
        """In place, so that it can be compiled. That goes without generators, so an env that draws stays in NumPy."""
        state, actions, live, steps, reward, flags, frames, values = arrays
        before = state if all_live else state.copy()
        reward[:], flags[0], *more = dynamics.advance(state, self.spaces.actions.nested(actions), randoms)
        steps += 1
        flags[1] = (steps >= self.limit) | more[0] if more else steps >= self.limit
        for row, key in enumerate(self.keys if len(more) > 1 else ()):
            self.gives_info, values[row] = True, more[1].get(key, np.nan)
        if not all_live:
            state[:], reward[:] = np.where(live[:, None], state, before), np.where(live, reward, 0.0)
            flags[:] = flags & live
        flags[2] = flags[0] | flags[1]
        self._write(dynamics, state, frames)

    def save(self) -> list[Any]:
        generators = (random.bit_generator.state for random in self.randoms)
        return list(zip(self.state.tolist(), self.steps.tolist(), generators, strict=True))

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        self.reset([0] * len(saved))
        for index, (state, steps, generator) in enumerate(saved):
            self.state[index], self.steps[index], self.randoms[index].bit_generator.state = state, steps, generator
        return np.zeros(len(saved), np.bool_)

    def _observed(self) -> np.ndarray:
        self._write(self.dynamics, self.state, frames := self.spaces.observations.blank(len(self.state)))
        return frames

    def _write(self, dynamics: ArrayEnv, state: np.ndarray, frames: np.ndarray) -> None:
        self.spaces.write(dynamics.observe(state), dynamics.action_mask(state), frames)
