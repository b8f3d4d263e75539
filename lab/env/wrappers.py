"""Wrappers that the `env` block turns on. None carries anything from one episode to the next."""

import contextlib
import math
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from lab.env.boundary import EnvFault, as_reward
from lab.env.info import folded, logged_part
from lab.env.layers import owner_of
from lab.spaces.actions import Actions
from lab.spaces.masks import mask_flags
from lab.spec.env_options import EnvOptions

Outcome = tuple[Any, Any, bool, bool, dict[str, Any]]
Kind = TypeVar("Kind")


class FrameSkip(gym.Wrapper[Any, Any, Any, Any]):
    """Repeats each action, and sums up the rewards and the logged keys of `info`."""

    def __init__(self, env: gym.Env[Any, Any], options: EnvOptions) -> None:
        super().__init__(env)
        self.options = options

    def step(self, action: Any) -> Outcome:
        total: Any = 0.0
        infos = []
        for _ in range(self.options.frame_skip):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + np.asarray(reward, float)[()]  # a wrapper may yet weigh a vector of rewards
            infos.append(logged_part(info, self.options) if isinstance(info, dict) else {})
            if terminated or truncated:
                break
        return (
            observation,
            total,
            terminated,
            truncated,
            (info or {}) | folded(infos, self.options) if any(infos) else info,
        )


class OwnReturn(gym.Wrapper[Any, Any, Any, Any]):
    """Sums the rewards beneath the spec's wrappers, until its owner clears `total`. A vector of them makes it NaN."""

    def __init__(self, env: gym.Env[Any, Any], options: EnvOptions) -> None:
        super().__init__(env)
        self.options, self.total, self.infos = options, 0.0, list[dict[str, Any]]()

    def step(self, action: Any) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.options.log_info and isinstance(info, dict):
            self.infos.append(logged_part(info, self.options, strict=False))
        try:
            self.total += as_reward(reward)
        except EnvFault:
            self.total = math.nan
        return observation, reward, terminated, truncated, info


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Puts what `action_masks()` gives, as sb3-contrib's envs have it, where Gymnasium's envs put their masks."""

    source: tuple[Any, str] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result: Any = self.env.reset(seed=seed, options=options)
        if "source" not in vars(self):  # an attribute may not have existed until now
            self.source = mask_source(self.env)
        if self.source and isinstance(result, tuple) and len(result) == 2:
            return result[0], self._with_mask(result[1])
        return result

    def step(self, action: Any) -> Any:
        if not self.source:
            return self.env.step(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: Any) -> Any:
        if not (self.source and isinstance(info, dict | None)):
            return info
        masks = getattr(*self.source)
        return {"action_mask": masks() if callable(masks) else masks} | (info or {})


def mask_source(env: gym.Env[Any, Any]) -> tuple[Any, str] | None:
    """The part of the env and its member. One named `action_mask` may mean something else, so it has to fit."""
    if (owner := owner_of(env, "action_masks")) is not None:
        return owner, "action_masks"
    with contextlib.suppress(Exception):
        mask = (owner := owner_of(env, "action_mask")).action_mask
        mask_flags(Actions.of(env.action_space), mask := mask() if callable(mask) else mask)
        return None if mask is None else (owner, "action_mask")
    return None


class AllSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Above the spec's wrappers: where one has taken several steps and passed on the last `info`, sums up them all."""

    def __init__(self, env: gym.Env[Any, Any], beneath: OwnReturn) -> None:
        super().__init__(env)
        self.beneath = beneath

    def step(self, action: Any) -> Outcome:
        steps, options = self.beneath.infos, self.beneath.options
        steps.clear()
        observation, reward, terminated, truncated, info = self.env.step(action)
        if len(steps) > 1 and isinstance(info, dict):
            given = logged_part(info, options, strict=False)
            kept = [{key: x for key, x in own.items() if given.get(key) == steps[-1].get(key)} for own in steps]
            info = info | folded(kept, options)
        return observation, reward, terminated, truncated, info


class Pictures(gym.Wrapper[Any, Any, Any, Any]):
    """Renders bytes, also where the env draws in floats from 0 to 1, or in flags."""

    def render(self) -> Any:
        frame = self.env.render()
        pixels = np.asarray(frame)
        if pixels.dtype.kind not in "biuf" or pixels.ndim not in (2, 3):
            raise TypeError(f"render() gave {type(frame).__name__} in place of a picture, an array [height, width, 3]")
        if pixels.dtype == np.uint8:
            return pixels
        scale = 255.0 if pixels.dtype.kind in "bf" and pixels.max() <= 1.001 else 1.0
        return (pixels * scale).round().clip(0, 255).astype(np.uint8)


def find_wrapper(env: Any, kind: type[Kind]) -> Kind | None:
    while isinstance(env, gym.Wrapper) and not isinstance(env, kind):
        env = env.env
    return env if isinstance(env, kind) else None
