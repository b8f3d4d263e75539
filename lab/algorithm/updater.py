"""Runs an algorithm's updates: from a loss to a step of the optimisers, compiled if that is on, and logged."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from lab.compile.compiler import Compiler
from lab.core.state import State, Stateful
from lab.net.noise import Noise
from lab.ops.streams import Streams

Metrics = dict[str, Tensor]
"""What `update` returns: tensors that lead with the session axis. Each is logged as its mean."""
Update = Callable[..., Metrics]
_TAKEN = {"trial", "session", "frame", "opt_step", "wall_t", "episodes", "return", "length", "env_return", "lr"}
_TAKEN |= {"reward_unit"}
"""The lab's own columns of train.csv, which no metric may replace."""


class Learner(Protocol):
    """What `descend` trains."""

    stepper: Any

    @property
    def leaves(self) -> list[Tensor]: ...
    def flatten(self, grads: Sequence[Tensor]) -> Tensor: ...
    def step(self, grad: Tensor, where: Tensor | None = None) -> Tensor | None: ...


def descend(
    loss: Tensor, nets: Sequence[Learner], sessions: int, together: bool, where: Tensor | None
) -> Tensor | None:
    """Returns the norm `[S, 1]` of the nets' gradient before clipping.

    If `together`, the first net's limit on its gradient holds for those of all as one vector.
    """
    if not loss.dim() or loss.shape[0] != sessions:
        raise ValueError(f"the loss has shape {tuple(loss.shape)}, without the session axis. Leave out .mean().")
    leaves, total = [leaf for net in nets for leaf in net.leaves], loss.sum().div(loss.numel() // sessions)
    found = iter(torch.autograd.grad(total, leaves, materialize_grads=True))
    grads = [net.flatten(list(islice(found, len(net.leaves)))) for net in nets]
    whole = None
    if together and len(nets) > 1 and (limit := nets[0].stepper.clip):
        whole = torch.stack([grad.view(sessions, -1).square().sum(1, keepdim=True) for grad in grads]).sum(0).sqrt()
        excess = (whole * (1 / limit)).clamp(min=1)
        grads = [(grad.view(sessions, -1) / excess).view_as(grad) for grad in grads]
    norms = [norm for net, grad in zip(nets, grads, strict=True) if (norm := net.step(grad, where)) is not None]
    if whole is not None or not norms:
        return whole
    if len(norms) == 1 and len(norms[0]) == sessions:
        return norms[0]
    return torch.linalg.vector_norm(torch.cat([norm.view(sessions, -1) for norm in norms], 1), dim=1, keepdim=True)


class MetricLog(Stateful):
    """Averages what updates report, between log rows. It sums on the device, within each update, so nothing waits."""

    stored = ""

    def __init__(self, sessions: int, device: torch.device) -> None:
        self.sessions, self.device = sessions, device
        self.totals: dict[str, Tensor] = {}  # [S, 2]: the sum, and how many values are in it

    def add(self, metrics: Metrics, rows: slice) -> None:
        for name, values in metrics.items():
            if not isinstance(values, Tensor) or not values.dim():
                raise ValueError(
                    f"{name} is a single number, without the session axis. Give a tensor such as [S, B], with a value "
                    "for each session and step, and leave out .mean() and .item()."
                )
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

    def state_dict(self) -> State:
        totals = {name: values.tolist() for name, values in self.totals.items()}
        return {"sessions": [{name: totals[name][row] for name in totals} for row in range(self.sessions)]}

    def load_state_dict(self, state: State) -> None:
        """Each sum stays where it is, since a compiled update holds its address."""
        for name in dict.fromkeys([*self.totals, *(name for session in state["sessions"] for name in session)]):
            sums = [session.get(name, [0, 0]) for session in state["sessions"]]
            self._totals(name).copy_(torch.tensor(sums, dtype=torch.float64))

    def _totals(self, name: str) -> Tensor:
        if name not in self.totals:
            if name in _TAKEN:
                raise ValueError(f"update returned {name!r}, which is a column of the lab's own. Use another name.")
            self.totals[name] = torch.zeros(self.sessions, 2, dtype=torch.float64, device=self.device)
        return self.totals[name]


class Updater(Stateful):
    stored = "metrics uncompiled"

    def __init__(self, random: Streams, noise: Noise) -> None:
        self.random, self.noise, self.metrics = random, noise, MetricLog(len(random), random.device)
        self.logged: Metrics | None = None
        """During an update, what it has passed to `log`."""
        self.unasked: Metrics = {}
        """And what the lab logs of it, unless it has a metric of that name itself."""
        self.rows = slice(None)
        """The sessions whose round this is."""
        self.compiler: Compiler | None = None
        self.uncompiled: list[str] = []
        """The methods that have turned out not to be traceable."""

    @property
    def compiles(self) -> bool:
        """A round of whole episodes never does. It has random numbers of its own, and another length each time."""
        return self.compiler is not None and self.compiler.random is self.random

    def compiled(self, method: Update, *arguments: Any) -> Metrics:
        """Calls a method that maps tensors to a dict of them, through a compiled program if that is on."""
        compiler = self.compiler
        return compiler(method, *arguments) if compiler and self.compiles else method(*arguments)

    def run(self, update: Update, *arguments: Any) -> Metrics:
        return self.compiled(self._logging, update, *arguments)

    def run_each(self, update: Update, batch_of: Callable[..., Any], data: Any, picks: Tensor) -> None:
        """`run(update, batch_of(data, pick))` for each pick along the first axis, as one call of a compiled program."""
        assert self.compiler
        self.compiler.repeat(self._on_batch, (batch_of, update, data), picks)

    def log(self, metrics: Metrics) -> None:
        self.metrics.add(metrics, self.rows) if self.logged is None else self.logged.update(metrics)

    def _on_batch(self, batch_of: Callable[..., Any], update: Update, data: Any, pick: Tensor) -> Metrics:
        self._logging(update, batch_of(data, pick))
        return {}

    def _logging(self, update: Update, *arguments: Any) -> Metrics:
        self.logged, self.unasked = (logged := dict[str, Tensor]()), (unasked := dict[str, Tensor]())
        try:
            with self.noise.on(self.random):
                metrics = update(*arguments) | logged
        finally:
            self.logged, self.unasked = None, {}
        self.metrics.add(metrics | {name: x for name, x in unasked.items() if name not in metrics}, self.rows)
        return metrics
