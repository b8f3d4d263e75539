"""One session's net as an ordinary module: a body, a linear layer, and the heads that read it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lab.net.base import ACTIVATIONS, Broadcast, Inputs
from lab.net.recurrent import Cell, Recurrence
from lab.ops.distributions import FORBIDDEN
from lab.spaces.actions import Actions

Head = Literal["policy", "action", "q", "value"]
"""policy: logits, or means and log standard deviations. action: one number for each continuous dimension.
q: a value for each discrete action, or for the continuous action given as an input. value: V."""


class Heads(Broadcast):
    """Parts the last linear layer's outputs, and rules out forbidden actions."""

    def __init__(self, heads: Sequence[Head], actions: Actions, dueling: bool, log_std: float | None) -> None:
        super().__init__()
        self.kinds = tuple(heads)
        self.dueling = dueling and "q" in heads and not actions.continuous
        self.fixed_std = actions.continuous and "policy" in heads and log_std is not None
        if self.fixed_std:
            self.log_std = nn.Parameter(torch.full((actions.size,), log_std or 0.0))
        size = {
            "policy": actions.size * (2 if actions.continuous and not self.fixed_std else 1),
            "action": actions.size,
            "q": 1 if actions.continuous else actions.size + self.dueling,
            "value": 1,
        }
        self.sizes = [size[head] for head in heads]
        self.scalar = [head == "value" or (head == "q" and actions.continuous) for head in heads]

    def forward(self, outputs: Tensor, forbidden: Tensor | None) -> list[Tensor]:
        results = []
        parts = outputs.split(self.sizes, -1) if len(self.sizes) > 1 else (outputs,)
        for kind, scalar, part in zip(self.kinds, self.scalar, parts, strict=True):
            if kind == "q" and self.dueling:
                value, advantage = part[..., :1], part[..., 1:]
                part = value + advantage - advantage.mean(-1, keepdim=True)
            elif kind == "policy" and self.fixed_std:
                part = torch.cat([part, self.log_std.expand_as(part)], -1)
            if scalar:
                part = part.squeeze(-1)
            elif forbidden is not None:
                part = part.masked_fill(forbidden, FORBIDDEN)
            results.append(part)
        return results


class Zeros(Broadcast):
    """Stands in for the layers of an algorithm that has no net."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.size)


class Model(nn.Module):
    def __init__(self, body: nn.Module | None, inputs: Inputs, heads: Heads, activation: str | None = None) -> None:
        super().__init__()
        self.body = nn.Sequential() if body is None else body
        self.state_size = sum(layer.state_size for layer in layers_of(self.body) if isinstance(layer, Recurrence))
        x, state = torch.zeros(2, *inputs.shape), torch.zeros(2, self.state_size)
        with torch.no_grad():
            features, _ = run_layers(list(layers_of(self.body.eval())), x, state, torch.ones(2, dtype=torch.bool))
        self.flatten = nn.Sequential(nn.Flatten()) if features.dim() > 2 else nn.Sequential()
        self.output = Zeros(sum(heads.sizes)) if body is None else nn.Linear(features[0].numel(), sum(heads.sizes))
        self.activation = nn.Sequential(ACTIVATIONS[activation]()) if activation else nn.Sequential()
        self.heads = heads

    def layers(self) -> list[nn.Module]:
        """Everything before the heads."""
        return [layer for part in (self.body, self.flatten, self.output, self.activation) for layer in layers_of(part)]

    def forward(
        self, x: Tensor, forbidden: Tensor | None = None, state: Tensor | None = None, first: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        outputs, state = run_layers(self.layers(), x, state, first)
        return self.heads(outputs, forbidden), state

    @torch.no_grad()
    def initialize(self, init_fn: str | None, activation: str, head_gains: Sequence[float | None]) -> None:
        if init_fn:
            known = {"leakyrelu": "leaky_relu"} | {name: name for name in ("tanh", "sigmoid", "selu")}
            nonlinearity: Any = "linear" if activation == "identity" else known.get(activation, "relu")
            gain = (
                {"nonlinearity": nonlinearity}
                if "kaiming" in init_fn
                else {"gain": nn.init.calculate_gain(nonlinearity)}
            )
            for module in self.modules():
                if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | Cell):
                    for name, values in module.named_parameters(recurse=False):
                        if name.startswith("bias"):
                            values.zero_()
                        elif isinstance(module, Cell):
                            getattr(nn.init, init_fn)(values.T)
                        else:
                            getattr(nn.init, init_fn)(values, **gain)
        if isinstance(self.output, nn.Linear):
            rows = zip(
                self.output.weight.split(self.heads.sizes), self.output.bias.split(self.heads.sizes), strict=True
            )
            for (weight, bias), head_gain in zip(rows, head_gains, strict=True):
                if head_gain:
                    nn.init.orthogonal_(weight, head_gain)
                    bias.zero_()


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """A module as a flat run of layers. Only a `Sequential` that keeps its own `forward` is opened.

    One with a recurrent module of torch's stays whole, since that hands a tuple to the layer after it.
    """
    recurrent = any(isinstance(part, nn.RNNBase) for part in module.modules())
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward and not recurrent:
        for child in module:
            yield from layers_of(child)
    else:
        yield module


def run_layers(
    layers: Sequence[Callable[..., Any]], x: Tensor, state: Tensor | None, first: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    for layer in layers:
        if type(layer) is Recurrence:
            x, state = layer(x, state, first)
        else:
            x = layer(x)
    return x, state
