"""Consecutive linear layers with ReLU or tanh between them, for all sessions at once."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

FEW = 16
WIDE = 256
"""From this size oneDNN repays its set-up. On AMD's AVX-512 cores, it is up to twice as fast as BLAS."""
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


class Squash(NamedTuple):
    """An activation that works in place, and whose slope follows from its output."""

    on_tensor: Callable[[Tensor], Any]
    on_array: Callable[[np.ndarray], Any]
    slope: Callable[[np.ndarray], np.ndarray]


SQUASHES: dict[type[nn.Module], Squash] = {
    nn.ReLU: Squash(torch.relu_, lambda x: torch.from_numpy(x).relu_(), lambda y: y > 0),
    nn.Tanh: Squash(torch.tanh_, lambda x: np.tanh(x, out=x), lambda y: 1 - y * y),
}


class Dense:
    """Maps `[S, B, F]` to `[S, B, F']`.

    On the CPU it runs in NumPy, as a single step of autograd. That has a fraction of torch's cost for each call, and a
    tanh that is ten times faster.
    """

    def __init__(self, frozen: Callable[[], bool]) -> None:
        self.frozen = frozen
        self.leaves: list[Tensor] = []  # each layer's weight [S, out, in], then its bias [S, 1, out]
        self.arrays: list[tuple[np.ndarray, np.ndarray]] = []  # the same memory, the weight transposed
        self.squashes: list[Squash | None] = []
        self.wide = False
        """Whether its main products go through oneDNN, which unlike NumPy uses torch's threads."""

    def add_linear(self, weight: Tensor, bias: Tensor) -> None:
        self.leaves += [weight, bias]
        self.squashes.append(None)
        if weight.is_cpu:
            self.arrays.append((weight.detach().numpy().mT, bias.detach().numpy()))
            self.wide |= _HAS_ONEDNN and min(weight.shape[1:]) >= WIDE

    def absorb(self, module: nn.Module) -> bool:
        """Makes `module` the last layer's activation, if it can be."""
        fits = type(module) in SQUASHES and not self.squashes[-1]
        if fits:
            self.squashes[-1] = SQUASHES[type(module)]
        return fits

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() > 3:
            return self(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])
        if not self._suits_numpy(x):
            return _in_torch(
                x, [leaf.detach() for leaf in self.leaves] if self.frozen() else self.leaves, self.squashes
            )
        if not torch.is_grad_enabled():
            return torch.from_numpy(self.in_numpy(x)[-1])
        return _NumpyStep.apply(self, x, *(() if self.frozen() else self.leaves))

    def _suits_numpy(self, x: Tensor) -> bool:
        """A tracer sees only torch's operations. A wrong input is left for torch to refuse; NumPy might not."""
        if not self.arrays or (torch.get_num_threads() > 1 and not self.wide) or is_in_torch_dispatch_mode():
            return False
        return x.dtype is torch.float32 and x.dim() == 3 and x.shape[::2] == self.arrays[0][0].shape[:2]

    def in_numpy(self, x: Tensor) -> list[np.ndarray]:
        """The input, then each layer's output."""
        values = [x.numpy(force=True)]
        for (weight, bias), squash in zip(self.arrays, self.squashes, strict=True):
            y = _product(values[-1], weight)
            y += bias
            if squash:
                squash.on_array(y)
            values.append(y)
        return values


def _in_torch(x: Tensor, leaves: list[Tensor], squashes: list[Squash | None]) -> Tensor:
    # torch's BLAS is up to six times slower when a product's last axis is short, as a head's outputs are. So the batch
    # goes last, unless it is shorter still.
    batch_last = x.shape[1] >= FEW
    if batch_last:
        x = x.mT.contiguous() if x.shape[2] <= 2 * FEW else x.mT
    for weight, bias, squash in zip(leaves[::2], leaves[1::2], squashes, strict=True):
        x = torch.baddbmm(bias.mT, weight, x) if batch_last else torch.baddbmm(bias, x, weight.mT)
        if squash:
            squash.on_tensor(x)
    return x.mT.contiguous() if batch_last else x


class _NumpyStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Dense, x: Tensor, *leaves: Tensor) -> Tensor:
        ctx.dense, ctx.values = dense, dense.in_numpy(x)
        ctx.save_for_backward(x, dense.leaves[0])  # so that torch objects if either changes before the backward pass
        return torch.from_numpy(ctx.values[-1].copy() if dense.squashes[-1] else ctx.values[-1])

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        dense, (x, _), (_, x_learns, *leaves_learn) = ctx.dense, ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # a gradient of this gradient will be taken
            # Through aliases, since `x` may itself depend on the leaves, and that path is not this step's.
            x, *leaves = (values.view_as(values) for values in (x, *dense.leaves))
            inputs = [x] * x_learns + leaves[: len(leaves_learn)]
            found = torch.autograd.grad(_in_torch(x, leaves, dense.squashes), inputs, output_grad, create_graph=True)
            return (None, *found) if x_learns else (None, None, *found)
        grad, leaf_grads = output_grad.numpy().copy(), list[np.ndarray]()
        for layer in reversed(range(len(dense.arrays))):
            if squash := dense.squashes[layer]:
                grad *= squash.slope(ctx.values[layer + 1])
            if leaves_learn:
                leaf_grads += [_ones(grad.shape[1]) @ grad, _product(grad.mT, ctx.values[layer])]
            if layer or x_learns:
                grad = _product(grad, dense.arrays[layer][0].mT)
        return None, torch.from_numpy(grad) if x_learns else None, *map(torch.from_numpy, reversed(leaf_grads))


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    least, middle, _ = sorted((*a.shape[1:], b.shape[2]))
    if least >= WIDE // 4 and middle >= WIDE and _HAS_ONEDNN:
        linear, pairs = (
            torch.ops.mkldnn._linear_pointwise.default,
            zip(torch.from_numpy(a), torch.from_numpy(b.mT), strict=True),
        )
        return torch.stack([linear(rows, weight, None, "none", [], "") for rows, weight in pairs]).numpy()
    return a * b if a.shape[2] == 1 else a @ b  # NumPy leaves BLAS out of an outer product


@lru_cache(16)
def _ones(count: int) -> np.ndarray:
    """A product with this row sums a batch several times faster than `sum` does."""
    return np.ones((1, count), np.float32)
