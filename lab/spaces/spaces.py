"""All that the lab knows of an env."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from lab.spaces.actions import Actions
from lab.spaces.leaves import Leaf
from lab.spaces.masks import mask_flags
from lab.spaces.observations import Observations

Columns = dict[str, np.ndarray]
"""What a step gave beside its transition, by name."""


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    actions: Actions
    gives_mask: bool = True
    """Whether it was seen to give a mask, obeyed or not."""
    global_generators: tuple[str, ...] = ()
    """Those of Python's, NumPy's and torch's that it was seen to draw from."""
    form: Literal["single", "vector", "team", "turn_based"] = "single"
    agents: int = 1
    """How many seats each copy of it has."""
    adapts: bool = False
    """Whether it follows the progress of training."""
    has_absences: bool = False
    """Whether a step may mean nothing for a seat: its agent is away, or its copy of a vector env is being reset."""
    fixed_width: int | None = None
    """The copies of a vector env that is made with a number of its own."""
    flags: tuple[str, ...] = ()
    """The logged keys of `info` that say yes or no. An episode that lacks one counts as a no."""
    observation_wrappers: tuple[str, ...] = ()
    """The classes of the wrappers that were seen to change observations. A policy needs their statistics."""
    goal_columns: tuple[tuple[str, tuple[int, ...], str], ...] = ()
    """The name, shape and dtype of each column that hindsight needs from the env, where frames do not say enough."""
    goal_gain: float = 1.0
    """What the agent is paid for each unit of `compute_reward`."""
    tensors: str = ""
    """The kind of device that its tensors are on, if it takes and gives those."""
    one_in_a_process: bool = False
    """Whether a second one cannot be made while the first is open, as with some simulators."""

    stored = ""  # nothing in it changes

    @property
    def needs_single_copies(self) -> bool:
        """Whether something has to be done to each copy on its own, which an array or vector env cannot."""
        return self.adapts or bool(self.goal_columns)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Spaces":
        leaves = tuple(Leaf(**leaf) for leaf in saved["observations"]["leaves"])
        observations = Observations(**saved["observations"] | {"leaves": leaves})
        parts: dict[str, Any] = {"observations": observations, "actions": Actions.from_dict(saved["actions"])}
        return cls(**saved | parts)

    def of_same_env(self, other: "Spaces") -> bool:
        """Whether the env's own spaces are the same, however each lays them out for a net."""

        def outline(side: Spaces) -> Any:
            leaves = side.observations.leaves
            seen = {leaf.path: (leaf.env_shape, leaf.env_dtype, leaf.starts, leaf.counts) for leaf in leaves}
            return seen, dict(side.actions.parts) or side.actions

        return outline(self) == outline(other)

    def fits(self, other: "Spaces") -> bool:
        """Whether a policy can move from the one to the other, with its masks and its seats."""

        def outline(side: Spaces) -> Any:
            layout = side.observations
            leaves = [replace(leaf, origin=()) for leaf in layout.leaves]
            return leaves, layout.mask_size, layout.mask_path, side.actions, side.form, side.agents

        return outline(self) == outline(other)

    def masked(self) -> "Spaces":
        """With room for a mask in each frame."""
        return replace(self, observations=replace(self.observations, mask_size=self.actions.size), gives_mask=True)

    def drawing_from(self, generators: tuple[str, ...]) -> "Spaces":
        return replace(self, global_generators=tuple(sorted({*self.global_generators, *generators})))

    def write(self, observation: Any, mask: Any, frames: np.ndarray) -> None:
        """One observation into one frame, or a batch into rows of frames. Raises ValueError if it does not fit."""
        (layout := self.observations).write(observation, frames)
        if layout.mask_size:
            mask = observation[layout.mask_path[0]] if layout.mask_path else mask
            layout.floats(frames)[..., layout.feature_count :] = mask_flags(self.actions, mask, frames.shape[:-1])
