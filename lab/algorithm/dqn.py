"""Deep Q-learning (Mnih et al. 2013, 2015) and double Q-learning (van Hasselt et al. 2016)."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lab.algorithm.exploration import ExplorationOptions, exploration_defaults, explore, explore_persistently
from lab.algorithm.off_policy import OffPolicy, OffPolicyOptions, TargetNetOptions
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.core.options import Fraction, Options, PerRow, PositiveCount
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.network import Network
from lab.net.options import NetOptions, RegressionOptions, TargetOptions
from lab.ops.distributions import pick
from lab.ops.streams import Streams
from lab.spaces.actions import ActionKind


class VanillaDQNOptions(ExplorationOptions, OffPolicyOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""
    action_policy: Literal["epsilon_greedy", "ez_greedy", "boltzmann"] = "epsilon_greedy"  # type: ignore[assignment]
    """A random action with probability epsilon, the same but repeated, or a draw from softmax(Q / temperature)."""
    training_frequency: PositiveCount = 4
    """Frames between rounds. There is at most one round for each vector step."""


class DQNOptions(VanillaDQNOptions):
    double: bool = False
    """Let the online net choose the next action, and the target net value it. On by default in DoubleDQN."""


class QNetOptions(NetOptions, RegressionOptions):
    pass


@register
class DQN(OffPolicy):
    """Q-learning from replay, towards r + γ max Q_target(s', ·)."""

    Options: ClassVar[type[Options]] = DQNOptions
    NetOptions: ClassVar[type[Any]] = TargetNetOptions
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("Discrete",)
    traceable = True
    options: DQNOptions

    def __init__(self, options: DQNOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = self.build_actor()
        self.target = self.actor.target() if isinstance(self.setup.net, TargetOptions) else self.actor
        if options.action_policy == "ez_greedy":
            self.keep_episode_state(1 + self.actions.size)

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {
            "algorithm": {"training_iter": max(1, num_envs // 4)} | exploration_defaults(max_frame),
            "memory": {"name": "Replay"},
        }

    def build_actor(self) -> Network:
        return self.setup.nets.actor("q")

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        if self.options.action_policy == "ez_greedy":
            return explore_persistently(outputs, self.scheduled["explore_var"], self.episode_state, random)
        return explore(outputs, self.options.action_policy, self.scheduled["explore_var"], random)

    def update(self, batch: Sample) -> Metrics:
        with torch.no_grad():
            target = self.q_target(batch)
        q = pick(self.actor(batch.obs), batch.action)
        self.descend(loss := batch.weighted(self.q_loss(q, target)), self.actor)
        return {"q_loss": loss, "q": q, "td_error": (target - q.detach()).abs()}

    def q_target(self, batch: Sample) -> Tensor:
        next_q = self.target(batch.next_obs)
        if self.target is not self.actor and self.options.double:
            return batch.reward + batch.discount * pick(next_q, self.actor(batch.next_obs).argmax(-1))
        return batch.reward + batch.discount * next_q.amax(-1)

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return self.setup.net.loss_spec(q, target)

    def values(self, obs: Tensor) -> Tensor:
        return torch.amax(self.actor(obs), -1)


@register("DoubleDQN", "DDQN")
class DoubleDQN(DQN):
    """DQN whose online net chooses the next action, which curbs overestimation."""

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        defaults = super().defaults(num_envs, max_frame)
        defaults["algorithm"]["double"] = True
        return defaults


@register
class VanillaDQN(DQN):
    """DQN without a target net."""

    Options = VanillaDQNOptions
    NetOptions = QNetOptions
