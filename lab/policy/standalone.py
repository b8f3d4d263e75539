"""A whole policy as one plain module, from raw observations to the env's actions."""

import copy
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from lab.net.actor import after_past
from lab.net.observer import Reader, ruled_out
from lab.policy.saved import SavedPolicy
from lab.spaces.leaves import Leaf, nested
from lab.spaces.masks import mask_flags


class Standalone(nn.Module):
    """`Policy` runs this module and `export` traces it, so the two cannot disagree.

    All that it remembers is one row of floats for each env, passed in and out: whether the episode has begun, the
    earlier frames, then the recurrent state. A row of zeros starts an episode.
    """

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self.algorithm, self.actions, self.masked = saved.build_agent().algorithm, saved.spaces.actions, saved.masked
        actor, whole = self.algorithm.actor, saved.spaces.observations
        self.layout, self.mask_key = actor.reader.layout, next(iter(whole.mask_path), None)
        self.reader = Reader(actor.observer, self.layout.leaves, source=self.layout)
        self.leaves = [leaf for leaf in whole.leaves if leaf in self.layout.leaves or self.mask_key in leaf.path[:1]]
        """Those that the actor reads, and those of a mask in the observation."""
        self.model = copy.deepcopy(actor.models(0)[0]).requires_grad_(False)
        for values in (*self.model.parameters(), *self.model.buffers()):  # they were views of the stacked tensors
            values.data = values.data.clone(memory_format=torch.contiguous_format)
        self.past_size = (actor.observer.history - 1) * (self.layout.pixel_count + self.layout.feature_count)
        remembered = self.past_size + self.model.state_size
        self.state_size = 1 + remembered if remembered else 0
        self.batched = False
        """Whether its net runs as in training, in the forms that the compiler knows."""
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        """From `leaves`, then any mask and state, to each part of the greedy action and any next state."""
        mask, state = inputs[len(self.leaves)] if self.masked else None, inputs[-1] if self.state_size else None
        outputs, state = self.outputs(dict(zip(self.leaves, inputs, strict=False)), mask, state)
        results = self.actions.tensors_to_env(self.algorithm.greedy(outputs)[0]) + ([] if state is None else [state])
        return tuple(results) if len(results) > 1 else results[0]

    def outputs(
        self, given: Mapping[Leaf, Tensor], mask: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The net's first head `[1, N, ...]`, as an algorithm takes it, and the next state."""
        frames, mask = (
            self.frames(self.layout.leaves, given, state).flatten(1),
            self.own_mask(given) if mask is None else mask,
        )
        first, hidden = (None, None) if state is None else (state[:, 0] == 0, state[:, 1 + self.past_size :])
        x, _ = self.reader(frames.unsqueeze(0))
        given_to_net = x[0], None if mask is None else ruled_out(mask.float()), hidden, first
        call: Callable[..., tuple[list[Tensor], Tensor | None]] = self._as_in_training if self.batched else self.model
        heads, carried = call(*given_to_net)
        if state is not None:
            past = [frames[:, -self.past_size :]] if self.past_size else []
            memory = [carried] if self.model.state_size and carried is not None else []
            state = torch.cat([torch.ones_like(state[:, :1]), *past, *memory], 1)
        return heads[0].unsqueeze(0), state

    def _as_in_training(self, *given: Tensor | None) -> tuple[list[Tensor], Tensor | None]:
        x, forbidden, state, first = (None if values is None else values.unsqueeze(0) for values in given)
        carried = (state, first) if self.model.state_size else (None, None)
        heads, state = self.algorithm.actor.stack(x, forbidden, *carried, False)  # type: ignore[arg-type]
        return [values[0] for values in heads], None if state is None else state[0]

    def frames(self, leaves: Sequence[Leaf], given: Mapping[Leaf, Tensor], state: Tensor | None) -> Tensor:
        """`[N, history, size]`: the earlier ones in `state`, and then this."""
        frame = torch.cat([leaf.encode(given[leaf]).float() for leaf in leaves], 1)
        if state is None or not self.past_size:
            return frame.unsqueeze(1)
        return after_past(state[:, 1 : 1 + self.past_size], frame, state[:, 0] == 0).unflatten(1, (-1, frame.shape[1]))

    def own_mask(self, given: Mapping[Leaf, Tensor]) -> Tensor | None:
        """That in the observation, if it has one."""
        if not self.mask_key:
            return None
        observation = nested([(leaf.path, values) for leaf, values in given.items()])
        return mask_flags(self.actions, observation[self.mask_key], (next(iter(given.values())).shape[0],), torch)
