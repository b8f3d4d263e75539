"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from lab.algorithm.off_policy import DelayedActorOptions, OffPolicyActorCritic
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.core.options import Fraction, Options, PerRow, idle_if
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.options import CriticOptions, NetOptions, TargetOptions
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams


class DDPGOptions(DelayedActorOptions):
    action_noise: Literal["gaussian", "ornstein_uhlenbeck"] = "gaussian"
    """Exploration noise: independent at each step, or correlated within an episode."""
    explore_var_spec: PerRow[Schedule] = Schedule(start_val=0.1)
    """The noise's σ, where actions span -1 to 1."""
    ou_theta: PerRow[Fraction] = 0.15
    """The share of Ornstein-Uhlenbeck noise that fades at each step."""

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(self.action_noise == "gaussian", "action_noise is gaussian", "ou_theta")


class DDPGNetOptions(NetOptions, CriticOptions, TargetOptions):
    pass


@register
class DDPG(OffPolicyActorCritic):
    """A deterministic actor that climbs a critic's Q values."""

    Options: ClassVar[type[Options]] = DDPGOptions
    NetOptions = DDPGNetOptions
    action_kinds = ("Box",)
    traceable = True
    critic_count: ClassVar[int] = 1
    options: DDPGOptions

    def __init__(self, options: DDPGOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("action")
        self.critics = setup.nets.critic("q", copies=self.critic_count)
        self.target_actor, self.target_critics = self.actor.target(), self.critics.target()
        if options.action_noise == "ornstein_uhlenbeck":
            self.keep_episode_state(self.actions.size)

    def greedy(self, outputs: Tensor) -> Tensor:
        return outputs.tanh()

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        noise = random.normal(*outputs.shape[1:]) * self.scheduled["explore_var"]
        if self.options.action_noise == "ornstein_uhlenbeck":
            noise = self.episode_state.mul_(1 - self.options.ou_theta).add_(noise)
        return (outputs.tanh() + noise).clamp(-1, 1)

    def next_action(self, next_obs: Tensor) -> Tensor:
        return torch.tanh(self.target_actor(next_obs))

    def update(self, batch: Sample, with_actor: bool = True) -> Metrics:
        with torch.no_grad():
            target = self.q_target(batch)
        q = self._by_critic(self.critics(batch.obs, batch.action))
        self.descend(q_loss := batch.weighted(self.q_loss(q, target.unsqueeze(1).expand_as(q))), self.critics)
        if with_actor:
            self.descend(policy_loss := self.policy_loss(batch), self.actor)
            self.log(policy_loss=policy_loss)
        return {"q_loss": q_loss, "q": q, "td_error": (target - q.detach().amin(1)).abs()}

    def q_target(self, batch: Sample) -> Tensor:
        next_q = self._by_critic(self.target_critics(batch.next_obs, self.next_action(batch.next_obs)))
        return batch.reward + batch.discount * next_q.amin(1)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return self.setup.net.loss_spec(q, target)

    def policy_loss(self, batch: Sample) -> Tensor:
        return -self.values(batch.obs)

    def values(self, obs: Tensor) -> Tensor:
        return self._by_critic(self.critics.frozen(obs, self.actor(obs).tanh()))[:, 0]

    def _by_critic(self, q: Tensor) -> Tensor:
        return q.view(len(q), self.critic_count, -1)
