"""What a machine has, and what a pack reserves of it."""

import math
from typing import NamedTuple

PRECISION = 10_000
"""Ray counts resources in ten-thousandths."""


class Node(NamedTuple):
    cpus: float
    gpus: float
    memory: float
    gpu_memory: float | None = None
    """Of its smallest GPU."""


class Reservation(NamedTuple):
    cpu: float
    gpu: float
    concurrent: int
    """How many packs run at once."""
    memory: float = 0
    """Set only to keep a pack off nodes that are too small. An autoscaler may not know its node types' memory."""

    @property
    def bundle(self) -> dict[str, float]:
        """As Ray takes it."""
        amounts = {"CPU": self.cpu, "GPU": self.gpu, "memory": math.ceil(self.memory)}
        return {name: amount for name, amount in amounts.items() if amount}

    def with_gpu(self, share: float) -> "Reservation":
        """With at least that share of one GPU. Ray then runs fewer at once."""
        return self._replace(gpu=max(self.gpu, 1 if share > 0.5 else share))

    def slots(self, nodes: list[Node]) -> int:
        return count_slots([node for node in nodes if node.memory >= self.memory], self.cpu, self.gpu)


def count_slots(nodes: list[Node], cpu: float, gpu: float) -> int:
    def on_gpus(gpus: float) -> int:
        return int(gpus) * _fitting(1, gpu) if gpu < 1 else _fitting(gpus, gpu)  # a share never spans two GPUs

    return sum(min(_fitting(node.cpus, cpu), on_gpus(node.gpus)) if gpu else _fitting(node.cpus, cpu) for node in nodes)


def _fitting(amount: float, each: float) -> int:
    return round(amount * PRECISION) // round(each * PRECISION)
