"""All that the lab knows of an env."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from lab.spaces.actions import Actions
from lab.spaces.leaves import Leaf
from lab.spaces.observations import Observations


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    actions: Actions
    gives_mask: bool = True
    """Whether it was seen to give a mask, obeyed or not."""
    global_generators: tuple[str, ...] = ()
    """Those of Python's, NumPy's and torch's that it was seen to draw from."""
    form: Literal["single", "vector", "team", "duel"] = "single"
    agents: int = 1
    """How many seats each copy of it has."""
    adapts: bool = False
    """Whether it follows the progress of training, which only a copy on its own can."""
    idles: bool = False
    """Whether a step may mean nothing for a seat: its agent is away, or its copy of a vector env is being reset."""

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
        ours, theirs = (
            {leaf.path: (leaf.env_shape, leaf.env_dtype, leaf.starts, leaf.counts) for leaf in side.observations.leaves}
            for side in (self, other)
        )
        return ours == theirs and self.actions == other.actions
