"""Runs the acting net over a stream of frames."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.core.state import Stateful
from lab.net.network import Network
from lab.ops.streams import to_device


class Actor(Stateful):
    """Holds what acting remembers within an episode: the last frames, and recurrent state.

    Training and each evaluation have their own, so neither disturbs the other.
    """

    stored = "past state"

    def __init__(self, net: Network, sessions: int, envs: int, device: torch.device) -> None:
        self.net, self.device, observer = net, device, net.observer
        frames: np.ndarray = np.zeros(
            (sessions, envs, (observer.history - 1) * observer.layout.frame_size), observer.layout.dtype
        )
        self.past, self.state = to_device(frames, device), torch.zeros(sessions, envs, net.state_size, device=device)

    def outputs(self, frames: np.ndarray, first: np.ndarray) -> Tensor:
        """The net's first head for `frames` `[S, E, F]`, which join the history. Call without gradients."""
        return self.run(to_device(frames, self.device), to_device(first, self.device))

    def run(self, obs: Tensor, first: Tensor) -> Tensor:
        if size := self.past.shape[-1]:
            obs = after_past(self.past, obs, first)
            self.past.copy_(obs[..., -size:])
        if not self.net.state_size:
            heads = self.net(obs)
        else:
            heads, state = self.net.unroll(obs, self.state, first)
            self.state.copy_(state)
        return heads if isinstance(heads, Tensor) else heads[0]


class Player:
    """An algorithm's greedy policy on an actor of its own, as one method that can be compiled."""

    stored = ""

    def __init__(self, algorithm: Any, actor: Actor) -> None:
        self.algorithm, self.actor = algorithm, actor

    def greedy(self, frames: Tensor, first: Tensor) -> dict[str, Tensor]:
        return {"action": self.algorithm.greedy(self.actor.run(frames, first))}


def after_past(past: Tensor, frame: Tensor, first: Tensor) -> Tensor:
    """The earlier frames side by side, then this one. An episode's first frame stands in for those before it."""
    earlier = torch.where(first[..., None, None], frame.unsqueeze(-2), past.unflatten(-1, (-1, frame.shape[-1])))
    return torch.cat([earlier.flatten(-2), frame], -1)
