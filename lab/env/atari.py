"""The standard way to play Atari games (Mnih et al. 2015; Machado et al. 2018)."""

from typing import Any, cast

import gymnasium as gym
import numpy as np

MAX_NOOPS = 30


class AtariGame(gym.Wrapper[Any, Any, Any, Any]):
    """Random no-ops and FIRE at the start, action repeat, and the maximum of the last two screens.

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
        for _ in range(self.np_random.integers(1, MAX_NOOPS + 1)):
            ale.act(0)
        if ale.game_over():
            ale.reset_game()
        self.lives = ale.lives()
        observation = self.step(1)[0] if self.fires else self._screen()
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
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


def emulator_state(game: Any) -> np.ndarray:
    """The emulator keeps a generator of its own, for sticky actions, which a reset does not renew."""
    return np.frombuffer(game.ale.cloneState(include_rng=True).serialize(), np.uint8).copy()


def restore_emulator(game: Any, state: np.ndarray) -> None:
    from ale_py import ALEState

    game.ale.restoreState(ALEState(state.tobytes()))
