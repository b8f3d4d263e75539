"""A memory: replay that favours recent steps."""

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

import lab


@lab.register
class RecentReplay(lab.Memory):
    """A ring buffer in which a step's chance of being drawn falls with its age."""

    class Options(lab.Options):
        batch_size: PositiveInt = 32
        """Transitions in a batch."""
        max_size: PositiveInt = 10_000
        """Transitions kept for a session."""
        recency: PositiveFloat = 2.0
        """1 is uniform. Higher values favour recent steps more."""

    def __init__(self, options: Options, setup: lab.MemorySetup) -> None:
        super().__init__(options, setup)
        if setup.history > 1:
            raise lab.SpecError("agent.memory.name: RecentReplay does not stack frames. Use Replay.")
        # Numbers and arrays kept as attributes go into checkpoints.
        self.count = 0
        self.columns: list[np.ndarray] = []

    def add(self, transition: lab.Transition) -> None:
        """Each field is `[sessions, envs, ...]`."""
        discount = np.where(transition.terminated, 0, self.setup.gamma).astype(np.float32)
        fields = transition.obs, transition.action, transition.reward.astype(np.float32), discount, transition.next_obs
        size, envs = self.options.max_size, self.setup.envs
        self.columns = self.columns or [np.zeros((len(x), size, *x.shape[2:]), x.dtype) for x in fields]
        for column, values in zip(self.columns, fields, strict=True):
            column[:, (self.count + np.arange(envs)) % size] = values
        self.count += envs

    def sample(self, random: lab.Streams) -> lab.Sample:
        fractions = random.fractions(self.options.batch_size)  # [sessions, batch], each row from its own generator
        ages = (fractions**self.options.recency * min(self.count, self.options.max_size)).astype(int)
        places = np.arange(self.setup.sessions)[:, None], (self.count - 1 - ages) % self.options.max_size
        return lab.Sample(*(torch.as_tensor(column[places], device=self.setup.device) for column in self.columns))
