"""The output layer of generalised state-dependent exploration (Raffin et al. 2021)."""

import torch
from torch import Tensor, nn


class StateDependentOutput(nn.Module):
    """Noise is the last features z times a matrix of Gaussians with deviations σ, so its variance is Σ (z σ)².

    It gives the means, their log standard deviations and z, and then the outputs of any other heads.
    """

    def __init__(self, linear: nn.Linear, actions: int, log_std: float, learns_features: bool) -> None:
        super().__init__()
        self.linear, self.actions, self.learns_features = linear, actions, learns_features
        self.log_std = nn.Parameter(torch.full((linear.in_features, actions), log_std))

    def forward(self, x: Tensor) -> Tensor:
        outputs, features = self.linear(x), x if self.learns_features else x.detach()
        log_std = 0.5 * (features.square() @ (2 * self.log_std).exp() + 1e-6).log()
        mean, others = outputs.split([self.actions, outputs.shape[-1] - self.actions], -1)
        return torch.cat([mean, log_std, x.detach(), others], -1)
