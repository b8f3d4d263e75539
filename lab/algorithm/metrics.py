"""Averages what updates report, between log rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lab.regrouping import Part
from lab.state import State, Stateful

Metrics = dict[str, Tensor]
"""What `update` returns: tensors that lead with the session axis. Each is logged as its mean."""
_TAKEN = {"trial", "session", "frame", "opt_step", "wall_t", "episodes", "return", "length", "env_return", "lr"}


class MetricLog(Stateful):
    """Tensors wait and are summed in bulk, so an update pays for no reduction and never waits for its device."""

    WAITING = 64

    stored = "waiting totals"

    def __init__(self, sessions: int, device: torch.device) -> None:
        self.sessions, self.device = sessions, device
        self.waiting: dict[str, list[Tensor]] = {}
        self.totals: dict[str, Tensor] = {}  # [2, S]: the sum, and how many values are in it

    def add(self, metrics: Metrics, row: int | None = None) -> None:
        """With `row`, they are that session's alone."""
        for name, values in metrics.items():
            values = values.detach() if values.requires_grad else values
            if row is not None:
                self._count(_checked(name), [values[row if len(values) > 1 else 0][None]], slice(row, row + 1))
            elif name not in self.waiting:
                self.waiting[_checked(name)] = [values]
            elif len(waiting := self.waiting[name]) < self.WAITING - 1:
                waiting.append(values)
            else:
                self._count(name, [*self.waiting.pop(name), values])

    def add_stacked(self, metrics: Metrics) -> None:
        """Those of several updates, along a first axis."""
        for name, values in metrics.items():
            self._count(_checked(name), [values.detach().transpose(0, 1)])

    def regroup(self, parts: Sequence[Part]) -> State:
        def of_all_rows(values: Tensor, part: Part) -> Tensor:
            return values.expand(part.sessions, *values.shape[1:])[part.rows]

        def totals(name: str) -> Tensor:
            return torch.cat([part.state["totals"][name][:, part.rows] for part in parts], 1)

        def waiting(name: str) -> list[Tensor]:
            by_part = ([of_all_rows(values, part) for values in part.state["waiting"][name]] for part in parts)
            return [torch.cat(values) for values in zip(*by_part, strict=True)]

        return {
            "totals": {name: totals(name) for name in parts[0].state["totals"]},
            "waiting": {name: waiting(name) for name in parts[0].state["waiting"]},
        }

    def take(self, sessions: list[int]) -> list[dict[str, float]]:
        """The means of these sessions' metrics, which then start afresh. One that has had no update has none."""
        for name in list(self.waiting):
            self._count(name, self.waiting.pop(name))
        means: list[dict[str, float]] = [{} for _ in sessions]
        for name, total in self.totals.items():
            for mean, value, count in zip(means, *total[:, sessions].tolist(), strict=True):
                if count:
                    mean[name] = value / count
            total[:, sessions] = 0
        return means

    def _count(self, name: str, parts: list[Tensor], rows: slice = slice(None)) -> None:
        alike = len({part.shape for part in parts}) == 1
        values = torch.stack(parts, 1) if alike else torch.cat([part.reshape(len(part), -1) for part in parts], 1)
        values = values.flatten(1)
        if name not in self.totals:
            self.totals[name] = torch.zeros(2, self.sessions, device=self.device)
        total, count = self.totals[name][:, rows]
        total += values.sum(1, dtype=torch.float32)
        count += values.shape[1]


def _checked(name: str) -> str:
    if name in _TAKEN:
        raise ValueError(f"update returned {name!r}, which is a column of the lab's own. Use another name.")
    return name
