"""Clips a gradient and applies an optimiser to flat parameters `[rows, P]`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lab.net.optimizers import Optimizer
from lab.net.torch_optimizer import TorchOptimizer
from lab.ops.schedules import RateScheduler
from lab.state import Stateful

Shapes = Sequence[tuple[int, ...]]


class Stepper(Stateful):
    stored = "moments rate lr"
    by_row = "params moments"

    def __init__(
        self, params: Tensor, optimizer: Optimizer, scheduler: RateScheduler | None = None, clip: float | None = None
    ) -> None:
        self.params, self.optimizer, self.scheduler, self.clip = params, optimizer, scheduler, clip
        self.rate = optimizer.lr
        self.lr = torch.tensor(self.rate, device=params.device)  # a tensor, so that a compiled update sees it change
        self.local: Tensor | None = None  # a Hogwild worker's own copy of shared `params`
        self.restart()

    def restart(self) -> None:
        self.moments = self.optimizer.start(self.params)

    def schedule(self, frame: int, max_frame: int) -> None:
        if self.scheduler:
            self.rate = self.scheduler.rate(self.optimizer.lr, frame, max_frame)
            self.lr.fill_(self.rate)

    def step(self, grad: Tensor) -> None:
        if self.clip:
            norm = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
            grad.div_(norm.mul_(1 / self.clip).clamp_(min=1))
        self._apply(grad)
        if self.local is not None:
            self.local.copy_(self.params)

    def _apply(self, grad: Tensor) -> None:
        self.optimizer.step(self.params, grad, self.moments, self.lr)


class TorchStepper(Stepper):
    """One of torch's optimisers for each row, which sees that row's layers in their own shapes."""

    stored = by_row = "instances"
    optimizer: TorchOptimizer

    def __init__(
        self, params: Tensor, shapes: Shapes, optimizer: Optimizer, scheduler: RateScheduler | None, clip: float | None
    ) -> None:
        self.shapes, self.sizes = shapes, list(map(math.prod, shapes))
        super().__init__(params, optimizer, scheduler, clip)

    def restart(self) -> None:
        self.moments = {}
        self.instances = [
            self.optimizer.build(
                [part.view(shape) for part, shape in zip(row.split(self.sizes), self.shapes, strict=True)]
            )
            for row in self.params.detach()
        ]

    def _apply(self, grad: Tensor) -> None:
        for instance, row in zip(self.instances, grad, strict=True):
            self.optimizer.step_with(instance, row.split(self.sizes), self.rate)


def new_stepper(
    params: Tensor, shapes: Shapes, optimizer: Optimizer, scheduler: RateScheduler | None, clip: float | None = None
) -> Stepper:
    if isinstance(optimizer, TorchOptimizer):
        return TorchStepper(params, shapes, optimizer, scheduler, clip)
    return Stepper(params, optimizer, scheduler, clip)
