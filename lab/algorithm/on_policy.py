"""The schedule of on-policy learning: a round for each rollout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from lab.algorithm.base import Algorithm, AlgorithmOptions
from lab.algorithm.metrics import Metrics
from lab.memory.base import MemoryKind, Transition
from lab.memory.rollout import Rollout
from lab.ops.streams import Purpose, Streams, derive_seed
from lab.options import Options, PositiveCount, idle_if


class OnPolicyOptions(AlgorithmOptions):
    training_frequency: PositiveCount = 32
    """Vector steps in a round; with a memory of whole episodes, episodes in a round."""


class OnPolicy(Algorithm):
    """Calls `update(rollout)` once for each rollout. Override `train` to make more of a rollout."""

    Options: ClassVar[type[Options]] = OnPolicyOptions
    memory_kinds: ClassVar[tuple[MemoryKind, ...]] = ("rollout", "episodes")

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {"memory": {"name": "OnPolicyBatchReplay"}}

    def update(self, batch: Any) -> Metrics:
        raise NotImplementedError

    def train(self, rollout: Rollout) -> None:
        self.optimize(self.update, rollout)

    def observe(self, transition: Transition[np.ndarray]) -> bool:
        self.memory.add(transition)
        if not self.memory.ready():
            return False
        self.begin_round()
        for rollout in self.memory.rollouts():
            if rollout.session is None:
                self.train(rollout)
            else:
                with self._alone(rollout.session):
                    self.train(rollout)
                    self.setup.nets.observer.refresh()
        return bool(self.memory.kind != "episodes")

    @contextmanager
    def _alone(self, session: int) -> Iterator[None]:
        """Lets one session learn, and puts the others back as they were: weights, moments, normaliser and streams."""
        setup, shared_streams = self.setup, self.random
        others = [index for index in range(setup.sessions) if index != session]
        self.counted[others] = 0
        self.metrics.count_only(self.counted > 0)
        rows = [
            values.unflatten(0, (setup.sessions, -1))
            for values in (*self.tensors(), *setup.nets.tensors(), *setup.nets.observer.tensors())
            if _per_session(values, setup.sessions)
        ]
        before = [values[others] for values in rows]
        self.random = Streams([derive_seed(seed, Purpose.LEARNER, self.frame) for seed in setup.seeds], setup.device)
        yield
        self.random = shared_streams
        for values, kept in zip(rows, before, strict=True):
            values[others] = kept
        self.counted[:] = 1
        self.metrics.count_only(self.counted > 0)

    def idle_settings(self) -> dict[str, str]:
        return idle_if(self.horizon * self.setup.envs == 1, "a round is one episode", "agent.memory.cross_entropy")

    @property
    def horizon(self) -> int:
        return int(self.options.training_frequency)

    @property
    def first_update_frame(self) -> int:
        return 0 if self.memory.kind == "episodes" else self.horizon * self.setup.envs

    @property
    def updates_per_frame(self) -> float:
        return 1 / (self.horizon * (self.setup.envs if self.memory.kind != "episodes" else 100))


def _per_session(values: Any, sessions: int) -> bool:
    return bool(values.dim() and values.numel() and len(values) % sessions == 0)
