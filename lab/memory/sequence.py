"""Replay of whole sequences of experience, with the policy that produced them."""

from typing import Annotated, ClassVar

import numpy as np
from torch import Tensor

from lab.compile.disguise import resident
from lab.core.errors import SpecError
from lab.core.options import Options, PositiveCount, count_up_to
from lab.core.registry import register
from lab.memory.base import MemoryKind, MemorySetup
from lab.memory.ring import Ring
from lab.memory.rollout import FixedRounds, Rollout
from lab.ops.streams import Streams


class SequenceOptions(Options):
    batch_size: Annotated[int, *count_up_to(2**16)] = 8
    """Sequences in a replayed batch. Each is as long as a rollout."""
    max_size: PositiveCount = 20_000
    """Transitions kept for a session, over all its envs."""


@register
class SequenceReplay(FixedRounds):
    """Rollouts as they arrive, and sequences from past ones with the behaviour policy's probabilities."""

    Options = SequenceOptions
    kind: ClassVar[MemoryKind] = "sequences"
    scales_rewards = True
    options: SequenceOptions

    def __init__(self, options: SequenceOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        if options.max_size < setup.horizon * setup.envs:
            raise SpecError(f"agent.memory.max_size: should hold at least one rollout ({setup.horizon * setup.envs}).")
        self.ring = Ring(options.max_size // setup.envs, setup)
        self.ring.add_column("behaviour", np.float32, setup.spaces.actions.size)

    def latest(self) -> Rollout:
        return self._read(self.ring.latest_rows(self.setup.horizon), self.setup.envs)

    def record_behaviour(self, log_probs: Tensor) -> None:
        """Stores the log-probability that each action had at each step of the latest rollout."""
        resident(self.ring.columns["behaviour"])[self.ring.latest_rows(self.setup.horizon)] = log_probs.cpu().numpy()

    def sample_sequences(self, random: Streams) -> tuple[Rollout, Tensor]:
        ring, envs, length, count = self.ring, self.setup.envs, self.setup.horizon, self.options.batch_size
        starts = (random.fractions(count) * ((ring.time - ring.oldest - length + 1) * envs)).astype(np.int64)
        time, env = np.divmod(starts.repeat(length, 1), envs)
        rows = ring.locate(ring.oldest + time + np.tile(np.arange(length), count), env)
        return self._read(rows, count), ring.tensor(ring.read("behaviour", rows))

    def _read(self, rows: np.ndarray, sequences: int) -> Rollout:
        ring = self.ring
        steps = ring.transitions(rows)._replace(reward=ring.tensor(ring.scaled_rewards(rows)))
        return Rollout(steps, sequences, columns=ring.noted_at(rows))
