"""Soft actor-critic (Haarnoja et al. 2018)."""

from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from lab.algorithm.off_policy import DelayedActorOptions, OffPolicyActorCritic
from lab.algorithm.setup import Setup
from lab.algorithm.stochastic import StateDependentOptions, Stochastic
from lab.algorithm.temperature import SoftNetOptions, Temperature, TemperatureOptions
from lab.algorithm.updater import Metrics
from lab.compile.tape import repeatable
from lab.core.options import Count, NonNegative, Options, PerRow, PositiveCount, idle_if, key_error
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.heads import Head, HeadName
from lab.net.network import Network
from lab.net.options import TargetOptions
from lab.ops.distributions import Distribution, SquashedNormal
from lab.ops.losses import symlog
from lab.ops.schedules import crossed
from lab.spaces.actions import ActionKind


class SACOptions(StateDependentOptions, TemperatureOptions, DelayedActorOptions):
    num_critics: Annotated[Count, Field(ge=2, le=100)] = 2
    """How many critics there are."""
    critic_subset: PositiveCount | None = None
    """The target takes the least of this many, drawn at random for each update (REDQ). Null: of all."""
    policy_q: Literal["min", "mean"] = "min"
    """Which of the critics' values the actor climbs."""
    critic_dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The rate of dropout after each of the critics' hidden linear layers, in every pass of an update (DroQ)."""
    reset_frequency: PositiveCount | None = None
    """Frames between fresh starts of all nets and α, with the replay kept. None comes nearer than that to the end."""
    symlog: bool = False
    """Compare Q values and targets on a signed logarithmic scale."""
    spectral_norm: bool = False
    """Spectral norm on each critic's last hidden linear layer."""
    entropy_penalty_coef: PerRow[NonNegative] = 0.0
    """For discrete actions: the weight of a penalty on entropy straying from its running mean."""

    @model_validator(mode="after")
    def _critics_fit(self) -> Self:
        if (self.critic_subset or 0) > self.num_critics:
            raise key_error("critic_subset", f"should be at most num_critics ({self.num_critics}).")
        if self.critic_dropout and self.spectral_norm:
            raise key_error("critic_dropout", "does not go with spectral_norm. Turn one of them off.")
        return self


class SACNetOptions(SoftNetOptions, TargetOptions):
    pass


@register("SoftActorCritic", "SAC")
class SoftActorCritic(Stochastic, OffPolicyActorCritic):
    """Twin critics and a stochastic actor that maximise return plus entropy."""

    Options: ClassVar[type[Options]] = SACOptions
    NetOptions: ClassVar[type[Any]] = SACNetOptions
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("Box",)
    traceable = sde_learns_features = True
    options: SACOptions

    def __init__(self, options: SACOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = self.build_actor()
        self.critics = self.build_critics()
        self.targets = self.critics.target() if isinstance(self.setup.net, TargetOptions) else self.critics
        self.temperature = Temperature(options, self.setup.net, setup)

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return super().defaults(num_envs, max_frame) | {"memory": {"name": "Replay", "batch_size": 128}}

    @property
    def alpha(self) -> Tensor:
        """The temperature `[S, 1]`."""
        return self.temperature.alpha

    def critic_head(self) -> Head | HeadName:
        return "q"

    def build_critics(self, **changes: Any) -> Network:
        options = self.options
        layers: dict[str, Any] = {"spectral_norm": options.spectral_norm, "dropout": options.critic_dropout} | changes
        return self.setup.nets.critic(self.critic_head(), copies=options.num_critics, **layers)

    def distribution(self, outputs: Tensor) -> Distribution:
        return SquashedNormal(self.without_features(outputs))

    def update(self, batch: Sample, with_actor: bool = True) -> Metrics:
        q, next_q, next_log_prob = self.look_ahead(batch)
        with torch.no_grad():
            target = self.q_target(batch, next_q, next_log_prob)
        self.descend(q_loss := batch.weighted(self.q_loss(q, target.unsqueeze(1))), self.critics)
        if with_actor:
            policy_loss, entropy, excess = self.judge_policy(batch.obs)
            if self.options.fixed_alpha is None:
                alpha_loss = self.temperature_loss(self.temperature.leaves[0], excess.detach())
                self.descend(policy_loss + alpha_loss, self.actor, self.temperature)
                self.log(alpha_loss=alpha_loss)
            else:
                self.descend(policy_loss, self.actor)
            self.log(policy_loss=policy_loss, entropy=entropy, alpha=self.alpha.clone())
        return {"q_loss": q_loss, "q": q, "td_error": (_expected(target) - _expected(q.detach().amin(1))).abs()}

    def look_ahead(self, batch: Sample) -> tuple[Tensor, Tensor, Tensor]:
        """Each critic's Q of the action taken; then its Q of a next action, and the log-probability of that."""
        with torch.no_grad():
            next_action, next_log_prob = self.distribution(self.actor(batch.next_obs)).sample_with_log_prob(self.random)
        return *self.q_now_and_next(batch, batch.action, next_action), next_log_prob

    def q_now_and_next(self, batch: Sample, action: Tensor | None, next_action: Tensor | None) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            next_q = self.targets(batch.next_obs, next_action)
        return self.critics(batch.obs, action), next_q

    def judge_policy(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its loss, its entropy, and how far that is above the target."""
        action, log_prob = self.distribution(self.actor(obs)).sample_with_log_prob(self.random)
        entropy, wanted = -log_prob.detach(), self.options.target_entropy
        loss = self.policy_loss(self.critics.frozen(obs, action), log_prob)
        return loss, entropy, entropy - (-self.actions.size if wanted == "auto" else wanted)

    def q_target(self, batch: Sample, next_q: Tensor, next_log_prob: Tensor) -> Tensor:
        if subset := self.options.critic_subset:
            draws = self.random.uniform(next_q.shape[1], 1)
            next_q = next_q.masked_fill((draws > draws.mT).sum(2, keepdim=True) >= subset, torch.inf)
        return batch.reward + batch.discount * (next_q.amin(1) - self.alpha * next_log_prob)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        target = target.expand_as(q)
        return self.setup.net.loss_spec(*(map(symlog, (q, target)) if self.options.symlog else (q, target)))

    def policy_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        return self.alpha * log_prob - (q.mean(1) if self.options.policy_q == "mean" else q.min(1).values)

    def temperature_loss(self, log_alpha: Tensor, excess_entropy: Tensor) -> Tensor:
        """α rises while the policy is more certain than its target."""
        return log_alpha.exp() * excess_entropy

    def values(self, obs: Tensor) -> Tensor:
        return _expected(self.critics(obs, self.greedy(self.actor(obs))).mean(1))

    def rare_intervals(self) -> list[int]:
        return [*super().rare_intervals(), *filter(None, [self.options.reset_frequency])]

    @repeatable
    def after_step(self, before: int) -> None:
        period = self.options.reset_frequency
        if period and crossed(period, before, self.frame) and self.frame // period < self.setup.max_frame // period:
            self.actor.reset(self.frame)
            self.critics.reset(self.frame)
            self.temperature.reset()

    @repeatable
    def begin_round(self) -> None:
        super().begin_round()
        self.temperature.schedule(self.frame, self.setup.max_frame)

    def idle_settings(self) -> dict[str, str]:
        keys = ("entropy_anneal", "entropy_penalty_coef") if self.actions.continuous else ("critic_subset", "policy_q")
        reason = "the actions are not Discrete" if self.actions.continuous else "choices take the critics' mean"
        rare = 2 * (self.options.reset_frequency or 0) > self.setup.max_frame
        return (
            super().idle_settings()
            | {f"agent.algorithm.{key}": reason for key in keys}
            | idle_if(rare, "the run is shorter than two such periods", "agent.algorithm.reset_frequency")
        )


def _expected(q: Tensor) -> Tensor:
    """A variant's critics may give several quantiles."""
    return q if q.dim() == 2 else q.flatten(2).mean(2)
