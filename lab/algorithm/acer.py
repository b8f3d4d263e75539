"""Actor-critic with experience replay (Wang et al. 2017), for discrete actions."""

from typing import Any

import torch
from torch import Tensor

from lab.algorithm.base import Algorithm, AlgorithmOptions
from lab.algorithm.policy_value import NET_DEFAULTS, where_noted
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.compile.tape import repeatable
from lab.core.options import Count, Fraction, NonNegative, PerRow, Positive, PositiveCount, idle_if
from lab.core.registry import register
from lab.memory.base import Transition
from lab.memory.rollout import Rollout
from lab.memory.sequence import SequenceReplay
from lab.net.options import SharedBodyOptions
from lab.ops.distributions import Categorical, pick
from lab.ops.losses import trust_region_step
from lab.ops.returns import retrace
from lab.ops.schedules import Schedule


class ACEROptions(AlgorithmOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""
    training_frequency: PositiveCount = 20
    """Vector steps in a round, and in each replayed sequence."""
    replay_ratio: Count = 4
    """Replayed updates after each on-policy one."""
    training_start_step: Count = 1000
    """Replay begins once more than this many frames are stored."""
    truncation: PerRow[Positive] = 10.0
    """The cap c on importance weights."""
    trust_region: PerRow[Positive | None] = 1.0
    """The bound δ on each step's linearised KL from the average policy. Null: no bound."""
    average_decay: PerRow[Fraction] = 0.99
    """The share α of the average policy's weights that an update keeps."""
    entropy_coef_spec: PerRow[Schedule] = Schedule(start_val=0.01)
    """The weight of the entropy bonus."""
    val_loss_coef: PerRow[NonNegative] = 0.5
    """The weight of the Q loss."""

    def frames_for_some_updates(self, envs: int) -> int:
        return self.training_start_step + max(2 * envs * self.training_frequency, 500)

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(not self.trust_region, "trust_region is null", "average_decay")


@register
class ACER(Algorithm):
    """Retrace targets, truncated and bias-corrected importance weights, and a trust region around an average policy."""

    Options = ACEROptions
    NetOptions = SharedBodyOptions
    action_kinds = ("Discrete",)
    memory_kinds = ("sequences",)
    traceable = reads_behaviour = True
    options: ACEROptions
    memory: SequenceReplay

    def __init__(self, options: ACEROptions, setup: Setup) -> None:
        super().__init__(options, setup)
        self.actor = setup.nets.actor("policy", "q") if self.setup.net.shared else setup.nets.actor("policy")
        self.critic = None if self.setup.net.shared else setup.nets.critic("q")
        self.average = self.actor.target()

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {"memory": {"name": "SequenceReplay"}, "net": NET_DEFAULTS}

    @repeatable
    def learn_if_due(self) -> bool:
        if not self.memory.ready():
            return False
        self.begin_round()
        rollout = self.memory.latest()
        behaviour = self._policy_and_q(rollout.steps.obs)[0].log_probs.contiguous()
        if "outputs" in rollout.columns:
            behaviour = where_noted(Categorical(rollout.columns["outputs"]).log_probs, behaviour)
        self.memory.record_behaviour(behaviour)
        self.optimize(self.update, rollout, behaviour)
        for _ in range(self.options.replay_ratio if self.frame > self.options.training_start_step else 0):
            self.optimize(self.update, *self.memory.sample_sequences(self.random))
        return True

    def update(self, rollout: Rollout, behaviour: Tensor) -> Metrics:
        steps = rollout.steps
        policy, q = self._policy_and_q(steps.obs)
        q_taken, ratio = pick(q, steps.action), (policy.log_probs.detach() - behaviour).exp()
        with torch.no_grad():
            target = self.q_target(rollout, q_taken, ratio_taken := pick(ratio, steps.action))
        policy_loss, q_loss = self.policy_loss(policy, q.detach(), target, ratio, steps), self.q_loss(q_taken, target)
        self.descend(policy_loss + self.options.val_loss_coef * q_loss, *filter(None, (self.actor, self.critic)))
        self.average.follow(self.actor, 1 - self.options.average_decay)
        self.log(entropy=policy.entropy(), importance_weight=ratio_taken)
        return {"policy_loss": policy_loss, "q_loss": q_loss}

    def q_target(self, rollout: Rollout, q: Tensor, ratio: Tensor) -> Tensor:
        """`q` and `ratio` are those of the actions taken."""
        series = map(rollout.by_time, (rollout.steps.reward, q, self.values(rollout.steps.next_obs), ratio))
        return retrace(*series, *rollout.endings, self.options.gamma).flatten(1)  # type: ignore[call-arg, arg-type]

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return self.setup.net.loss_spec(q, target)

    def policy_loss(
        self, policy: Categorical, q: Tensor, target: Tensor, ratio: Tensor, steps: Transition[Tensor]
    ) -> Tensor:
        """A surrogate whose gradient is the trust region's step. `q` and `ratio` are those of every action."""
        options, probs = self.options, policy.log_probs.exp()
        with torch.no_grad():
            value, floored = (probs * q).sum(-1), probs.clamp(min=1e-6)
            # Equation 9, as weights on each action's log-probability: the correction, then the action taken.
            weights = (1 - options.truncation / ratio).relu() * probs * (q - value.unsqueeze(-1))
            taken = pick(ratio, steps.action).clamp(max=options.truncation) * (target - value)
            weights = weights.scatter_add(-1, steps.action.unsqueeze(-1), taken.unsqueeze(-1))
            ascent = weights / floored - self.scheduled["entropy_coef"] * (floored.log() + 1)
            if options.trust_region:
                average = self.average(steps.obs)
                average_probs = Categorical(average if self.critic else average[0]).log_probs.exp()
                ascent = trust_region_step(ascent, -average_probs / floored, options.trust_region)
        return -(probs * ascent).sum(-1)

    def _policy_and_q(self, obs: Tensor) -> tuple[Categorical, Tensor]:
        logits, q = (self.actor(obs), self.critic(obs)) if self.critic else self.actor(obs)
        return Categorical(logits), q

    def values(self, obs: Tensor) -> Tensor:
        policy, q = self._policy_and_q(obs)
        return (policy.log_probs.exp() * q).sum(-1)

    def idle_settings(self) -> dict[str, str]:
        replay = ("agent.algorithm.training_start_step", "agent.memory.batch_size", "agent.memory.max_size")
        idle = idle_if(not self.options.replay_ratio, "replay_ratio is 0", *replay)
        return idle | idle_if(not self.options.val_loss_coef, "val_loss_coef is 0", "agent.net.loss_spec")

    @property
    def horizon(self) -> int:
        return self.options.training_frequency

    @property
    def updates_per_frame(self) -> float:
        return (1 + self.options.replay_ratio) / (self.horizon * self.setup.envs)
