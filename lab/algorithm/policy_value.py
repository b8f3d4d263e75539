"""A policy and a state-value function: what A2C and PPO have in common."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.base import AlgorithmOptions, RowDiscount, Setup
from lab.algorithm.on_policy import OnPolicy
from lab.algorithm.stochastic import Stochastic
from lab.memory.rollout import Rollout
from lab.net.options import SharedBodyOptions
from lab.ops.distributions import Distribution
from lab.ops.returns import gae
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams, to_device
from lab.options import Fraction, NonNegative, PerRow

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


class PolicyValueOptions(RowDiscount, AlgorithmOptions):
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

    def minibatches(self, size: int, length: int, random: Streams) -> Iterator["Experience"]:
        """One shuffled pass. Runs of `length` steps stay whole, and `state` keeps only where each run starts."""
        sessions, count = self.value.shape
        starts = random.permutation(count // length) * length + np.arange(sessions)[:, None] * count
        step = max(1, size // length)
        groups = [starts[:, index : index + step] for index in range(0, starts.shape[1], step)]
        # Gathered once for the whole pass, in an order that leaves each minibatch contiguous.
        runs = np.concatenate([group.ravel() for group in groups])
        rows = (runs[:, None] + np.arange(length)).ravel()

        def parts(values: Tensor, index: np.ndarray, each: int) -> list[Tensor]:
            shuffled = values.flatten(0, 1).index_select(0, to_device(index, values.device))
            pieces = shuffled.split([group.size * each for group in groups])
            return [piece.view(sessions, len(piece) // sessions, *values.shape[2:]) for piece in pieces]

        return map(Experience, *(parts(values, rows, length) for values in self[:-1]), parts(self.state, runs, 1))


class PolicyValue(Stochastic, OnPolicy):
    """One net with two heads, or two nets. Either may carry recurrent state."""

    NetOptions = SharedBodyOptions
    carries_state: ClassVar[bool] = True
    trains_rows_apart = True
    stored = by_row = "recurrent_state target_sums value_scale"
    options: PolicyValueOptions  # type: ignore[assignment]
    net_options: SharedBodyOptions

    def __init__(self, options: PolicyValueOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        shared, head = self.net_options.shared, self.policy_head()
        self.actor = setup.nets.actor(head, "value") if shared else setup.nets.actor(head)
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
        start = torch.zeros_like(self.recurrent_state[:, :1]) if rollout.whole_episodes else self.recurrent_state
        policy, value, after = self.policy_and_value(steps.obs, start, steps.first)
        if self.recurrent:
            before = torch.cat([start.unsqueeze(2), rollout.by_time(after)[:, :, :-1]], 2).flatten(1, 2)
            self.recurrent_state.copy_(rollout.by_time(after)[:, :, -1])
        else:
            before = after = value.new_zeros(*value.shape, 0)
        advantage = self.advantages(rollout, value, self._next_values(rollout, value, after))
        target = advantage + value
        if self.value_scale is not None:
            self._track_scale(target.double(), self.value_scale)
        return Experience(
            steps.obs, steps.action, policy.log_prob(steps.action), value, advantage, target, steps.first, before
        )

    def _next_values(self, rollout: Rollout, value: Tensor, after: Tensor) -> Tensor:
        """V(next_obs). That is the following step's value, except after a truncation and at the end of a sequence."""
        steps = rollout.steps
        cut = steps.truncated.clone()
        rollout.by_time(cut)[:, :, -1] = True
        # A session with fewer cuts than another also recomputes some other steps, and throws those away.
        count = int(cut.sum(1).max())
        order = cut.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
        sessions, fresh = torch.arange(len(order), device=order.device).unsqueeze(1), value.clone()
        # Batches of a fixed width, because a width set by the other sessions' cuts would change the rounding.
        width = 2 * rollout.sequences + cut.shape[1] // 32
        for start in range(0, count, width):
            index = order[:, start : start + width]
            first = torch.zeros_like(index, dtype=torch.bool)
            _, values, _ = self.policy_and_value(steps.next_obs[sessions, index], after[sessions, index], first)
            fresh.scatter_(1, index, values)
        return torch.where(cut, fresh, value.roll(-1, 1))

    def _track_scale(self, target: Tensor, scale: Tensor) -> None:
        self.target_sums += torch.stack([torch.ones_like(target), target, target.square()], 1).sum(-1)
        count, total, squares = self.target_sums.split(1, 1)
        scale.copy_((squares / count - (total / count).square()).clamp(min=1).sqrt())
