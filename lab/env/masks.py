"""Finds the action mask of any kind of env, and puts it into `info`, where the rest of the lab reads it."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np

from lab.env.layers import in_processes, owner_of
from lab.spaces.actions import Actions
from lab.spaces.masks import KEYS, mask_flags, mask_in


class MaskReader:
    """Reads a method or an attribute `action_masks`, as sb3-contrib's envs have it.

    One named `action_mask` may mean something else, so it counts only if it fits the actions.
    """

    unsaved = ("env", "source", "looked", "actions")

    def __init__(self, env: Any, space: gym.Space[Any], obeyed: bool, batch: tuple[int, ...] = ()) -> None:
        """`batch` has the width of a vector env."""
        self.env, self.space, self.batch, self.looked = env, space, batch, not obeyed
        self.source: Callable[[Any], Any] | None = None

    @cached_property
    def actions(self) -> Actions:
        return Actions.of(self.space)

    def added(self, info: dict[str, Any], agent: Any = None) -> dict[str, Any]:
        """`info` with the mask, which in a game is this agent's."""
        if not self.looked:  # only now, since an attribute may not exist before a reset
            self.source, self.looked = self._find(KEYS[1]), True
            with contextlib.suppress(Exception):
                if not self.source and (source := self._find(KEYS[0])) and (mask := source(agent)) is not None:
                    mask_flags(self.actions, mask, self.batch)
                    self.source = source
        return {**info, KEYS[0]: self.source(agent)} if self.source and mask_in(info) is None else info

    def _find(self, name: str) -> Callable[[Any], Any] | None:
        core, owner = getattr(self.env, "unwrapped", None), owner_of(self.env, name)
        if self.batch and not isinstance(owner, gym.vector.VectorEnv):
            if in_processes(core, name):
                return lambda _: _rows(list(core.call(name)))  # type: ignore[union-attr]
            if owners := [own for env in getattr(core, "envs", ()) if (own := owner_of(env, name)) is not None]:
                return lambda _: _rows([self._read(own, name, None) for own in owners])
        return None if owner is None else partial(self._read, owner, name)

    def _read(self, owner: Any, name: str, agent: Any) -> Any:
        """A game's takes the agent, or gives all agents' masks, or the mover's."""
        mask = getattr(owner, name)
        if callable(mask):
            mask = mask(agent) if agent is not None and inspect.signature(mask).parameters else mask()
        if agent is None:
            return _rows(mask) if isinstance(owner, gym.vector.VectorEnv) else mask
        names = list(getattr(self.env, "possible_agents", None) or self.env.agents)
        if isinstance(mask, Mapping) and mask.keys() & set(names):
            return mask.get(agent)
        if isinstance(mask, np.ndarray | list) and len(mask) and np.shape(mask[0]) == (self.actions.size,):
            return mask[(names if len(mask) == len(names) else self.env.agents).index(agent)]
        return mask


def _rows(masks: Any) -> Any:
    """A list has a mask for each env, in any form."""
    return np.fromiter(masks, object, len(masks)) if isinstance(masks, list) else masks


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """For an ordinary env. A result in the wrong form is left for the boundary to name."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.masks = MaskReader(env, env.action_space, obeyed=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result: Any = self.env.reset(seed=seed, options=options)
        fits = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)
        return (result[0], self.masks.added(result[1])) if fits else result

    def step(self, action: Any) -> Any:
        if not self.masks.source:
            return self.env.step(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if isinstance(info, dict | None) and not terminated:
            info = self.masks.added(info or {})
        return observation, reward, terminated, truncated, info
