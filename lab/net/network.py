"""A net as algorithms see it: all sessions at once, from observations to heads, with its optimiser."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lab.net.model import Model
from lab.net.observer import Reader
from lab.net.stack import Stack
from lab.net.stepper import Stepper

_CHUNK = 2**23
"""Without gradients, larger inputs go through in pieces, so that a rollout of pixels is never all floats at once."""


class Network:
    """`net(obs)` gives its head's output `[S, B, ...]`, or a tuple if it has several heads.

    A net that declares other inputs takes an argument for each, as in `net(obs, action)`. With `copies` (twin critics),
    outputs are `[S, copies, B, ...]`. Dropout and batch norm are in training mode exactly when gradients are recorded.
    """

    stored = ""  # the factory that built it saves it

    def __init__(self, name: str, build: Callable[..., Stack], reader: Reader, copies: int = 1) -> None:
        self.name, self.build, self.reader, self.copies = name, build, reader, copies
        self.observer, self.stack = reader.observer, build()
        self.stepper: Stepper | None = None
        self.targets: list[Network] = []
        self.state_size: int = self.stack.models[0].state_size

    def __call__(self, *inputs: Tensor | None) -> Any:
        return self._result(self._outputs(*self.reader.parted(inputs), torch.is_grad_enabled()))

    def frozen(self, *inputs: Tensor | None) -> Any:
        """The net as it acts, in evaluation mode, for a gradient with respect to its inputs alone."""
        return self._result(self._outputs(*self.reader.parted(inputs), False))

    def features(self, *inputs: Tensor | None) -> Any:
        """What its body gives the heads, `[S, B, feature_size]`."""
        return self._result(self._outputs(*self.reader.parted(inputs), torch.is_grad_enabled(), heads=False))

    @property
    def feature_size(self) -> int:
        return next(part for part in self.stack.models[0].output.modules() if isinstance(part, nn.Linear)).in_features

    def unroll(self, obs: Tensor, state: Tensor, first: Tensor) -> tuple[Any, Tensor]:
        """The outputs and the recurrent state after each row.

        The rows are N sequences, one after another, which start from `state` `[S, N, state_size]` and from zero again
        where `first` is set. A net that carries nothing has states of size 0.
        """
        if not self.state_size:
            return self(obs), state if state.shape[1] == obs.shape[1] else state.new_zeros(*obs.shape[:2], 0)
        outputs, state = self._run(obs, None, torch.is_grad_enabled(), True, state, first)
        return self._result(outputs), state

    def _outputs(self, obs: Any, others: Tensor | None, training: bool, heads: bool = True) -> list[Tensor]:
        if obs is not None and self.observer.replayed_steps:
            return self._replay(obs, others, training, heads)
        if others is None and not torch.is_grad_enabled() and obs.numel() > _CHUNK * len(obs) and obs.shape[1] > 1:
            halves = [self._outputs(half, None, False, heads) for half in obs.chunk(2, 1)]
            return [torch.cat(pair, 1) for pair in zip(*halves, strict=True)]
        return self._run(obs, others, training, heads)[0]

    def _replay(self, obs: Tensor, others: Tensor | None, training: bool, heads: bool) -> list[Tensor]:
        """The outputs at the ends of replayed sequences (Kapturowski et al. 2019), or at first steps if there are none.

        The state starts from zero, and warms up without gradients. Only the last step is given the other inputs.
        """
        (burn_in, learned), size = self.observer.replayed_steps, self.observer.history * self.observer.layout.frame_size  # type: ignore[misc]
        count, sequences = obs.shape[-1] // (size + 1) or 1, (obs.shape[1], -1)
        steps = obs[..., : count * size].unflatten(2, (count, size))
        if not self.state_size:
            return self._run(steps[:, :, -1], others, training, heads)[0]
        first = obs[..., count * size :] != 0 if count * size < obs.shape[-1] else torch.ones_like(obs[..., :1]).bool()
        state = torch.zeros(len(self.stack), obs.shape[1], self.state_size, device=obs.device)
        others = None if others is None else F.pad(others.unsqueeze(2), (0, 0, count - 1, 0))
        for part in [slice(0, burn_in)] * (count > learned) + [slice(-learned, None)]:
            with torch.set_grad_enabled(part.stop is None and torch.is_grad_enabled()):
                frames, starts = steps[:, :, part].flatten(1, 2), self._repeat(first[:, :, part].flatten(1))
                given = None if others is None else others[:, :, part].flatten(1, 2)
                outputs, states = self._run(frames, given, training and not part.stop, heads, state, starts)
                state = states.unflatten(1, sequences)[:, :, -1]
        return [values.unflatten(1, sequences)[:, :, -1] for values in outputs]

    def _run(
        self, obs: Any, others: Any, training: bool, heads: bool, state: Any = None, first: Any = None
    ) -> tuple[list[Tensor], Any]:
        """With a row for each copy of each session."""
        x, forbidden = self.reader(obs, others)
        if self.copies > 1:
            x, forbidden = self._repeat(x), None if forbidden is None else self._repeat(forbidden)
        return (
            self.stack(x, forbidden, state, first, training)
            if heads
            else self.stack.features(x, state, first, training)
        )

    def _repeat(self, x: Tensor) -> Tensor:
        return x.unsqueeze(1).expand(-1, self.copies, *x.shape[1:]).flatten(0, 1)

    def _result(self, outputs: list[Tensor]) -> Any:
        if self.copies > 1:
            outputs = [values.view(-1, self.copies, *values.shape[1:]) for values in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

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

    def step(self, grad: Tensor, where: Tensor | None = None) -> Tensor:
        assert self.stepper, f"the net {self.name!r} has no optimiser"
        return self.stepper.step(grad, where)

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
        target = Network(f"{self.name} target", self.build, self.reader, self.copies)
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
