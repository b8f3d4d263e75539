"""Self-imitation learning (Oh et al. 2018), on top of A2C or PPO."""

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.actor_critic import ActorCritic, ActorCriticOptions
from lab.algorithm.on_policy import OnPolicy
from lab.algorithm.policy_value import PolicyValue, PolicyValueOptions
from lab.algorithm.ppo import PPO, PPOOptions
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.core.options import NonNegative, PerRow, PositiveCount
from lab.core.registry import register
from lab.memory.base import Sample, Transition
from lab.memory.replay import BatchOptions
from lab.memory.returns import ReturnReplay
from lab.memory.rollout import Rollout
from lab.net.network import Network


class ImitationOptions(PolicyValueOptions):
    training_iter: PositiveCount = 2
    """Replayed batches after each round."""
    training_batch_iter: PositiveCount = 1
    """Updates on each of them."""
    sil_policy_loss_coef: PerRow[NonNegative] = 0.1
    """The weight of the self-imitation policy loss."""
    sil_val_loss_coef: PerRow[NonNegative] = 0.01
    """The weight of the self-imitation value loss."""


class SelfImitation(OnPolicy):
    """After each round of the algorithm it is mixed with, repeats past actions whose return beat the critic."""

    MemoryOptions = BatchOptions
    carries_state = False
    options: ImitationOptions  # type: ignore[assignment]
    policy_value: PolicyValue
    nets: list[Network]

    def __init__(self, options: ImitationOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        assert setup.memory and isinstance(setup.memory.added, BatchOptions)
        self.replay = ReturnReplay(setup.memory.added, self.memory.setup)
        setup.rewards.deferred = bool(setup.rewards.scale)

    @property
    def skips_absent(self) -> bool:
        return False

    @property
    def updates_per_frame(self) -> float:
        imitations = self.options.training_iter * self.options.training_batch_iter
        return super().updates_per_frame + imitations / (self.horizon * self.setup.envs)

    def observe(self, transition: Transition[np.ndarray]) -> bool:
        self.replay.add(transition)
        scale = self.setup.rewards.scale
        return super().observe(transition._replace(reward=scale(transition.reward)) if scale else transition)

    def train(self, rollout: Rollout) -> None:
        super().train(rollout)
        for _ in range(self.options.training_iter):
            batch = self.replay.sample(self.random)
            for _ in range(self.options.training_batch_iter):
                self.optimize(self.imitate, batch)

    def imitate(self, batch: Sample) -> Metrics:
        with torch.no_grad():  # the discount is 0 unless the episode was truncated
            target = batch.reward + batch.discount * self.policy_value(batch.next_obs)[1]
        policy, value, _ = self.policy_value(batch.obs)
        policy_loss, value_loss = map(
            batch.weighted, self.imitation_losses(policy.log_prob(batch.action), value, target)
        )
        loss = self.options.sil_policy_loss_coef * policy_loss + self.options.sil_val_loss_coef * value_loss
        self.descend(loss, *self.nets)
        return {"sil_policy_loss": policy_loss, "sil_value_loss": value_loss}

    def imitation_losses(self, log_prob: Tensor, value: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Of the policy and of the value: equations 2 and 3."""
        gain = (target - value).relu()
        return -log_prob * gain.detach(), 0.5 * gain.square()


class SILOptions(ImitationOptions, ActorCriticOptions):
    pass


class PPOSILOptions(ImitationOptions, PPOOptions):
    pass


@register
class SIL(SelfImitation, ActorCritic):
    """ActorCritic with self-imitation."""

    Options = SILOptions
    options: SILOptions


@register
class PPOSIL(SelfImitation, PPO):
    """PPO with self-imitation."""

    Options = PPOSILOptions
    options: PPOSILOptions
