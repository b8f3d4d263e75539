"""The transition, and what every memory offers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.compile.tape import repeatable
from lab.core import options as base_options
from lab.core.state import Stateful
from lab.memory.prices import Prices
from lab.memory.rewards import Array, RewardScale
from lab.ops.streams import Streams
from lab.spaces.spaces import Columns, Spaces

MemoryKind = Literal["rollout", "episodes", "replay", "sequences"]


class Transition(NamedTuple, Generic[Array]):
    """Steps of experience. A memory takes arrays `[S, E, ...]` of single frames, and gives tensors `[S, B, ...]`."""

    obs: Array
    action: Array
    reward: Array
    terminated: Array
    """The episode reached a terminal state: nothing is bootstrapped from `next_obs`."""
    truncated: Array
    """The episode was cut short: `next_obs` still has a value, but the next step belongs to another episode."""
    next_obs: Array
    """What the env really returned, also where it was then reset."""
    first: Array
    """`obs` came from a reset, so frame stacks and recurrent state start afresh."""


class Sample(NamedTuple):
    """Replayed steps `[S, B, ...]`. The target for each is `reward + discount * V(next_obs)`."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    """The discounted sum over the steps up to `next_obs`."""
    discount: Tensor
    """γ to the number of those steps, or 0 if they ended in termination."""
    next_obs: Tensor
    weight: Tensor | None = None
    """Importance weights for the loss, if the sampling was not uniform."""
    columns: dict[str, Tensor] = {}
    """What else was kept with each step, by name. See `Algorithm.step_columns`."""

    def weighted(self, loss: Tensor) -> Tensor:
        """`loss` is `[S, B]`, or `[S, copies, B]`."""
        if self.weight is None:
            return loss
        return loss * (self.weight if loss.dim() == 2 else self.weight.unsqueeze(1))


@dataclass(frozen=True)
class MemorySetup:
    sessions: int
    envs: int
    spaces: Spaces
    history: int
    """How many frames make an observation."""
    gamma: Any
    """A number; or an array `[S, 1]`, for a memory with `gamma_by_row`."""
    horizon: int
    """Vector steps in a rollout, or episodes in a round. Off-policy algorithms have no use for it."""
    max_frame: int
    device: torch.device
    reward_scale: RewardScale | None = None
    """With `env.normalize_reward`."""
    recurrent: bool = False
    """Whether a net carries state through the episode."""
    shape_reward: Callable[[np.ndarray], np.ndarray] = np.asarray
    """From the env's rewards `[S, N]` to those that `add` receives."""
    make_env: Any = None
    prices: Prices | None = None
    """With `env.constraints`: what a `Ring` charges for its column `costs`, as its rewards are read."""

    stored = ""


class Memory(Stateful):
    """Takes every transition. Its `kind` says how algorithms read it; a replay needs `sample`."""

    Options: ClassVar[type[base_options.Options]] = base_options.Options
    kind: ClassVar[MemoryKind] = "replay"
    scales_rewards: ClassVar[bool] = False
    """Whether it applies `setup.reward_scale` to what it gives. For a replay that does not, the lab scales samples."""
    relabels: ClassVar[bool] = False
    """Whether it changes goals. `add` then takes the env's own rewards, and leaves `setup.shape_reward` for later."""
    skips_absent: ClassVar[bool] = False
    """Whether it passes over the steps that an agent was away for."""
    gamma_by_row: ClassVar[bool] = False
    """Whether trials with different discounts may share it."""

    replayed_steps: tuple[int, int] | None = None
    """If a sample's observations are sequences: how many of their steps burn in, and how many learn."""
    own_columns: Collection[str] = ()
    """The names that it uses itself."""

    def __init__(self, options: Any, setup: MemorySetup) -> None:
        self.options, self.setup = options, setup

    def add(self, transition: Transition[np.ndarray]) -> None:
        raise NotImplementedError

    @repeatable
    def note(self, columns: Columns) -> None:
        """Comes before `add`, with that step's other columns `[S, E, ...]`, from the env and from the algorithm."""

    def sample(self, random: Streams) -> Sample:
        raise NotImplementedError

    @repeatable
    def update_priorities(self, errors: Tensor) -> None:
        """Receives the TD errors `[S, B]` of the last sample."""

    def compile(self, device: torch.device) -> None:
        """Follows `__init__` in a run that compiles."""

    def cautions(self) -> list[str]:
        """Runs once before any work. It may raise SpecError, and returns warnings that each start with a spec path."""
        return []

    @property
    def nbytes(self) -> int:
        """The most that it will hold during this run."""
        return 0
