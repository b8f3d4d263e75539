"""Runs many copies of a model as one: a row of one flat tensor holds each copy's parameters."""

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from lab.core.errors import RunError, describe
from lab.core.state import State, Stateful, equal
from lab.net.base import ACTIVATIONS
from lab.net.block import FROZEN_LATER, ROWS_DIFFER, Batching, LayerBlock
from lab.net.heads import Head, read_heads
from lab.net.model import UNLISTED, Model, is_plain
from lab.net.noise import Draws, Noise
from lab.ops.streams import Streams

_FEW = 16
"""`Dense` leaves a batch that is shorter than this as the first axis."""
_TRIED_ROWS = 3
_IN_PLACE = {nn.ReLU: torch.relu_, nn.Tanh: torch.tanh_}


class Stack(Stateful):
    """The plain `models` stay live: their parameters and buffers are views of the stacked ones."""

    stored = "calls buffers params"

    def __init__(
        self, models: Sequence[Model], usual: State, seeds: Sequence[int], device: torch.device, noise: Noise
    ) -> None:
        """`usual` has the attributes of such a model as it is built under a fixed seed."""
        self.models, self.usual, self.seeds, self.noise = models, usual, seeds, noise
        self.methods: dict[int, Batching] = defaultdict(Batching)  # for each block; stacks of some rows share them
        self._gather(device)
        if self.methods:
            self._choose_methods()
            self._loop_where_rows_differ()

    def _gather(self, device: torch.device) -> None:
        self.calls = torch.zeros(len(self), 2, dtype=torch.int64)  # see `next_seeds`; on the host
        self.buffers = []
        for copies in zip(*map(_fixed_tensors, self.models), strict=True):
            self.buffers.append(torch.stack([values.detach() for values in copies]).to(device))
            _point(copies, self.buffers[-1])
        size = sum(values.numel() for values in _learned(self.models[0]).values())
        self.move_to(torch.empty(len(self), size, device=device), keep_values=True)

    def move_to(self, params: Tensor, keep_values: bool) -> None:
        """Makes `params` the home of the parameters."""
        self.params, self.parts = params, dict[tuple[int, int], Stack]()
        learned = [_learned(model.eval()) for model in self.models]
        self.shapes = {name: tuple(values.shape) for name, values in learned[0].items()}  # in the columns' order
        self.leaves: list[Tensor] = []
        for name, columns in zip(self.shapes, params.split([x.numel() for x in learned[0].values()], 1), strict=True):
            copies, home = [row[name] for row in learned], columns.view(len(self), *self.shapes[name]).detach()
            for values, row in zip(copies, home, strict=True) if keep_values else ():
                row.copy_(values.detach())
            _point(copies, home)
            self.leaves.append(home.detach().requires_grad_())
            if any(values._backward_hooks for values in copies):
                self.leaves[-1].register_hook(partial(_through_hooks, copies))
        own = (*learned[0].values(), *_fixed_tensors(self.models[0]))
        homes = dict(zip(map(id, own), (*self.leaves, *self.buffers), strict=True))
        self.layers, self.body = self._blocks(homes, body_only=False), self._blocks(homes, body_only=True)
        heads = enumerate(zip(*([[head] for head in model.heads.values()] for model in self.models), strict=True), 1)
        self.heads = [
            None if type(rows[0][0]).forward is Head.forward else LayerBlock(rows, homes, self.methods[-index], self)
            for index, rows in heads
        ]

    def _blocks(self, homes: Mapping[int, Tensor], body_only: bool) -> "list[Dense | LayerBlock]":
        runs = list(zip(*(_runs(model.layers(body_only)) for model in self.models), strict=True))
        return [
            Dense(rows[0], homes, len(runs) == 1)
            if _is_dense(rows[0][0])
            else LayerBlock(rows, homes, self.methods[index], self)
            for index, rows in enumerate(runs)
        ]

    @torch.no_grad()
    def _choose_methods(self) -> None:
        """Tries each block on copies of a few rows, so that the real ones are left as they were built."""
        trial = copy.copy(self)
        try:
            trial.models, trial.seeds = copy.deepcopy(self.models[:_TRIED_ROWS]), self.seeds[:_TRIED_ROWS]
            trial._gather(self.params.device)
            shape = (len(trial), 4, *self.models[0].input_shape)
            x = torch.arange(math.prod(shape), device=self.params.device).mul(0.618034).frac().view(shape)
            state = x.new_zeros(len(trial), 2, self.models[0].state_size)
            trial(x, None, state, x.new_zeros(len(trial), 4, dtype=torch.bool), None)
        except Exception as error:
            for method in self.methods.values():
                method.loop(f"it could not be tried on a copy ({describe(error)})", seeded=True)

    def _loop_where_rows_differ(self) -> None:
        """vmap runs the first row's modules, so it would read that row's attributes for all."""
        first, *others = (model.attributes(self.usual) for model in self.models)
        blank = {UNLISTED: None}  # those are stacked
        paths = {
            path
            for other in (*others, {})  # the usual model too, so that a lone session runs as it does in company
            for path in first | other
            if not equal(first.get(path, {}) | blank, other.get(path, {}) | blank)
        }
        differing = {id(self.models[0].get_submodule(path)) for path in paths}
        for block in (block for block in (*self.layers, *self.heads) if isinstance(block, LayerBlock)):
            if any(id(part) in differing for part in block.parts[0]):
                block.method.loop(ROWS_DIFFER)

    def __call__(
        self, x: Tensor, forbidden: Tensor | None, state: Tensor | None, first: Tensor | None, training: bool | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """`Model.forward` for all rows. The parameters get gradients in training alone. See `LayerBlock` for None."""
        for layer in self.layers:
            x, state = layer(x, state, first, training)
        return read_heads(
            self.models[0].heads.values(),
            x,
            forbidden,
            [block and (lambda part, run=block: run(part, None, None, training)[0]) for block in self.heads],
        ), state

    def features(
        self, x: Tensor, state: Tensor | None, first: Tensor | None, training: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """A call that stops after the body."""
        for layer in self.body:
            x, state = layer(x, state, first, training)
        return [x], state

    def state_dict(self) -> State:
        for model in self.models:
            for name in sorted(_learned(model).keys() ^ self.shapes.keys()):
                raise RunError(FROZEN_LATER.format(name))
        return super().state_dict() | {"modules": [model.attributes(self.usual) for model in self.models]}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict({name: value for name, value in state.items() if name != "modules"})
        for model, saved in zip(self.models, state.get("modules", ()), strict=False):
            model.load_attributes(saved, self.usual)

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
        """Whether no block has to run once a row."""
        return not any(method.why_loop for method in self.methods.values())

    @property
    def may_draw(self) -> bool:
        """Whether a block may use torch's generator, which is then seeded for each row and call."""
        return any(method.seeded for method in self.methods.values())

    @property
    def compile_obstacle(self) -> str | None:
        """Why it cannot be compiled, if it has a block that `may_draw`."""
        reasons = (method.why_loop for method in self.methods.values() if method.seeded)
        return next((f"a layer of the net runs once for each session, since {reason}" for reason in reasons), None)

    @contextmanager
    def acting(self, random: Streams) -> Iterator[None]:
        """Inside, a plain model explores as the stack does, and draws from this one stream."""
        (draws := Draws(random, 1)).begin_row(0)
        drawing = any(any(method.draws) for method in self.methods.values())
        with self.noise.on(random, acting=True), draws if drawing else nullcontext():
            yield

    def fallbacks(self) -> list[str]:
        """A sentence for each block that runs once a row."""
        return [
            text for block in (*self.layers, *self.heads) if isinstance(block, LayerBlock) and (text := block.note())
        ]

    def next_seeds(self, training: bool) -> list[int]:
        """A new one for each row, for draws that no stream of the algorithm's serves, as in evaluation."""
        calls = self.calls[:, int(training)].add_(1).tolist()
        return [seed + 2 * count + training for seed, count in zip(self.seeds, calls, strict=True)]

    def flatten(self, grads: Sequence[Tensor]) -> Tensor:
        """The gradients of `leaves`, laid out like `params`."""
        return torch.cat([grad.reshape(len(self), -1) for grad in grads], 1)


class Dense:
    """A faster form of a block that is only linear layers and activations."""

    stored = ""

    def __init__(self, layers: Sequence[nn.Module], homes: Mapping[int, Tensor], alone: bool) -> None:
        self.alone = alone
        self.steps = [(layer, [homes[id(values)] for values in layer.parameters()]) for layer in layers]
        self.fixed = [(layer, [leaf.detach() for leaf in leaves]) for layer, leaves in self.steps]

    def __call__(
        self, x: Tensor, state: Tensor | None = None, first: Tensor | None = None, training: bool | None = False
    ) -> tuple[Tensor, Tensor | None]:
        if x.dim() > 3:
            return self(x.flatten(1, -2), training=training)[0].unflatten(1, x.shape[1:-1]), state
        # Vector instructions need a long last axis, which a head's outputs are not. So the batch goes last, unless it
        # is shorter still, or a block beside these layers has it first.
        batch_last, fresh = x.shape[1] >= _FEW and (self.alone or x.stride(1) == 1), False
        x = x.mT if batch_last else x
        for layer, leaves in self.steps if training else self.fixed:
            if leaves:
                weight, bias = leaves
                x = bias.unsqueeze(2).baddbmm(weight, x) if batch_last else bias.unsqueeze(1).baddbmm(x, weight.mT)
            else:
                x = _IN_PLACE.get(type(layer), layer.forward)(x) if fresh else layer.forward(x)
            fresh = bool(leaves)
        return x.mT.contiguous() if batch_last else x, state


def _is_dense(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and is_plain(layer) and layer.bias is not None


def _runs(layers: Sequence[nn.Module]) -> list[list[nn.Module]]:
    """Dense layers and the others take turns. An activation stays with the layer before it."""
    runs: list[list[nn.Module]] = []
    for layer in layers:
        follows = type(layer) in ACTIVATIONS.values() and is_plain(layer)
        if not runs or not (follows or _is_dense(layer) == _is_dense(runs[-1][0])):
            runs.append([])
        runs[-1].append(layer)
    return runs


def _through_hooks(copies: Sequence[Tensor], grad: Tensor | None) -> Tensor | None:
    """Each row of a leaf's gradient, after the hooks of that row's own parameter."""
    if grad is None:
        return None
    rows = []
    for values, row in zip(copies, grad.unbind(), strict=True):
        for hook in (values._backward_hooks or {}).values():
            row = row if (changed := hook(row)) is None else changed
        rows.append(row)
    return torch.stack(rows)


def _learned(model: nn.Module) -> dict[str, Tensor]:
    return {name: values for name, values in model.named_parameters() if values.requires_grad}


def _fixed_tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.buffers()
    yield from (values for values in model.parameters() if not values.requires_grad)


def _point(copies: Sequence[Tensor], home: Tensor) -> None:
    """Makes each row's tensor a view of its row of `home`, on whatever device that is."""
    for values, row in zip(copies, home, strict=True):
        view = nn.Parameter(row, values.requires_grad) if isinstance(values, nn.Parameter) else row.detach()
        if weakref.getweakrefs(values):  # as torch's recurrent modules keep, and then a swap is refused
            values.data = view
        else:
            torch.utils.swap_tensors(values, view)
