"""The wrappers that the `env` block turns on."""

import math
from typing import Any, cast

import gymnasium as gym
import numpy as np

from lab.env.boundary import EnvFault, as_reward
from lab.env.info import folded, logged_part
from lab.env.options import EnvOptions

_MAX_NOOPS = 30
_Outcome = tuple[Any, Any, bool, bool, dict[str, Any]]


class FrameSkip(gym.Wrapper[Any, Any, Any, Any]):
    """Repeats each action, and sums up the rewards and the logged keys of `info`."""

    def __init__(self, env: gym.Env[Any, Any], options: EnvOptions) -> None:
        super().__init__(env)
        self.options = options

    def step(self, action: Any) -> _Outcome:
        total: Any = 0.0
        infos = []
        for _ in range(self.options.frame_skip):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + np.asarray(reward, float)[()]  # a wrapper may yet weigh a vector of rewards
            infos.append(logged_part(info, self.options) if isinstance(info, dict) else {})
            if terminated or truncated:
                break
        info = (info or {}) | folded(infos, self.options) if any(infos) else info
        return observation, total, terminated, truncated, info


class OwnReturn(gym.Wrapper[Any, Any, Any, Any]):
    """Sums the rewards beneath the spec's wrappers, until its owner clears `total`. A vector of them makes it NaN."""

    unsaved = ("total", "infos")

    def __init__(self, env: gym.Env[Any, Any], options: EnvOptions) -> None:
        super().__init__(env)
        self.options, self.total, self.infos = options, 0.0, list[dict[str, Any]]()

    def step(self, action: Any) -> _Outcome:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.options.log_info and isinstance(info, dict):
            self.infos.append(logged_part(info, self.options, strict=False))
        try:
            self.total += as_reward(reward)
        except EnvFault:
            self.total = math.nan
        return observation, reward, terminated, truncated, info


class AllSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Above the spec's wrappers: where one has taken several steps and passed on the last `info`, sums up them all."""

    def __init__(self, env: gym.Env[Any, Any], beneath: OwnReturn) -> None:
        super().__init__(env)
        self.beneath = beneath

    def step(self, action: Any) -> _Outcome:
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


class AtariGame(gym.Wrapper[Any, Any, Any, Any]):
    """The standard way to play Atari games (Mnih et al. 2015; Machado et al. 2018).

    It has random no-ops and FIRE at the start, action repeat, and the maximum of the last two screens.
    An episode is a whole game with its raw score. `info["life_lost"]` tells the learner of a lost life.
    """

    def __init__(self, env: gym.Env[Any, Any], skip: int) -> None:
        super().__init__(env)
        self.skip = skip
        self.game = cast(Any, env.unwrapped)
        self.fires = not self.game.continuous and self.game.get_action_meanings()[1] == "FIRE"
        self.lives = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        ale = self.game.ale
        for _ in range(self.np_random.integers(1, _MAX_NOOPS + 1)):
            ale.act(0)
        if ale.game_over():
            ale.reset_game()
        self.lives = ale.lives()
        observation = self.step(1)[0] if self.fires else self._screen()
        return observation, info

    def step(self, action: Any) -> _Outcome:
        ale, total, screens = self.game.ale, 0.0, []
        for remaining in reversed(range(self.skip)):
            if remaining < 2 or self.game.continuous:
                screen, reward, terminated, truncated, info = self.env.step(action)
                screens.append(screen)
            else:  # a screen that nobody sees need not be drawn
                reward = ale.act(self.game._action_set[action])
            total += float(reward)
        lives, self.lives = self.lives, ale.lives()
        screen = np.maximum(*screens[-2:]) if len(screens) > 1 and screen.ndim > 1 else screen
        return screen, total, terminated, truncated, info | {"life_lost": self.lives < lives}

    def _screen(self) -> Any:
        return self.env.step(np.zeros(3, np.float32) if self.game.continuous else 0)[0]

    def state_dict(self) -> dict[str, Any]:
        """The emulator keeps a generator of its own, for sticky actions, which a reset does not renew."""
        return {"emulator": np.frombuffer(self.game.ale.cloneState(include_rng=True).serialize(), np.uint8).copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from ale_py import ALEState

        self.game.ale.restoreState(ALEState(state["emulator"].tobytes()))
