"""DQN and SAC on MultiDiscrete actions, with a head for each part (Tavakoli et al. 2018).

Each head values its own choices, and all learn towards one target: that of the mean head.
"""

import torch
from torch import Tensor

from lab.algorithm.discrete_sac import DiscreteSAC
from lab.algorithm.dqn import DQN, DoubleDQN, DQNOptions, VanillaDQN
from lab.algorithm.sac import SoftActorCritic
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.core.errors import SpecError
from lab.memory.base import Sample
from lab.ops.distributions import Categorical, allowed, pick
from lab.ops.streams import Streams
from lab.spaces.actions import ActionKind

_KINDS: tuple[ActionKind, ...] = ("MultiDiscrete", "MultiBinary")


class BranchingDQN(DQN):
    action_kinds = _KINDS

    def __init__(self, options: DQNOptions, setup: Setup) -> None:
        if options.action_policy == "ez_greedy":
            raise SpecError("agent.algorithm.action_policy: ez_greedy needs Discrete actions. Use epsilon_greedy.")
        super().__init__(options, setup)

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return super().act(self.actions.by_part(outputs), random)

    def update(self, batch: Sample) -> Metrics:
        with torch.no_grad():
            target = self.q_target(batch).unsqueeze(-1)
        q = pick(self.actions.by_part(self.actor(batch.obs)), batch.action)
        self.descend(loss := batch.weighted(self.q_loss(q, target.expand_as(q)).mean(-1)), self.actor)
        return {"q_loss": loss, "q": q, "td_error": (target - q.detach()).abs().mean(-1)}

    def q_target(self, batch: Sample) -> Tensor:
        next_q = choosing = self.actions.by_part(self.target(batch.next_obs))
        if self.target is not self.actor and self.options.double:
            choosing = self.actions.by_part(self.actor(batch.next_obs))
        return batch.reward + batch.discount * pick(next_q, choosing.argmax(-1)).mean(-1)

    def values(self, obs: Tensor) -> Tensor:
        return self.actions.by_part(self.actor(obs)).amax(-1).mean(-1)


class BranchingSAC(DiscreteSAC):
    """Its Q values and log-probabilities have an axis for the parts, then one for the choices."""

    action_kinds = _KINDS

    def distribution(self, outputs: Tensor) -> Categorical:
        return Categorical(self.actions.by_part(outputs))

    def look_ahead(self, batch: Sample) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            next_log_probs = self.distribution(self.actor(batch.next_obs)).log_probs
        q, next_q = map(self.actions.by_part, self.q_now_and_next(batch, None, None))
        return pick(q, batch.action.unsqueeze(1).expand(q.shape[:-1])), next_q, next_log_probs

    def judge_policy(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        policy = self.distribution(self.actor(obs))
        loss = self.policy_loss(self.actions.by_part(self.critics.frozen(obs)), policy.log_probs)
        return self.with_entropy(loss, policy.entropy().sum(-1), allowed(policy.log_probs).sum(-1).log().sum(-1))

    def q_target(self, batch: Sample, next_q: Tensor, next_log_prob: Tensor) -> Tensor:
        value, bonus = self._value_and_bonus(next_q, next_log_prob)
        return (batch.reward + batch.discount * (value.mean(-1) + bonus)).unsqueeze(-1)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return super().q_loss(q, target).mean(-1)

    def policy_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """Each part improves on its own head, so here the heads add up."""
        value, bonus = self._value_and_bonus(q, log_prob)
        return -value.sum(-1) - bonus

    def values(self, obs: Tensor) -> Tensor:
        return pick(self.actions.by_part(self.critics(obs)).mean(1), self.greedy(self.actor(obs))).mean(-1)

    def _value_and_bonus(self, q: Tensor, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        chance = log_prob.exp()
        return (chance * q.mean(1)).sum(-1), -self.alpha * (chance * log_prob).sum((-2, -1))


DQN.forms = DoubleDQN.forms = VanillaDQN.forms = dict.fromkeys(_KINDS, BranchingDQN)
SoftActorCritic.forms |= dict.fromkeys(_KINDS, BranchingSAC)
