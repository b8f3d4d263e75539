"""Action distributions. They check no values, so a diverged session cannot stop the others."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from lab.ops.streams import Streams

FORBIDDEN = -1e8
"""The logit or Q value of an action that the env's mask rules out. Finite, so that 0 times it is 0."""
_LOG_STD_RANGE = (-5.0, 2.0)
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def allowed(outputs: Tensor) -> Tensor:
    """Which logits or Q values are of actions that the env's mask allows."""
    return outputs > FORBIDDEN / 2


def pick(values: Tensor, index: Tensor) -> Tensor:
    """One entry of the axis that follows those of `index`, such as the chosen action's value or its atoms."""
    axis, rest = index.dim(), values.shape[index.dim() + 1 :]
    return values.gather(axis, index[(..., *[None] * (1 + len(rest)))].expand(*index.shape, 1, *rest)).squeeze(axis)


def epsilon_greedy(q: Tensor, epsilon: Tensor, random: Streams) -> Tensor:
    """The best action, or with probability `epsilon`, any that the mask allows."""
    noise = random.gumbel(*q.shape[1:])
    return torch.where((random.uniform(*q.shape[1:-1], 1) < epsilon) & allowed(q), noise, q).argmax(-1)


class Distribution:
    """Over the actions for outputs `[S, B, ...]` of a head. Write what the algorithm uses of it."""

    def sample(self, random: Streams) -> Tensor:
        raise NotImplementedError

    def mode(self) -> Tensor:
        """The greedy action."""
        raise NotImplementedError

    def log_prob(self, action: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def sample_with_log_prob(self, random: Streams) -> tuple[Tensor, Tensor]:
        """SAC takes a gradient through both."""
        return (action := self.sample(random)), self.log_prob(action)


class Categorical(Distribution):
    """One choice among the last axis of `logits`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self._log_probs: Tensor | None = None

    @property
    def log_probs(self) -> Tensor:
        if self._log_probs is None:
            # torch's CPU kernel for a last axis is built for long ones, and several times slower on a few actions.
            self._log_probs = self.logits.mT.log_softmax(-2).mT
        return self._log_probs

    def sample(self, random: Streams) -> Tensor:
        return (self.logits + random.gumbel(*self.logits.shape[1:])).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return pick(self.log_probs, action)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)


class MultiCategorical(Distribution):
    """Independent choices, whose logits lie side by side."""

    def __init__(self, logits: Tensor, sizes: Sequence[int]) -> None:
        self.parts = [Categorical(part) for part in logits.split(list(sizes), -1)]

    def sample(self, random: Streams) -> Tensor:
        return torch.stack([part.sample(random) for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        return torch.stack([part.log_prob(action[..., i]) for i, part in enumerate(self.parts)], 1).sum(1)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts], 1).sum(1)


class Normal(Distribution):
    """Independent Gaussians: `outputs` holds the means, then the log standard deviations."""

    def __init__(self, outputs: Tensor) -> None:
        self.mean, log_std = outputs.chunk(2, -1)
        self.log_std = log_std.clamp(*_LOG_STD_RANGE)

    def sample(self, random: Streams) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), random.normal(*self.mean.shape[1:]))

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        noise = (action - self.mean) / self.log_std.exp()
        return -(torch.addcmul(self.log_std, noise, noise, value=0.5) + _HALF_LOG_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _HALF_LOG_TAU)).sum(-1)


class Mixed(Distribution):
    """Choices and Gaussians side by side: logits, then a Normal's outputs. An action holds its choices as floats."""

    def __init__(self, outputs: Tensor, sizes: Sequence[int]) -> None:
        logits, rest, self.count = outputs[..., : sum(sizes)], outputs[..., sum(sizes) :], len(sizes)
        self.parts: list[Distribution] = [MultiCategorical(logits, sizes)] if sizes else []
        self.parts += [Normal(rest)] if rest.shape[-1] else []

    def sample(self, random: Streams) -> Tensor:
        return torch.cat([part.sample(random).float() for part in self.parts], -1)

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        pieces = [piece for piece in (action[..., : self.count].long(), action[..., self.count :]) if piece.shape[-1]]
        return reduce(torch.add, (part.log_prob(piece) for part, piece in zip(self.parts, pieces, strict=True)))

    def entropy(self) -> Tensor:
        return reduce(torch.add, (part.entropy() for part in self.parts))


class SquashedNormal(Distribution):
    """tanh of a Gaussian (Haarnoja et al. 2018, appendix C)."""

    def __init__(self, outputs: Tensor) -> None:
        self.normal = Normal(outputs)

    def sample(self, random: Streams) -> Tensor:
        return self.normal.sample(random).tanh()

    def mode(self) -> Tensor:
        return self.normal.mean.tanh()

    def sample_with_log_prob(self, random: Streams) -> tuple[Tensor, Tensor]:
        """A differentiable sample. The log-probability is taken before squashing, so it is finite at ±1."""
        mean, log_std = self.normal.mean, self.normal.log_std
        noise = random.normal(*mean.shape[1:])
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # ln(1 - tanh(x)²) = 2 (ln 2 - x - softplus(-2x)).
        constant = noise.square().mul_(-0.5).sub_(_HALF_LOG_TAU + 2 * math.log(2))
        log_prob = (constant - log_std).add(raw + F.softplus(-2 * raw), alpha=2)
        return raw.tanh(), log_prob.sum(-1)
