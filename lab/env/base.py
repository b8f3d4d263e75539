"""Many copies of an env behind one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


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
    info: dict[str, np.ndarray] | None = None
    """The logged keys of `info`, with NaN for a copy that gave none."""
    idle: np.ndarray | None = None
    """The step meant nothing for this seat. It is marked as an episode of its own, which terminates at once."""
    ended: np.ndarray | None = None
    """The copies whose episodes are over, where that is not `restarted`."""


class Fault(NamedTuple):
    copy: int
    field: str
    """What went wrong: step, reset, observation, reward, info or action."""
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

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Step:
        raise NotImplementedError

    def save(self) -> list[Any]:
        """For each copy, what `load` needs to put it back."""
        raise NotImplementedError

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        """Puts the copies back. Those that miss `frames` are flagged in the result, reset, and given new frames."""
        raise NotImplementedError

    def close(self) -> None:
        pass
