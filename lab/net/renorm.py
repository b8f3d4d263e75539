"""Batch renormalisation, and the moments of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def batch_moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`centred`, `drift`, the mean and the variance, where x - mean = centred - drift.

    The drift is 0, and carries the mean's gradient. Put into a shift, it spares the backward pass half its work.
    """
    mean = x.mean(list(axes), keepdim=True)
    centred, mean = x - mean.detach(), mean.flatten()
    drift = mean - mean.detach()
    return centred, drift, mean.detach(), centred.square().mean(list(axes)) - drift.square()


class BatchRenorm1d(nn.Module):
    """Batch norm corrected towards its running statistics (Ioffe 2017). The correction grows over `warmup_steps`."""

    running_mean: Tensor
    running_var: Tensor
    steps: Tensor

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.01,
        eps: float = 1e-5,
        r_max: float = 3.0,
        d_max: float = 5.0,
        warmup_steps: int = 10_000,
    ) -> None:
        super().__init__()
        self.momentum, self.eps, self.r_max, self.d_max = float(momentum), float(eps), float(r_max), float(d_max)
        self.warmup_steps = max(1, int(warmup_steps))
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() > 2:  # the steps of a window count as rows of the batch
            return self.forward(x.flatten(0, -2)).view_as(x)
        running_std = (self.running_var + self.eps).sqrt()
        if not self.training:
            return torch.addcmul(self.bias, x - self.running_mean, self.weight / running_std)
        centred, drift, mean, var = batch_moments(x, [0])
        std = (var + self.eps).sqrt()
        with torch.no_grad():
            progress = (self.steps / self.warmup_steps).clamp(max=1)
            r_max, d_max = 1 + (self.r_max - 1) * progress, self.d_max * progress
            r = (std / running_std).clamp(1 / r_max, r_max)
            d = ((mean - self.running_mean) / running_std).clamp(-d_max, d_max)
            self.running_mean.add_(mean - self.running_mean, alpha=self.momentum)
            self.running_var.add_(var - self.running_var, alpha=self.momentum)
            self.steps.add_(1)
        scale = self.weight * r / std
        return torch.addcmul(self.bias + d * self.weight - drift * scale, centred, scale)
