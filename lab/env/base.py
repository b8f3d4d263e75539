"""Many copies of an env behind one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lab.core.state import State
from lab.spaces.spaces import Columns


class Step(NamedTuple):
    """What one step of N copies gave. Every array is new, so it can be kept."""

    next_obs: np.ndarray
    """The frames that the step really led to."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    restarted: np.ndarray
    """The copy's episode is over, and it was reset. A lost Atari life terminates without this."""
    obs: np.ndarray
    """The frames to act on next: `next_obs`, but for the copies that were reset."""
    env_return: np.ndarray | None = None
    """For the copies that were reset, the return beneath the spec's wrappers, if it has any."""
    info: Columns | None = None
    """The logged keys of `info`, with NaN for a seat that gave none."""
    columns: Columns | None = None
    """For memories. `idle`: the step meant nothing for this seat, and is marked as an episode that terminates at once.

    `away`: nor will the next step of this episode. The others are `Spaces.goal_columns`.
    """
    ended: np.ndarray | None = None
    """The copies whose episodes are over, where that is not `restarted`."""


class Fault(NamedTuple):
    copy: int
    field: str
    """What went wrong: step, reset, observation, reward, info, action or action_mask."""
    message: str


class Copies:
    """Each copy has a seed of its own, and resets itself within the step that ends its episode."""

    def __init__(self, count: int) -> None:
        self.live = np.ones(count, np.bool_)
        """A copy that is not live stands still: its steps bring no reward, and never end."""
        self.faults: list[Fault] = []
        self.frame = 0
        self.evaluations: list[dict[str, float] | None] | None = None
        """In training, the latest evaluation of each copy's session."""

    def reset(self, seeds: Sequence[int], statistics: Sequence[State]) -> np.ndarray:
        """`statistics` has those of each copy's wrappers."""
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Step:
        raise NotImplementedError

    def save(self) -> list[Any]:
        """For each copy, what `load` needs to put it back."""
        raise NotImplementedError

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        """Puts the copies back. Those that miss `frames` are flagged in the result, reset, and given new frames."""
        raise NotImplementedError

    def statistics(self, copy: int) -> State:
        """Those of its wrappers."""
        return {}

    def close(self) -> None:
        pass
