"""Optimisers for one flat `[S, P]` tensor of parameters.

They compute what their `torch.optim` namesakes do. They are written out because every piece of state, the step count
included, has to be a tensor with a row for each session: that is what lets an update be compiled, applied to one
session alone, or shared between processes.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lab.core.options import Fraction, NonNegative, Options, PerRow, Positive, PositiveCount, Real, idle_if
from lab.core.row_values import in_use

_Decay = Annotated[Real, Field(ge=0, lt=1)]
_Moments = dict[str, Tensor]


class Optimizer(Options):
    name: str
    lr: PerRow[Positive] = 1e-3
    """The learning rate."""
    weight_decay: PerRow[NonNegative] = 0.0
    """The weight of an L2 penalty."""

    def start(self, params: Tensor) -> _Moments:
        """The state before the first step."""
        raise NotImplementedError

    def step(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> None:
        """Updates `params` and `state` in place. May overwrite `grad`."""
        raise NotImplementedError

    def _decay(self, params: Tensor, grad: Tensor, lr: Tensor) -> None:
        if in_use(self.weight_decay):
            grad.add_(params * self.weight_decay)


class SGD(Optimizer):
    """Gradient descent with momentum."""

    name: Literal["SGD"] = "SGD"
    momentum: PerRow[_Decay] = 0.0
    """The share of the last step that is kept."""

    def start(self, params: Tensor) -> _Moments:
        return {"velocity": torch.zeros_like(params)}

    def step(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> None:
        self._decay(params, grad, lr)
        params.addcmul_(state["velocity"].mul_(self.momentum).add_(grad), lr, value=-1)


class RMSprop(Optimizer):
    """Steps divided by a running root mean square of the gradient."""

    name: Literal["RMSprop"] = "RMSprop"
    alpha: PerRow[_Decay] = 0.99
    """The decay of the mean square."""
    eps: PerRow[Positive] = 1e-8
    """Added to the root mean square."""
    momentum: PerRow[_Decay] = 0.0
    """The share of the last step that is kept."""

    def start(self, params: Tensor) -> _Moments:
        return {"square": torch.zeros_like(params), "velocity": torch.zeros_like(params)}

    def step(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> None:
        self._decay(params, grad, lr)
        square = state["square"].lerp_(grad.square(), 1 - self.alpha)
        velocity = state["velocity"].mul_(self.momentum).addcdiv_(grad, square.sqrt().add_(self.eps))
        params.addcmul_(velocity, lr, value=-1)


class _AdamFamily(Optimizer):
    betas: PerRow[tuple[_Decay, _Decay]] = (0.9, 0.999)
    """The decays of the gradient's mean and mean square."""
    eps: PerRow[Positive] = 1e-8
    """Added to the root mean square."""

    def start(self, params: Tensor) -> _Moments:
        means = {name: torch.zeros_like(params) for name in ("mean", "square")}
        return means | {f"{name}_weight": params.new_zeros(len(params), 1) for name in means}

    def step(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> None:
        mean_weight, square_weight = self._track(params, grad, state, lr)
        root = square_weight.sqrt()
        spread = torch.sqrt(state["square"], out=grad).add_(root * self.eps)
        params.addcmul_(torch.div(state["mean"], spread, out=spread), lr * root / -mean_weight)

    def _track(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> tuple[Tensor, Tensor]:
        """Updates both running means, and returns the weights that correct their bias."""
        self._decay(params, grad, lr)
        first, second = self.betas
        state["mean"].lerp_(grad, 1 - first)
        # The CPU's square root is three times slower on exact zeros, which every dead ReLU would bring.
        state["square"].lerp_(torch.addcmul(lr.new_full((), 1e-30), grad, grad, out=grad), 1 - second)
        # Each is 1 - β^t. As a running value, compiled code need not take a power for every parameter.
        one = lr.new_ones(())
        return state["mean_weight"].lerp_(one, 1 - first), state["square_weight"].lerp_(one, 1 - second)


class Adam(_AdamFamily):
    """Kingma and Ba 2015."""

    name: Literal["Adam"] = "Adam"


class AdamW(_AdamFamily):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""

    name: Literal["AdamW"] = "AdamW"
    weight_decay: PerRow[NonNegative] = 0.01
    """The share of each weight, times the learning rate, that a step removes."""

    def _decay(self, params: Tensor, grad: Tensor, lr: Tensor) -> None:
        params.mul_(1 - lr * self.weight_decay)


class RAdam(_AdamFamily):
    """Adam that takes plain momentum steps until its variance estimate is reliable (Liu et al. 2020)."""

    name: Literal["RAdam"] = "RAdam"

    def start(self, params: Tensor) -> _Moments:
        return super().start(params) | {"steps": params.new_zeros(len(params), 1, dtype=torch.float64)}

    def step(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> None:
        mean_weight, square_weight = self._track(params, grad, state, lr)
        steps, limit = state["steps"].add_(1), 2 / (1 - self.betas[1]) - 1
        length = (limit - 2 * steps / (self.betas[1] ** -steps - 1)).float()
        rectifier = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()
        scale = torch.where(length > 5, rectifier * square_weight.sqrt() / (state["square"].sqrt() + self.eps), 1.0)
        params.addcmul_(state["mean"], scale * (lr / mean_weight), value=-1)


class Lookahead(_AdamFamily):
    """Slow weights that follow an inner optimiser (Zhang et al. 2019), which takes the other keys."""

    name: Literal["Lookahead"] = "Lookahead"
    optimizer: Literal["RAdam", "Adam", "AdamW"] = "RAdam"
    """The inner optimiser."""
    k: PositiveCount = 5
    """Steps between moves of the slow weights."""
    alpha: PerRow[Fraction] = 0.5
    """How far the slow weights move."""

    def idle_keys(self) -> dict[str, str]:
        return idle_if(self.alpha == 1, "alpha is 1", "k")

    def start(self, params: Tensor) -> _Moments:
        return self._inner().start(params) | {"slow": params.clone(), "phase": params.new_zeros(len(params), 1)}

    def step(self, params: Tensor, grad: Tensor, state: _Moments, lr: Tensor) -> None:
        self._inner().step(params, grad, state, lr)
        due = state["phase"].add_(1).remainder_(self.k) == 0
        params.copy_(torch.where(due, state["slow"].lerp_(params, self.alpha * due), params))

    def _inner(self) -> Optimizer:
        inner = next(model for model in OPTIMIZERS if model.__name__ == self.optimizer)
        return inner.model_construct(betas=self.betas, eps=self.eps, weight_decay=self.weight_decay)


OPTIMIZERS: tuple[type[Optimizer], ...] = (Adam, AdamW, RAdam, RMSprop, SGD, Lookahead)
