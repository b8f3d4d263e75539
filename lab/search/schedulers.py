"""The verdicts of the two schedulers: whom ASHA prunes, and who takes after whom in a population."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from lab.spec.meta_options import ASHA, PBT
from lab.spec.search_space import Choices, Dimension, SearchSpace
from lab.spec.spec import Spec


class Pruner:
    """Asynchronous successive halving (Li et al. 2020), which judges a pack at a time."""

    def __init__(self, spec: Spec, options: ASHA, most_frames: int) -> None:
        grace, self.factor = options.grace_period or max(1, spec.session_frames // 10), options.reduction_factor
        self.rungs: list[int] = []
        while (rung := math.ceil(grace * self.factor ** len(self.rungs))) < most_frames:
            self.rungs.append(rung)
        self.seen: dict[Hashable, list[float]] = defaultdict(list)

    def judge(self, rung: int, task: Hashable, standings: Mapping[int, float]) -> list[int]:
        """Those that are not in the top share of all of their task that have come to this rung, these included."""
        (seen := self.seen[rung, task]).extend(standings.values())
        least = np.nanpercentile(seen or [0], 100 - 100 / self.factor)
        return [number for number, standing in standings.items() if not standing >= least]


def parents(standings: Mapping[int, float], options: PBT, seed: int, frame: int) -> dict[int, int]:
    """For each of the weakest trials, one of the strongest, unless that is no better (Jaderberg et al. 2017)."""
    ordered = sorted(standings, key=lambda number: (-standings[number], number))
    count = min(math.ceil(len(ordered) * options.quantile), len(ordered) // 2)
    drawn = {weak: random.Random(f"{seed} {frame} {weak}").choice(ordered[:count]) for weak in ordered[::-1][:count]}
    return {weak: strong for weak, strong in drawn.items() if standings[strong] > standings[weak]}


def perturbed(space: SearchSpace, values: Mapping[str, Any], options: PBT, key: str) -> dict[str, Any]:
    def move(dimension: Dimension, chance: random.Random) -> Any:
        if chance.random() < options.resample_probability:
            return dimension.at(chance.random())
        value, way = values[dimension.path], chance.choice((-1, 1))
        if isinstance(dimension, Choices):
            return dimension.values[min(max(dimension.values.index(value) + way, 0), len(dimension.values) - 1)]
        return dimension.at(min(max(dimension.quantile_of(value) + way * options.perturbation, 0.001), 0.999))

    return {one.path: move(one, random.Random(f"{key} {one.path}")) for one in space.dimensions}
