"""Runs the acting net over a stream of frames."""

import numpy as np
import torch
from torch import Tensor

from lab.net.network import Network
from lab.ops.streams import to_device
from lab.state import Stateful


class Actor(Stateful):
    """Holds what acting remembers within an episode: the last frames, and recurrent state.

    Training and each evaluation have their own, so neither disturbs the other.
    """

    stored = by_row = "past state"

    def __init__(self, net: Network, sessions: int, envs: int, device: torch.device) -> None:
        self.net, self.device, observer = net, device, net.observer
        frames: np.ndarray = np.zeros(
            (sessions, envs, (observer.history - 1) * observer.layout.frame_size), observer.layout.dtype
        )
        self.past, self.state = to_device(frames, device), torch.zeros(sessions, envs, net.state_size, device=device)
        self.remembers = bool(frames.shape[-1] or net.state_size)

    def outputs(self, frames: np.ndarray, first: np.ndarray) -> Tensor:
        """The net's first head for `frames` `[S, E, F]`. Call without gradients."""
        return self.run(*self.inputs(frames, first))

    def inputs(self, frames: np.ndarray, first: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Adds `frames` to the history, and returns the arguments of `run`."""
        obs, starts = to_device(frames, self.device), to_device(first, self.device) if self.remembers else None
        if starts is not None and self.past.shape[-1]:
            obs = after_past(self.past, obs, starts)
            self.past = obs[..., frames.shape[-1] :]
        return obs, starts if self.net.state_size else None

    def run(self, obs: Tensor, first: Tensor | None) -> Tensor:
        if first is None:
            heads = self.net(obs)
        else:
            heads, state = self.net.unroll(obs, self.state, first)
            self.state.copy_(state)
        return heads if isinstance(heads, Tensor) else heads[0]


def after_past(past: Tensor, frame: Tensor, first: Tensor) -> Tensor:
    """The earlier frames side by side, then this one. An episode's first frame stands in for those before it."""
    earlier = torch.where(first[..., None, None], frame.unsqueeze(-2), past.unflatten(-1, (-1, frame.shape[-1])))
    return torch.cat([earlier.flatten(-2), frame], -1)
