"""Which trials train together."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from lab.search.placement import Placement
from lab.spec.packing import pack_key
from lab.spec.spec import Spec
from lab.store.run_folder import RunFolder
from lab.train.plan import evenly


class Packer:
    """Packs are kept in run.json from the moment that they are formed, so that a resume has the same ones."""

    def __init__(self, folder: RunFolder, placement: Placement) -> None:
        self.folder, self.placement = folder, placement
        self.known = {number: tuple(pack) for pack in folder.record.get("packs", []) for number in pack}

    def packs(self, numbers: Collection[int], specs: Mapping[int, Spec], rivals: int) -> list[list[int]]:
        """`specs` has those that can run. `rivals` is how many trials are to share the machines, these included."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for number in sorted(set(numbers) - self.known.keys()):
            fresh = number in specs and not (self.folder.path / f"t{number}").exists()
            alike[pack_key(specs[number]) if fresh else number].append(number)
        formed = [pack for group in alike.values() for pack in evenly(group, self._count(group, specs, rivals))]
        if formed:
            self.known |= {number: tuple(pack) for pack in formed for number in pack}
            self.folder.note(packs=[*self.folder.record.get("packs", []), *formed])
        return [[k for k in pack if k in numbers] for pack in sorted({self.known[number] for number in numbers})]

    def _count(self, group: list[int], specs: Mapping[int, Spec], rivals: int) -> int:
        if len(group) == 1:
            return 1
        placement = self.placement.like(spec := specs[group[0]])
        count = math.ceil(len(group) / placement.pack_size)
        if spec.meta.search_pack != "auto":
            return count
        share = max(
            1, round(placement.slots * len(group) / rivals)
        )  # of the workers, each of which should get as many packs
        return min(len(group), math.ceil(count / share) * share)
