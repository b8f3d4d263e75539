"""Keeps costs within their limits by charging the learner for them: a PID Lagrangian (Stooke et al. 2020).

It changes only the rewards that are learned from, and so serves every algorithm.
"""

from collections.abc import Sequence

import numpy as np

from lab.compile.mirrors import fetch, send
from lab.core.state import Stateful

PROPORTIONAL, INTEGRAL, DERIVATIVE = 0.4, 0.25, 0.2
"""The gains. They act on the price's logarithm, since nothing says of what size it has to be."""
MARGIN = 0.05
"""It aims this share below a limit, so that most of its policies fall within."""
FIRST, MOST = 0.1, 1000.0
"""Where a price starts to grow from, and its cap, in units of the size of returns over the size of costs."""


class Prices(Stateful):
    """The Lagrange multipliers: for each session and limit, the reward that a unit of cost takes away."""

    stored = "price integral error sizes frame"

    def __init__(self, sessions: int, limits: Sequence[float]) -> None:
        self.aims = np.array(limits) - MARGIN * np.abs(limits)
        self.price = np.zeros((sessions, 1, len(limits)))
        self.integral, self.error = (np.zeros((sessions, len(limits))) for _ in range(2))
        self.sizes = np.zeros((sessions, 1 + len(limits)))
        """The largest return so far, and the largest of each cost."""
        self.frame = np.zeros(sessions, np.int64)
        """Of each session's last adjustment."""

    def charge(self, costs: np.ndarray) -> np.ndarray:
        """`[S, N]`, from `[S, N, limits]`."""
        return (costs * self.price).sum(-1)

    def adjust(self, row: int, frame: int, earned: float, costs: np.ndarray) -> None:
        """From the mean return and the mean costs of some episodes of a session's present policy."""
        self.frame[row], self.sizes[row] = frame, np.maximum(self.sizes[row], np.abs([earned, *costs]))
        sizes = np.maximum(self.sizes[row, 1:], np.abs(self.aims)) + 1e-300
        unit = (self.sizes[row, 0] or 1.0) / sizes
        scale = np.maximum(np.abs(self.aims), (costs - self.aims) / 2) + 1e-3 * sizes
        error, weight = (costs - self.aims) / scale, self.integral[row] + FIRST * unit
        self.integral[row] = np.clip(self.integral[row] + INTEGRAL * error * weight, 0, MOST * unit)
        damping = PROPORTIONAL * error + DERIVATIVE * np.maximum(error - self.error[row], 0)
        fetch(self.price)[row, 0], self.error[row] = np.maximum(self.integral[row] + damping * weight, 0), error
        send(self.price)
