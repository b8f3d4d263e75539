"""Which trials train together as a pack, and what each pack reserves, given the machines there are."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from lab.agent import Agent
from lab.core.errors import SpecError
from lab.core.processes import torch_threads
from lab.search.nodes import PRECISION, Node, Reservation, count_slots
from lab.spaces.spaces import Spaces
from lab.spec.meta_options import MAX_TRIALS
from lab.spec.packing import pack_key
from lab.spec.spec import Spec
from lab.store.run_folder import RunFolder
from lab.train import devices, resources
from lab.train.footprint import measure, require_an_end, require_room
from lab.train.plan import LARGE_PARAMETERS, MEMORY_SHARE, evenly, gpu_room, worth_splitting

_PACK_ROWS, _LARGE_PACK_ROWS = 128, 16
"""Beyond this many rows, with small nets and with large ones, a batch gains nothing more."""
_UNKNOWN_GPU_BYTES = 16e9
"""For a node that declares GPUs to Ray, and could not say how large they are."""
_GROWTH = 2
"""On a cluster that can grow, work is divided for this many times its present size, so that more nodes have a use."""


def this_machine() -> Node:
    return Node(resources.usable_cores(), devices.usable_gpus(), resources.usable_memory(), devices.gpu_memory())


def env_key(spec: Spec) -> str:
    return spec.env.model_dump_json() + spec.eval_env.model_dump_json()


def may_use_gpu(spec: Spec, spaces: Spaces) -> bool:
    return spec.meta.search_resources.gpu != 0 and devices.wants_gpu(spec, spaces, measure(spec, spaces).parameters)


def least_reservation(spec: Spec, spaces: Spaces) -> Reservation:
    """What some node must have for one session to run as the spec asks."""
    asked, insists = spec.meta.search_resources, spec.net and spec.net.added.gpu is True and not spec.meta.distributed
    gpu = int(bool(insists)) if asked.gpu is None else asked.gpu
    return Reservation(asked.cpu or 1, gpu, 1, measure(spec, spaces).in_main_memory("cuda" if gpu else "cpu"))


class Placement:
    """Making one refuses a request that no node can meet, since Ray would wait for it for ever."""

    def __init__(self, spec: Spec, spaces: Mapping[str, Spaces], nodes: list[Node], grows: bool = False) -> None:
        """`spaces` has those of each env that has been tried, by `env_key`. The first stand in for any other's."""
        self.spaces, self.cluster, self.grows, self.alike = spaces, nodes, grows, dict[Hashable, Placement]()
        self.asked, self.most_cores = spec.meta.search_resources, spec.meta.cores or math.inf
        own = spaces.get(env_key(spec)) or next(iter(spaces.values()))
        self.footprint = footprint = measure(spec, own)
        require_an_end(spec, own)
        where = "this machine has" if len(nodes) == 1 else f"the most that one of the {len(nodes)} nodes has is"
        nodes = self._meeting_the_request(nodes, where)
        gpus = [node.gpu_memory or _UNKNOWN_GPU_BYTES for node in nodes if node.gpus >= 1]
        self.gpu_memory = min(gpus, default=_UNKNOWN_GPU_BYTES)  # Ray may put a pack on any of them
        self.uses_gpu = bool(gpus) and may_use_gpu(spec, own)
        if self.uses_gpu and spec.net and spec.net.added.gpu is True:
            room = gpu_room(self.gpu_memory)
            require_room(spec, own, lambda one: one.on_gpu, room, "one session needs", "the smallest GPU can give")
        self.uses_gpu &= footprint.on_gpu <= gpu_room(self.gpu_memory)
        device, nodes = ("cuda", [node for node in nodes if node.gpus >= 1]) if self.uses_gpu else ("cpu", nodes)
        most = max(node.memory for node in nodes)
        require_room(spec, own, lambda one: one.in_main_memory(device), most, "one session needs", where)
        session_bytes = footprint.in_main_memory(device)
        self.nodes = [node for node in nodes if node.memory >= session_bytes]
        self.least_memory = session_bytes if self.nodes != nodes else 0
        self.trial_bytes = session_bytes * spec.meta.max_session
        with torch_threads(1):
            self.agent = Agent(spec, own, [0])
        self.slots = self.reserve(MAX_TRIALS).concurrent * (_GROWTH if grows else 1)
        """How many packs to plan for."""

    def _meeting_the_request(self, nodes: list[Node], where: str) -> list[Node]:
        cpu, gpu = self.asked.cpu or 1, self.asked.gpu or 0
        if cpu > (cpus := max(node.cpus for node in nodes)):
            raise SpecError(
                f"meta.search_resources.cpu: a trial asks for {cpu:g} CPU(s), and {where} {cpus:g}. Lower it."
            )
        if gpu > (gpus := max(node.gpus for node in nodes if node.cpus >= cpu)):
            raise SpecError(
                f"meta.search_resources.gpu: a trial asks for {gpu:g} GPU(s), and {where} {gpus:g}"
                f"{f' beside {cpu:g} CPU(s)' if len(nodes) > 1 else ''}. Lower it."
            )
        return [node for node in nodes if node.cpus >= cpu and node.gpus >= gpu]

    def like(self, spec: Spec) -> "Placement":
        if (key := pack_key(spec)) not in self.alike:
            try:
                self.alike[key] = Placement(spec, self.spaces, self.cluster, self.grows)
            except (SpecError, MemoryError):  # as on another env's spaces; its worker will judge it
                self.alike[key] = self
        return self.alike[key]

    @property
    def pack_size(self) -> int:
        """The most trials in a batch: as many as pay, or are asked for, and fit beside the other packs."""
        spec, nets = self.agent.spec, self.agent.nets
        sessions, large = spec.meta.max_session, nets.parameter_count >= LARGE_PARAMETERS
        paying = (_LARGE_PACK_ROWS if large else _PACK_ROWS) // sessions if nets.batched else 1
        room = min(node.memory * MEMORY_SHARE / max(1, node.cpus) for node in self.nodes)
        fitting = room // (2 * self.trial_bytes)  # putting a pack together takes a second copy
        if self.uses_gpu:
            room = gpu_room(self.gpu_memory * min(1, self.asked.gpu or 1))
            fitting = min(fitting, room // (sessions * self.footprint.on_gpu))
        asked = paying if spec.meta.search_pack == "auto" else spec.meta.search_pack
        return 1 if spec.meta.distributed else max(1, min(asked, int(fitting)))

    def pack_count(self, trials: int, competing: int) -> int:
        """For so many trials that can share a batch, out of all those `competing` for the machines."""
        count = math.ceil(trials / self.pack_size)
        share = max(1, round(self.slots * trials / competing))  # of the workers, each of which should get as many packs
        return min(trials, math.ceil(count / share) * share) if self.agent.spec.meta.search_pack == "auto" else count

    def groups(self, spec: Spec) -> list[list[int]]:
        """One trial's sessions, shared out over all the GPUs, or else over all the cores."""
        sessions, gpus = spec.meta.max_session, int(sum(node.gpus for node in self.nodes))
        gpus *= (self.uses_gpu and self.asked.gpu is None) * (_GROWTH if self.grows else 1)
        workers = min(gpus or self.slots, self.most_cores) if gpus or worth_splitting(spec, self.agent) else 1
        fitting = min(node.memory for node in self.nodes) * MEMORY_SHARE * sessions // self.trial_bytes
        if self.uses_gpu:
            fitting = min(fitting, gpu_room(self.gpu_memory) // self.footprint.on_gpu)
        return evenly(range(sessions), int(min(sessions, max(workers, math.ceil(sessions / max(1, fitting))))))

    def reserve(self, packs: int, size: float = 1) -> Reservation:
        """Runs as many `packs` of `size` trials at once as fit, and shares out whatever the spec leaves open."""
        on_gpu = devices.PROCESS_BYTES + size * self.agent.spec.meta.max_session * self.footprint.on_gpu
        most_sharers = max(1, int(self.gpu_memory * MEMORY_SHARE // on_gpu))
        cpu, gpu, nodes = self.asked.cpu or 1, self.asked.gpu or 0, self.nodes
        spread = self.uses_gpu and self.asked.gpu is None
        least = PRECISION // most_sharers / PRECISION if spread else gpu  # of a GPU, for its memory to suffice
        in_memory = sum(
            min(count_slots([node], cpu, least), max(1, int(node.memory * MEMORY_SHARE // (self.trial_bytes * size))))
            for node in nodes
        )
        concurrent = int(min(packs, in_memory, max(1, self.most_cores / cpu)))
        if spread:  # Ray fills one GPU before the next, so only the largest share that fits spreads the packs
            shares = (PRECISION // sharers / PRECISION for sharers in range(1, PRECISION))
            gpu = next(share for share in shares if count_slots(nodes, cpu, share) >= concurrent)
        if self.asked.cpu is None:
            most = int(min(self.most_cores / concurrent, max(node.cpus for node in nodes)))
            cpu = next(cores for cores in range(max(1, most), 0, -1) if count_slots(nodes, cores, gpu) >= concurrent)
        return Reservation(cpu, gpu, concurrent, self.least_memory)


def form_packs(
    folder: RunFolder, placement: Placement, numbers: Collection[int], specs: Mapping[int, Spec], competing: int
) -> list[list[int]]:
    """`specs` has those that can run. Packs are kept in run.json at once, so that a resume has the same ones."""
    packs: list[list[int]] = folder.record.get("packs", [])
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for number in sorted(set(numbers).difference(*packs)):
        fresh = number in specs and not (folder.path / f"t{number}").exists()
        alike[pack_key(specs[number]) if fresh else number].append(number)
    for group in alike.values():
        count = placement.like(specs[group[0]]).pack_count(len(group), competing) if len(group) > 1 else 1
        packs = packs + evenly(group, count)
    if alike:
        folder.note(packs=packs)
    return [own for pack in sorted(packs) if (own := [number for number in pack if number in numbers])]
