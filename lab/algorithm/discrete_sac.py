"""Soft actor-critic for discrete actions (Christodoulou 2019). Expectations over actions are exact."""

from typing import ClassVar

import torch
from torch import Tensor

from lab.algorithm.sac import SACOptions, SoftActorCritic
from lab.algorithm.setup import Setup
from lab.core.row_values import in_use
from lab.memory.base import Sample
from lab.ops.distributions import Categorical, allowed, pick
from lab.spaces.actions import ActionKind


class DiscreteSAC(SoftActorCritic):
    """What SAC is on Discrete actions. Its Q values and log-probabilities have a last axis for the choices."""

    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("Discrete",)

    def __init__(self, options: SACOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.mean_entropy = torch.full((setup.sessions, 1), torch.nan, device=setup.device)

    def distribution(self, outputs: Tensor) -> Categorical:
        return Categorical(outputs)

    def look_ahead(self, batch: Sample) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            next_log_probs = self.distribution(self.actor(batch.next_obs)).log_probs
        q, next_q = self.q_now_and_next(batch, None, None)
        return pick(q, batch.action.unsqueeze(1).expand(q.shape[:-1])), next_q, next_log_probs

    def judge_policy(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy = self.distribution(self.actor(obs))
        loss = self.policy_loss(self.critics.frozen(obs), policy.log_probs)
        return self.with_entropy(loss, policy.entropy(), allowed(policy.log_probs).sum(-1).log())

    def with_entropy(self, loss: Tensor, entropy: Tensor, greatest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        wanted = self.options.target_entropy
        if in_use(self.options.entropy_penalty_coef):
            now = entropy.mean(1, keepdim=True)
            self.mean_entropy.copy_(self.mean_entropy.where(~self.mean_entropy.isnan(), now).lerp(now, 0.01).detach())
            loss = loss + 0.5 * self.options.entropy_penalty_coef * (self.mean_entropy - now).square()
        return loss, entropy, entropy - (self.temperature.ratio * greatest if wanted == "auto" else wanted)

    def q_target(self, batch: Sample, next_q: Tensor, next_log_prob: Tensor) -> Tensor:
        return batch.reward + batch.discount * self._soft_value(next_q, next_log_prob)

    def policy_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        return -self._soft_value(q, log_prob)

    def values(self, obs: Tensor) -> Tensor:
        return pick(self.critics(obs).mean(1), self.greedy(self.actor(obs)))

    def _soft_value(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """E[Q - α ln π], with the mean of the critics."""
        return (log_prob.exp() * (q.mean(1) - self.alpha.unsqueeze(-1) * log_prob)).sum(-1)


SoftActorCritic.forms = {"Discrete": DiscreteSAC}
