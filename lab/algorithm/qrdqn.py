"""Distributional Q-learning with quantile regression (Dabney et al. 2018)."""

from typing import ClassVar

import torch
from torch import Tensor

from lab.algorithm.dqn import DQN, DQNOptions
from lab.core.options import NonNegative, Options, PositiveCount, idle_if
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.heads import Head
from lab.net.network import Network
from lab.ops.distributions import pick
from lab.ops.losses import quantile_huber_loss
from lab.ops.streams import Streams


class QRDQNOptions(DQNOptions):
    quantiles: PositiveCount = 50
    """N, the number of quantiles of each action's return."""
    kappa: NonNegative = 1.0
    """The error at which the loss turns linear. Only 0 gives the true quantiles; above that they draw together."""


@register
class QRDQN(DQN):
    """DQN that learns quantiles of the return, and acts on their mean."""

    Options: ClassVar[type[Options]] = QRDQNOptions
    options: QRDQNOptions

    def build_actor(self) -> Network:
        return self.setup.nets.actor(Head(self.actions.size, self.options.quantiles, per_action=True))

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return super().act(outputs.mean(-1), random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1).argmax(-1)

    def update(self, batch: Sample) -> dict[str, Tensor]:
        with torch.no_grad():
            target = self.q_target(batch)
        quantiles = pick(self.actor(batch.obs), batch.action)
        self.descend(loss := batch.weighted(self.q_loss(quantiles, target)), self.actor)
        q = quantiles.detach().mean(-1)
        return {"q_loss": loss, "q": q, "td_error": (target.mean(-1) - q).abs()}

    def q_target(self, batch: Sample) -> Tensor:
        """r + γ θ(s', a*), for each quantile θ."""
        next_quantiles = self.target(batch.next_obs)
        best = self.greedy(self.actor(batch.next_obs) if self.options.double else next_quantiles)
        return batch.reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * pick(next_quantiles, best)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return quantile_huber_loss(q, target, self.options.kappa).sum(-1)

    def values(self, obs: Tensor) -> Tensor:
        return self.actor(obs).mean(-1).amax(-1)

    def idle_settings(self) -> dict[str, str]:
        return super().idle_settings() | idle_if(True, "the quantile loss takes its place", "agent.net.loss_spec")
