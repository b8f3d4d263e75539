"""All that an agent knows of its env."""

from dataclasses import asdict, dataclass
from typing import Any

from lab.spaces.actions import Actions
from lab.spaces.observations import Leaf, Observations


@dataclass(frozen=True)
class Spaces:
    observations: Observations
    actions: Actions

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Spaces":
        leaves = tuple(Leaf(**leaf) for leaf in saved["observations"]["leaves"])
        return cls(Observations(leaves, saved["observations"]["mask_size"]), Actions(**saved["actions"]))
