"""Clips a gradient and applies an optimiser to flat parameters."""

import torch
from torch import Tensor

from lab.net.optimizers import Optimizer
from lab.ops.schedules import RateScheduler
from lab.state import Stateful


class Stepper(Stateful):
    unsaved = ("params", "clip", "local")

    def __init__(
        self, params: Tensor, optimizer: Optimizer, scheduler: RateScheduler | None = None, clip: float | None = None
    ) -> None:
        self.params, self.optimizer, self.scheduler, self.clip = params, optimizer, scheduler, clip
        self.moments = optimizer.start(params)
        self.rate = optimizer.lr
        self.lr = torch.tensor(self.rate, device=params.device)  # a tensor, so that a compiled update sees it change
        self.local: Tensor | None = None  # a Hogwild worker's own copy of shared `params`

    def schedule(self, frame: int, max_frame: int) -> None:
        if self.scheduler:
            self.rate = self.scheduler.rate(self.optimizer.lr, frame, max_frame)
            self.lr.fill_(self.rate)

    def step(self, grad: Tensor) -> None:
        if self.clip:
            norm = torch.linalg.vector_norm(grad, dim=1, keepdim=True)
            grad.div_(norm.mul_(1 / self.clip).clamp_(min=1))
        self.optimizer.step(self.params, grad, self.moments, self.lr)
        if self.local is not None:
            self.local.copy_(self.params)
