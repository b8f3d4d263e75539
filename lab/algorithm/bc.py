"""Behaviour cloning (Pomerleau 1991)."""

from typing import Any, ClassVar

from torch import Tensor

from lab.algorithm.off_policy import OffPolicy
from lab.algorithm.ppo import PPO
from lab.algorithm.setup import Setup
from lab.core.options import Options, PerRow, idle_if
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.options import NetOptions, PolicyHeadOptions
from lab.ops.distributions import Distribution
from lab.ops.schedules import Schedule


class BCOptions(Options):
    entropy_coef_spec: PerRow[Schedule] = Schedule(start_val=0.0)
    """The weight of an entropy bonus, which leaves the policy some doubt to explore with later."""


class BCNetOptions(NetOptions, PolicyHeadOptions):
    pass


@register
class BC(OffPolicy):
    """Raises the likelihood of the actions in `agent.demos`. Its net is PPO's actor, so it can warm-start that."""

    Options: ClassVar[type[Options]] = BCOptions
    NetOptions = BCNetOptions
    action_kinds = PPO.action_kinds
    traceable = True
    reads_rewards = False
    options: BCOptions  # type: ignore[assignment]

    def __init__(self, options: BCOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("policy")

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        net = PPO.defaults(num_envs, max_frame)["net"] | {"optim_spec": {"name": "Adam", "lr": 1e-3}}
        del net["critic_init_std"]
        return {"memory": {"name": "Replay", "batch_size": 128}, "net": net, "env": {"normalize_reward": False}}

    @classmethod
    def is_offline(cls, options: Any) -> bool:
        return True

    def update(self, batch: Sample) -> dict[str, Tensor]:
        policy = self.actions.distribution(self.actor(batch.obs))
        loss, entropy = self.policy_loss(policy, batch.action), policy.entropy()
        self.descend(loss - self.scheduled["entropy_coef"] * entropy, self.actor)
        return {"policy_loss": loss, "entropy": entropy}

    def policy_loss(self, policy: Distribution, action: Tensor) -> Tensor:
        return -policy.log_prob(action)

    def idle_settings(self) -> dict[str, str]:
        paths = ("agent.memory.n_step", "env.reward_scale", "env.normalize_reward", "env.clip_reward")
        return super().idle_settings() | idle_if(True, "BC reads no rewards", *paths)
