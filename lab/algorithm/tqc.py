"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from typing import ClassVar, Self

from pydantic import model_validator
from torch import Tensor

from lab.algorithm.sac import SACOptions, SoftActorCritic
from lab.core.options import Count, Options, PositiveCount, idle_if
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.heads import Head
from lab.ops.losses import quantile_huber_loss


class TQCOptions(SACOptions):
    quantiles: PositiveCount = 25
    """M, the number of quantiles that each critic gives."""
    dropped_quantiles: Count = 2
    """d, how many of the highest are left out of the target, for each critic."""

    @model_validator(mode="after")
    def _some_are_kept(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(f"dropped_quantiles should be fewer than quantiles ({self.quantiles})")
        return self

    def idle_keys(self) -> dict[str, str]:
        replaced = ("critic_subset", "policy_q", "symlog")
        return super().idle_keys() | idle_if(True, "TQC has a target and losses of its own", *replaced)


@register
class TQC(SoftActorCritic):
    """SAC whose critics learn quantiles of the return, and curb overestimation by dropping the highest."""

    Options: ClassVar[type[Options]] = TQCOptions
    options: TQCOptions

    def critic_head(self) -> Head:
        return Head(self.options.quantiles, takes_action=True)

    def q_target(self, batch: Sample, next_q: Tensor, next_log_prob: Tensor) -> Tensor:
        """Equation 11: the lowest of all critics' atoms, each with the entropy bonus."""
        count = (self.options.quantiles - self.options.dropped_quantiles) * self.options.num_critics
        kept = next_q.movedim(1, 2).flatten(2).topk(count, largest=False, sorted=False).values
        soft = kept - (self.alpha * next_log_prob).unsqueeze(-1)
        return batch.reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * soft

    def q_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return quantile_huber_loss(q, target).mean(-1)

    def policy_loss(self, q: Tensor, log_prob: Tensor) -> Tensor:
        """On the mean of all atoms, with none dropped."""
        return self.alpha * log_prob - q.mean((1, 3))

    def idle_settings(self) -> dict[str, str]:
        return super().idle_settings() | idle_if(True, "the quantile loss takes its place", "agent.net.loss_spec")
