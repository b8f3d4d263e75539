"""The schedule of on-policy learning: a round for each rollout, and shuffled passes over it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lab.algorithm.base import Algorithm, AlgorithmOptions
from lab.algorithm.updater import Metrics
from lab.compile.recording import mapped
from lab.compile.tape import repeatable
from lab.core.options import Options, PositiveCount, idle_if
from lab.core.rows import narrowed, others_put_back
from lab.memory.base import MemoryKind
from lab.memory.rollout import OnPolicyMemory, Rollout
from lab.ops.streams import Purpose, Streams, derive_seed, to_device


class OnPolicyOptions(AlgorithmOptions):
    training_frequency: PositiveCount = 32
    """Vector steps in a round; with a memory of whole episodes, episodes in a round."""

    def frames_for_some_updates(self, envs: int) -> int:
        return 2 * envs * self.training_frequency


class OnPolicy(Algorithm):
    """Calls `update(rollout)` once for each rollout. Override `train` to make more of a rollout."""

    Options: ClassVar[type[Options]] = OnPolicyOptions
    memory_kinds: ClassVar[tuple[MemoryKind, ...]] = ("rollout", "episodes")
    trains_rows_apart: ClassVar[bool] = False
    """Whether a round of one session's whole episodes may run with S = 1. If not, it runs on all, and costs S times."""
    usual_search = Algorithm.usual_search | {
        "agent.algorithm.lam__uniform": [0.8, 0.98],
        "agent.algorithm.entropy_coef_spec.start_val__loguniform": [1e-4, 0.03],
    }
    options: OnPolicyOptions
    memory: OnPolicyMemory

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {"memory": {"name": "OnPolicyBatchReplay"}}

    def update(self, batch: Any) -> Metrics:
        raise NotImplementedError

    def train(self, rollout: Rollout) -> None:
        self.optimize(self.update, rollout)

    def optimize_epochs(
        self, update: Callable[..., Metrics], steps: tuple[Tensor, ...], epochs: int, size: int
    ) -> None:
        """`optimize(update, minibatch)` over shuffled passes of `steps`, each of which is `[S, N, ...]`."""
        for picks in passes(steps[0].shape[1], epochs, size, 1, self.random):
            self.optimize_each(update, self._take, steps, picks)

    def _take(self, steps: tuple[Tensor, ...], picks: Tensor) -> tuple[Tensor, ...]:
        return mapped(steps, Tensor, lambda values: taken(values, picks))

    @repeatable
    def learn_if_due(self) -> bool:
        if not self.memory.ready():
            return False
        self.begin_round()
        for rollout in self.memory.rollouts():
            if rollout.whole_episodes:
                self._train_on_episodes(rollout)
            else:
                self.train(rollout)
        return self.memory.kind != "episodes"

    def _train_on_episodes(self, rollout: Rollout) -> None:
        """Sessions come due at different times, so a round has random numbers and normalising of its own."""
        setup, streams, row = self.setup, self.random, rollout.session
        rows = slice(None) if row is None else slice(row, row + 1)
        with ExitStack() as stack:
            if row is not None and self.trains_rows_apart:
                stack.enter_context(narrowed(self, rows, setup.sessions, setup.without_rows))
                self.setup = replace(setup, seeds=setup.seeds[rows])
            elif row is not None:
                stack.enter_context(others_put_back(self, rows, setup.sessions, setup.without_rows))
                rollout = mapped(rollout, Tensor, lambda values: values.repeat_interleave(setup.sessions, 0))
            seeds = [derive_seed(seed, Purpose.LEARNER, self.frame) for seed in self.setup.seeds]
            self.random = Streams(seeds, setup.device)
            setup.updater.random, setup.updater.rows = self.random, rows
            self.train(rollout)
            self.setup, self.random, setup.updater.random, setup.updater.rows = setup, streams, streams, slice(None)
        setup.nets.observer.refresh_rows(rows)

    def idle_settings(self) -> dict[str, str]:
        return idle_if(self.horizon * self.setup.envs == 1, "a round is one episode", "agent.memory.cross_entropy")

    @property
    def horizon(self) -> int:
        return self.options.training_frequency

    @property
    def first_update_frame(self) -> int:
        return 0 if self.memory.kind == "episodes" else self.horizon * self.setup.frames_per_step

    @property
    def updates_per_frame(self) -> float:
        return 1 / (self.horizon * (self.setup.envs if self.memory.kind != "episodes" else 100))


def passes(steps: int, count: int, size: int, length: int, random: Streams) -> Iterator[Tensor]:
    """The steps `[minibatches, S, B]` of some passes, with as many minibatches at a time as are alike.

    They count through all sessions. Runs of `length` steps stay whole.
    """
    sessions = len(random)
    starts = np.stack([random.permutation(steps // length) for _ in range(count)]) * length
    order = (starts + np.arange(sessions)[:, None] * steps)[..., None] + np.arange(length)
    order, size = order.reshape(count, sessions, -1), min(steps, max(1, size // length) * length)
    full = order[..., : steps // size * size].reshape(count, sessions, -1, size).swapaxes(1, 2)
    rests = order[:, None, :, steps // size * size :]
    parts = chain(*zip(full, rests, strict=True)) if rests.size else [full.reshape(-1, sessions, size)]
    return (to_device(np.ascontiguousarray(part), random.device) for part in parts)


def taken(values: Tensor, steps: Tensor) -> Tensor:
    return values.flatten(0, 1).index_select(0, steps.flatten()).unflatten(0, steps.shape)
