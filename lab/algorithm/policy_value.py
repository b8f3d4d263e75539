"""A policy and a state-value function: what A2C and PPO have in common."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.base import AlgorithmOptions, RowDiscount
from lab.algorithm.minibatches import taken
from lab.algorithm.on_policy import OnPolicy
from lab.algorithm.setup import Setup
from lab.algorithm.stochastic import StateDependentOptions, Stochastic
from lab.core.options import Fraction, NonNegative, PerRow
from lab.memory.rollout import OnPolicyBatchReplay, Rollout
from lab.net.options import SharedBodyOptions
from lab.ops.distributions import Distribution
from lab.ops.returns import gae
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams, to_device

NET_DEFAULTS: dict[str, Any] = {
    "hid_layers_activation": "tanh",
    "init_fn": "orthogonal_",
    "actor_init_std": 0.01,
    "critic_init_std": 1.0,
    "log_std_init": 0.0,
    "clip_grad_val": 0.5,
}
VALUE_LOSS_PATHS = ("agent.net.loss_spec", "agent.algorithm.normalize_v_targets")
"""What only `PolicyValue.value_loss` reads."""


class PolicyValueOptions(RowDiscount, StateDependentOptions, AlgorithmOptions):
    lam: PerRow[Fraction | None] = 0.95
    """GAE's λ."""
    entropy_coef_spec: PerRow[Schedule] = Schedule(start_val=0.0)
    """The weight of the entropy bonus."""
    val_loss_coef: PerRow[NonNegative] = 1.0
    """The weight of the value loss."""
    normalize_v_targets: bool = False
    """Inside the value loss, divide by the running standard deviation of the targets (at least 1) and clamp to ±10."""


class Experience(NamedTuple):
    """Sequences of steps `[S, N, ...]`, one after another, as the policy that collected them saw them."""

    obs: Tensor
    action: Tensor
    log_prob: Tensor
    """Of the action, under that policy."""
    value: Tensor
    advantage: Tensor
    """In a loss, already normalised as the options ask."""
    target: Tensor
    """For the value."""
    first: Tensor
    state: Tensor
    """The recurrent state before each step; of size 0 for other nets."""

    def without(self, idle: np.ndarray, random: Streams) -> "Experience":
        """Other steps of the same session, drawn at random, take the places of those that are `idle`."""
        steps = np.arange(idle.size).reshape(idle.shape)
        for own, gaps, generator in zip(steps, idle, random.generators, strict=True):
            if gaps.any() and not gaps.all():
                own[gaps] = generator.choice(own[~gaps], gaps.sum())
        return self.take(to_device(steps, self.value.device), 1)

    def take(self, steps: Tensor, length: int) -> "Experience":
        """`steps` `[S, B]` count through all sessions. `state` keeps only where each run of `length` starts."""
        return Experience(*map(taken, self, [steps] * (len(self) - 1) + [steps[:, ::length]]))


class PolicyValue(Stochastic, OnPolicy):
    """One net with two heads, or two nets. Either may carry recurrent state."""

    NetOptions = SharedBodyOptions
    carries_state: ClassVar[bool] = True
    action_kinds = (*OnPolicy.action_kinds, "Dict or Tuple")
    trains_rows_apart = traceable = True
    stored = by_row = "recurrent_state target_sums value_scale"
    options: PolicyValueOptions  # type: ignore[assignment]
    net_options: SharedBodyOptions

    def __init__(self, options: PolicyValueOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        shared = self.net_options.shared
        self.actor = self.build_actor("value") if shared else self.build_actor()
        self.critic = None if shared else setup.nets.critic("value")
        self.nets = [net for net in (self.actor, self.critic) if net]
        self.recurrent = any(net.state_size for net in self.nets)
        size, rows = sum(net.state_size for net in self.nets), setup.sessions
        self.recurrent_state = torch.zeros(rows, setup.envs, size, device=setup.device)
        # The count, sum and sum of squares of all value targets so far.
        self.target_sums = torch.zeros(rows, 3, dtype=torch.float64, device=setup.device)
        self.value_scale = torch.ones(rows, 1, device=setup.device) if options.normalize_v_targets else None

    def advantages(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> Tensor:
        """For each step. The value's target is this plus `value`."""
        series = (rollout.by_time(values) for values in (rollout.steps.reward, value, next_value))
        lam = 1.0 if self.options.lam is None else self.options.lam
        return gae(*series, *rollout.endings, self.options.gamma, lam).flatten(1)  # type: ignore[call-arg, arg-type]

    def value_loss(self, value: Tensor, batch: Experience) -> Tensor:
        target = batch.target
        if self.value_scale is not None:
            value, target = ((values / self.value_scale).clamp(-10, 10) for values in (value, target))
        return self.net_options.loss_spec(value, target)

    def values(self, obs: Tensor) -> Tensor | None:
        return None if self.recurrent else self.policy_and_value(obs)[1]

    def policy_and_value(self, obs: Tensor, state: Any = None, first: Any = None) -> tuple[Distribution, Tensor, Any]:
        """And for recurrent nets, the state after each step."""
        if not self.recurrent:
            outputs, value = (self.actor(obs), self.critic(obs)) if self.critic else self.actor(obs)
            return self.distribution(outputs), value, None
        starts = state.split([net.state_size for net in self.nets], -1)
        heads, states = zip(
            *(net.unroll(obs, start, first) for net, start in zip(self.nets, starts, strict=True)), strict=True
        )
        outputs, value = heads if self.critic else heads[0]
        return self.distribution(outputs), value, torch.cat(states, -1)

    def assess(self, rollout: Rollout) -> Experience:
        """Log-probabilities and values are worked out here in one pass, with the nets as they are now."""
        steps = rollout.steps
        idle, rollout = rollout.idle, rollout._replace(idle=None)
        seen = self.compiled(self._look_back, rollout)
        next_value = self._next_values(rollout, seen["value"], seen["after"])
        advantage, target = self.compiled(self._judge_steps, rollout, seen["value"], next_value).values()
        log_prob = self.acting_log_prob(rollout, seen["log_prob"])
        experience = Experience(
            steps.obs, steps.action, log_prob, seen["value"], advantage, target, steps.first, seen["before"]
        )
        return experience if idle is None else experience.without(idle, self.random)

    def acting_log_prob(self, rollout: Rollout, recomputed: Tensor) -> Tensor:
        return recomputed

    @property
    def skips_idle(self) -> bool:
        return super().skips_idle or (isinstance(self.memory, OnPolicyBatchReplay) and not self.recurrent)

    def _look_back(self, rollout: Rollout) -> dict[str, Tensor]:
        steps = rollout.steps
        start = torch.zeros_like(self.recurrent_state[:, :1]) if rollout.whole_episodes else self.recurrent_state
        policy, value, after = self.policy_and_value(steps.obs, start, steps.first)
        if self.recurrent:
            before = torch.cat([start.unsqueeze(2), rollout.by_time(after)[:, :, :-1]], 2).flatten(1, 2)
            self.recurrent_state.copy_(rollout.by_time(after)[:, :, -1])
        else:
            before = after = value.new_zeros(*value.shape, 0)
        return {"log_prob": policy.log_prob(steps.action), "value": value, "before": before, "after": after}

    def _judge_steps(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> dict[str, Tensor]:
        advantage = self.advantages(rollout, value, next_value)
        target = advantage + value
        if self.value_scale is not None:
            self._track_scale(target.double(), self.value_scale)
        return {"advantage": advantage, "target": target}

    def _next_values(self, rollout: Rollout, value: Tensor, after: Tensor) -> Tensor:
        """V(next_obs). That is the following step's value, except after a truncation and at the end of a sequence."""
        cut = rollout.steps.truncated.numpy(force=True).copy()
        cut.reshape(len(cut), rollout.sequences, -1)[:, :, -1] = True
        # A session with fewer cuts than another also recomputes some other steps, and throws those away.
        order, next_value = np.argsort(~cut, 1, stable=True), value.roll(-1, 1)
        # Batches of a fixed width, because a width set by the other sessions' cuts would change the rounding.
        width = 2 * rollout.sequences + cut.shape[1] // 32
        for start in range(0, cut.sum(1).max(), width):
            index = order[:, start : start + width].copy()
            places = (to_device(part, value.device) for part in (index, np.take_along_axis(cut, index, 1)))
            next_value = self.compiled(self._mend_cuts, next_value, rollout.steps.next_obs, after, *places)[
                "next_value"
            ]
        return next_value

    def _mend_cuts(
        self, values: Tensor, next_obs: Tensor, after: Tensor, index: Tensor, cut: Tensor
    ) -> dict[str, Tensor]:
        obs, state = (steps.gather(1, index.unsqueeze(2).expand(-1, -1, steps.shape[2])) for steps in (next_obs, after))
        _, fresh, _ = self.policy_and_value(obs, state, torch.zeros_like(cut))
        return {"next_value": values.scatter(1, index, torch.where(cut, fresh, values.gather(1, index)))}

    def _track_scale(self, target: Tensor, scale: Tensor) -> None:
        self.target_sums += torch.stack([torch.ones_like(target), target, target.square()], 1).sum(-1)
        count, total, squares = self.target_sums.split(1, 1)
        scale.copy_((squares / count - (total / count).square()).clamp(min=1).sqrt())
