"""Soft actor-critic (Haarnoja et al. 2018), and its discrete form (Christodoulou 2019)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from lab.algorithm.base import Setup
from lab.algorithm.metrics import Metrics
from lab.algorithm.off_policy import DelayedActorOptions, OffPolicyActorCritic
from lab.algorithm.temperature import Temperature, TemperatureOptions
from lab.memory.base import Sample
from lab.net.network import Network
from lab.net.options import CriticOptions, NetOptions, PolicyHeadOptions, TargetOptions
from lab.ops.distributions import Categorical, SquashedNormal, allowed, pick
from lab.ops.losses import symlog
from lab.ops.streams import Streams
from lab.options import NonNegative, idle_if
from lab.registry import register


class SACOptions(TemperatureOptions, DelayedActorOptions):
    symlog: bool = False
    """Compare Q values and targets on a signed logarithmic scale."""
    spectral_norm: bool = False
    """Spectral norm on each critic's last hidden linear layer."""
    entropy_penalty_coef: NonNegative = 0.0
    """For discrete actions: the weight of a penalty on entropy straying from its running mean."""


class SoftNetOptions(NetOptions, PolicyHeadOptions, CriticOptions):
    pass


class SACNetOptions(SoftNetOptions, TargetOptions):
    pass


@register("SoftActorCritic", "SAC")
class SoftActorCritic(OffPolicyActorCritic):
    """Twin critics and a stochastic actor that maximise return plus entropy."""

    Options = SACOptions
    NetOptions: ClassVar[type[Any]] = SACNetOptions
    action_kinds = ("Box", "Discrete")
    traceable = True

    def __init__(self, options: SACOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("policy")
        self.critics = self.build_critics()
        self.targets = self.critics.target() if isinstance(setup.net, TargetOptions) else None
        self.temperature = Temperature(options, setup)
        self.mean_entropy = torch.full((setup.sessions, 1), torch.nan, device=setup.device)

    def build_critics(self) -> Network:
        return self.setup.nets.critic("q", copies=2, spectral_norm=self.options.spectral_norm)

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return super().defaults(num_envs, max_frame) | {"memory": {"name": "Replay", "batch_size": 128}}

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return (SquashedNormal if self.actions.continuous else Categorical)(outputs).sample(random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return (SquashedNormal if self.actions.continuous else Categorical)(outputs).mode()

    def update(self, batch: Sample, with_actor: bool = True) -> Metrics:
        with torch.no_grad():
            next_action, next_log_prob = self._draw(batch.next_obs)
        q, next_q = self.q_now_and_next(batch, batch.action if self.actions.continuous else None, next_action)
        if not self.actions.continuous:
            q = pick(q, batch.action.unsqueeze(1).expand(-1, 2, -1))
        target = torch.addcmul(batch.reward, batch.discount, self._soft_value(next_q, next_log_prob))
        pair = (q, target.unsqueeze(1).expand_as(q))
        q_loss = batch.weighted(self.setup.net.loss_spec(*(map(symlog, pair) if self.options.symlog else pair)))
        self.descend(q_loss, self.critics)
        metrics = {"q_loss": q_loss, "q": q, "td_error": (target - q.detach().amin(1)).abs()}
        return metrics | self._update_actor(batch.obs) if with_actor else metrics

    def q_now_and_next(self, batch: Sample, action: Tensor | None, next_action: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.targets
        with torch.no_grad():
            next_q = self.targets(batch.next_obs, next_action)
        return self.critics(batch.obs, action), next_q

    def _update_actor(self, obs: Tensor) -> Metrics:
        action, log_prob = self._draw(obs)
        loss = -self._soft_value(self.critics.frozen(obs, action), log_prob)
        auto_target: Tensor | float = -self.actions.size
        if self.actions.continuous:
            entropy = -log_prob.detach()
        else:
            entropy = -(log_prob.exp() * log_prob).sum(-1)
            auto_target = self.temperature.ratio * allowed(log_prob).sum(-1).log()
            if self.options.entropy_penalty_coef:
                now = entropy.mean(1, keepdim=True)
                self.mean_entropy.copy_(
                    self.mean_entropy.where(~self.mean_entropy.isnan(), now).lerp(now, 0.01).detach()
                )
                loss = loss + 0.5 * self.options.entropy_penalty_coef * (self.mean_entropy - now).square()
        self.descend(loss, self.actor)
        self.temperature.learn(entropy.detach(), auto_target)
        return {"policy_loss": loss, "entropy": entropy, "alpha": self.temperature.alpha.clone()}

    def _draw(self, obs: Tensor) -> tuple[Tensor | None, Tensor]:
        """An action and its log-probability; for discrete actions none, and the log-probabilities of all."""
        if self.actions.continuous:
            return SquashedNormal(self.actor(obs)).sample_with_log_prob(self.random)
        return None, Categorical(self.actor(obs)).log_probs

    def _soft_value(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """E[Q - α ln π]: from one sample, or exactly over discrete actions."""
        if self.actions.continuous:
            return torch.addcmul(torch.minimum(*q.unbind(1)), self.temperature.alpha, log_prob, value=-1)
        return (log_prob.exp() * (q.mean(1) - self.temperature.alpha.unsqueeze(-1) * log_prob)).sum(-1)

    def idle_settings(self) -> dict[str, str]:
        paths = ("agent.algorithm.entropy_anneal", "agent.algorithm.entropy_penalty_coef")
        return idle_if(self.actions.continuous, "the actions are not Discrete", *paths)

    def begin_round(self) -> None:
        super().begin_round()
        self.temperature.schedule(self.frame, self.setup.max_frame)

    def values(self, obs: Tensor) -> Tensor:
        if self.actions.continuous:
            return torch.mean(self.critics(obs, self.greedy(self.actor(obs))), 1)
        return pick(self.critics(obs).mean(1), self.greedy(self.actor(obs)))
