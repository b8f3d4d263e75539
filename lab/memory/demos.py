"""Demonstrations, as a replay that all sessions read and none writes."""

import hashlib
from dataclasses import replace
from functools import cached_property

import numpy as np

from lab.errors import RunError
from lab.memory.base import MemorySetup, Sample, Transition
from lab.memory.datasets import read_dataset
from lab.memory.replay import Replay, ReplayOptions
from lab.memory.ring import Ring
from lab.ops.streams import Streams
from lab.state import State


class Demonstrations(Replay):
    """The data is read at first use, so that a saved policy does without it."""

    def __init__(self, source: str, options: ReplayOptions, setup: MemorySetup, rewarded: bool) -> None:
        spaces = replace(setup.spaces, agents=1, idles=False)
        super().__init__(
            options.model_copy(update={"use_cer": False}), replace(setup, sessions=1, envs=1, spaces=spaces)
        )
        self.source, self.rewarded = source, rewarded

    @cached_property
    def steps(self) -> Transition[np.ndarray]:
        return read_dataset(self.source, self.setup.spaces, self.rewarded)

    def sample(self, random: Streams) -> Sample:
        if not self.ring.time:
            self.ring = Ring.holding(self.steps, self.setup, self.length)
        return super().sample(random)

    def outcome(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.scaled(self.ring.read("reward", rows)), self.ring.read("terminated", rows)

    def check(self) -> list[str]:
        unmarked = self.setup.history + self.length > 1 and self.steps.first.sum() == 1
        text = "agent.demos: marks no episode's end, so it is read as one episode. Add terminations and truncations."
        return [text] if self.steps and unmarked else []

    def saved_attributes(self) -> State:
        return {}

    def state_dict(self) -> State:
        return {"digest": self._digest}

    def load_state_dict(self, state: State) -> None:
        if state["digest"] != self._digest:
            raise RunError(f"agent.demos: {self.source} has changed since the run began. Put it back as it was.")

    @cached_property
    def _digest(self) -> str:
        return " ".join(hashlib.sha256(np.ascontiguousarray(values)).hexdigest()[:8] for values in self.steps)

    @property
    def nbytes(self) -> int:
        return 0  # a session's share is none
