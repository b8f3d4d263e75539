"""An array env: the corridor again, with all its copies stepped at once."""

from collections.abc import Sequence

import numpy as np
from corridor import LENGTH, SLIP

import lab


@lab.register("Corridor")
class CorridorArray(lab.ArrayEnv):
    """It draws the same random numbers as `Corridor`, so the two give the same results."""

    def start(self, random: np.random.Generator) -> np.ndarray:
        return np.array([random.integers(LENGTH // 2)], float)

    def advance(
        self, state: np.ndarray, action: np.ndarray, randoms: Sequence[np.random.Generator]
    ) -> tuple[np.ndarray, np.ndarray]:
        moves = np.array([random.random() for random in randoms]) >= SLIP
        state[:, 0] = np.maximum(0, state[:, 0] + moves * (2 * action - 1))
        arrived = state[:, 0] == LENGTH
        return arrived.astype(float), arrived

    def observe(self, state: np.ndarray) -> np.ndarray:
        return state / LENGTH
