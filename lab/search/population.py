"""Population-based training (Jaderberg et al. 2017): who takes after whom, and with which values."""

import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.spec.meta_options import PBT
from lab.spec.search_space import Choices, Dimension, SearchSpace
from lab.store.checkpoints import Checkpoints, load_tensors
from lab.train.group import frame_of


def parents(standings: Mapping[int, float], options: PBT, seed: int, frame: int) -> dict[int, int]:
    """Truncation selection: for each of the weakest trials, one of the strongest, unless that is no better."""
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


def take_over(weak: Path, strong: Path, groups: int) -> None:
    """Each session goes on from all that the strong trial's has, its memory and envs included, so that the lineage is
    one unbroken run which a schedule of values repeats. Only the session's own record stays."""
    for group in range(groups):
        ours, theirs = Checkpoints(weak, group), Checkpoints(strong, group)
        own, saved = (load_tensors(side.paths()[0], "cpu") for side in (ours, theirs))
        state = saved["group"] | {"sessions": own["group"]["sessions"]}
        ours.save(frame_of(state), saved | {"device": "cpu", "group": state})
        for earlier in ours.paths()[1:]:  # of the line that has ended
            earlier.unlink()
