"""Convolutions on small images for all rows at once, as products with each image's patches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lab.net.base import Inputs

Layer = Callable[[Tensor], Tensor]
LARGEST = 2**12
"""Values in an image. Above this, copying the patches costs more than a call of oneDNN for each row."""


def batched_encoder(inputs: Inputs, towers: Sequence[Sequence[Layer]]) -> Layer:
    """`ImageEncoder`, whose layers take `[S, channels, height, width, B]`: vectors then run along the batch."""

    def forward(x: Tensor) -> Tensor:
        leading, features = x.shape[: -len(inputs.step_shape)], []
        for tower, part, piece in zip(towers, inputs.parts, inputs.split(x), strict=True):
            if tower:
                piece = piece.reshape(len(x), -1, *(1, *part)[-3:]).movedim(1, -1).contiguous()
                for layer in tower:
                    piece = layer(piece)
                piece = piece.flatten(1, 3).mT
            features.append(piece.reshape(*leading, -1))
        return torch.cat(features, -1) if len(features) > 1 else features[0]

    return forward


def convolution(module: nn.Conv2d, weight: Tensor, bias: Tensor) -> Layer:
    def forward(x: Tensor) -> Tensor:
        margins = (0, 0, *[int(module.padding[0])] * 4)
        patches = _Patches.apply(F.pad(x, margins) if any(margins) else x, module)
        y = torch.baddbmm(bias.mT, weight.flatten(2), patches.flatten(3).flatten(1, 2))
        return y.unflatten(2, patches.shape[3:])

    return forward


def _windows(x: Tensor, module: nn.Conv2d) -> Iterator[Tensor]:
    """What each place in the kernel meets."""
    (size, _), (stride, _), (gap, _) = module.kernel_size, module.stride, module.dilation
    spans = [[slice(gap * i, side - gap * (size - 1 - i), stride) for i in range(size)] for side in x.shape[2:4]]
    return (x[:, :, rows, columns] for rows in spans[0] for columns in spans[1])


class _Patches(torch.autograd.Function):
    """torch's own gradient would fill a whole image for each window."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, module: nn.Conv2d) -> Tensor:
        ctx.shape, ctx.module = x.shape, module
        return torch.stack(list(_windows(x, module)), 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape)
        for window, part in zip(_windows(total, ctx.module), grad.unbind(2), strict=True):
            window += part
        return total, None
