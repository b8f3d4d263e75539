"""A user's net with the arithmetic of an `MLPNet`, and one more addition for each block."""

import torch
from torch import Tensor, nn

import lab


@lab.register
class ResidualMLP(nn.Module):
    class Options(lab.Options):
        hid_layers: list[int]
        hid_layers_activation: str

    def __init__(self, options: Options, inputs: lab.Inputs) -> None:
        super().__init__()
        self.entry = nn.Linear(inputs.size, options.hid_layers[0])
        self.blocks = nn.ModuleList(nn.Linear(width, width) for width in options.hid_layers[1:])
        self.activation = getattr(torch, options.hid_layers_activation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.entry(x))
        for block in self.blocks:
            x = x + self.activation(block(x))
        return x
