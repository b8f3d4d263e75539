"""Running statistics, kept apart for each session."""

import numpy as np

from lab.core.state import Stateful


class RunningMoments(Stateful):
    """The mean and variance of each feature of everything that a session has seen.

    Values wait in a block, because merging them at every step would cost more than the step.
    """

    BLOCK = 256
    stored = "count mean variance waiting"
    by_row = "mean variance"

    def __init__(self, sessions: int, features: int) -> None:
        self.count = 0
        self.mean = np.zeros((sessions, 1, features))
        self.variance = np.ones((sessions, 1, features))
        self.waiting: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        """`values` is [S, N, features]. It counts from the next `merge`."""
        self.waiting.append(values)
        if len(self.waiting) > min(self.BLOCK, self.count // 32):  # early on, every value matters
            self.merge()

    def merge(self) -> None:
        """Chan, Golub and LeVeque's pairwise update."""
        if not self.waiting:
            return
        values = np.concatenate(self.waiting, axis=1, dtype=np.float64)
        self.waiting = []
        self.count += values.shape[1]
        share = values.shape[1] / self.count
        shift = values.mean(1, keepdims=True) - self.mean
        self.mean += share * shift
        self.variance += share * (values.var(1, keepdims=True) - self.variance + (1 - share) * shift**2)

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.variance + 1e-8)
