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

    unsaved = ("net", "history")

    def __init__(self, net: Network, sessions: int, envs: int, device: torch.device) -> None:
        self.net, self.device, self.history = net, device, net.observer.history
        layout = net.observer.layout
        self.frames: np.ndarray = np.zeros(
            (sessions, envs, self.history, layout.frame_size if self.history > 1 else 0), layout.dtype
        )
        self.state = torch.zeros(sessions, envs, net.state_size, device=device)

    def outputs(self, frames: np.ndarray, first: np.ndarray) -> Tensor:
        """The net's first head for `frames` `[S, E, F]`. Call without gradients."""
        return self.run(*self.inputs(frames, first))

    def inputs(self, frames: np.ndarray, first: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Adds `frames` to the history, and returns the arguments of `run`."""
        if self.history > 1:
            self.frames = np.concatenate([self.frames[:, :, 1:], frames[:, :, None]], 2)
            self.frames[first] = frames[first][:, None]
            frames = self.frames.reshape(*first.shape, -1)
        return to_device(frames, self.device), to_device(first, self.device) if self.net.state_size else None

    def run(self, obs: Tensor, first: Tensor | None) -> Tensor:
        if first is None:
            heads = self.net(obs)
        else:
            heads, state = self.net.unroll(obs, self.state, first)
            self.state.copy_(state)
        return heads if isinstance(heads, Tensor) else heads[0]
