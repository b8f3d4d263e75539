"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from typing import ClassVar

from torch import Tensor

from lab.algorithm.ddpg import DDPG, DDPGOptions
from lab.core.options import NonNegative, Options, PerRow, PositiveCount, idle_if
from lab.core.registry import register


class TD3Options(DDPGOptions):
    policy_delay: PositiveCount = 2
    """Critic updates for each update of the actor and the targets."""
    target_noise: PerRow[NonNegative] = 0.2
    """The σ of the noise that smooths the target action."""
    target_noise_clip: PerRow[NonNegative] = 0.5
    """The bound on that noise."""

    def idle_keys(self) -> dict[str, str]:
        if not self.target_noise:
            return super().idle_keys() | {"target_noise_clip": "target_noise is 0"}
        return super().idle_keys() | idle_if(not self.target_noise_clip, "target_noise_clip is 0", "target_noise")


@register
class TD3(DDPG):
    """DDPG with the smaller of two critics, a delayed actor, and noise on the target action."""

    Options: ClassVar[type[Options]] = TD3Options
    options: TD3Options
    critic_count = 2

    def next_action(self, next_obs: Tensor) -> Tensor:
        action, bound = super().next_action(next_obs), self.options.target_noise_clip
        noise = (self.options.target_noise * self.random.normal(*action.shape[1:])).clamp(-bound, bound)
        return (action + noise).clamp(-1, 1)
