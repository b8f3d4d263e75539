"""From a loss to a step of the optimisers."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor


class Learner(Protocol):
    """What `descend` trains."""

    stepper: Any

    @property
    def leaves(self) -> list[Tensor]: ...
    def flatten(self, grads: Sequence[Tensor]) -> Tensor: ...
    def step(self, grad: Tensor, where: Tensor | None = None) -> None: ...


def descend(loss: Tensor, nets: Sequence[Learner], sessions: int, together: bool, where: Tensor | None) -> None:
    """If `together`, the first net's limit on its gradient holds for those of all as one vector."""
    if not loss.dim() or loss.shape[0] != sessions:
        raise ValueError(f"the loss has shape {tuple(loss.shape)}, without the session axis. Leave out .mean().")
    leaves, total = [leaf for net in nets for leaf in net.leaves], loss.sum().div(loss.numel() // sessions)
    found = iter(torch.autograd.grad(total, leaves, materialize_grads=True))
    grads = [net.flatten(list(islice(found, len(net.leaves)))) for net in nets]
    if together and len(nets) > 1 and (limit := nets[0].stepper.clip):
        squares = torch.stack([grad.view(sessions, -1).square().sum(1, keepdim=True) for grad in grads]).sum(0)
        excess = (squares.sqrt() * (1 / limit)).clamp(min=1)
        grads = [(grad.view(sessions, -1) / excess).view_as(grad) for grad in grads]
    for net, grad in zip(nets, grads, strict=True):
        net.step(grad, where)
