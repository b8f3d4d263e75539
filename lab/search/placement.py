"""How large a pack may be, and what each reserves, given the machines there are."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lab.agent import Agent
from lab.errors import SpecError
from lab.processes import torch_threads
from lab.spaces.spaces import Spaces
from lab.spec.search_options import MAX_TRIALS
from lab.spec.spec import Spec
from lab.train import devices
from lab.train.plan import LARGE_PARAMETERS, MEMORY_SHARE, evenly, worth_splitting

PRECISION = 10_000
"""Ray counts resources in ten-thousandths."""
PACK_ROWS, LARGE_PACK_ROWS = 128, 16
"""Beyond this many rows, with small nets and with large ones, a batch gains nothing more."""
UNKNOWN_GPU_BYTES = 16e9
"""Ray does not tell a GPU's memory. This is assumed where the driver has no GPU of its own to go by."""


class Node(NamedTuple):
    cpus: float
    gpus: float
    memory: float


class Reservation(NamedTuple):
    cpu: float
    gpu: float
    concurrent: int
    """How many packs run at once."""


def env_key(spec: Spec) -> str:
    return spec.env.model_dump_json() + spec.eval_env.model_dump_json()


class Placement:
    """Making one refuses a request that no node can meet, since Ray would wait for it for ever."""

    def __init__(self, spec: Spec, spaces: Mapping[str, Spaces], nodes: list[Node]) -> None:
        """`spaces` has those of each env that has been tried, by `env_key`. The first stand in for any other's."""
        self.asked, self.nodes, self.most_cores = spec.meta.search_resources, nodes, spec.meta.cores or math.inf
        with torch_threads(1):
            self.spaces, self.agent = spaces, Agent(spec, spaces.get(env_key(spec)) or next(iter(spaces.values())), [0])
        self.may_use_gpu = devices.wants_gpu(spec, self.agent)
        self.trial_bytes = max(1, self.agent.nbytes) * spec.meta.max_session
        self.gpu_room = ((self.may_use_gpu and devices.gpu_memory()) or UNKNOWN_GPU_BYTES) * MEMORY_SHARE
        cpu, gpu = self.asked.cpu or 1, self.asked.gpu or 0
        where = "this machine has" if len(nodes) == 1 else f"the most that one of the {len(nodes)} nodes has is"
        if cpu > (cpus := max(node.cpus for node in nodes)):
            raise SpecError(
                f"meta.search_resources.cpu: a trial asks for {cpu:g} CPU(s), and {where} {cpus:g}. "
                + ("Lower it." if cpus else "Add a node with CPUs to the cluster.")
            )
        if gpu > (gpus := max(node.gpus for node in nodes if node.cpus >= cpu)):
            raise SpecError(
                f"meta.search_resources.gpu: a trial asks for {gpu:g} GPU(s), and {where} {gpus:g}"
                f"{f' beside {cpu:g} CPU(s)' if len(nodes) > 1 else ''}. Lower it."
            )
        self.slots = self.reserve(MAX_TRIALS).concurrent
        """How many packs can run at once."""

    def like(self, spec: Spec) -> "Placement":
        try:
            return Placement(spec, self.spaces, self.nodes)
        except (SpecError, MemoryError):  # as on another env's spaces; its worker will judge it
            return self

    @property
    def pack_size(self) -> int:
        """The most trials in a batch: as many as pay, or are asked for, and fit beside the other packs."""
        agent, spec = self.agent, self.agent.spec
        sessions, nets = spec.meta.max_session, agent.nets
        large = nets.parameter_count >= LARGE_PARAMETERS
        paying = (LARGE_PACK_ROWS if large else PACK_ROWS) // sessions if nets.batched else 1
        room = min(node.memory * MEMORY_SHARE / max(1, node.cpus) for node in self.nodes if node.cpus)
        fitting = int(room // (2 * max(1, agent.nbytes) * sessions))  # putting a pack together takes a second copy
        asked = paying if spec.meta.search_pack == "auto" else spec.meta.search_pack
        return 1 if spec.meta.distributed else max(1, min(asked, fitting))

    def groups(self, spec: Spec) -> list[list[int]]:
        """One trial's sessions, shared out over all the GPUs, or else over all the cores."""
        gpus = int(sum(node.gpus for node in self.nodes)) if self.may_use_gpu and self.asked.gpu is None else 0
        workers = min(gpus or self.slots, self.most_cores, spec.meta.max_session)
        return evenly(range(spec.meta.max_session), int(workers) if gpus or worth_splitting(spec, self.agent) else 1)

    def reserve(self, packs: int, size: float = 1) -> Reservation:
        """Runs as many `packs` of `size` trials at once as fit, and shares out whatever the spec leaves open."""
        most_sharers = max(1, int(self.gpu_room // devices.gpu_bytes(self.agent.spec, self.agent, size)))
        cpu, gpu = self.asked.cpu or 1, self.asked.gpu or 0
        with_gpus = [node for node in self.nodes if node.gpus >= 1 and node.cpus >= cpu]
        spread = self.asked.gpu is None and self.may_use_gpu and bool(with_gpus)
        nodes = with_gpus if spread else self.nodes
        least = PRECISION // most_sharers / PRECISION if spread else gpu  # of a GPU, for its memory to suffice
        in_memory = sum(
            min(_slots([node], cpu, least), max(1, int(node.memory * MEMORY_SHARE // (self.trial_bytes * size))))
            for node in nodes
        )
        concurrent = min(packs, in_memory)
        if spread:  # Ray fills one GPU before the next, so only the largest share that fits spreads the packs
            shares = (PRECISION // sharers / PRECISION for sharers in range(1, PRECISION))
            gpu = next(share for share in shares if _slots(nodes, cpu, share) >= concurrent)
        if self.asked.cpu is None:
            most = int(min(self.most_cores, max(node.cpus for node in nodes)))
            cpu = next(cores for cores in range(most, 0, -1) if _slots(nodes, cores, gpu) >= concurrent)
        return Reservation(cpu, gpu, concurrent)


def _slots(nodes: list[Node], cpu: float, gpu: float) -> int:
    return sum(
        min(_fitting(node.cpus, cpu), _on_gpus(node.gpus, gpu)) if gpu else _fitting(node.cpus, cpu) for node in nodes
    )


def _on_gpus(gpus: float, share: float) -> int:
    return int(gpus) * _fitting(1, share) if share < 1 else _fitting(gpus, share)  # a share never spans two GPUs


def _fitting(amount: float, each: float) -> int:
    return round(amount * PRECISION) // round(each * PRECISION)
