"""On-policy memories: what the current policy has just done."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from lab.compile.disguise import to_host
from lab.compile.tape import repeatable
from lab.core.options import Fraction, Options, PositiveCount
from lab.core.registry import register
from lab.memory.base import MemoryKind, MemorySetup, Transition
from lab.memory.ring import Ring, RingMemory

_FIRST_SIZE = 100_000
"""The transitions that a memory of whole episodes has room for until it has to grow."""


class Rollout(NamedTuple):
    """A round's experience: `steps` `[S, sequences * T, ...]` holds sequences of equal length, one after another."""

    steps: Transition[Tensor]
    sequences: int
    """How many there are: one for each env, or one that holds all of the round's whole episodes."""
    session: int | None = None
    """If set, the round is this session's alone."""
    whole_episodes: bool = False
    absent: np.ndarray | None = None
    """The steps that their agent was away for, if there are any."""
    columns: dict[str, Tensor] = {}
    """What else was kept with each step, by name. See `Algorithm.step_columns`."""

    def by_time(self, values: Tensor) -> Tensor:
        """`[S, sequences * T]` to `[S, sequences, T]`."""
        return values.unflatten(1, (self.sequences, -1))

    @property
    def endings(self) -> tuple[Tensor, Tensor]:
        """`terminated` and `ended`, by time, as the return estimators take them."""
        return self.by_time(self.steps.terminated), self.by_time(self.steps.terminated | self.steps.truncated)


class OnPolicyMemory(RingMemory):
    def ready(self) -> bool:
        """Whether a round is due, in any session."""
        raise NotImplementedError

    def rollouts(self) -> Iterator[Rollout]:
        raise NotImplementedError

    def read(self, rows: np.ndarray, sequences: int, **kind: Any) -> Rollout:
        return Rollout(self.ring.transitions(rows), sequences, columns=self.ring.noted_at(rows), **kind)


class FixedRounds(RingMemory):
    @repeatable
    def ready(self) -> bool:
        return self.ring.time % self.setup.horizon == 0

    def steps_until_ready(self) -> int:
        return self.setup.horizon - self.ring.time % self.setup.horizon


@register
class OnPolicyBatchReplay(FixedRounds, OnPolicyMemory):
    """A fixed number of vector steps, running across episode ends."""

    kind: ClassVar[MemoryKind] = "rollout"

    def __init__(self, options: Options, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.ring = Ring(setup.horizon, setup)

    def rollouts(self) -> Iterator[Rollout]:
        rows = self.ring.latest_rows(self.setup.horizon)
        absent = to_host(self.ring.read("absent", rows)) if self.setup.spaces.has_absences else np.zeros(0)
        yield self.read(rows, self.setup.envs, absent=absent if absent.any() else None)

    @property
    def nbytes(self) -> int:
        return self.ring.nbytes * (1 + 2 * self.setup.history)  # with the stacked copies that a round reads


class EpisodeOptions(Options):
    max_size: PositiveCount | None = None
    """The most transitions held for a session; a round that needs more loses its earliest. Null: all that it needs."""


@register
class OnPolicyReplay(OnPolicyMemory):
    """Whole episodes. Each session has its round when its own episodes are complete."""

    Options: ClassVar[type[Options]] = EpisodeOptions
    kind: ClassVar[MemoryKind] = "episodes"
    skips_absent = True

    def __init__(self, options: EpisodeOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.ring, self.grows = Ring(-(-(options.max_size or _FIRST_SIZE) // setup.envs), setup), not options.max_size
        self.starts = np.zeros((setup.sessions, setup.envs), np.int64)
        self.episodes: list[list[tuple[int, int, int]]] = [[] for _ in range(setup.sessions)]  # env, start, stop

    def add(self, transition: Transition[np.ndarray]) -> None:
        self.starts[transition.first] = self.ring.time
        if self.grows and self.ring.time >= self.ring.capacity:
            waiting = (start for episodes in self.episodes for _, start, _ in episodes)
            if min(self.starts.min(), min(waiting, default=self.ring.time)) <= self.ring.oldest:
                self.ring.grow(2 * self.ring.capacity)
        self.ring.add(transition)
        ended = transition.terminated | transition.truncated
        if self.setup.spaces.has_absences:
            ended &= ~self.ring.at("absent", self.ring.time - 1)
        for session, env in np.argwhere(ended).tolist() if np.count_nonzero(ended) else ():
            self.episodes[session].append((env, int(self.starts[session, env]), self.ring.time))
            self.starts[session, env] = self.ring.time

    def ready(self) -> bool:
        return max(map(len, self.episodes)) >= self.setup.horizon

    def rollouts(self) -> Iterator[Rollout]:
        """One for all sessions if all are due with as many steps, and otherwise one, of one row, for each that is."""
        due = {}
        for session, episodes in enumerate(self.episodes):
            if len(episodes) >= self.setup.horizon:
                self.episodes[session] = []
                spans = [(env, np.arange(max(start, self.ring.oldest), stop)) for env, start, stop in episodes]
                due[session] = np.concatenate(self._choose([self.ring.locate(at, env)[session] for env, at in spans]))
        if len(due) == self.setup.sessions and len(set(map(len, due.values()))) == 1:
            yield self.read(np.stack(list(due.values())), 1, whole_episodes=True)
        else:
            yield from (self.read(rows[None], 1, session=row, whole_episodes=True) for row, rows in due.items())

    def _choose(self, episodes: list[np.ndarray]) -> list[np.ndarray]:
        return episodes


class CrossEntropyOptions(EpisodeOptions):
    cross_entropy: Fraction = 1.0
    """Below 1, keep only the episodes whose return reaches this quantile of their round."""


@register
class OnPolicyCrossEntropy(OnPolicyReplay):
    """The best of each round's episodes."""

    Options = CrossEntropyOptions
    options: CrossEntropyOptions

    def _choose(self, episodes: list[np.ndarray]) -> list[np.ndarray]:
        if self.options.cross_entropy == 1:
            return episodes
        returns = [self.ring.read("reward", rows).sum(dtype=np.float64) for rows in episodes]
        bar = min(np.quantile(returns, self.options.cross_entropy), max(returns))
        return [rows for rows, total in zip(episodes, returns, strict=True) if not total < bar]
