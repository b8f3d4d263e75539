"""Averages what updates report, between log rows."""

import numpy as np
import torch
from torch import Tensor

from lab.state import Stateful
from lab.storage import TRAIN_COLUMNS

Metrics = dict[str, Tensor]
"""What `update` returns: tensors that lead with the session axis. Each is logged as its mean."""
_TAKEN = {"trial", "lr", *TRAIN_COLUMNS}


class MetricLog(Stateful):
    """Tensors wait and are summed in bulk, so an update pays for no reduction and never waits for its device."""

    WAITING = 64

    def __init__(self, sessions: int, device: torch.device) -> None:
        self.counted = torch.ones(sessions, dtype=torch.bool, device=device)
        self.waiting: dict[str, list[Tensor]] = {}
        self.totals: dict[str, Tensor] = {}  # [2, S]: the sum, and how many values are in it

    def add(self, metrics: Metrics) -> None:
        for name, values in metrics.items():
            if name in _TAKEN:
                raise ValueError(f"update returned {name!r}, which is a column of the lab's own. Use another name.")
            waiting = self.waiting.setdefault(name, [])
            waiting.append(values.detach())
            if len(waiting) >= self.WAITING:
                self._fold(name)

    def count_only(self, sessions: np.ndarray) -> None:
        """From now on, values of other sessions are left out."""
        for name in list(self.waiting):
            self._fold(name)
        self.counted.copy_(torch.from_numpy(sessions))

    def take(self, sessions: list[int]) -> list[dict[str, float]]:
        """The means of these sessions' metrics, which then start afresh. One that has had no update has none."""
        for name in list(self.waiting):
            self._fold(name)
        means: list[dict[str, float]] = [{} for _ in sessions]
        for name, total in self.totals.items():
            for mean, value, count in zip(means, *total[:, sessions].tolist(), strict=True):
                if count:
                    mean[name] = value / count
            total[:, sessions] = 0
        return means

    def _fold(self, name: str) -> None:
        device = self.counted.device  # what a checkpoint brought back is on the host
        values = torch.cat([part.to(device).reshape(len(part), -1) for part in self.waiting.pop(name)], 1)
        sums = values.sum(1, dtype=torch.float32)
        total = torch.stack([sums, torch.full_like(sums, values.shape[1])]).masked_fill(~self.counted, 0)
        self.totals[name] = total + self.totals[name].to(device) if name in self.totals else total
