"""Running statistics, kept apart for each session."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.core.state import Stateful


class RunningMoments(Stateful):
    """The count `[S, 1, 1]`, and the mean and variance `[S, 1, features]`, of everything that a session has seen."""

    unsaved = ("arrays",)

    def __init__(self, sessions: int, features: int) -> None:
        self.count = torch.zeros(sessions, 1, 1, dtype=torch.float64, device="cpu")
        self.mean = self.count.new_zeros(sessions, 1, features)
        self.variance = torch.ones_like(self.mean)
        self.arrays = self.count.numpy(), self.mean.numpy(), self.variance.numpy()
        """The same memory."""

    def update(self, values: Tensor) -> None:
        """`add` in torch's arithmetic, by which checkpoints of earlier formats are brought up to date."""
        _pool(self.count, self.mean, self.variance, values.double())

    def add(self, values: np.ndarray) -> None:
        """Takes in `[S, N, features]` at once, in place, by operations that the compiler can trace."""
        _pool(*self.arrays, values.astype(np.float64))


def _pool(count: Any, mean: Any, variance: Any, values: Any) -> None:
    """Chan, Golub and LeVeque's pairwise update, on arrays or on tensors."""
    count += (size := values.shape[1])
    share, own_mean = size / count, values.sum(1, keepdims=True) / size if size > 1 else values
    shift, own_variance = own_mean - mean, ((values - own_mean) ** 2).sum(1, keepdims=True) / size if size > 1 else 0
    mean += share * shift
    variance += share * (own_variance - variance + (1 - share) * shift**2)


def std_of(variance: Any) -> Any:
    """Of an array or a tensor. It is never 0, so that it can divide."""
    return (variance + 1e-8) ** 0.5
