"""Losses, one value a sample. `Algorithm.descend` averages them within each session."""

from functools import cache
from typing import Annotated, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from lab.core.options import NonNegative, Options, Positive, one_of


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017, equation 7)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)  # type: ignore[arg-type]


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: Tensor | float) -> Tensor:
    """Half the larger squared error: of V, or of V held within `clip` of its old value."""
    held = old_value + (value - old_value).clamp(-clip, clip)  # type: ignore[arg-type]
    return 0.5 * torch.maximum((value - target).square(), (held - target).square())


def quantile_huber_loss(quantiles: Tensor, targets: Tensor, kappa: float = 1.0) -> Tensor:
    """For each quantile `[..., B, N]`, the mean over the targets `[..., B, M]` (Dabney et al. 2018, equation 10).

    It is divided by `kappa`, so that it tends to the plain quantile loss, which 0 gives. Targets get no gradient.
    """
    levels = _midpoints(quantiles.shape[-1], quantiles.device).unsqueeze(-1)
    with torch.no_grad():  # the slope is written out, since autograd would pass over all pairs as often again
        # Vector instructions need a long last axis, so the batch goes there.
        error = targets.mT.contiguous().unsqueeze(-2) - quantiles.mT.contiguous().unsqueeze(-3)
        inner = error.clamp(-kappa, kappa) if kappa else error.sign()
        slope = inner.addcmul(inner.abs(), 2 * levels - 1)  # 2 |τ - (error < 0)| inner
        loss = slope * (error.sub_(inner, alpha=0.5) if kappa else error)
        sums = [values.sum(-3) for values in (loss, slope)]
        loss, slope = (values.mT * (1 / (2 * kappa or 2) / targets.shape[-1]) for values in sums)
    return loss - slope * (quantiles - quantiles.detach())


@cache
def _midpoints(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) / count


def trust_region_step(gradient: Tensor, kl_gradient: Tensor, delta: float) -> Tensor:
    """The step nearest to `gradient` whose linearised KL is at most `delta` (Wang et al. 2017, equation 12)."""
    excess = (kl_gradient * gradient).sum(-1, keepdim=True) - delta
    return gradient - (excess / kl_gradient.square().sum(-1, keepdim=True).clamp(min=1e-8)).relu() * kl_gradient


def standardize(values: Tensor) -> Tensor:
    """Zero mean and unit spread within each session. One value, or equal values, give zeros."""
    centred = values - values.mean(1, keepdim=True)
    return centred * (centred.square().mean(1, keepdim=True) + 1e-12).rsqrt()


def symlog(x: Tensor) -> Tensor:
    """sign(x) ln(1 + |x|), with slope 1 at 0 (Hafner et al. 2023)."""
    sign = torch.where(x < 0, -1.0, 1.0)
    return sign * (sign * x).log1p()


class Loss(Options):
    """A regression loss for V and Q, named as in `torch.nn`."""

    name: str

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        if prediction.shape != target.shape:
            raise ValueError(f"predictions {tuple(prediction.shape)} and targets {tuple(target.shape)} differ in shape")
        return self._each(prediction, target)

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError


class MSELoss(Loss):
    """Squared error."""

    name: Literal["MSELoss"] = "MSELoss"

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(prediction, target, reduction="none")


class L1Loss(Loss):
    """Absolute error."""

    name: Literal["L1Loss"] = "L1Loss"

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).abs()


class SmoothL1Loss(Loss):
    """Quadratic near zero, with slope 1 further out."""

    name: Literal["SmoothL1Loss"] = "SmoothL1Loss"
    beta: NonNegative = 1.0
    """The error at which the loss turns linear."""

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.smooth_l1_loss(prediction, target, reduction="none", beta=self.beta)


class HuberLoss(Loss):
    """Quadratic near zero, with slope `delta` further out."""

    name: Literal["HuberLoss"] = "HuberLoss"
    delta: Positive = 1.0
    """The error at which the loss turns linear."""

    def _each(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.huber_loss(prediction, target, reduction="none", delta=self.delta)


LOSSES = (MSELoss, SmoothL1Loss, HuberLoss, L1Loss)
LossSpec = Annotated[Loss, *one_of(*LOSSES)]
