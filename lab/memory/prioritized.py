"""Prioritised experience replay (Schaul et al. 2016), in its proportional form."""

import numpy as np
import torch
from torch import Tensor

from lab.compile.disguise import resident
from lab.compile.mirrors import fetch, mirror_of
from lab.compile.tape import as_array, drawn, repeatable, set_by_frame
from lab.core.options import Fraction, NonNegative, PerRow, idle_if
from lab.core.registry import register
from lab.core.row_values import Column, column, evaluated
from lab.core.state import ARRAY, State, Stateful, capture
from lab.memory.base import MemorySetup, Sample
from lab.memory.replay import Replay, ReplayOptions
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams


class SumTree(Stateful):
    """For each session, sums of priorities over ever larger blocks: O(log n) to set one, or to draw in proportion.

    Each node has many children, because numpy's cost is in the number of levels and not in their width.
    """

    FAN = 16
    stored = ""
    bulk = ("levels",)

    def __init__(self, sessions: int, size: int) -> None:
        self.sessions = np.arange(sessions)[:, None]
        self.levels: tuple[np.ndarray, ...] = ()  # [S, nodes, FAN], leaves first
        while not self.levels or size > 1:
            size = -(-size // self.FAN)
            self.levels += (np.zeros((sessions, size, self.FAN)),)

    def get(self, index: np.ndarray) -> np.ndarray:
        return resident(self.levels[0]).reshape(-1).take(self._flat(self.levels[0], index), 0)

    def set(self, index: np.ndarray, values: np.ndarray) -> None:
        # Parents are summed afresh, so rounding never builds up.
        for level in self.levels:
            places = self._flat(level, index)
            resident(level).reshape(-1)[places.reshape(-1)] = np.broadcast_to(values, places.shape).reshape(-1)
            if level.shape[1] > 1:
                values = self._children(level, index := index // self.FAN).sum(-1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at these fractions of the total. Never one of priority 0."""
        index = np.zeros_like(fractions, dtype=np.int64)
        mass = fractions * resident(self.levels[-1]).sum(-1)
        for level in reversed(self.levels):
            sums = np.cumsum(self._children(level, index), -1)
            mass = np.minimum(mass, sums[..., -1] * (1 - 2**-53))
            passed = sums <= mass[..., None]
            mass, index = mass - (sums * passed).max(-1), index * self.FAN + passed.sum(-1)
        return index

    def _flat(self, level: np.ndarray, index: np.ndarray) -> np.ndarray:
        return self.sessions * (level.shape[1] * self.FAN) + index

    def _children(self, level: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        return resident(level).reshape(-1, self.FAN).take(self.sessions * level.shape[1] + nodes, 0)

    def state_dict(self) -> State:
        """Each session's leaves, up to the last in use. The rest are zeros, which take no memory until written."""
        nodes = 1
        for level in self.levels:
            fetch(level)
        for level in reversed(self.levels[1:]):
            nodes = np.flatnonzero(level[:, :nodes].any(0)).max(initial=0) + 1
        return {"sessions": capture(list(self.levels[0][:, :nodes]))}

    def load_state_dict(self, state: State) -> None:
        self.levels = tuple(np.zeros(level.shape) for level in self.levels)
        for row, saved in enumerate(state["sessions"]):
            sums = saved[ARRAY].numpy(force=True).ravel()
            for level in self.levels:
                level[row].reshape(-1)[: len(sums)] = sums
                sums = level[row, : -(-len(sums) // self.FAN)].sum(-1)


class PrioritizedOptions(ReplayOptions):
    alpha: PerRow[Fraction] = 0.6
    """The exponent on priorities: 0 is uniform."""
    epsilon: PerRow[NonNegative] = 1e-4
    """Added to each absolute TD error."""
    beta_spec: PerRow[Schedule] = Schedule(name="linear_decay", start_val=0.4, end_val=1.0)
    """The exponent β of the importance weights: 0 turns them off, 1 removes all bias."""

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | idle_if(self.alpha == 0, "alpha is 0", "epsilon", "beta_spec")


@register
class PrioritizedReplay(Replay):
    """Replay in proportion to each transition's last TD error, with importance weights."""

    Options = PrioritizedOptions
    unsaved = ("sampled", "beta")
    options: PrioritizedOptions

    def __init__(self, options: PrioritizedOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.size = self.ring.capacity * setup.envs
        self.tree = SumTree(setup.sessions, self.size)
        self.highest = np.ones((setup.sessions, 1))
        self.ranked = 0  # transitions that have their first priority
        self.sampled, self.beta = (
            np.zeros((setup.sessions, options.batch_size), np.int64),
            np.zeros((setup.sessions, 1), np.float32),
        )
        functions = self._rank, self._find, self._weigh, self._prioritize
        self.rank, self.find, self.weigh, self.prioritize = (
            self.ring.function(one, self, self.tree, subject=self) for one in functions
        )

    @repeatable
    def sample(self, random: Streams) -> Sample:
        frame, envs = self.ring.time * self.setup.envs, self.setup.envs
        if ages := min(frame - self.ranked, self.size):  # a program takes one step's
            for part in np.arange(ages).reshape(-1, 1, envs if self.ring.device else ages):
                self.rank(part)
        self.ranked, beta = frame, mirror_of(self.beta)
        set_by_frame(
            torch.from_numpy(self.beta) if beta is None else beta, self._beta_at, frame // self.setup.spaces.agents
        )
        (steps,) = self.find(drawn(random.fractions(self.options.batch_size), random, "fraction"))
        (weight,) = self.weigh(steps := self.without_absent(steps, random))
        return self.read(steps)._replace(weight=self.ring.tensor(weight))

    @repeatable
    def update_priorities(self, errors: Tensor) -> None:
        self.prioritize(as_array(errors))

    def state_dict(self) -> State:
        fetch(self.highest)
        return super().state_dict()

    def _beta_at(self, frame: int) -> Column:
        return evaluated(self.options.beta_spec, lambda schedule: schedule.at(frame, self.setup.max_frame))

    def _rank(self, ages: np.ndarray) -> None:
        """Gives what came since the last sample the highest priority so far, so that it is soon replayed."""
        steps, priority = self.ring.cursor[0] * self.setup.envs - 1 - ages, self.highest
        if self.setup.spaces.has_absences:
            priority = np.where(self.ring.read("absent", self.ring.rows_of(steps)), 1e-12, priority)
        self.tree.set(steps % self.size, priority)

    def _find(self, fractions: np.ndarray) -> tuple[np.ndarray]:
        newest = (time := self.ring.cursor[0]) * self.setup.envs - 1
        return (self.with_newest(newest - (newest - self.tree.find(fractions)) % self.size, time),)

    def _weigh(self, steps: np.ndarray) -> tuple[np.ndarray]:
        self.sampled[...] = steps % self.size
        priority = self.tree.get(self.sampled)
        return ((priority.min(1, keepdims=True) / priority).astype(np.float32) ** self.beta,)

    def _prioritize(self, errors: np.ndarray) -> None:
        sizes = np.where(np.isfinite(errors), np.abs(errors), 1).astype(np.float64)
        priority = np.maximum((sizes + column(self.options.epsilon)) ** column(self.options.alpha), 1e-12)
        self.tree.set(self.sampled, priority)
        self.highest[...] = np.maximum(self.highest, priority.max(1, keepdims=True))

    @property
    def nbytes(self) -> int:
        written = min(1, self.setup.max_frame / self.size)
        return super().nbytes + int(written * sum(level.nbytes for level in self.tree.levels))
