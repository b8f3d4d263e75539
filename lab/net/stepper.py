"""Clips a gradient and applies an optimiser to flat parameters `[rows, P]`."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lab.compile.tape import set_by_frame
from lab.core.row_values import Column, column, evaluated
from lab.core.state import State, Stateful, capture, restore
from lab.net.optimizers import Optimizer
from lab.net.torch_optimizer import TorchOptimizer
from lab.ops.schedules import RateScheduler

_Shapes = Sequence[tuple[int, ...]]


class Stepper(Stateful):
    stored = "moments rate"

    def __init__(
        self, params: Tensor, optimizer: Optimizer, scheduler: RateScheduler | None = None, clip: float | None = None
    ) -> None:
        self.params, self.optimizer, self.scheduler, self.clip = params, optimizer, scheduler, clip
        self.rate = np.zeros((len(params), 1))
        self.lr = params.new_zeros(len(params), 1)  # the same as a tensor, so that a compiled update sees it change
        self._set_rate(lambda _: column(optimizer.lr))
        self.local: Tensor | None = None  # a Hogwild worker's own copy of shared `params`
        self.moments: dict[str, Tensor] = {}
        self.restart()

    def restart(self) -> None:
        """In place, since a compiled update holds the addresses."""
        self.moments = restore(self.moments, capture(self.optimizer.start(self.params)))

    def schedule(self, frame: int, max_frame: int) -> None:
        if self.scheduler:
            base = column(self.optimizer.lr)
            self._set_rate(lambda now: evaluated(self.scheduler, lambda one: one.rate(base, now, max_frame)), frame)

    def _set_rate(self, at: Callable[[int], Column], frame: int = 0) -> None:
        def by_row(now: int) -> Column:  # twin nets share their session's
            rate = at(now)
            return rate.repeat(len(self.rate) // len(rate), 0) if isinstance(rate, np.ndarray) else rate

        self.rate[:] = set_by_frame(self.lr, by_row, frame)

    def load_state_dict(self, state: State) -> None:
        """Without a scheduler the rate stays the spec's, which may have changed since."""
        super().load_state_dict({name: value for name, value in state.items() if name != "rate"})
        if self.scheduler:
            self._set_rate(lambda _: restore(None, state["rate"]))

    def step(self, grad: Tensor, where: Tensor | None = None) -> Tensor:
        """Returns each row's norm before clipping. Sessions for which `where` `[S, 1]` is false stay as they are."""
        norm = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
        if self.clip:
            grad.mul_((self.clip / norm).clamp_(max=1))
        self._apply(grad, where if where is None else where.expand(-1, len(grad) // len(where)).reshape(-1, 1))
        if self.local is not None:
            self.local.copy_(self.params)
        return norm

    def _apply(self, grad: Tensor, where: Tensor | None) -> None:
        if where is None:
            self.optimizer.step(self.params, grad, self.moments, self.lr)
            return
        params, moments = self.params.clone(), {name: values.clone() for name, values in self.moments.items()}
        self.optimizer.step(params, grad, moments, self.lr)
        for old, new in zip((self.params, *self.moments.values()), (params, *moments.values()), strict=True):
            old.copy_(torch.where(where, new, old))


class TorchStepper(Stepper):
    """One of torch's optimisers for each row, which sees that row's layers in their own shapes."""

    stored = "instances"
    optimizer: TorchOptimizer

    def __init__(
        self, params: Tensor, shapes: _Shapes, optimizer: Optimizer, scheduler: RateScheduler | None, clip: float | None
    ) -> None:
        self.shapes, self.sizes = shapes, list(map(math.prod, shapes))
        super().__init__(params, optimizer, scheduler, clip)

    def restart(self) -> None:
        self.instances = [
            self.optimizer.build(
                [part.view(shape) for part, shape in zip(row.split(self.sizes), self.shapes, strict=True)], rate
            )
            for row, rate in zip(self.params.detach(), self.rate[:, 0].tolist(), strict=True)
        ]

    def row_parts(self) -> list[tuple[object, str]]:
        return [(self, "instances")]

    def _apply(self, grad: Tensor, where: Tensor | None) -> None:
        for row, (instance, rate) in enumerate(zip(self.instances, self.rate[:, 0].tolist(), strict=True)):
            if where is None or where[row]:
                self.optimizer.step_with(instance, grad[row].split(self.sizes), rate)


def new_stepper(
    params: Tensor, shapes: _Shapes, optimizer: Optimizer, scheduler: RateScheduler | None, clip: float | None = None
) -> Stepper:
    if isinstance(optimizer, TorchOptimizer):
        return TorchStepper(params, shapes, optimizer, scheduler, clip)
    return Stepper(params, optimizer, scheduler, clip)
