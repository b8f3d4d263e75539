"""A net as algorithms see it: all sessions at once, from observations to heads, with its optimiser."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lab.net.base import Inputs
from lab.net.model import Model
from lab.net.observer import Observer
from lab.net.stack import Stack
from lab.net.stepper import Stepper
from lab.spaces.actions import Actions

CHUNK = 2**23
"""Without gradients, larger inputs go through in pieces, so that a rollout of pixels is never all floats at once."""


class Network:
    """`net(obs)` gives its head's output `[S, B, ...]`, or a tuple if it has several heads.

    With `copies` (twin critics), outputs are `[S, copies, B, ...]`. Dropout and batch norm are in training mode exactly
    when gradients are being recorded.
    """

    stored = ""  # the factory that built it saves it

    def __init__(
        self, name: str, build: Callable[..., Stack], observer: Observer, actions: Actions, copies: int
    ) -> None:
        self.name, self.build, self.observer, self.actions, self.copies = name, build, observer, actions, copies
        self.stack = build()
        self.stepper: Stepper | None = None
        self.targets: list[Network] = []
        self.state_size: int = self.stack.models[0].state_size

    def __call__(self, obs: Tensor, action: Tensor | None = None) -> Any:
        if self.observer.replayed_steps:
            return self._replay(obs, action, torch.is_grad_enabled())
        if not torch.is_grad_enabled() and obs.numel() > CHUNK * len(obs) and action is None and obs.shape[1] > 1:
            halves = [self(half) for half in obs.chunk(2, 1)]
            axis = 1 + (self.copies > 1)
            if isinstance(halves[0], Tensor):
                return torch.cat(halves, axis)
            return tuple(torch.cat(head, axis) for head in zip(*halves, strict=True))
        return self._run(obs, action, None, None, torch.is_grad_enabled())[0]

    def frozen(self, obs: Tensor, action: Tensor | None = None) -> Any:
        """The net as it acts, in evaluation mode, for a gradient with respect to `action` alone."""
        if self.observer.replayed_steps:
            return self._replay(obs, action, False)
        return self._run(obs, action, None, None, False)[0]

    def unroll(self, obs: Tensor, state: Tensor, first: Tensor) -> tuple[Any, Tensor]:
        """The outputs and the recurrent state after each row.

        The rows are N sequences, one after another, which start from `state` `[S, N, state_size]` and from zero again
        where `first` is set. A net that carries nothing has states of size 0.
        """
        if not self.state_size:
            return self(obs), state if state.shape[1] == obs.shape[1] else state.new_zeros(*obs.shape[:2], 0)
        return self._run(obs, None, state, first, torch.is_grad_enabled())

    def _replay(self, obs: Tensor, action: Tensor | None, training: bool) -> Any:
        """The outputs at the ends of replayed sequences (Kapturowski et al. 2019), or at first steps if there are none.

        The state starts from zero, and warms up without gradients. Only the last step is given the action.
        """
        (burn_in, learned), size = self.observer.replayed_steps, self.observer.history * self.observer.layout.frame_size  # type: ignore[misc]
        count = obs.shape[-1] // (size + 1) or 1
        steps = obs[..., : count * size].unflatten(2, (count, size))
        if not self.state_size:
            return self._run(steps[:, :, -1], action, None, None, training)[0]
        first = (
            obs[..., count * size :] != 0 if obs.shape[-1] > size else torch.ones_like(obs[..., :1], dtype=torch.bool)
        )
        state = torch.zeros(len(self.stack), obs.shape[1], self.state_size, device=obs.device)
        actions = None if action is None else F.pad(action.unsqueeze(2), (0, 0, count - 1, 0))
        for part in [slice(0, burn_in)] * (count > learned) + [slice(-learned, None)]:
            with torch.set_grad_enabled(part.stop is None and torch.is_grad_enabled()):
                taken = None if actions is None else actions[:, :, part].flatten(1, 2)
                starts = self._repeat(first[:, :, part].flatten(1))
                heads, states = self._run(
                    steps[:, :, part].flatten(1, 2), taken, state, starts, training and not part.stop
                )
                state = states.unflatten(1, (obs.shape[1], -1))[:, :, -1]
        axis = 1 + (self.copies > 1)
        last = [
            head.unflatten(axis, (obs.shape[1], -1)).select(axis + 1, -1)
            for head in ([heads] if isinstance(heads, Tensor) else heads)
        ]
        return last[0] if len(last) == 1 else tuple(last)

    def _run(
        self, obs: Tensor, action: Tensor | None, state: Tensor | None, first: Tensor | None, training: bool
    ) -> tuple[Any, Any]:
        x, forbidden = self.observer(obs)
        if action is not None:
            x = _append_action(x, self.actions.features(action), self.observer.inputs)
        if self.copies > 1:
            x, forbidden = self._repeat(x), None if forbidden is None else self._repeat(forbidden)
        heads, state = self.stack(x, forbidden, state, first, training)
        if self.copies > 1:
            heads = [head.view(-1, self.copies, *head.shape[1:]) for head in heads]
        return heads[0] if len(heads) == 1 else tuple(heads), state

    def _repeat(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1).expand(-1, self.copies, *x.shape[1:]).flatten(0, 1)

    def models(self, session: int) -> Sequence[Model]:
        """One session's plain modules, one for each copy. Their tensors are the live ones."""
        return self.stack.models[session * self.copies : (session + 1) * self.copies]

    @property
    def leaves(self) -> list[Tensor]:
        return self.stack.leaves

    def parameter(self, name: str) -> Tensor:
        """`[S, ...]`, without a gradient."""
        shapes = self.stack.shapes
        columns = self.stack.params.split([math.prod(shape) for shape in shapes.values()], 1)
        return columns[list(shapes).index(name)].unflatten(1, shapes[name])

    def flatten(self, grads: Sequence[Tensor]) -> Tensor:
        return self.stack.flatten(grads)

    def step(self, grad: Tensor, where: Tensor | None = None) -> None:
        assert self.stepper, f"the net {self.name!r} has no optimiser"
        self.stepper.step(grad, where)

    def reset(self, count: int) -> None:
        """Fresh weights, which differ with `count`, for it and its targets; and a fresh optimiser."""
        fresh = self.build(count)
        for stack in (self.stack, *(target.stack for target in self.targets)):
            for ours, theirs in zip((stack.params, *stack.buffers), (fresh.params, *fresh.buffers), strict=True):
                ours.copy_(theirs)
        if self.stepper:
            self.stepper.restart()

    def target(self) -> "Network":
        """An untrained copy, for `follow`."""
        target = Network(f"{self.name} target", self.build, self.observer, self.actions, self.copies)
        target.follow(self, 1.0)
        self.targets.append(target)
        return target

    def follow(self, online: "Network", share: float) -> None:
        """Moves `share` of the way to `online`. Running statistics are copied whole."""
        if isinstance(share, float | int) and share == 1:
            self.stack.params.copy_(online.stack.params)
        else:
            self.stack.params.lerp_(online.stack.params, share)
        for ours, theirs in zip(self.stack.buffers, online.stack.buffers, strict=True):
            ours.copy_(theirs)


def with_action(inputs: Inputs, size: int) -> Inputs:
    """The inputs of a net that takes an action: it joins the vector part."""
    images = [part for part in inputs.parts if len(part) in (2, 3)]
    rest = sum(math.prod(part) for part in inputs.parts if len(part) not in (2, 3))
    return Inputs((*images, (rest + size,)), inputs.steps)


def _append_action(x: Tensor, action: Tensor, inputs: Inputs) -> Tensor:
    if inputs.steps:
        return torch.cat([x.flatten(3), action.unsqueeze(2).expand(-1, -1, inputs.steps, -1)], -1)
    return torch.cat([x.flatten(2), action], -1)
