"""Heads: what a net's last linear layer is read as."""

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lab.core.state import equal
from lab.net.adoption import with_hooks_copied
from lab.ops.distributions import FORBIDDEN
from lab.spaces.actions import Actions

HeadName = Literal["policy", "action", "q", "value"]
"""policy: logits, or means and log standard deviations. action: one number for each continuous dimension.
q: a value for each discrete action, or for the continuous action given as an input. value: V."""


class Head(nn.Module):
    """Outputs of any `shape` for each observation. A subclass may change `size` and `forward`, and hold parameters.

    With `per_action`, the first axis counts the discrete choices, and the env's mask applies to it. With `dueling`
    too, they are V + A - mean(A) (Wang et al. 2016). None leaves that to the net's type. With `takes_action`, the
    net is called as `net(obs, action)`.
    """

    _recipe: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        head = super().__new__(cls)
        vars(head)["_recipe"] = arguments, keywords, torch.get_rng_state()
        return head

    def for_session(self, seed: int) -> Self:
        """A copy, whose random starting values come from this seed. Any that were set after `__init__` stay."""
        own, (arguments, keywords, began) = with_hooks_copied(self), self._recipe
        if given := self.state_dict():
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(began)
                untouched = type(self)(*arguments, **keywords).state_dict()
                torch.default_generator.manual_seed(seed)
                seeded = type(self)(*arguments, **keywords).state_dict()
            own.load_state_dict({key: x for key, x in seeded.items() if equal(given.get(key), untouched[key])}, False)
        return own

    def __init__(
        self, *shape: int, per_action: bool = False, takes_action: bool = False, dueling: bool | None = None
    ) -> None:
        super().__init__()
        self.shape, self.per_action, self.takes_action, self.dueling = shape, per_action, takes_action, dueling
        self.size = math.prod(shape) + bool(dueling) * math.prod(shape[1:])
        """How many outputs of the net's last linear layer it reads."""

    def forward(self, outputs: Tensor) -> Tensor:
        """From `[..., size]`."""
        if len(self.shape) != 1:
            outputs = outputs.unflatten(-1, (-1, *self.shape[1:])) if self.shape else outputs.squeeze(-1)
        if not self.dueling:
            return outputs
        value, advantage = outputs.split([1, self.shape[0]], -len(self.shape))
        return value + advantage - advantage.mean(-len(self.shape), keepdim=True)


class GaussianHead(Head):
    """Any `logits` and the means from the net, then log standard deviations that are learned apart from it."""

    def __init__(self, size: int, log_std: float, logits: int = 0) -> None:
        super().__init__(logits + size, per_action=logits > 0)
        self.log_std = nn.Parameter(torch.full((size,), log_std))

    def forward(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs, self.log_std.expand(*outputs.shape[:-1], -1)], -1)


class StateDependentHead(Head):
    """Reads a `StateDependentOutput`, which the model puts in place."""

    def __init__(self, size: int, log_std: float, learns_features: bool) -> None:
        super().__init__(size)
        self.log_std, self.learns_features = log_std, learns_features


def named_head(name: HeadName, actions: Actions, dueling: bool, log_std: float | None) -> Head:
    if name == "value":
        return Head()
    if actions.parts and actions.reals:
        if log_std is not None:
            return GaussianHead(actions.reals, log_std, actions.size)
        return Head(actions.size + 2 * actions.reals, per_action=actions.size > 0)
    if not actions.continuous:
        return Head(actions.size, per_action=True, dueling=dueling and name == "q")
    if name == "policy":
        return Head(2 * actions.size) if log_std is None else GaussianHead(actions.size, log_std)
    return Head(takes_action=True) if name == "q" else Head(actions.size)


def read_heads(
    heads: Collection[Head], outputs: Tensor, forbidden: Tensor | None, forms: Sequence[Any] = ()
) -> list[Tensor]:
    """Parts the last linear layer's outputs among the heads, and rules out forbidden actions.

    A head's entry in `forms`, if it has one, is called in its place.
    """
    results, parts = [], outputs.split([head.size for head in heads], -1) if len(heads) > 1 else (outputs,)
    for head, part, form in zip_longest(heads, parts, forms):
        part = (form or head.forward)(part)
        if head.per_action and forbidden is not None:
            ruled_out = forbidden
            if others := part.shape[forbidden.dim() - 1] - forbidden.shape[-1]:  # an action's continuous parts
                ruled_out = torch.cat([forbidden, forbidden.new_zeros(*forbidden.shape[:-1], others)], -1)
            part = part.masked_fill(ruled_out[(..., *[None] * (part.dim() - forbidden.dim()))], FORBIDDEN)
        results.append(part)
    return results
