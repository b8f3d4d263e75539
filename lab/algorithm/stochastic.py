"""The pieces of any algorithm whose actor gives a distribution."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from lab.algorithm.base import Algorithm
from lab.core.errors import SpecError
from lab.core.options import Options, PositiveCount, idle_if
from lab.net.heads import Head, HeadName, StateDependentHead
from lab.net.network import Network
from lab.ops.distributions import Categorical, Distribution
from lab.ops.streams import Streams


class StateDependentOptions(Options):
    use_sde: bool = False
    """For Box actions: explore with noise that is a function of the state for several steps (gSDE)."""
    sde_sample_freq: PositiveCount = 16
    """Steps between new draws of that function. Each episode also starts with one."""

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(not self.use_sde, "use_sde is off", "sde_sample_freq")


class _Drawn(NamedTuple):
    """Stands in for the streams, with a distribution's noise already chosen."""

    noise: Tensor

    def normal(self, *shape: int) -> Tensor:
        return self.noise


class Stochastic(Algorithm):
    sde_learns_features = False
    """Whether the spread of state-dependent noise passes gradients to the body."""

    @property
    def uses_sde(self) -> bool:
        return isinstance(self.options, StateDependentOptions) and self.options.use_sde

    def policy_head(self) -> Head | HeadName:
        """The head whose outputs `distribution` reads."""
        return "policy"

    def build_actor(self, *other_heads: HeadName) -> Network:
        head = self.policy_head()
        if not self.uses_sde:
            return self.setup.nets.actor(head, *other_heads)
        if head != "policy" or not self.actions.continuous or self.setup.net.out_layer_activation:
            raise SpecError(
                "agent.algorithm.use_sde: needs Box actions, the usual policy head, and no out_layer_activation. "
                "Turn it off."
            )
        size, log_std = self.actions.size, self.setup.net.log_std_init
        head = StateDependentHead(size, -3.0 if log_std is None else log_std, self.sde_learns_features)
        actor = self.setup.nets.actor(head, *other_heads)
        self.keep_episode_state(1 + actor.parameter("output.log_std")[0].numel())
        return actor

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.actions.distribution(self.without_features(outputs))

    def without_features(self, outputs: Tensor) -> Tensor:
        return outputs[..., : 2 * self.actions.size] if self.uses_sde else outputs

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return self.distribution(outputs).sample(self._held_noise(outputs, random) if self.uses_sde else random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return self.distribution(outputs).mode()

    def probabilities(self, outputs: Tensor) -> Tensor | None:
        policy = self.distribution(outputs)
        return policy.log_probs.exp() if isinstance(policy, Categorical) else self.actions.softmax(outputs)

    def _held_noise(self, outputs: Tensor, random: Streams) -> Streams:
        """gSDE's noise at unit variance. `episode_state` holds the steps that are left, then the matrix of draws."""
        left, draws = self.episode_state[..., :1], self.episode_state[..., 1:]
        draws.copy_(torch.where(left == 0, random.normal(*draws.shape[1:]), draws))
        left.copy_((left - 1) % self.options.sde_sample_freq)
        std = self.actor.parameter("output.log_std").exp().unsqueeze(1)
        weights = outputs[..., 2 * self.actions.size :].unsqueeze(-1) * std
        noise = (weights * draws.unflatten(-1, std.shape[2:])).sum(-2)
        return cast(Streams, _Drawn(noise * (weights.square().sum(-2) + 1e-12).rsqrt()))
