"""Prioritised experience replay (Schaul et al. 2016), in its proportional form."""

import numpy as np
from torch import Tensor

from lab.compile.disguise import to_host
from lab.core.options import Fraction, NonNegative, PerRow, idle_if
from lab.core.registry import register
from lab.core.row_values import evaluated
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

    def __init__(self, sessions: int, size: int) -> None:
        self.sessions = np.arange(sessions)[:, None]
        self.levels: list[np.ndarray] = []  # [S, nodes, FAN], leaves first
        while not self.levels or size > 1:
            size = -(-size // self.FAN)
            self.levels.append(np.zeros((sessions, size, self.FAN)))

    def get(self, index: np.ndarray) -> np.ndarray:
        return self.levels[0].reshape(len(self.sessions), -1)[self.sessions, index]

    def set(self, index: np.ndarray, values: np.ndarray) -> None:
        # Parents are summed afresh, so rounding never builds up.
        for level in self.levels:
            node, child = np.divmod(index, self.FAN)
            level[self.sessions, node, child] = values
            if level.shape[1] > 1:
                index, values = node, level[self.sessions, node].sum(-1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at these fractions of the total. Never one of priority 0."""
        index = np.zeros(fractions.shape, np.int64)
        mass = fractions * self.levels[-1].sum(-1)
        for level in reversed(self.levels):
            sums = level[self.sessions, index].cumsum(-1)
            mass = np.minimum(mass, np.nextafter(sums[..., -1], 0))
            passed = sums <= mass[..., None]
            mass -= (sums * passed).max(-1)
            index = index * self.FAN + passed.argmin(-1)
        return index

    def state_dict(self) -> State:
        """Each session's leaves, up to the last in use. The rest are zeros, which take no memory until written."""
        nodes = 1
        for level in reversed(self.levels[1:]):
            nodes = np.flatnonzero(level[:, :nodes].any(0)).max(initial=0) + 1
        return {"sessions": capture(list(self.levels[0][:, :nodes]))}

    def load_state_dict(self, state: State) -> None:
        self.levels = [np.zeros(level.shape) for level in self.levels]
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
    unsaved = ("sampled",)
    options: PrioritizedOptions

    def __init__(self, options: PrioritizedOptions, setup: MemorySetup) -> None:
        super().__init__(options, setup)
        self.size = self.ring.capacity * setup.envs
        self.tree = SumTree(setup.sessions, self.size)
        self.highest = np.ones((setup.sessions, 1))
        self.ranked = 0  # transitions that have their first priority
        self.sampled = np.zeros((setup.sessions, 0), np.int64)

    def sample(self, random: Streams) -> Sample:
        count, frame = self.options.batch_size, (time := self.ring.time) * self.setup.envs
        self._rank_new(frame)
        places = self.tree.find(random.fractions(count))
        steps = self.without_absent(self.with_newest(frame - 1 - (frame - 1 - places) % self.size, time), random)
        self.sampled = steps % self.size
        priority = self.tree.get(self.sampled)
        now, end = frame // self.setup.spaces.agents, self.setup.max_frame
        beta = evaluated(self.options.beta_spec, lambda schedule: schedule.at(now, end))
        weight = (priority.min(1, keepdims=True) / priority) ** beta
        return self.read(steps)._replace(weight=self.ring.tensor(weight.astype(np.float32)))

    def update_priorities(self, errors: Tensor) -> None:
        sizes = np.nan_to_num(np.abs(errors.detach().cpu().numpy()), nan=1.0).astype(np.float64)
        priority = np.maximum((sizes + self.options.epsilon) ** self.options.alpha, 1e-12)
        self.tree.set(self.sampled, priority)
        np.maximum(self.highest, priority.max(1, keepdims=True), out=self.highest)

    def _rank_new(self, frame: int) -> None:
        """Gives what came since the last sample the highest priority so far, so that it is soon replayed."""
        if self.ranked < frame:
            steps, priority = np.arange(max(self.ranked, frame - self.size), frame)[None], self.highest
            if self.setup.spaces.has_absences:
                priority = np.where(to_host(self.ring.read("absent", self.ring.rows_of(steps))), 1e-12, priority)
            self.tree.set(steps % self.size, priority)
            self.ranked = frame

    @property
    def nbytes(self) -> int:
        written = min(1, self.setup.max_frame / self.size)
        return super().nbytes + int(written * sum(level.nbytes for level in self.tree.levels))
