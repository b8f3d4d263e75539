"""What the policy was when it acted."""

import torch
from torch import Tensor

from lab.core.state import Stateful
from lab.memory.rollout import Rollout


class Behaviour(Stateful):
    """Log-probabilities `[S, E, ...]` noted at each step since the last round.

    Only Hogwild and `meta.overlap` note them. Other weights stand still in a rollout, so a later pass is cheaper.
    """

    stored = "steps"

    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    def recall(self, rollout: Rollout, recomputed: Tensor) -> Tensor:
        """The rollout's log-probabilities: those noted, and `recomputed` for any steps before the first of them."""
        noted, self.steps = self.steps, []
        if not noted:
            return recomputed
        earlier = rollout.by_time(recomputed)[:, :, : -len(noted)]
        return torch.cat([earlier, torch.stack(noted, 2)], 2).flatten(1, 2)
