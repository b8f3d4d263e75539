"""Running statistics, kept apart for each session."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.core.state import Stateful


class RunningMoments(Stateful):
    """The count `[S, 1, 1]`, and the mean and variance `[S, 1, features]`, of everything that a session has seen."""

    BLOCK = 256

    def __init__(self, sessions: int, features: int) -> None:
        self.count = torch.zeros(sessions, 1, 1, dtype=torch.float64, device="cpu")
        self.mean = self.count.new_zeros(sessions, 1, features)
        self.variance = torch.ones_like(self.mean)
        self.waiting: list[np.ndarray] = []

    def update(self, values: Tensor) -> None:
        """Takes in `[S, N, features]` at once, in place, by operations that the compiler can trace."""
        _pool(self.count, self.mean, self.variance, values.double())

    def add(self, values: np.ndarray) -> None:
        """Keeps values for the next `merge`, because an update at every step would cost more than the step."""
        self.waiting.append(values)
        if len(self.waiting) > min(self.BLOCK, self.count.numpy().item(0) // 32):  # early on, every value matters
            self.merge()

    def merge(self) -> None:
        """`update` with what is waiting, through NumPy's views of the tensors, which take half the time."""
        if self.waiting:
            values, self.waiting = np.concatenate(self.waiting, axis=1, dtype=np.float64), []
            _pool(self.count.numpy(), self.mean.numpy(), self.variance.numpy(), values)


def _pool(count: Any, mean: Any, variance: Any, values: Any) -> None:
    """Chan, Golub and LeVeque's pairwise update, on arrays or on tensors."""
    count += (size := values.shape[1])
    share, own_mean = size / count, values.sum(1, keepdims=True) / size
    shift, own_variance = own_mean - mean, ((values - own_mean) ** 2).sum(1, keepdims=True) / size
    mean += share * shift
    variance += share * (own_variance - variance + (1 - share) * shift**2)


def std_of(variance: Any) -> Any:
    """Of an array or a tensor. It is never 0, so that it can divide."""
    return (variance + 1e-8) ** 0.5
