"""What every algorithm is built from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from lab.algorithm.updater import Updater
from lab.core.errors import SpecError
from lab.core.options import Options
from lab.core.registry import Choice
from lab.core.row_values import Column, RowNumber, column
from lab.memory.base import Memory, MemorySetup
from lab.memory.demos import Demonstrations, Source
from lab.memory.replay import ReplayOptions
from lab.memory.rewards import RewardShaper
from lab.memory.ring import RingMemory
from lab.memory.wrappers import WithDemos, WithScaledRewards
from lab.net.factory import NetFactory
from lab.spaces.spaces import Spaces


def discount_of(options: Options) -> Column:
    """An algorithm's options may have a `gamma` of their own making, or none."""
    gamma = dict(options).get("gamma", 1.0)
    return column(gamma) if isinstance(gamma, RowNumber) else float(gamma)


@dataclass(frozen=True)
class Setup:
    """The sizes of a group of sessions, and the makers of its nets and its memory."""

    seeds: Sequence[int]
    """One for each session."""
    envs: int
    """Of each session. One with several agents counts once for each."""
    spaces: Spaces
    max_frame: int
    device: torch.device
    nets: NetFactory
    memory: Choice[Options] | None
    rewards: RewardShaper
    updater: Updater
    row_numbers: Sequence[RowNumber]
    """The values in the spec that differ between the trials of a pack."""
    make_env: Any
    demos: Source | None
    without_rows: set[tuple[type, str]] = field(default_factory=set)
    """The tensors that a round of one session has to leave whole, by their holder's class and their name."""

    stored = ""

    @property
    def sessions(self) -> int:
        return len(self.seeds)

    @property
    def frames_per_step(self) -> int:
        return self.envs // self.spaces.agents

    @property
    def net(self) -> Any:
        """The keys of `agent.net` that the algorithm's `NetOptions` declares."""
        return self.nets.net and self.nets.net.added

    def new_memory(self, algorithm: Any) -> Memory:
        """That of `agent.memory`, if the spec has one, behind any wrappers that it needs."""
        if not self.memory:
            return cast(Memory, None)
        nets, rewards, cls = self.nets, self.rewards, self.memory.cls
        bodies = filter(None, (nets.net, nets.critic_net))
        recurrent = any(getattr(body.cls, "recurrent", False) and not body.get("seq_len") for body in bodies)
        sizes = self.sessions, self.envs, self.spaces, nets.observer.history
        timing = discount_of(algorithm.options), algorithm.horizon, self.max_frame
        rewards.charges_later = cls.scales_rewards and issubclass(cls, RingMemory)
        setup = MemorySetup(
            *sizes, *timing, self.device, rewards.scale, recurrent, rewards.fixed, self.make_env, rewards.prices
        )
        options, demos = self.memory.options, None
        if self.demos and cls.kind == "replay":  # the checks refuse any other, and say which algorithms take them
            options, demos = self._shared_with_demos(algorithm, setup)
        memory = cls(options, setup)
        rewards.deferred = bool(rewards.scale) and (cls.scales_rewards or cls.kind == "replay")
        if rewards.deferred and not cls.scales_rewards:
            memory = WithScaledRewards(memory, rewards)
        return cast(Memory, WithDemos(memory, demos) if demos else memory)

    def _shared_with_demos(self, algorithm: Any, setup: MemorySetup) -> tuple[Options, Demonstrations]:
        """They take their share of its batches. Returns the memory's options for the rest."""
        assert self.memory and self.demos
        cls, options, offline = self.memory.cls, self.memory.options, algorithm.is_offline(algorithm.options)
        unused = offline and (cls.relabels or cls.update_priorities is not Memory.update_priorities)
        if not (size := self.memory.get("batch_size")) or unused:
            cause = "offline learning draws evenly from them" if unused else "it has no option batch_size to share"
            raise SpecError(
                f"agent.memory.name: {cls.__name__} does not go with agent.demos, since {cause}. Use Replay."
            )
        count = size if offline else round(size * getattr(algorithm.options, "demo_share", 0.5))
        if not (offline or 0 < count < size):
            raise SpecError(
                f"agent.algorithm.demo_share: gives {count} of a batch of {size} to agent.demos. Give each side some, "
                "set it to 1 to learn offline, or remove agent.demos."
            )
        shared = {key: value for key, value in options if key in ReplayOptions.model_fields} | {"batch_size": count}
        rewarded = getattr(algorithm, "reads_rewards", True)
        demos = Demonstrations(self.demos, ReplayOptions.model_construct(**shared), setup, rewarded)
        return options.model_copy(update={"batch_size": size - count or size}), demos
