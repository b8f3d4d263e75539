"""A policy and a state-value function as one model, and what that makes of a rollout. A2C and PPO each have one."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.base import AlgorithmOptions
from lab.algorithm.on_policy import taken
from lab.algorithm.stochastic import StateDependentOptions
from lab.compile.recording import mapped
from lab.core.options import Fraction, NonNegative, PerRow
from lab.core.state import Stateful
from lab.memory.rollout import Rollout
from lab.ops.distributions import Distribution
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
"""What only `PolicyValue.value_error` reads."""


class PolicyValueOptions(StateDependentOptions, AlgorithmOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""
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
    columns: dict[str, Tensor] = {}
    """What else was kept with each step, by name."""

    def without(self, absent: np.ndarray, random: Streams) -> "Experience":
        """Other steps of the same session, drawn at random, take the places of those that an agent was away for."""
        steps = np.arange(absent.size).reshape(absent.shape)
        for own, gaps, generator in zip(steps, absent, random.generators, strict=True):
            if gaps.any() and not gaps.all():
                own[gaps] = generator.choice(own[~gaps], gaps.sum())
        return self.take(to_device(steps, self.value.device), 1)

    def take(self, steps: Tensor, length: int) -> "Experience":
        """`steps` `[S, B]` count through all sessions. `state` keeps only where each run of `length` starts."""
        stepwise = mapped(self._replace(state=None), Tensor, lambda values: taken(values, steps))  # type: ignore[arg-type]
        return stepwise._replace(state=taken(self.state, steps[:, ::length]))


def where_noted(noted: Tensor, recomputed: Tensor) -> Tensor:
    """Only Hogwild and `meta.overlap` note what the acting net gave. Otherwise its weights stand still in a rollout."""
    return noted.where(~noted.isnan(), recomputed)


class PolicyValue(Stateful):
    """One net with two heads, or two nets. Either may carry recurrent state."""

    unsaved = ("algorithm", "nets", "recurrent")

    def __init__(self, algorithm: Any) -> None:
        self.algorithm, setup = algorithm, algorithm.setup
        self.actor = algorithm.build_actor("value") if setup.net.shared else algorithm.build_actor()
        self.critic = None if setup.net.shared else setup.nets.critic("value")
        self.nets = [net for net in (self.actor, self.critic) if net]
        self.recurrent = any(net.state_size for net in self.nets)
        size, rows = sum(net.state_size for net in self.nets), setup.sessions
        self.recurrent_state = torch.zeros(rows, setup.envs, size, device=setup.device)
        # The count, sum and sum of squares of all value targets so far.
        self.target_sums = torch.zeros(rows, 3, dtype=torch.float64, device=setup.device)
        self.value_scale = torch.ones(rows, 1, device=setup.device) if algorithm.options.normalize_v_targets else None

    def __call__(self, obs: Tensor, state: Any = None, first: Any = None) -> tuple[Distribution, Tensor, Any]:
        """The policy, the value and, for recurrent nets, the state after each step."""
        if not self.recurrent:
            outputs, value = (self.actor(obs), self.critic(obs)) if self.critic else self.actor(obs)
            return self.algorithm.distribution(outputs), value, None
        starts = state.split([net.state_size for net in self.nets], -1)
        unrolled = [net.unroll(obs, start, first) for net, start in zip(self.nets, starts, strict=True)]
        heads, states = zip(*unrolled, strict=True)
        outputs, value = heads if self.critic else heads[0]
        return self.algorithm.distribution(outputs), value, torch.cat(states, -1)

    def value_error(self, value: Tensor, target: Tensor) -> Tensor:
        if self.value_scale is not None:
            value, target = ((values / self.value_scale).clamp(-10, 10) for values in (value, target))
        return self.algorithm.setup.net.loss_spec(value, target)

    @property
    def skips_absent(self) -> bool:
        memory = self.algorithm.memory
        return memory.skips_absent or (memory.kind == "rollout" and not self.recurrent)

    def assess(self, rollout: Rollout) -> Experience:
        """Log-probabilities and values are worked out here in one pass, and then the algorithm's `advantages`."""
        steps, compiled = rollout.steps, self.algorithm.setup.updater.compiled
        absent, rollout = rollout.absent, rollout._replace(absent=None)
        log_prob, value, before, after = compiled(self._look_back, rollout).values()
        next_value = self._next_values(rollout, value, after)
        advantage, target = compiled(self._judge_steps, rollout, value, next_value).values()
        seen = steps.obs, steps.action, log_prob, value, advantage, target, steps.first, before
        experience = Experience(*seen, rollout.columns)
        return experience if absent is None else experience.without(absent, self.algorithm.random)

    def _at_rest(self, obs: Tensor, state: Tensor, first: Tensor) -> tuple[Distribution, Tensor, Any]:
        """A net that draws even outside training has to do so from the streams, or this could not be compiled."""
        with self.algorithm.setup.updater.noise.on(self.algorithm.random, loud=False):
            return self(obs, state, first)

    def _look_back(self, rollout: Rollout) -> dict[str, Tensor]:
        steps = rollout.steps
        start = torch.zeros_like(self.recurrent_state[:, :1]) if rollout.whole_episodes else self.recurrent_state
        policy, value, after = self._at_rest(steps.obs, start, steps.first)
        if self.recurrent:
            before = torch.cat([start.unsqueeze(2), rollout.by_time(after)[:, :, :-1]], 2).flatten(1, 2)
            self.recurrent_state.copy_(rollout.by_time(after)[:, :, -1])
        else:
            before = after = value.new_zeros(*value.shape, 0)
        log_prob = policy.log_prob(steps.action)
        if "outputs" in rollout.columns:
            log_prob = where_noted(
                self.algorithm.distribution(rollout.columns["outputs"]).log_prob(steps.action), log_prob
            )
        return {"log_prob": log_prob, "value": value, "before": before, "after": after}

    def _judge_steps(self, rollout: Rollout, value: Tensor, next_value: Tensor) -> dict[str, Tensor]:
        advantage = self.algorithm.advantages(rollout, value, next_value)
        target = advantage + value
        error, spread = ((x - x.mean(1, keepdim=True)).square().mean(1) for x in (advantage, target))
        self.algorithm.log(explained_variance=(1 - error / spread.clamp(min=1e-30)).clamp(min=-1))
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
            given = next_value, rollout.steps.next_obs, after, *places
            next_value = self.algorithm.setup.updater.compiled(self._mend_cuts, *given)["next_value"]
        return next_value

    def _mend_cuts(
        self, values: Tensor, next_obs: Tensor, after: Tensor, index: Tensor, cut: Tensor
    ) -> dict[str, Tensor]:
        obs, state = (steps.gather(1, index.unsqueeze(2).expand(-1, -1, steps.shape[2])) for steps in (next_obs, after))
        _, fresh, _ = self._at_rest(obs, state, torch.zeros_like(cut))
        return {"next_value": values.scatter(1, index, torch.where(cut, fresh, values.gather(1, index)))}

    def _track_scale(self, target: Tensor, scale: Tensor) -> None:
        self.target_sums += torch.stack([torch.ones_like(target), target, target.square()], 1).sum(-1)
        count, total, squares = self.target_sums.split(1, 1)
        scale.copy_((squares / count - (total / count).square()).clamp(min=1).sqrt())
