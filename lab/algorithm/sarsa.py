"""SARSA with a neural net (Rummery and Niranjan 1994)."""

from typing import Any

import torch
from torch import Tensor

from lab.algorithm.dqn import QNetOptions
from lab.algorithm.exploration import ExplorationOptions, exploration_defaults, explore
from lab.algorithm.on_policy import OnPolicy, OnPolicyOptions
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.core.options import Fraction, PerRow
from lab.core.registry import register
from lab.memory.base import Transition
from lab.memory.rollout import Rollout
from lab.ops.distributions import pick
from lab.ops.returns import td_target
from lab.ops.streams import Streams


class SARSAOptions(ExplorationOptions, OnPolicyOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""


@register
class SARSA(OnPolicy):
    """One step a round towards r + γ Q(s', a'), where a' is the action that was really taken next."""

    Options = SARSAOptions
    NetOptions = QNetOptions
    action_kinds = ("Discrete",)
    memory_kinds = ("rollout",)
    traceable = True
    options: SARSAOptions

    def __init__(self, options: SARSAOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("q")
        self.held: list[Tensor] = []  # a rollout's last step waits a round, for the action that follows it

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        algorithm = {"training_frequency": max(1, 16 // num_envs)} | exploration_defaults(max_frame)
        return super().defaults(num_envs, max_frame) | {"algorithm": algorithm}

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return explore(outputs, self.options.action_policy, self.scheduled["explore_var"], random)

    def train(self, rollout: Rollout) -> None:
        fields = [rollout.by_time(values) for values in rollout.steps]
        if self.held:
            fields = [torch.cat([held, new], 2) for held, new in zip(self.held, fields, strict=True)]
        self.held = [values[:, :, -1:].clone() for values in fields]
        if fields[0].shape[2] > 1:
            steps = Transition(*(values[:, :, :-1].flatten(1, 2) for values in fields))
            self.optimize(self.update, (steps, Transition(*fields).action[:, :, 1:].flatten(1)))

    def update(self, batch: tuple[Transition[Tensor], Tensor]) -> Metrics:
        steps, next_action = batch
        with torch.no_grad():
            target = self.q_target(steps, next_action)
        q = pick(self.actor(steps.obs), steps.action)
        self.descend(loss := self.q_loss(q, target), self.actor)
        return {"q_loss": loss, "q": q}

    def q_target(self, steps: Transition[Tensor], next_action: Tensor) -> Tensor:
        next_q = self.actor(steps.next_obs)
        # No action follows a truncation, so the policy draws the one that would have.
        next_action = torch.where(steps.truncated, self.act(next_q, self.random), next_action)
        return td_target(steps.reward, pick(next_q, next_action), steps.terminated, self.options.gamma)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return self.setup.net.loss_spec(q, target)

    def values(self, obs: Tensor) -> Tensor:
        return torch.amax(self.actor(obs), -1)
