"""The pieces of any algorithm whose actor gives a distribution."""

from torch import Tensor

from lab.algorithm.base import Algorithm
from lab.net.heads import Head, HeadName
from lab.ops.distributions import Distribution
from lab.ops.streams import Streams


class Stochastic(Algorithm):
    def policy_head(self) -> Head | HeadName:
        """The head whose outputs `distribution` reads."""
        return "policy"

    def distribution(self, outputs: Tensor) -> Distribution:
        return self.actions.distribution(outputs)

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        return self.distribution(outputs).sample(random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return self.distribution(outputs).mode()
