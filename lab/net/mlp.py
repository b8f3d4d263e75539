"""Fully connected bodies."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import nn

from lab.core.errors import SpecError
from lab.core.options import Options, count_up_to, key_error
from lab.core.registry import register
from lab.net.base import ACTIVATIONS, Activation, Inputs, Net
from lab.net.renorm import BatchRenorm1d

_MAX_WEIGHTS = 500_000_000
Width = Annotated[int, *count_up_to(65_536)]
Widths = Annotated[list[Width], Field(max_length=256)]


class LayerOptions(Options):
    hid_layers_activation: Activation = "relu"
    """The activation after each hidden layer, named as in `torch.nn`."""
    layer_norm: bool = False
    """Layer norm between each linear layer and its activation."""


class NormOptions(LayerOptions):
    batch_norm: bool = False
    """Batch norm: after each linear layer of an MLP, or each convolution but the first of a ConvNet."""
    batch_renorm: bool = False
    """Batch renormalisation between each linear layer and its activation."""


def dense_layers(
    size: int, widths: Sequence[int], options: LayerOptions, norm: type[nn.Module] | None = None
) -> list[nn.Module]:
    norms = [kind for kind in (norm, nn.LayerNorm if options.layer_norm else None) if kind]
    if (weights := sum(a * b for a, b in pairwise([size, *widths]))) > _MAX_WEIGHTS:
        raise SpecError(
            f"agent.net: its linear layers have {weights:,} weights, and the limit is {_MAX_WEIGHTS:,}. Narrow them."
        )
    layers: list[nn.Module] = []
    for width in widths:
        layers += [
            nn.Linear(size, width),
            *(kind(width) for kind in norms),
            ACTIVATIONS[options.hid_layers_activation](),
        ]
        size = width
    return layers


class MLPOptions(NormOptions):
    hid_layers: Widths = [64, 64]
    """The width of each hidden layer."""

    @model_validator(mode="after")
    def _one_batch_norm(self) -> Self:
        if self.batch_norm and self.batch_renorm:
            raise key_error("batch_renorm", "replaces batch_norm. Turn one of them off.")
        return self


@register
class MLPNet(nn.Sequential, Net):
    """Linear layers on the flattened observation."""

    Options, default_init = MLPOptions, True

    def __init__(self, options: MLPOptions, inputs: Inputs) -> None:
        norm = BatchRenorm1d if options.batch_renorm else nn.BatchNorm1d if options.batch_norm else None
        flatten = [nn.Flatten()] if len(inputs.shape) > 1 else []
        super().__init__(*flatten, *dense_layers(inputs.size, options.hid_layers, options, norm))


@register
class DuelingMLPNet(MLPNet):
    """MLPNet with a dueling head, Q = V + A - mean(A) (Wang et al. 2016)."""

    dueling = True
