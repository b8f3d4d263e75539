"""Linear layers with noise, which they draw from the streams of whoever acts or learns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lab.net.base import Broadcast
from lab.ops.streams import Streams


class Noise:
    """All of an agent's layers share one. It is off in evaluation, where they act as their means."""

    stored = ""

    def __init__(self) -> None:
        self.random: Streams | None = None
        self.acting = False

    def __deepcopy__(self, memo: Any) -> "Noise":
        return self

    @contextmanager
    def on(self, random: Streams, *, acting: bool = False) -> Iterator[None]:
        self.random, self.acting = random, acting
        try:
            yield
        finally:
            self.random = None

    def draw(self, kind: str, *shape: int) -> Tensor:
        """The first axis counts sessions, or the twin nets of each."""
        assert self.random
        return self.random.tensor(kind, (math.prod(shape) // len(self.random),)).view(shape)


class NoisyLinear(Broadcast):
    """Weights with learned, factorised Gaussian noise (Fortunato et al. 2018). Each env, or each batch, has a draw."""

    def __init__(self, linear: nn.Linear, noise: Noise, std: float) -> None:
        super().__init__()
        self.mean, self.noise, self.sizes = linear, noise, [linear.in_features, linear.out_features]
        self.spread = nn.Linear(linear.in_features, linear.out_features)
        for values in self.spread.parameters():
            nn.init.constant_(values, std / math.sqrt(linear.in_features))

    def forward(self, x: Tensor) -> Tensor:
        if not self.noise.random:
            return self.mean(x)
        lead = x.shape[:-1] if self.noise.acting else (len(x), *[1] * (x.dim() - 2))
        draws = self.noise.draw("normal", *lead, sum(self.sizes))
        before, after = (draws.sign() * draws.abs().sqrt()).split(self.sizes, -1)
        return torch.addcmul(self.mean(x), after, self.spread(x * before))


class DroppedLinear(Broadcast):
    """A linear layer, then dropout."""

    def __init__(self, linear: nn.Linear, noise: Noise, rate: float) -> None:
        super().__init__()
        self.linear, self.noise, self.rate = linear, noise, rate

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x)
        return x * ((self.noise.draw("uniform", *x.shape) >= self.rate) / (1 - self.rate)) if self.noise.random else x
