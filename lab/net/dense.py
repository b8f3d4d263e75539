"""Consecutive linear layers and activations, for all sessions at once."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_IN_PLACE = {nn.ReLU: torch.relu_, nn.Tanh: torch.tanh_}
FEW = 16


class Dense:
    """Takes `[S, B, F]`, but works on a batch as `[S, F, B]`.

    BLAS is up to six times slower when the last axis of a product is short, and heads have only a few outputs.
    Acting has only a few rows instead, so it keeps them first.
    """

    def __init__(self) -> None:
        self.linears: list[tuple[Tensor, Tensor, list[Callable[[Tensor], Tensor]]]] = []
        self.transposed: list[tuple[Tensor, Tensor, list[Callable[[Tensor], Tensor]]]] = []

    def add_linear(self, weight: Tensor, bias: Tensor) -> None:
        """`weight` is `[S, out, in]`, and `bias` is `[S, out, 1]`."""
        activations: list[Callable[[Tensor], Tensor]] = []
        self.linears.append((weight, bias, activations))
        self.transposed.append((weight.detach().mT, bias.detach().mT, activations))

    def add_activation(self, module: nn.Module) -> None:
        activations = self.linears[-1][2]
        activations.append(module.forward if activations else _IN_PLACE.get(type(module), module.forward))

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() > 3:
            return self(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])
        if x.shape[1] < FEW and not torch.is_grad_enabled():
            for weight, bias, activations in self.transposed:
                x = torch.baddbmm(bias, x, weight)
                for activation in activations:
                    x = activation(x)
            return x
        x = x.mT.contiguous() if x.shape[2] <= 2 * FEW else x.mT
        for weight, bias, activations in self.linears:
            x = torch.baddbmm(bias, weight, x)
            for activation in activations:
                x = activation(x)
        return x.mT
