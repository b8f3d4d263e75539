"""Advantage actor-critic, in step (A2C) and with lock-free workers (A3C) (Mnih et al. 2016)."""

from typing import Any, ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from lab.algorithm.on_policy import OnPolicy, OnPolicyOptions
from lab.algorithm.policy_value import NET_DEFAULTS, VALUE_LOSS_PATHS, Experience, PolicyValue, PolicyValueOptions
from lab.algorithm.setup import Setup
from lab.algorithm.stochastic import Stochastic
from lab.algorithm.updater import Metrics
from lab.core.errors import SpecError
from lab.core.options import Fraction, NonNegative, Options, PerRow, PositiveCount, idle_if, key_error
from lab.core.registry import register
from lab.memory.rollout import Rollout
from lab.net.options import SharedBodyOptions
from lab.ops.distributions import Distribution
from lab.ops.losses import standardize
from lab.ops.returns import gae


class ActorCriticOptions(PolicyValueOptions, OnPolicyOptions):
    lam: PerRow[Fraction | None] = 0.95
    """GAE's λ. Null: returns run to the end of the round, and bootstrap from there."""
    num_step_returns: PositiveCount | None = None
    """Use n-step returns in place of GAE. A round is then this many vector steps, whatever `training_frequency` is."""
    standardize_advantages: bool = True
    """Give each round's advantages zero mean and unit spread."""
    policy_loss_coef: PerRow[NonNegative] = 1.0
    """The weight of the policy loss."""

    @model_validator(mode="before")
    @classmethod
    def _n_step_turns_gae_off(cls, given: Any) -> Any:
        return {"lam": None} | given if isinstance(given, dict) and given.get("num_step_returns") else given

    @model_validator(mode="after")
    def _one_estimator(self) -> Self:
        if self.lam is not None and self.num_step_returns:
            raise key_error("num_step_returns", "is an alternative to lam. Set one of them to null.")
        return self

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(self.num_step_returns, "num_step_returns is set", "training_frequency")


@register("ActorCritic", "A2C")
class ActorCritic(Stochastic, OnPolicy):
    """One policy-gradient step a round, weighted by a critic's advantages."""

    Options: ClassVar[type[Options]] = ActorCriticOptions
    NetOptions = SharedBodyOptions
    action_kinds = (*OnPolicy.action_kinds, "Dict or Tuple")
    traceable = carries_state = trains_rows_apart = True
    unsaved = ("nets",)
    options: ActorCriticOptions

    def __init__(self, options: ActorCriticOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.policy_value = PolicyValue(self)
        self.actor, self.critic, self.nets = self.policy_value.actor, self.policy_value.critic, self.policy_value.nets
        if options.num_step_returns and self.memory.kind == "episodes":
            raise SpecError("agent.algorithm.num_step_returns: needs a memory of steps. Use OnPolicyBatchReplay.")

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        algorithm = {"training_frequency": max(8, 64 // num_envs)}
        return super().defaults(num_envs, max_frame) | {"algorithm": algorithm, "net": NET_DEFAULTS}

    def train(self, rollout: Rollout) -> None:
        batch = self.policy_value.assess(rollout)
        advantage = standardize(batch.advantage) if self.options.standardize_advantages else batch.advantage
        self.optimize(self.update, batch._replace(advantage=advantage, state=rollout.by_time(batch.state)[:, :, 0]))

    def advantages(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
        """For each step. The value's target is this plus `value`."""
        reward, value, next_value = map(rollout.by_time, (rollout.steps.reward, value, next_value))
        lam = 1.0 if self.options.lam is None else self.options.lam
        return gae(reward, value, next_value, *rollout.endings, self.options.gamma, lam).flatten(1)

    def update(self, batch: Experience) -> Metrics:
        policy, value, _ = self.policy_value(batch.obs, batch.state, batch.first)
        policy_loss, value_loss = self.policy_loss(policy, batch), self.value_loss(value, batch)
        entropy = policy.entropy()
        loss = self.options.policy_loss_coef * policy_loss + self.options.val_loss_coef * value_loss
        self.descend(loss - self.scheduled["entropy_coef"] * entropy, *self.nets)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def policy_loss(self, policy: Distribution, batch: Experience) -> Tensor:
        return -policy.log_prob(batch.action) * batch.advantage

    def value_loss(self, value: Tensor, batch: Experience) -> Tensor:
        return self.policy_value.value_error(value, batch.target)

    def values(self, obs: Tensor) -> Tensor | None:
        return None if self.policy_value.recurrent else self.policy_value(obs)[1]

    @property
    def skips_absent(self) -> bool:
        return self.policy_value.skips_absent

    def idle_settings(self) -> dict[str, str]:
        single = self.horizon == 1 and self.memory.kind == "rollout"
        idle = idle_if(single, "a round is one step", "agent.algorithm.lam")
        idle |= idle_if(not self.options.val_loss_coef, "val_loss_coef is 0", *VALUE_LOSS_PATHS)
        return super().idle_settings() | idle

    @property
    def horizon(self) -> int:
        return self.options.num_step_returns or self.options.training_frequency


@register
class A3C(ActorCritic):
    """ActorCritic whose sessions are lock-free worker processes of one model: `meta.distributed` is "synced"."""

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return super().defaults(num_envs, max_frame) | {"meta": {"distributed": "synced"}}
