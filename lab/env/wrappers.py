"""Wrappers that the `env` block turns on. None carries anything from one episode to the next."""

import math
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from lab.env.boundary import EnvFault, as_reward
from lab.env.info import folded, logged_part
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

    total = 0.0

    def step(self, action: Any) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(action)
        try:
            self.total += as_reward(reward)
        except EnvFault:
            self.total = math.nan
        return observation, reward, terminated, truncated, info


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Puts what `action_masks()` gives, as sb3-contrib's envs have it, where Gymnasium's envs put their masks."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: Any) -> Any:
        if not isinstance(info, dict | None):
            return info
        masks = self.env.get_wrapper_attr("action_masks")
        return {"action_mask": masks() if callable(masks) else masks} | (info or {})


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
