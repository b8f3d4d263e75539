"""What `tuner.py` does only on a cluster: it follows the nodes, asks for more, and lets workers reach this one."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_TICK_SECONDS, _YIELD_SECONDS, _PROBE_SECONDS = 0.5, 5.0, 60.0
_Bundle = dict[str, float]


class Watcher(threading.Thread):
    """Waiting work is shown as placement groups, which are given up as soon as there is room for one.

    `request_resources` would outlive a killed run, and would add no node at all if the cluster could not add them all.
    """

    def __init__(self, tell: Callable[[Any], None], demand: Callable[[], list[_Bundle]], measures_gpus: bool) -> None:
        super().__init__(daemon=True)
        self.tell, self.demand, self.measures_gpus = tell, demand, measures_gpus
        self.gpu_memory: dict[str, int | None] = {}
        """For each kind of node."""
        self.asked: list[tuple[_Bundle, PlacementGroup]] = []
        self.quiet_until = 0.0
        self.known = self._survey()
        tell(self.known)

    def run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with contextlib.suppress(Exception):  # Tune reports a cluster that has gone
                self._ask()
                if (survey := self._survey()) != self.known:
                    self.known = survey
                    self.tell(survey)

    def _survey(self) -> tuple[list[Any], bool]:
        """Each node's size, and whether the cluster can grow."""
        nodes = [node for node in ray.nodes() if node["Alive"]]
        sizes = [
            (*(node["Resources"].get(name, 0) for name in ("CPU", "GPU", "memory")), self._gpu_memory(node))
            for node in nodes
        ]
        no_workers = not any(cpus for cpus, *_ in sizes)
        return sizes, no_workers or _has_autoscaler(nodes)

    def _gpu_memory(self, node: dict[str, Any]) -> int | None:
        """Ray does not tell it, so the node is asked."""
        if not (self.measures_gpus and node["Resources"].get("GPU")):
            return None
        if (kind := node.get("Labels", {}).get("ray.io/accelerator-type", node["NodeID"])) not in self.gpu_memory:
            there: Any = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            probe = ray.remote(num_cpus=0, max_calls=1, scheduling_strategy=there)(_own_gpu_memory)
            self.gpu_memory[kind] = None
            with contextlib.suppress(ray.exceptions.RayError):
                self.gpu_memory[kind] = ray.get(probe.remote(), timeout=_PROBE_SECONDS)
        return self.gpu_memory[kind]

    def _ask(self) -> None:
        if any(ray.util.placement_group_table(group)["state"] == "CREATED" for _, group in self.asked):
            self.quiet_until = time.monotonic() + _YIELD_SECONDS  # for the real work to take that room
        wanted, earlier, self.asked = list(self.demand()) * (time.monotonic() >= self.quiet_until), self.asked, []
        for bundle, group in earlier:
            if bundle in wanted:
                wanted.remove(bundle)
                self.asked.append((bundle, group))
            else:
                ray.util.remove_placement_group(group)
        self.asked += [(bundle, ray.util.placement_group([bundle])) for bundle in wanted]


class _Proxy:
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


def calling_here() -> Callable[..., Any]:
    """A function with which any worker can call another on this node, where the run folder is."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ray.remote(_Proxy).options(num_cpus=0, scheduling_strategy=here, max_restarts=-1, max_task_retries=3)
    proxy: Any = actor.remote()
    return lambda *call: ray.get(proxy.call.remote(*call))


def _has_autoscaler(nodes: list[dict[str, Any]]) -> bool:
    """Ray has no call for this. An autoscaler names each node's type: in a label, or in version 1, in its report."""
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report") or {}
    named = any(not kind.startswith("node_") for kind in report.get("active_nodes", ()))
    return named or any(node.get("Labels", {}).get("ray.io/node-group") for node in nodes)


def _own_gpu_memory() -> int | None:
    from lab.train.devices import gpu_memory

    return gpu_memory()
