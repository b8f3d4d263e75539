"""Runs many copies of a model as one: a row of one flat tensor holds each copy's parameters."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.nn import functional as F

from lab.core.state import Stateful
from lab.net import patches
from lab.net.base import ACTIVATIONS, Broadcast
from lab.net.conv import ImageEncoder
from lab.net.dense import Dense
from lab.net.heads import Head, HeadReader
from lab.net.model import Model

Layer = Callable[..., Any]
_DETERMINISTIC = ("lab.net", "torch.nn.modules.container", "torch.nn.modules.conv", "torch.nn.modules.batchnorm")


class Stack(Stateful):
    """Linear, norm and `Broadcast` layers get a batched form, activations pass through, and the rest run once a row.

    The plain `models` stay live: their parameters and buffers are views of the stacked ones.
    """

    stored = "calls buffers params"

    def __init__(self, models: Sequence[Model], seeds: Sequence[int], device: torch.device) -> None:
        self.models, self.seeds = models, seeds
        self.calls = torch.zeros(len(models), 2, dtype=torch.int64)  # of random layers, in each mode; on the host
        self.buffers = []
        for copies in zip(*map(_fixed_tensors, models), strict=True):
            self.buffers.append(torch.stack([values.detach() for values in copies]).to(device))
            for values, row in zip(copies, self.buffers[-1], strict=True):
                _point(values, row)
        size = sum(values.numel() for values in models[0].parameters() if values.requires_grad)
        self.move_to(torch.empty(len(models), size, device=device), keep_values=True)

    def move_to(self, params: Tensor, keep_values: bool) -> None:
        """Makes `params` the home of the parameters."""
        self.params, self.training = params, False
        self.groups: list[list[Tensor]] = []  # for each parameter: one stacked leaf, or a leaf for each row
        self.modal: list[nn.Module] = []  # the layers that act differently in training
        self.shapes: dict[str, tuple[int, ...]] = {}  # of each parameter, by name, in the order of the columns
        self.parts: dict[tuple[int, int], Stack] = {}
        builder = _Builder(self, keep_values)
        self.body = builder.layers([model.eval().layers("body flatten") for model in self.models])
        self.layers = builder.layers([model.layers("output activation") for model in self.models], self.body)
        heads = list(zip(*(model.heads.values() for model in self.models), strict=True))
        self.heads = HeadReader((copies[0] for copies in heads), [builder.layer(copies) for copies in heads])
        self.leaves = [leaf for group in self.groups for leaf in group]

    def __len__(self) -> int:
        return len(self.models)

    def __getitem__(self, rows: slice) -> "Stack":
        """A stack of some rows, on the same memory."""
        if (span := (rows.start, rows.stop)) not in self.parts:
            part = self.parts[span] = copy.copy(self)
            part.models, part.seeds, part.calls = self.models[rows], self.seeds[rows], self.calls[rows]
            part.buffers = [values[rows] for values in self.buffers]
            part.move_to(self.params[rows], keep_values=False)
        return self.parts[span]

    @property
    def batched(self) -> bool:
        """Whether no layer has to run once a row."""
        return not any(isinstance(layer, _EachRow) for layer in (*self.layers, *self.heads.forwards))

    @property
    def may_draw(self) -> bool:
        """Whether a layer may use torch's generator, which is then seeded for each row and call."""
        return any(isinstance(layer, _EachRow) and layer.random for layer in (*self.layers, *self.heads.forwards))

    def train(self, mode: bool) -> None:
        self.training = mode
        for module in self.modal:  # a part of this stack may have set them
            if module.training != mode:
                module.train(mode)

    def flatten(self, grads: Sequence[Tensor]) -> Tensor:
        """The gradients of `leaves`, laid out like `params`."""
        rows, columns, start = len(self.params), [], 0
        for group in self.groups:
            grad = grads[start] if len(group) == 1 else torch.stack(list(grads[start : start + len(group)]))
            columns.append(grad.reshape(rows, -1))
            start += len(group)
        return torch.cat(columns, 1)


class _Builder:
    def __init__(self, stack: Stack, keep_values: bool) -> None:
        self.stack, self.keep_values, self.used = stack, keep_values, 0
        self.names = {id(values): name for name, values in stack.models[0].named_parameters()}
        self.stacked: dict[int, Tensor] = dict(
            zip(map(id, _fixed_tensors(stack.models[0])), stack.buffers, strict=True)
        )

    def layers(self, rows: Sequence[Sequence[nn.Module]], before: Sequence[Layer] = ()) -> list[Layer]:
        layers: list[Layer] = [copy.copy(layer) if isinstance(layer, Dense) else layer for layer in before]
        for copies in zip(*rows, strict=True):
            first, dense = copies[0], layers[-1] if layers and isinstance(layers[-1], Dense) else None
            if type(first) is nn.Linear and _has_weight_and_bias(first):
                if dense is None:
                    layers.append(dense := Dense(frozen=lambda: not self.stack.training))
                dense.add_linear(self._leaf(copies, "weight"), self._leaf(copies, "bias"))
            elif not (dense and dense.absorb(first)):
                layers.append(self.layer(copies))
        return layers

    def layer(self, copies: Sequence[Any]) -> Layer:
        first = copies[0]
        kind = type(first)
        if kind in ACTIVATIONS.values() or (isinstance(first, Head) and not (first.state_dict() or first._modules)):
            return first.forward
        if kind is nn.Flatten:
            start, end = (axis + (axis >= 0) for axis in (first.start_dim, first.end_dim))
            return lambda x: x.flatten(start, end)
        if isinstance(first, Broadcast):
            shell = self.broadcast(copies)
            return shell.forward if isinstance(first, Head) else shell
        if kind is ImageEncoder and first.is_small_and_plain:
            towers = zip(*(encoder.towers for encoder in copies), strict=True)
            return patches.batched_encoder(first.inputs, [self._tower(rows) for rows in towers])
        ordinary = _has_weight_and_bias(first)
        if kind is nn.LayerNorm and ordinary and len(first.normalized_shape) == 1:
            return _layer_norm(first, self._leaf(copies, "weight"), self._leaf(copies, "bias"))
        if kind is nn.BatchNorm1d and ordinary and first.track_running_stats and first.momentum is not None:
            self.stack.modal.append(first)
            running = (self.stacked[id(first.running_mean)], self.stacked[id(first.running_var)])
            return _batch_norm(first, self._leaf(copies, "weight"), self._leaf(copies, "bias"), *running)
        for values in zip(*(module.parameters() for module in copies), strict=True):
            if id(values[0]) not in self.stacked:
                self._place(values)
                self.stack.groups.append(list(values))
        self.stack.modal += copies
        return _EachRow(copies, self.stack)

    def _tower(self, rows: Sequence[nn.Module]) -> list[Layer]:
        return [
            patches.convolution(copies[0], self._leaf(copies, "weight"), self._leaf(copies, "bias"))
            if isinstance(copies[0], nn.Conv2d)
            else self.layer(copies)
            for copies in zip(*(tower.children() for tower in rows), strict=True)
        ]

    def broadcast(self, copies: Sequence[Any]) -> nn.Module:
        """A copy of a `Broadcast` layer whose tensors are the stacked ones."""
        first = copies[0]
        shell: nn.Module = copy.copy(first)
        for name in first._parameters:
            vars(shell)[name] = self._leaf(copies, name)
        for name, values in first._buffers.items():
            vars(shell)[name] = self.stacked[id(values)].unsqueeze(1)
        children = {name: [row._modules[name] for row in copies] for name in first._modules}
        vars(shell)["_modules"] = {
            name: self.layers([[one] for one in rows])[0] if type(rows[0]) is nn.Linear else self.broadcast(rows)
            for name, rows in children.items()
        }
        if first._buffers:
            self.stack.modal.append(shell)
        return shell

    def _leaf(self, copies: Sequence[nn.Module], name: str) -> Tensor:
        values = [getattr(module, name) for module in copies]
        if id(values[0]) in self.stacked:
            raise ValueError("layers of a Sequential cannot share parameters; put them in a module of your own")
        view = self._place(values)
        leaf = (view.unsqueeze(1) if view.dim() == 2 else view).detach().requires_grad_()
        self.stack.groups.append([leaf])
        return leaf

    def _place(self, copies: Sequence[Tensor]) -> Tensor:
        """Gives one parameter the next columns of the flat tensor."""
        size = copies[0].numel()
        view = self.stack.params[:, self.used : self.used + size].view(len(copies), *copies[0].shape)
        self.used += size
        self.stack.shapes[self.names[id(copies[0])]] = tuple(copies[0].shape)
        for values, row in zip(copies, view, strict=True):
            if self.keep_values:
                row.copy_(values.detach())
            _point(values, row)
        self.stacked[id(copies[0])] = view
        return view


class _EachRow:
    """Any module, run once a row. Whatever randomness it draws comes from that row's own seed."""

    def __init__(self, modules: Sequence[nn.Module], stack: Stack) -> None:
        self.modules, self.stack = modules, stack
        self.random = any(
            type(part) not in ACTIVATIONS.values() and not type(part).__module__.startswith(_DETERMINISTIC)
            for part in modules[0].modules()
        )
        self.recurrent = any(isinstance(part, nn.RNNBase) for part in modules[0].modules())
        self.buffers = [
            (part, name, values)
            for module in modules
            for part in module.modules()
            for name, values in part.named_buffers(recurse=False)
        ]

    def __call__(self, x: Tensor) -> Tensor:
        stack, outputs = self.stack, []
        calls = stack.calls[:, int(stack.training)].add_(1).tolist() if self.random else []
        generator = torch.cuda.default_generators[x.get_device()] if x.is_cuda else torch.default_generator
        before = generator.get_state() if self.random else None
        for row, (module, rows) in enumerate(zip(self.modules, x.unbind(), strict=True)):
            if self.random:
                generator.manual_seed(stack.seeds[row] + 2 * calls[row] + stack.training)
            # cuDNN would move a recurrent module's weights out of the stack, and has no gradient in evaluation mode.
            with cudnn.flags(enabled=False) if self.recurrent and x.is_cuda else contextlib.nullcontext():
                outputs.append(module(rows))
        if before is not None:  # a change would be taken for an env's draw
            generator.set_state(before)
        for part, name, home in self.buffers:
            if (current := getattr(part, name)) is not home:  # the module assigned a new tensor
                setattr(part, name, home.copy_(current.detach()))
        return torch.stack(outputs) if len(outputs) > 1 else outputs[0].unsqueeze(0)


def _has_weight_and_bias(module: nn.Module) -> bool:
    return [name for name, values in module.named_parameters() if values.requires_grad] == ["weight", "bias"]


def _layer_norm(module: nn.LayerNorm, weight: Tensor, bias: Tensor) -> Layer:
    def forward(x: Tensor) -> Tensor:
        normalized = F.layer_norm(x.flatten(1, -2), module.normalized_shape, eps=module.eps)
        return torch.addcmul(bias, normalized, weight).view_as(x)

    return forward


def _batch_norm(module: Any, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Layer:
    """Each row's features become features of one wide batch norm, so no statistic mixes rows."""

    def forward(x: Tensor) -> Tensor:
        training = module.training and x[0, :, 0].numel() > 1  # one sample has no variance
        wide, state = x.transpose(0, 1).flatten(1, 2), (mean.flatten(), var.flatten(), weight.flatten(), bias.flatten())
        wide = F.batch_norm(wide, *state, training, module.momentum, module.eps)
        return wide.unflatten(1, (len(x), -1)).transpose(0, 1)

    return forward


def _fixed_tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.buffers()
    yield from (values for values in model.parameters() if not values.requires_grad)


def _point(values: Tensor, home: Tensor) -> None:
    """Makes a module's tensor a view of `home`, on whatever device that is."""
    view = home.detach()
    if weakref.getweakrefs(values):  # as torch's recurrent modules keep, and then a swap is refused
        values.data = view
        return
    torch.utils.swap_tensors(
        values, nn.Parameter(view, values.requires_grad) if isinstance(values, nn.Parameter) else view
    )
