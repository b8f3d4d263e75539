"""Proximal policy optimisation (Schulman et al. 2017)."""

import math
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from lab.algorithm.on_policy import OnPolicy, passes
from lab.algorithm.policy_value import NET_DEFAULTS, VALUE_LOSS_PATHS, Experience, PolicyValue, PolicyValueOptions
from lab.algorithm.setup import Setup
from lab.algorithm.stochastic import Stochastic
from lab.algorithm.updater import Metrics
from lab.core.errors import SpecError
from lab.core.options import Fraction, Options, PerRow, Positive, PositiveCount, idle_if
from lab.core.registry import register
from lab.memory.rollout import Rollout
from lab.net.options import SharedBodyOptions
from lab.ops.distributions import Distribution
from lab.ops.losses import clipped_surrogate, clipped_value_loss, standardize, symlog
from lab.ops.returns import gae
from lab.ops.schedules import Schedule


class PPOOptions(PolicyValueOptions):
    lam: PerRow[Fraction] = 0.95
    """GAE's λ."""
    time_horizon: PositiveCount = 1024
    """Steps of each env in a round. By default a round has about 1024 frames."""
    minibatch_size: PositiveCount = 128
    """Transitions in an update."""
    training_epoch: Annotated[PositiveCount, Field(le=10_000)] = 10  # all passes are shuffled at once
    """Passes over each rollout."""
    clip_eps_spec: PerRow[Schedule] = Schedule(start_val=0.2)
    """How far the probability ratio may move from 1."""
    clip_vloss: bool = False
    """Clip the value's change in the same way. This takes the place of `loss_spec` and `normalize_v_targets`."""
    clip_vloss_eps: PerRow[Positive | None] = None
    """How far `clip_vloss` lets the value move, in units of return. Null: `clip_eps_spec`."""
    target_kl: PerRow[Positive | None] = None
    """A session takes no more steps in a round once a minibatch's `approx_kl` is above 1.5 times this."""
    normalize_advantages: Literal["standardize", "percentile", "none"] = "standardize"
    """For each minibatch. percentile divides by a running range from the 5th to the 95th, if that is above 1."""
    symlog: bool = False
    """Compare values and targets on a signed logarithmic scale."""
    bptt_steps: PositiveCount = 32
    """For a net that carries state: the steps that gradients flow back through."""

    def frames_for_some_updates(self, envs: int) -> int:
        return 2 * envs * self.time_horizon

    def in_reward_units(self) -> bool:
        return self.clip_vloss and self.clip_vloss_eps is not None

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(not self.clip_vloss, "clip_vloss is off", "clip_vloss_eps")


@register
class PPO(Stochastic, OnPolicy):
    """Several epochs of minibatch updates on each rollout, with the probability ratio clipped."""

    Options: ClassVar[type[Options]] = PPOOptions
    NetOptions = SharedBodyOptions
    action_kinds = (*OnPolicy.action_kinds, "Dict or Tuple")
    memory_kinds = ("rollout",)
    traceable = carries_state = reads_behaviour = True
    unsaved = ("near", "nets")
    options: PPOOptions  # type: ignore[assignment]

    def __init__(self, options: PPOOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.policy_value = PolicyValue(self)
        self.actor, self.critic, self.nets = self.policy_value.actor, self.policy_value.critic, self.policy_value.nets
        self.advantage_range = torch.zeros(setup.sessions, 1, device=setup.device)
        # Which sessions are still within `target_kl` of the policy that acted.
        self.near = None if options.target_kl is None else torch.ones_like(self.advantage_range, dtype=torch.bool)
        self.run_length = min(options.bptt_steps, options.time_horizon) if self.policy_value.recurrent else 1
        if options.time_horizon % self.run_length:
            raise SpecError(f"agent.algorithm.bptt_steps: should divide time_horizon ({options.time_horizon}).")

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        algorithm = {"time_horizon": 32 * max(1, 32 // num_envs)}
        net = NET_DEFAULTS | {"optim_spec": {"name": "Adam", "lr": 5e-4, "eps": 1e-5}}
        return super().defaults(num_envs, max_frame) | {"algorithm": algorithm, "net": net}

    def train(self, rollout: Rollout) -> None:
        experience = self.policy_value.assess(rollout)
        epochs, size = self.options.training_epoch, self.options.minibatch_size
        if self.near is not None:
            self.near.fill_(True)
        for steps in passes(experience.value.shape[1], epochs, size, self.run_length, self.random):
            self.optimize_each(self.update, self._minibatch, experience, steps)

    def advantages(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
        """For each step. The value's target is this plus `value`."""
        reward, value, next_value = map(rollout.by_time, (rollout.steps.reward, value, next_value))
        return gae(reward, value, next_value, *rollout.endings, self.options.gamma, self.options.lam).flatten(1)

    def _minibatch(self, experience: Experience, steps: Tensor) -> Experience:
        return experience.take(steps, self.run_length)

    def update(self, batch: Experience) -> Metrics:
        batch = batch._replace(advantage=self._normalized(batch.advantage))
        policy, value, _ = self.policy_value(batch.obs, batch.state, batch.first)
        log_ratio = policy.log_prob(batch.action) - batch.log_prob
        ratio, entropy = log_ratio.exp(), policy.entropy()
        policy_loss, value_loss = self.policy_loss(policy, ratio, batch), self.value_loss(value, batch)
        loss = policy_loss + self.options.val_loss_coef * value_loss - self.scheduled["entropy_coef"] * entropy
        change = ratio.detach() - 1
        kl = change - log_ratio.detach()
        if self.near is not None:
            self.near &= kl.mean(1, keepdim=True) <= 1.5 * self.options.target_kl  # type: ignore[operator]
            self.log(stopped_fraction=~self.near)
        self.descend(loss, *self.nets, where=self.near)
        self.log(approx_kl=kl, clip_fraction=change.abs() > self.scheduled["clip_eps"])
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def policy_loss(self, policy: Distribution, ratio: Tensor, batch: Experience) -> Tensor:
        """`ratio` is of the action's probability under `policy` to that under the policy which took it."""
        return clipped_surrogate(ratio, batch.advantage, self.scheduled["clip_eps"])

    def value_loss(self, value: Tensor, batch: Experience) -> Tensor:
        if self.options.symlog:
            value, batch = symlog(value), batch._replace(value=symlog(batch.value), target=symlog(batch.target))
        if self.options.clip_vloss:
            own = self.options.clip_vloss_eps
            return clipped_value_loss(
                value, batch.value, batch.target, self.scheduled["clip_eps"] if own is None else own
            )
        return self.policy_value.value_error(value, batch.target)

    def _normalized(self, advantage: Tensor) -> Tensor:
        if self.options.normalize_advantages == "standardize":
            return standardize(advantage)
        if self.options.normalize_advantages == "none":
            return advantage
        ordered, tail = advantage.sort(1).values, round(0.05 * (advantage.shape[1] - 1))
        self.advantage_range.lerp_((ordered[:, -1 - tail] - ordered[:, tail]).unsqueeze(1), 0.01)
        return advantage / self.advantage_range.clamp(min=1)

    def values(self, obs: Tensor) -> Tensor | None:
        return None if self.policy_value.recurrent else self.policy_value(obs)[1]

    @property
    def skips_absent(self) -> bool:
        return self.policy_value.skips_absent

    def idle_settings(self) -> dict[str, str]:
        options, shaping = self.options, ("agent.algorithm.clip_vloss", "agent.algorithm.symlog")
        return (
            idle_if(not self.policy_value.recurrent, "no net carries recurrent state", "agent.algorithm.bptt_steps")
            | idle_if(options.time_horizon == 1, "a round is one step", "agent.algorithm.lam")
            | idle_if(options.clip_vloss, "clip_vloss takes its place", *VALUE_LOSS_PATHS)
            | idle_if(not options.val_loss_coef, "val_loss_coef is 0", *VALUE_LOSS_PATHS, *shaping)
        )

    @property
    def horizon(self) -> int:
        return self.options.time_horizon

    @property
    def updates_per_frame(self) -> float:
        frames = self.horizon * self.setup.envs
        return self.options.training_epoch * math.ceil(frames / self.options.minibatch_size) / frames
