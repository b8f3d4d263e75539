"""Wrappers that change what any replay gives, so that they hold for an algorithm with an `observe` of its own too."""

from typing import Any

import torch

from lab.core.state import State
from lab.memory.base import Memory, Sample
from lab.memory.demos import Demonstrations
from lab.memory.rewards import RewardShaper
from lab.ops.streams import Streams


class MemoryWrapper:
    """It stands in for the memory, in a checkpoint and for `isinstance` too, in all that it does not define."""

    memory: Memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self.memory, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.memory, name, value) if not hasattr(type(self), name) else object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.memory.__class__

    def state_dict(self) -> State:
        return self.memory.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.memory.load_state_dict(state)


class WithScaledRewards(MemoryWrapper):
    """The replay keeps raw rewards, and each sample is scaled as `env.normalize_reward` stands by then."""

    def __init__(self, memory: Memory, rewards: RewardShaper) -> None:
        vars(self).update(memory=memory, _rewards=rewards)

    def sample(self, *arguments: Any, **keywords: Any) -> Sample:
        batch = self.memory.sample(*arguments, **keywords)
        return batch._replace(reward=self._rewards.scale(batch.reward)) if self._rewards.deferred else batch


class WithDemos(MemoryWrapper):
    """Each sample is followed by steps of the demonstrations. Their weight is 1, and their columns are NaN or 0."""

    def __init__(self, memory: Memory, demos: Demonstrations) -> None:
        vars(self).update(memory=memory, demos=demos)

    def sample(self, random: Streams) -> Sample:
        own, demos = self.memory.sample(random), self.demos.sample(random)

        def padded(values: torch.Tensor, filler: float) -> torch.Tensor:
            shape = *demos.reward.shape, *values.shape[2:]
            return torch.cat([values, values.new_full(shape, filler if values.is_floating_point() else 0)], 1)

        fields = (torch.cat(pair, 1) for pair in zip(own[:5], demos[:5], strict=True))
        weight = None if own.weight is None else padded(own.weight, 1.0)
        return Sample._make((*fields, weight, {name: padded(x, torch.nan) for name, x in own.columns.items()}))

    def update_priorities(self, errors: torch.Tensor) -> None:
        self.memory.update_priorities(errors[:, : -self.demos.options.batch_size])

    def compile(self, device: torch.device) -> None:
        self.memory.compile(device)
        self.demos.compile(device)

    def cautions(self) -> list[str]:
        return self.memory.cautions() + self.demos.cautions()
