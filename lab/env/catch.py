"""A pixel game small enough to learn in seconds."""

from typing import Any

import gymnasium as gym
import numpy as np

_CELLS, _CELL = 10, 2


class Catch(gym.Env[np.ndarray, int]):
    """Move a paddle left, not at all, or right, to be under a falling ball (after Mnih et al. 2014).

    A catch scores 1 and a miss -1, so random play gets about -0.8.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (_CELLS * _CELL, _CELLS * _CELL, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(3)  # type: ignore[assignment]
        self.render_mode = render_mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(_CELLS, size=2).tolist()
        return self._picture(_CELL), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), _CELLS - 1)
        self.row += 1
        landed = self.row == _CELLS - 1
        reward = (1.0 if self.paddle == self.column else -1.0) if landed else 0.0
        return self._picture(_CELL), reward, landed, False, {}

    def render(self) -> Any:
        return self._picture(24)

    def _picture(self, scale: int) -> np.ndarray:
        board = np.zeros((_CELLS, _CELLS, 3), np.uint8)
        board[self.row, self.column, :2] = 255
        board[-1, self.paddle, 2] = 255
        return board.repeat(scale, 0).repeat(scale, 1)
