"""Rainbow (Hessel et al. 2018). Priorities and n-step returns come from the memory."""

from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from lab.algorithm.dqn import DQN, DQNOptions
from lab.algorithm.setup import Setup
from lab.core.options import Options, Positive, PositiveCount, Real, idle_if
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.heads import Head
from lab.net.network import Network
from lab.ops.distributions import allowed, pick
from lab.ops.returns import project_onto
from lab.ops.streams import Streams

_SLIVER, _POLICY_KEYS = 1e-6, ("action_policy", "explore_var_spec.start_val", "explore_var_spec.end_val")


class RainbowOptions(DQNOptions):
    double: bool = True
    """Let the online net choose the next action, and the target net value it."""
    dueling: bool = True
    """Split each output into a value and advantages."""
    noisy: bool = True
    """Explore by learned noise on the linear layers' weights."""
    noise_only: bool = False
    """Then leave out `action_policy`, as the paper does. Noise alone changes too few actions for a short run."""
    noisy_std: Positive = 0.5
    """σ₀, where that noise starts."""
    distributional: bool = True
    """Learn the return's distribution over fixed atoms (C51), and not only its mean."""
    atoms: PositiveCount = 51
    """How many there are, evenly spaced."""
    v_min: Real | None = None
    """The lowest, as a discounted return of the learner's rewards. Null: it moves down from 0 as far as is needed."""
    v_max: Real | None = None
    """The highest, likewise. train.csv has the share of the targets that lay outside as `beyond_atoms`."""

    @model_validator(mode="after")
    def _atoms_span_a_range(self) -> Self:
        if self.atoms < 2 or (self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max):
            raise ValueError("needs 2 or more atoms, and a v_min below v_max")
        return self

    def in_reward_units(self) -> bool:
        return self.distributional and (self.v_min, self.v_max) != (None, None)

    def idle_keys(self) -> dict[str, str]:
        return (
            super().idle_keys()
            | idle_if(self.noisy and self.noise_only, "noise_only is on", *_POLICY_KEYS)
            | idle_if(not self.noisy, "noisy is off", "noisy_std", "noise_only")
            | idle_if(not self.distributional, "distributional is off", "atoms", "v_min", "v_max")
        )


@register
class Rainbow(DQN):
    """DQN with double Q-learning, priorities, a dueling head, n-step returns, C51 and noisy nets."""

    Options: ClassVar[type[Options]] = RainbowOptions
    unsaved = ("places",)
    options: RainbowOptions

    def __init__(self, options: RainbowOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        low = min(0, options.v_max or 0) * 2 - _SLIVER if options.v_min is None else options.v_min
        high = max(0, low) * 2 + _SLIVER if options.v_max is None else options.v_max
        self.low, self.high = (torch.zeros(setup.sessions, 1, 1, device=setup.device) + end for end in (low, high))
        self.places = torch.linspace(0, 1, options.atoms, device=setup.device)
        """Of the atoms, between `low` and `high`."""

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        memory = {"name": "PrioritizedReplay", "n_step": 3, "alpha": 0.5}
        return super().defaults(num_envs, max_frame) | {"memory": memory}

    def build_actor(self) -> Network:
        options = self.options
        shape = (self.actions.size, options.atoms) if options.distributional else (self.actions.size,)
        head = Head(*shape, per_action=True, dueling=options.dueling)
        return self.setup.nets.actor(head, noisy_std=options.noisy_std if options.noisy else 0.0)

    def q_values(self, outputs: Tensor) -> Tensor:
        if not self.options.distributional:
            return outputs
        q = self.low + (self.high - self.low) * (outputs.softmax(-1) * self.places).sum(-1)
        return q.where(allowed(outputs[..., 0]), outputs[..., 0])  # a forbidden action keeps its low value

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        q = self.q_values(outputs)
        return q.argmax(-1) if self.options.noisy and self.options.noise_only else super().act(q, random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return self.q_values(outputs).argmax(-1)

    def update(self, batch: Sample) -> dict[str, Tensor]:
        if not self.options.distributional:
            return super().update(batch)
        with torch.no_grad():
            target = self.q_target(batch)
        logits = pick(self.actor(batch.obs), batch.action)
        divergence = self.q_loss(logits, target)
        self.descend(loss := batch.weighted(divergence), self.actor)
        q = self.q_values(logits.detach().unsqueeze(2))[..., 0]
        return {"q_loss": loss, "q": q, "td_error": divergence.detach().abs()}

    def q_target(self, batch: Sample) -> Tensor:
        """The distribution of r + γ z under the best next action, projected onto the atoms."""
        if not self.options.distributional:
            return super().q_target(batch)
        next_logits = self.target(batch.next_obs)
        best = self.greedy(self.actor(batch.next_obs) if self.options.double else next_logits)
        chances = pick(next_logits, best).softmax(-1)
        self.widen(batch, chances)
        returns = self.returns(batch)
        self.log(beyond_atoms=(chances * ((returns < self.low) | (returns > self.high))).sum(-1))
        return project_onto(self.places, (returns - self.low) / (self.high - self.low), chances)

    def returns(self, batch: Sample) -> Tensor:
        """r + γ z for each atom."""
        support = self.low + (self.high - self.low) * self.places
        return batch.reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * support

    def widen(self, batch: Sample, chances: Tensor) -> None:
        """An open end takes in the value of going on for ever at the batch's rate, then what would still be cut off."""
        goes_on = (batch.discount > 0) & (batch.discount < 1)
        paid, decayed = ((x * goes_on).sum(1).view(-1, 1, 1) for x in (batch.reward, 1 - batch.discount))
        for end, sign, given in ((self.low, -1, self.options.v_min), (self.high, 1, self.options.v_max)):
            if given is None:
                end.add_(sign * (sign * (paid / (decayed + _SLIVER) - end)).relu())
                cut_off = chances * (sign * (self.returns(batch) - end)).relu()
                end.add_(sign * cut_off.sum(-1, keepdim=True).mean(1, keepdim=True))

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        """KL(target ‖ prediction), where `q` holds logits."""
        if not self.options.distributional:
            return super().q_loss(q, target)
        return (target * (target.clamp(min=1e-12).log() - q.log_softmax(-1))).sum(-1)

    def values(self, obs: Tensor) -> Tensor:
        return self.q_values(self.actor(obs)).amax(-1)

    def idle_settings(self) -> dict[str, str]:
        idle = idle_if(self.options.distributional, "distributional is on", "agent.net.loss_spec")
        return super().idle_settings() | idle
