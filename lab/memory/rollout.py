"""On-policy memories: what the current policy has just done."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from lab.memory.base import Memory, MemoryKind, MemorySetup, Transition
from lab.memory.ring import Ring
from lab.options import Fraction, Options, PositiveCount
from lab.registry import register


class Rollout(NamedTuple):
    """A round's experience: `steps` `[S, sequences * T, ...]` holds sequences of equal length, one after another."""

    steps: Transition[Tensor]
    sequences: int
    session: int | None = None
    """If set, the round is this session's alone, and the other rows mean nothing."""

    def by_time(self, values: Tensor) -> Tensor:
        """`[S, sequences * T]` to `[S, sequences, T]`."""
        return values.unflatten(1, (self.sequences, -1))

    @property
    def endings(self) -> tuple[Tensor, Tensor]:
        """`terminated` and `ended`, by time, as the return estimators take them."""
        return self.by_time(self.steps.terminated), self.by_time(self.steps.terminated | self.steps.truncated)


@register
class OnPolicyBatchReplay(Memory):
    """A fixed number of vector steps, running across episode ends."""

    kind: ClassVar[MemoryKind] = "rollout"

    def __init__(self, options: Options, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.ring = Ring(setup.horizon, setup)

    def add(self, transition: Transition[np.ndarray]) -> None:
        self.ring.add(transition)

    def ready(self) -> bool:
        return self.ring.time % self.setup.horizon == 0

    def rollouts(self) -> Iterator[Rollout]:
        yield Rollout(self.ring.transitions(self.ring.latest_rows(self.setup.horizon)), self.setup.envs)

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes * (1 + 2 * self.setup.history)  # with the stacked copies that a round reads


class EpisodeOptions(Options):
    max_size: PositiveCount = 100_000
    """The most transitions held for a session. A round that needs more loses its earliest steps."""


@register
class OnPolicyReplay(Memory):
    """Whole episodes. Each session has its round when its own episodes are complete."""

    Options: ClassVar[type[Options]] = EpisodeOptions
    kind: ClassVar[MemoryKind] = "episodes"

    def __init__(self, options: EpisodeOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.ring = Ring(-(-options.max_size // setup.envs), setup)
        self.starts = np.zeros((setup.sessions, setup.envs), np.int64)
        self.episodes: list[list[tuple[int, int, int]]] = [[] for _ in range(setup.sessions)]  # env, start, stop

    def add(self, transition: Transition[np.ndarray]) -> None:
        self.starts[transition.first] = self.ring.time
        self.ring.add(transition)
        for session, env in np.argwhere(transition.terminated | transition.truncated).tolist():
            self.episodes[session].append((env, int(self.starts[session, env]), self.ring.time))
            self.starts[session, env] = self.ring.time

    def ready(self) -> bool:
        return max(map(len, self.episodes)) >= self.setup.horizon

    def rollouts(self) -> Iterator[Rollout]:
        for session, episodes in enumerate(self.episodes):
            if len(episodes) >= self.setup.horizon:
                self.episodes[session] = []
                spans = [(env, np.arange(max(start, self.ring.oldest), stop)) for env, start, stop in episodes]
                chosen = self._choose([self.ring.locate(times, env) for env, times in spans], session)
                yield Rollout(self.ring.transitions(np.concatenate(chosen, 1)), 1, session)

    def _choose(self, episodes: list[np.ndarray], session: int) -> list[np.ndarray]:
        return episodes

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes


class CrossEntropyOptions(EpisodeOptions):
    cross_entropy: Fraction = 1.0
    """Below 1, keep only the episodes whose return reaches this quantile of their round."""


@register
class OnPolicyCrossEntropy(OnPolicyReplay):
    """The best of each round's episodes."""

    Options = CrossEntropyOptions

    def _choose(self, episodes: list[np.ndarray], session: int) -> list[np.ndarray]:
        if self.options.cross_entropy == 1:
            return episodes
        returns = [self.ring.read("reward", rows[session]).sum(dtype=np.float64) for rows in episodes]
        bar = min(np.quantile(returns, self.options.cross_entropy), max(returns))
        return [rows for rows, total in zip(episodes, returns, strict=True) if not total < bar]
