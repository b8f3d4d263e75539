"""TD3+BC, a minimalist approach to offline learning (Fujimoto and Gu 2021)."""

from typing import ClassVar

from torch import Tensor

from lab.algorithm.td3 import TD3, TD3Options
from lab.core.options import Fraction, NonNegative, Options, PerRow
from lab.core.registry import register
from lab.memory.base import Sample


class TD3BCOptions(TD3Options):
    demo_share: Fraction = 1.0
    """The share of each batch that comes from `agent.demos`. At 1, no env is stepped."""
    alpha: PerRow[NonNegative] = 2.5
    """The weight of Q against staying near the data's actions."""


@register
class TD3BC(TD3):
    """TD3 on `agent.demos` alone, with an actor that is held near their actions."""

    Options: ClassVar[type[Options]] = TD3BCOptions
    options: TD3BCOptions

    def policy_loss(self, batch: Sample) -> Tensor:
        """Equation 5: -λ Q(s, π(s)) + (π(s) - a)², where λ = α / mean |Q|."""
        action = self.greedy(self.actor(batch.obs))
        q = self.critics.frozen(batch.obs, action)[:, 0]
        weight = self.options.alpha / q.detach().abs().mean(1, keepdim=True).clamp(min=1e-8)
        self.log(bc_loss=(distance := (action - batch.action).square().mean(-1)))
        return distance - weight * q
