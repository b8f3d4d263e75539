"""Averages what updates report, between log rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lab.core.regrouping import Part
from lab.core.state import State, Stateful

Metrics = dict[str, Tensor]
"""What `update` returns: tensors that lead with the session axis. Each is logged as its mean."""
_TAKEN = {"trial", "session", "frame", "opt_step", "wall_t", "episodes", "return", "length", "env_return", "lr"}


class MetricLog(Stateful):
    """Sums on the device, as part of each update, so that nothing waits."""

    stored = "totals"

    def __init__(self, sessions: int, device: torch.device) -> None:
        self.sessions, self.device = sessions, device
        self.totals: dict[str, Tensor] = {}  # [S, 2]: the sum, and how many values are in it

    def add(self, metrics: Metrics, row: int | None = None) -> None:
        """With `row`, they are that session's alone."""
        rows = slice(None) if row is None else slice(row, row + 1)
        for name, values in metrics.items():
            values = values.detach()[rows if len(values) > 1 else slice(None)]
            total, count = self._totals(name)[rows].unbind(1)
            total += values.reshape(len(values), -1).sum(1, dtype=torch.float32)
            count += values[0].numel()

    def take(self, sessions: list[int]) -> list[dict[str, float]]:
        """The means of these sessions' metrics, which then start afresh. One that has had no update has none."""
        means: list[dict[str, float]] = [{} for _ in sessions]
        rows = slice(None) if sessions == list(range(self.sessions)) else sessions
        for name, totals in self.totals.items():
            for mean, (value, count) in zip(means, totals[rows].tolist(), strict=True):
                if count:
                    mean[name] = value / count
            totals[rows] = 0
        return means

    def load_state_dict(self, state: State) -> None:
        """Each sum stays where it is, since a compiled update holds its address."""
        for totals in self.totals.values():
            totals.zero_()
        for name, saved in state["totals"].items():
            self._totals(name).copy_(saved)

    def regroup(self, parts: Sequence[Part]) -> State:
        names = parts[0].state["totals"]
        return {
            "totals": {name: torch.cat([part.state["totals"][name][part.rows] for part in parts]) for name in names}
        }

    def _totals(self, name: str) -> Tensor:
        if name not in self.totals:
            if name in _TAKEN:
                raise ValueError(f"update returned {name!r}, which is a column of the lab's own. Use another name.")
            self.totals[name] = torch.zeros(self.sessions, 2, dtype=torch.float64, device=self.device)
        return self.totals[name]
