"""Keeps costs within their limits by charging the learner for them: a PID Lagrangian (Stooke et al. 2020).

It changes only the rewards that are learned from, and so serves every algorithm.
"""

from collections.abc import Sequence

import numpy as np

from lab.compile.mirrors import fetch, send
from lab.core.state import Stateful

_PROPORTIONAL, _INTEGRAL, _DERIVATIVE = 1.4, 0.15, 0.35
"""The gains. They act on the price's logarithm, since nothing says of what size it has to be."""
_CALMING = 0.65
"""A slow learner needs the first and the last to be high, and they make a quick one swing. So they fall each time that
a cost crosses its aim (Kesten 1958): to this share, for a swing as large as the aim."""
_LARGEST_ERROR = 2.0
"""The cap on the error that the integral sums, as a share of the aim. A slow learner would otherwise wind it up."""
_MARGIN = 0.05
"""It aims this share below a limit, so that most of its policies fall within."""
_FIRST, _MOST = 0.3, 1000.0
"""Where a price starts to grow from, and its cap, in units of the size of returns over the size of costs."""


class Prices(Stateful):
    """The Lagrange multipliers: for each session and limit, the reward that a unit of cost takes away."""

    stored = "price level error swings sizes frame"

    def __init__(self, sessions: int, limits: Sequence[float]) -> None:
        self.aims = np.array(limits) - _MARGIN * np.abs(limits)
        self.price = np.zeros((sessions, 1, len(limits)))
        self.level, self.error, self.swings = (np.zeros((sessions, len(limits))) for _ in range(3))
        self.sizes = np.zeros((sessions, 1 + len(limits)))
        """The largest return so far, and the largest of each cost."""
        self.frame = np.zeros(sessions, np.int64)
        """Of each session's last adjustment."""

    def charge(self, costs: np.ndarray) -> np.ndarray:
        """`[S, N]`, from `[S, N, limits]`."""
        return (costs * self.price).sum(-1)

    def adjust(self, row: int, frame: int, earned: float, costs: np.ndarray) -> None:
        """From the mean return and the mean costs of some episodes of a session's present policy."""
        is_first = not self.frame[row]
        self.frame[row], self.sizes[row] = frame, np.maximum(self.sizes[row], np.abs([earned, *costs]))
        sizes = np.maximum(self.sizes[row, 1:], np.abs(self.aims)) + 1e-300
        unit = (self.sizes[row, 0] or 1.0) / sizes
        over = np.maximum((costs - self.aims) / (np.abs(self.aims) + 1e-3 * sizes), -1)
        error = np.where(over > 0, np.log1p(np.abs(over)), over)
        self.swings[row] += np.abs(error - self.error[row]) * (error * self.error[row] < 0)
        change = (error - self.error[row]) * _CALMING ** self.swings[row] * (not is_first)
        change *= (over > 0) | (self.level[row] > 0)  # a limit that does not bind costs nothing
        self.error[row] = error

        def moved(price: np.ndarray, by: np.ndarray) -> np.ndarray:
            return np.clip((price + _FIRST * unit) * np.exp(by) - _FIRST * unit, 0, _MOST * unit)

        # The level sums the proportional term's changes and the integral's steps.
        self.level[row] = moved(self.level[row], _PROPORTIONAL * change + _INTEGRAL * np.minimum(over, _LARGEST_ERROR))
        fetch(self.price)[row, 0] = moved(self.level[row], _DERIVATIVE * change)
        send(self.price)
