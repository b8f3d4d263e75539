"""A whole policy as one plain module, from raw observations to the env's actions."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lab.agent import Agent
from lab.net.actor import after_past
from lab.spaces.leaves import nested
from lab.spaces.masks import mask_flags


class Standalone(nn.Module):
    """`Policy` runs this module and `export` traces it, so the two cannot disagree.

    All that it remembers is one row of floats for each env, passed in and out: whether the episode has begun, the
    earlier frames, then the recurrent state. A row of zeros starts an episode.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.algorithm, self.observer, self.actions = agent.algorithm, agent.observer, agent.spaces.actions
        self.layout = self.observer.layout
        self.model = copy.deepcopy(self.algorithm.actor.models(0)[0]).requires_grad_(False)
        for values in (*self.model.parameters(), *self.model.buffers()):  # they were views of the stacked tensors
            values.data = values.data.clone(memory_format=torch.contiguous_format)
        self.past_size = (self.observer.history - 1) * (self.layout.pixel_count + self.layout.feature_count)
        remembered = self.past_size + self.model.state_size
        self.state_size = 1 + remembered if remembered else 0
        self.eval()

    def forward(
        self, leaves: Sequence[Tensor], mask: Tensor | None, state: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """The greedy actions, in one tensor for each part, and the next state. Every tensor leads with the batch."""
        outputs, state = self.outputs(leaves, mask, state)
        return self.to_env(self.algorithm.greedy(outputs)), state

    def outputs(
        self, leaves: Sequence[Tensor], mask: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The net's first head `[1, N, ...]`, as an algorithm takes it, and the next state."""
        frames = torch.cat([leaf.encode(values) for leaf, values in zip(self.layout.leaves, leaves, strict=True)], 1)
        first = hidden = None
        if mask is None and (path := self.layout.mask_path):
            observation = nested([(leaf.path, x) for leaf, x in zip(self.layout.leaves, leaves, strict=True)])
            mask = mask_flags(self.actions, observation[path[0]], (frames.shape[0],), torch) != 0
        if state is not None:
            first, hidden = state[:, 0] == 0, state[:, 1 + self.past_size :]
            if self.past_size:
                frames = after_past(state[:, 1 : 1 + self.past_size], frames, first)
        x, forbidden = self.observer(self._with_mask(frames, mask).unsqueeze(0))
        heads, hidden = self.model(x[0], None if forbidden is None else forbidden[0], hidden, first)
        if state is not None:
            past = [frames[:, -self.past_size :]] if self.past_size else []
            state = torch.cat([torch.ones_like(state[:, :1]), *past, *([hidden] if self.model.state_size else [])], 1)
        return heads[0].unsqueeze(0), state

    def to_env(self, action: Tensor) -> list[Tensor]:
        return self.actions.tensors_to_env(action[0])

    def _with_mask(self, frames: Tensor, mask: Tensor | None) -> Tensor:
        """The observer expects a mask after each frame, and reads the last."""
        if not self.layout.mask_size:
            return frames
        history = self.observer.history
        mask = frames.new_ones(frames.shape[0], self.layout.mask_size) if mask is None else mask.float()
        return torch.cat([frames.unflatten(1, (history, -1)), mask[:, None].expand(-1, history, -1)], 2).flatten(1)
