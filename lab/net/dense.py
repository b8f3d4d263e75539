"""Consecutive linear layers with ReLU or tanh between them, for all sessions at once."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

FEW = 16
SQUASHES: dict[type[nn.Module], Callable[[Tensor], Tensor]] = {nn.ReLU: torch.relu_, nn.Tanh: torch.tanh_}


class Dense:
    """Maps `[S, B, F]` to `[S, B, F']`."""

    def __init__(self, frozen: Callable[[], bool]) -> None:
        self.frozen = frozen
        self.leaves: list[Tensor] = []  # each layer's weight [S, out, in], then its bias [S, 1, out]
        self.squashes: list[Callable[[Tensor], Tensor] | None] = []

    def add_linear(self, weight: Tensor, bias: Tensor) -> None:
        self.leaves, self.squashes = [*self.leaves, weight, bias], [*self.squashes, None]

    def absorb(self, module: nn.Module) -> bool:
        """Makes `module` the last layer's activation, if it can be."""
        fits = type(module) in SQUASHES and not self.squashes[-1]
        if fits:
            self.squashes[-1] = SQUASHES[type(module)]
        return fits

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() > 3:
            return self(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])
        leaves = [leaf.detach() for leaf in self.leaves] if self.frozen() else self.leaves
        # Vector instructions need a long last axis, which a head's outputs are not. So the batch goes last, unless it
        # is shorter still.
        batch_last = x.shape[1] >= FEW
        x = x.mT if batch_last else x
        for weight, bias, squash in zip(leaves[::2], leaves[1::2], self.squashes, strict=True):
            x = torch.baddbmm(bias.mT, weight, x) if batch_last else torch.baddbmm(bias, x, weight.mT)
            if squash:
                squash(x)
        return x.mT.contiguous() if batch_last else x
