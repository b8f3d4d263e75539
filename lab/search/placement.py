"""What each trial reserves, given the machines there are."""

import math
from typing import NamedTuple

from lab.agent import Agent
from lab.errors import SpecError
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.train import devices
from lab.train.plan import MEMORY_SHARE

PRECISION = 10_000
"""Ray counts resources in ten-thousandths."""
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
    """How many trials run at once."""
    limited_by_memory: bool


class Placement:
    """Making one refuses a request that no node can meet, since Ray would wait for it for ever."""

    def __init__(self, spec: Spec, spaces: Spaces, nodes: list[Node]) -> None:
        self.asked, self.nodes, self.most_cores = spec.meta.search_resources, nodes, spec.meta.cores or math.inf
        agent = Agent(spec, spaces, [0])
        self.may_use_gpu = devices.wants_gpu(spec, agent)
        self.trial_bytes = max(1, agent.nbytes) * spec.meta.max_session
        gpu_memory = (self.may_use_gpu and devices.gpu_memory()) or UNKNOWN_GPU_BYTES
        self.most_sharers = max(1, int(gpu_memory * MEMORY_SHARE // devices.gpu_bytes(spec, agent)))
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

    def reserve(self, trials: int) -> Reservation:
        """Runs as many of `trials` at once as fit, and shares out whatever the spec leaves open."""
        cpu, gpu = self.asked.cpu or 1, self.asked.gpu or 0
        with_gpus = [node for node in self.nodes if node.gpus >= 1 and node.cpus >= cpu]
        spread = self.asked.gpu is None and self.may_use_gpu and bool(with_gpus)
        nodes = with_gpus if spread else self.nodes
        least = PRECISION // self.most_sharers / PRECISION if spread else gpu  # of a GPU, for its memory to suffice
        in_memory = sum(
            min(_slots([node], cpu, least), max(1, int(node.memory * MEMORY_SHARE // self.trial_bytes)))
            for node in nodes
        )
        concurrent = min(trials, in_memory)
        limited = concurrent < min(trials, _slots(nodes, cpu, least))
        if spread:  # Ray fills one GPU before the next, so only the largest share that fits spreads the trials
            shares = (PRECISION // sharers / PRECISION for sharers in range(1, PRECISION))
            gpu = next(share for share in shares if _slots(nodes, cpu, share) >= concurrent)
        if self.asked.cpu is None:
            most = int(min(self.most_cores, max(node.cpus for node in nodes)))
            cpu = next(cores for cores in range(most, 0, -1) if _slots(nodes, cores, gpu) >= concurrent)
        return Reservation(cpu, gpu, concurrent, limited)


def _slots(nodes: list[Node], cpu: float, gpu: float) -> int:
    return sum(
        min(_fitting(node.cpus, cpu), _on_gpus(node.gpus, gpu)) if gpu else _fitting(node.cpus, cpu) for node in nodes
    )


def _on_gpus(gpus: float, share: float) -> int:
    return int(gpus) * _fitting(1, share) if share < 1 else _fitting(gpus, share)  # a share never spans two GPUs


def _fitting(amount: float, each: float) -> int:
    return round(amount * PRECISION) // round(each * PRECISION)
