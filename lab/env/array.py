"""Envs that step all their copies in one array operation."""

from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from lab import registry
from lab.compile.arrays import compiled_on
from lab.env.base import Copies, Step
from lab.spec.env_options import EnvOptions


class ArrayEnv:
    """The dynamics of a Gymnasium env on a state array `[N, D]`. Register it under that env's name.

    The Gymnasium env still gives the spaces, the time limit and the rendering. Observations are one flat Box.
    """

    min_copies: ClassVar[int] = 1
    """With fewer copies than this in a process, the Gymnasium env is used: it is the faster one."""

    def start(self, random: np.random.Generator) -> np.ndarray:
        """One copy's first state `[D]`, from that copy's generator."""
        raise NotImplementedError

    def advance(
        self, state: np.ndarray, action: np.ndarray, randoms: Sequence[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves `state` on in place, and returns the rewards and terminations `[N]`. `randoms` are the copies' own."""
        raise NotImplementedError

    def observe(self, state: np.ndarray) -> np.ndarray:
        return state


def find_array_env(options: EnvOptions, copies: int) -> ArrayEnv | None:
    """The array version of the env, if there is one and the spec asks for nothing that it lacks."""
    cls = registry.components("array_env").get(options.name)
    plain = not (options.kwargs or options.wrappers or options.from_pixels or options.frame_skip > 1)
    return cls() if cls and options.array_env and plain and copies >= cls.min_copies else None


class ArrayCopies(Copies):
    def __init__(
        self, dynamics: ArrayEnv, options: EnvOptions, count: int, cut_at: int | None = None, compiled: bool = False
    ) -> None:
        super().__init__(count)
        own_limit = gym.registry[options.name].max_episode_steps if options.name in gym.registry else None
        self.dynamics, self.limit = dynamics, min(options.max_t or own_limit or 2**62, cut_at or 2**62)
        self.steps, self.reward, self.flags = np.zeros(count, np.int64), np.zeros(count), np.zeros((3, count), np.bool_)
        self.compiles = compiled

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        self.randoms = [np.random.default_rng(seed) for seed in seeds]  # as Gymnasium seeds its envs
        self.state = np.asfortranarray([self.dynamics.start(random) for random in self.randoms])
        self.frames = self._observed()
        self.actions: np.ndarray | None = None
        return self.frames.copy()

    def step(self, actions: np.ndarray) -> Step:
        if self.actions is None:
            self.actions = actions.copy()
            self.arrays = (self.state, self.actions, self.live, self.steps, self.reward, self.flags, self.frames)
            self.program = self.compiles and compiled_on(self.dynamics, self._advance, self.arrays)
        self.actions[...] = actions
        if not (self.program and self.program()):
            self._advance(self.dynamics, *self.arrays, randoms=self.randoms, all_live=bool(self.live.all()))
        next_obs = obs = self.frames.copy()
        flags = self.flags.copy()
        if len(over := flags[2].nonzero()[0]):
            for index in over.tolist():
                self.state[index], self.steps[index] = self.dynamics.start(self.randoms[index]), 0
            obs = np.where(flags[2, :, None], self._observed(), next_obs)
        return Step(next_obs, self.reward.copy(), flags[0], flags[1], flags[2], obs)

    def _advance(self, dynamics: ArrayEnv, *arrays: Any, randoms: Any = None, all_live: bool = False) -> None:
        """In place, so that it can be compiled. That goes without generators, so an env that draws stays in NumPy."""
        state, actions, live, steps, reward, flags, frames = arrays
        before = state if all_live else state.copy()
        reward[:], flags[0] = dynamics.advance(state, actions, randoms)
        steps += 1
        flags[1] = steps >= self.limit
        if not all_live:
            state[:], reward[:] = np.where(live[:, None], state, before), np.where(live, reward, 0.0)
            flags[:] = flags & live
        flags[2] = flags[0] | flags[1]
        frames[:] = dynamics.observe(state)

    def save(self) -> list[Any]:
        generators = (random.bit_generator.state for random in self.randoms)
        return list(zip(self.state.tolist(), self.steps.tolist(), generators, strict=True))

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        self.reset([0] * len(saved))
        for index, (state, steps, generator) in enumerate(saved):
            self.state[index], self.steps[index], self.randoms[index].bit_generator.state = state, steps, generator
        return np.zeros(len(saved), np.bool_)

    def _observed(self) -> np.ndarray:
        return self.dynamics.observe(self.state).astype(np.float32, order="C")
