"""Convolutional bodies."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn

from lab.core.errors import SpecError
from lab.core.options import Count
from lab.core.registry import register
from lab.net.base import ACTIVATIONS, Inputs, Net
from lab.net.forms import is_large
from lab.net.mlp import NormOptions, Widths, dense_layers
from lab.net.renorm import BatchRenorm1d
from lab.spaces.observations import is_image


def _complete_row(row: list[int]) -> list[int]:
    row = row + [0, 0, 1, 0, 1][len(row) :]
    if 0 in row[:3] + row[4:] or max(row) > 65_536:
        raise ValueError("should be [channels, kernel, stride, padding, dilation], where only padding may be 0")
    return row


ConvRows = list[Annotated[list[Count], Field(min_length=2, max_length=5), AfterValidator(_complete_row)]]
NATURE_ROWS, NATURE_SIDE = [[32, 8, 4, 0, 1], [64, 4, 2, 0, 1], [64, 3, 1, 0, 1]], 36
"""Mnih et al. 2015, and the least that they leave anything of."""
GRID_ROWS = [[16, 3, 1, 1, 1]]


class ImageEncoder(nn.Module):
    """Convolutions on each image of an observation, joined with its other features. Leading axes are kept."""

    def __init__(self, inputs: Inputs, rows: Sequence[Sequence[int]], activation: str, batch_norm: bool) -> None:
        super().__init__()
        if rows and not any(map(is_image, inputs.parts)):
            raise SpecError(
                f"agent.net.conv_hid_layers: convolutions need an image, but observations have shape "
                f"{inputs.step_shape}. Use MLPNet, or set env.from_pixels."
            )
        self.inputs = inputs
        self.towers = nn.ModuleList()
        self.size = 0
        for part in inputs.parts:
            tower, size = (
                _tower(_as_image(part), rows, activation, batch_norm)
                if is_image(part)
                else (nn.Identity(), math.prod(part))
            )
            self.towers.append(tower)
            self.size += size

    def forward(self, x: Tensor) -> Tensor:
        leading = x.shape[: -len(self.inputs.step_shape)]
        features = []
        for tower, part, piece in zip(self.towers, self.inputs.parts, self.inputs.split(x), strict=True):
            if is_image(part):
                piece = piece.reshape(-1, *_as_image(part))
                # oneDNN is fastest with the channels last in memory, and stacking is the fastest way there.
                piece = tower(torch.stack(piece.unbind(1), -1).movedim(-1, 1) if is_large(_as_image(part)) else piece)
            features.append(piece.reshape(*leading, -1))
        return torch.cat(features, -1) if len(features) > 1 else features[0]


def _as_image(part: tuple[int, ...]) -> tuple[int, ...]:
    return part if len(part) == 3 else (1, *part)


def _tower(
    shape: tuple[int, ...], rows: Sequence[Sequence[int]], activation: str, batch_norm: bool
) -> tuple[nn.Module, int]:
    channels, *sides = shape
    if list(rows) == NATURE_ROWS and min(sides) < NATURE_SIDE:
        rows = GRID_ROWS
    layers: list[nn.Module] = []
    for index, (width, kernel, stride, padding, dilation) in enumerate(rows):
        sides = [(side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for side in sides]
        if min(sides) < 1:
            raise SpecError(
                f"agent.net.conv_hid_layers: layer {index} leaves nothing of a {shape[1]}x{shape[2]} image. "
                "Use smaller kernels and strides, or fewer layers."
            )
        layers += [nn.Conv2d(channels, width, kernel, stride, padding, dilation), ACTIVATIONS[activation]()]
        if batch_norm and index:
            layers.append(nn.BatchNorm2d(width))
        channels = width
    return nn.Sequential(*layers), channels * math.prod(sides)


class ConvOptions(NormOptions):
    conv_hid_layers: ConvRows = NATURE_ROWS
    """A row for each convolution: channels, kernel, and optionally stride, padding and dilation.

    The default needs 36 pixels a side. A smaller image or grid gets [[16, 3, 1, 1]] in its place.
    """
    fc_hid_layers: Widths = [512]
    """The width of each linear layer after the convolutions."""


@register
class ConvNet(nn.Sequential, Net):
    """Convolutions on each image, then linear layers on their features and the rest of the observation."""

    Options, default_init = ConvOptions, True

    def __init__(self, options: ConvOptions, inputs: Inputs) -> None:
        encoder = ImageEncoder(inputs, options.conv_hid_layers, options.hid_layers_activation, options.batch_norm)
        norm = BatchRenorm1d if options.batch_renorm else None
        dense = dense_layers(encoder.size * (inputs.steps or 1), options.fc_hid_layers, options, norm)
        super().__init__(encoder, nn.Flatten(), *dense)


@register
class DuelingConvNet(ConvNet):
    """ConvNet with a dueling head, Q = V + A - mean(A) (Wang et al. 2016)."""

    dueling = True
