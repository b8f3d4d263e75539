"""One session's net as an ordinary module: a body, a linear layer, and the heads that read it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from lab.compile.guards import MODULE_PLUMBING
from lab.core.objects import saved_attributes
from lab.core.state import State, equal, fill, state_of, tensors_in
from lab.net.adoption import learn_in_floats
from lab.net.base import ACTIVATIONS, Inputs
from lab.net.heads import Head, StateDependentHead, read_heads
from lab.net.sde import StateDependentOutput

UNLISTED = "_buffers"
"""The key, among a module's saved attributes, of its buffers with `persistent=False`."""


class Zeros(nn.Module):
    """Stands in for the layers of an algorithm that has no net."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.size)


class Model(nn.Module):
    def __init__(
        self, body: nn.Module | None, inputs: Inputs, heads: Mapping[str, Head], activation: str | None = None
    ) -> None:
        super().__init__()
        self.body = nn.Sequential() if body is None else body
        self.input_shape = inputs.shape
        self.state_size = sum(getattr(layer, "recurrent_state_size", 0) for layer in _layers_of(self.body))
        for part in self.body.modules():
            if isinstance(part, nn.TransformerEncoder):
                part.register_forward_pre_hook(_spare_the_mask, with_kwargs=True)
        with torch.no_grad():
            features = self.probe()
        self.flatten = nn.Sequential(nn.Flatten()) if features.dim() > 2 else nn.Sequential()
        size = sum(head.size for head in heads.values())
        self.output: nn.Module = Zeros(size) if body is None else nn.Linear(features[0].numel(), size)
        self.activation = nn.Sequential(ACTIVATIONS[activation]()) if activation else nn.Sequential()
        self.heads: Any = nn.ModuleDict(heads)
        learn_in_floats(self, torch.no_grad()(self.probe))

    def probe(self) -> Tensor:
        """The features of two observations."""
        x, state = torch.zeros(2, *self.input_shape), torch.zeros(2, self.state_size)
        return run_layers(list(_layers_of(self.body.eval())), x, state, torch.ones(2, dtype=torch.bool))[0]

    def attributes(self, usual: State | None = None) -> State:
        """What its modules hold beside parameters and buffers, as it is saved, by module.

        That includes buffers with `persistent=False`, which may be random, and which `state_dict` leaves out.
        `usual` is that of a model as it is built. A value that is as there, and holds no tensor, is left out.
        """
        found, parts = {}, list(map(id, (*self.modules(), *self.parameters(), *self.buffers())))
        for path, module in self.named_modules():
            state, before = own_attributes(module, parts), (usual or {}).get(path, {})
            own = {
                name: value
                for name, value in state.items()
                if name not in before or next(tensors_in(value), None) is not None or not equal(before[name], value)
            }
            buffers = module.named_buffers(recurse=False)
            unlisted = {name: x.detach().cpu() for name, x in buffers if name in module._non_persistent_buffers_set}
            if not equal(unlisted, before.get(UNLISTED, {})):
                own[UNLISTED] = unlisted
            if own:
                found[path] = own
        return found

    def load_attributes(self, saved: State | None, usual: State) -> None:
        """Earlier formats saved none, and the model then stays as it was built."""
        for path in () if saved is None else usual | saved:
            module, state = self.get_submodule(path), usual.get(path, {}) | (saved or {}).get(path, {})
            for name, values in state.pop(UNLISTED, {}).items():
                module.get_buffer(name).copy_(values)
            fill(module, state)

    def layers(self, body_only: bool = False) -> list[nn.Module]:
        """Everything before the heads, or only what makes the features."""
        parts = (self.body, self.flatten) if body_only else (self.body, self.flatten, self.output, self.activation)
        return [layer for part in parts for layer in _layers_of(part)]

    def forward(
        self, x: Tensor, forbidden: Tensor | None = None, state: Tensor | None = None, first: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        outputs, state = run_layers(self.layers(), x, state, first)
        return read_heads(self.heads.values(), outputs, forbidden), state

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
            for module in (*self.body.modules(), self.output):
                cell = getattr(module, "transposed_weights", False)
                if cell or isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    for name, values in module.named_parameters(recurse=False):
                        if not values.requires_grad:  # frozen weights were put there on purpose
                            continue
                        if name.startswith("bias"):
                            values.zero_()
                        elif cell:
                            getattr(nn.init, init_fn)(values.T)
                        else:
                            getattr(nn.init, init_fn)(values, **gain)
        if isinstance(self.output, nn.Linear):
            sizes = [head.size for head in self.heads.values()]
            rows = zip(self.output.weight.split(sizes), self.output.bias.split(sizes), strict=True)
            for (weight, bias), head_gain in zip(rows, head_gains, strict=True):
                if head_gain:
                    nn.init.orthogonal_(weight, head_gain)
                    bias.zero_()
        if isinstance(head := next(iter(self.heads.values())), StateDependentHead):
            linear = cast(nn.Linear, self.output)
            self.output = StateDependentOutput(linear, head.size, head.log_std, head.learns_features)
            head.size = 2 * head.size + linear.in_features

    def wrap_hidden(self, wrap: Callable[[nn.Linear], nn.Module]) -> int:
        """Replaces the linear layers that the body lists as an `nn.Sequential`. Returns how many."""
        linear = {layer for layer in _layers_of(self.body) if type(layer) is nn.Linear and layer.bias is not None}
        for parent in list(self.body.modules()):
            for name, child in list(parent.named_children()):
                if child in linear:
                    setattr(parent, name, wrap(child))
        return len(linear)


def _spare_the_mask(_: nn.Module, args: Any, kwargs: Any) -> Any:
    """Without this hint torch reads the mask's values to see if it is causal. It applies the mask either way."""
    return args, kwargs if len(args) > 3 else {"is_causal": False} | kwargs


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """A module as a flat run of layers. Only a `Sequential` that keeps its own `forward` is opened."""
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward and is_plain(module):
        for child in module:
            yield from _layers_of(child)
    else:
        yield module


def run_layers(
    layers: Sequence[Callable[..., Any]], x: Tensor, state: Tensor | None, first: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A layer with a `recurrent_state_size` is also given the state and the episodes' starts, and returns the state."""
    for layer in layers:
        if hasattr(layer, "recurrent_state_size"):
            x, state = layer(x, state, first)
        else:
            x = layer(x)
    return x, state


def own_attributes(module: nn.Module, elsewhere: Iterable[int] = ()) -> State:
    held = {name: value for name, value in saved_attributes(module).items() if name not in MODULE_PLUMBING}
    return state_of(module, held, elsewhere)


def is_plain(layer: nn.Module) -> bool:
    """Whether a call does just what its class says."""
    return not (layer._forward_hooks or layer._forward_pre_hooks or hooks_backward(layer) or "forward" in vars(layer))


def hooks_backward(layer: nn.Module) -> bool:
    return bool(layer._backward_hooks or layer._backward_pre_hooks)
