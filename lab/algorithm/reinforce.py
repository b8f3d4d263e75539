"""REINFORCE (Williams 1992)."""

from typing import Any

import torch
from torch import Tensor

from lab.algorithm.on_policy import OnPolicy, OnPolicyOptions
from lab.algorithm.setup import Setup
from lab.algorithm.stochastic import Stochastic
from lab.algorithm.updater import Metrics
from lab.core.options import Fraction, NonNegative, PerRow, PositiveCount
from lab.core.registry import register
from lab.memory.rollout import Rollout
from lab.net.options import NetOptions, PolicyHeadOptions
from lab.ops.distributions import Distribution
from lab.ops.returns import discounted_sum
from lab.ops.schedules import Schedule


class ReinforceOptions(OnPolicyOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""
    training_frequency: PositiveCount = 2
    """Episodes in a round; with OnPolicyBatchReplay, vector steps, and returns are cut at the end of the batch."""
    center_return: bool = True
    """Subtract a baseline: the round's mean return."""
    scale_return: bool = True
    """Divide by the root mean square of the result."""
    policy_loss_coef: PerRow[NonNegative] = 1.0
    """The weight of the policy loss."""
    entropy_coef_spec: PerRow[Schedule] = Schedule(start_val=0.0)
    """The weight of the entropy bonus."""


class ReinforceNetOptions(NetOptions, PolicyHeadOptions):
    pass


@register
class Reinforce(Stochastic, OnPolicy):
    """Raises the log-probability of each action in proportion to the return that followed it."""

    Options = ReinforceOptions
    NetOptions = ReinforceNetOptions
    action_kinds = (*OnPolicy.action_kinds, "Dict or Tuple")
    trains_rows_apart = traceable = True
    options: ReinforceOptions

    def __init__(self, options: ReinforceOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor(self.policy_head())

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {
            "memory": {"name": "OnPolicyReplay"},
            "net": {"hid_layers_activation": "tanh", "optim_spec": {"name": "Adam", "lr": 2e-3}, "log_std_init": 0.0},
        }

    def update(self, batch: Rollout) -> Metrics:
        with torch.no_grad():
            advantage = self.advantages(batch)
        policy = self.distribution(self.actor(batch.steps.obs))
        policy_loss, entropy = self.policy_loss(policy, batch.steps.action, advantage), policy.entropy()
        self.descend(self.options.policy_loss_coef * policy_loss - self.scheduled["entropy_coef"] * entropy, self.actor)
        return {"policy_loss": policy_loss, "entropy": entropy}

    def advantages(self, rollout: Rollout) -> Tensor:
        """The return that followed each step, centred and scaled as the options ask."""
        _, ended = rollout.endings
        returns = discounted_sum(rollout.by_time(rollout.steps.reward), self.options.gamma * ~ended).flatten(1)
        if self.options.center_return:
            returns = returns - returns.mean(1, keepdim=True)
        if self.options.scale_return:
            returns = returns * (returns.square().mean(1, keepdim=True) + 1e-12).rsqrt()
        return returns

    def policy_loss(self, policy: Distribution, action: Tensor, advantage: Tensor) -> Tensor:
        return -policy.log_prob(action) * advantage
