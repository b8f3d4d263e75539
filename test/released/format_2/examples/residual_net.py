"""A net: a plain module from observations to features. The lab adds the heads, and makes one for each session."""

from pydantic import PositiveInt
from torch import Tensor, nn

import lab


@lab.register
class ResidualNet(nn.Module):
    """A linear layer, then residual blocks."""

    class Options(lab.Options):
        width: PositiveInt = 32
        """The number of features."""
        blocks: PositiveInt = 1
        """The number of residual blocks."""

    def __init__(self, options: Options, inputs: lab.Inputs) -> None:
        super().__init__()
        self.entry = nn.Linear(inputs.size, options.width)
        self.blocks = nn.ModuleList(nn.Linear(options.width, options.width) for _ in range(options.blocks))

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x.flatten(1))
        for block in self.blocks:
            x = x + block(x).relu()
        return x
