"""Decides how a trial runs. The same spec on the same machine always gets the same plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from lab.agent import Agent
from lab.compile.toolchain import NoKernels, kernels
from lab.core.errors import warn
from lab.env import parallel
from lab.env.array import find_array_env
from lab.env.inspection import Findings
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.train import devices, resources
from lab.train.footprint import Footprint, measure, require_an_end, require_room

MEMORY_SHARE = 0.85
SPLIT_FRAMES, _SPLIT_UPDATES = 20_000, 1_000
"""A trial with fewer frames and updates than these, over all its sessions, ends before a second process would help."""
SPLIT_WORK = 2_000_000
"""Sessions times parameters times the rows of a batch. Below this, half of the sessions take about as long as all."""
_SPLIT_LOOPS = 20
"""A loop has no such overhead. It is quick, so it pays to split one that is this many times longer than those."""
_COMPILE_FRAMES = 1_000
"""A shorter run would not repay the tracing."""
LARGE_PARAMETERS = 50_000
"""From here a second process always pays, and so do threads for layers such as convolutions."""
_THREADED_DENSE_PARAMETERS = 1_000_000
"""Smaller nets of batched layers alone run faster on one thread than on several."""


@dataclass(frozen=True)
class Plan:
    groups: list[list[int]]
    """The sessions that each process trains."""
    concurrent: int
    """How many groups run at once."""
    threads: int
    """torch's threads in each. Like the grouping, this can change float rounding, so a resume keeps it."""
    device: str
    compiled: bool
    env_processes: int = 1
    """How many step each group's envs. This changes no result, so it may depend on the clock."""

    def continuing(self, earlier: dict[str, Any], spec: Spec, offered: int | None) -> "Plan":
        """For a trial whose checkpoints fix its groups. What changes its rounding stays as it was, where it can."""
        groups, automatic = with_added(earlier["groups"], self.groups), spec.net and spec.net.added.gpu == "auto"
        device = "cpu" if automatic and earlier["device"] == "cpu" else self.device
        fitting = self.concurrent * max(map(len, self.groups)) // max(map(len, groups))
        cores = _trial_cores(spec, offered)
        room = cores if device == "cpu" else self.concurrent
        concurrent = len(groups) if spec.meta.distributed else max(1, min(len(groups), room, fitting))
        threads = earlier["threads"] if device == earlier["device"] else 1 if device != "cpu" else cores // concurrent
        helped = min(self.env_processes, max(1, cores // concurrent))
        return Plan(groups, concurrent, max(1, threads), device, earlier["compiled"] and self.compiled, helped)


def evenly(numbers: Sequence[int], count: int) -> list[list[int]]:
    return [list(numbers[len(numbers) * i // count : len(numbers) * (i + 1) // count]) for i in range(count)]


def with_added(groups: list[list[int]], planned: list[list[int]]) -> list[list[int]]:
    """Sessions that a resume adds get groups of their own, as they are `planned` for a trial that has them all."""
    added = range(sum(map(len, groups)), sum(map(len, planned)))
    return [*groups, *evenly(added, min(len(added), len(planned)))]


def _trial_cores(spec: Spec, offered: int | None) -> int:
    return min(offered or resources.usable_cores(), spec.meta.cores or math.inf)  # type: ignore[return-value]


def make_plan(agent: Agent, findings: Findings, device: str, offered: int | None, trials: int) -> Plan:
    """For a pack of this many `trials`, each group has its sessions of them all."""
    spec, parameters = agent.spec, agent.nets.parameter_count
    sessions, cores = spec.meta.max_session, max(1, _trial_cores(spec, offered) // (1 + spec.meta.overlap))
    fitting, in_a_process = _sessions_that_fit(spec, measure(spec, agent.spaces), device, trials)
    most = devices.usable_gpus() if device == "cuda" else cores if worth_splitting(spec, agent, trials) else 1
    concurrent = min(cores, sessions, fitting, most)
    count = max(concurrent, math.ceil(sessions / min(in_a_process, fitting // concurrent)))
    count = sessions if agent.spaces.one_in_a_process else count
    if spec.meta.distributed:
        count = concurrent = sessions
    groups, share = evenly(range(sessions), count), max(1, cores // concurrent)
    threads = share if parameters >= (_THREADED_DENSE_PARAMETERS if agent.nets.batched else LARGE_PARAMETERS) else 1
    copies = len(groups[0]) * spec.env.num_envs
    slow = findings.step_seconds and median(findings.step_seconds) * copies * trials > parallel.WORTHWHILE_SECONDS
    helped = slow and findings.spaces.form == "single" and not find_array_env(spec.env)
    compiled = _compiles(spec, agent, threads, device)
    return Plan(groups, concurrent, threads, device, compiled, min(copies, share) if helped else 1)


def worth_splitting(spec: Spec, agent: Agent, trials: int = 1) -> bool:
    """Whether the run is long enough, and its envs or its updates have enough work in them to share out."""
    parameters, rows = agent.nets.parameter_count, trials * spec.meta.max_session
    frames, batch = rows * spec.session_frames, (spec.memory and spec.memory.get("batch_size")) or math.inf
    updates = frames * agent.algorithm.updates_per_frame
    long, longer = (frames >= times * SPLIT_FRAMES or updates >= times * _SPLIT_UPDATES for times in (1, _SPLIT_LOOPS))
    small = find_array_env(spec.env) and agent.nets.batched and rows * parameters * batch < SPLIT_WORK
    all_overhead = small and not (longer and spec.meta.compile and agent.repeats_itself)
    return (parameters >= LARGE_PARAMETERS or long) and not all_overhead


def find_room(spec: Spec, spaces: Spaces) -> str:
    """The device. Raises SpecError unless one session fits. It builds nothing large, so it can come before an agent."""
    require_an_end(spec, spaces)
    device, caution = _device(spec, spaces)
    together, here = spec.meta.max_session if spec.meta.distributed else 1, "this machine can give"
    who, memory = "the workers need" if together > 1 else "one session needs", resources.usable_memory() * MEMORY_SHARE
    require_room(spec, spaces, lambda one: together * one.in_main_memory(device), memory, who, here)
    room = resources.reservable(measure(spec, spaces).address_space(device))
    where = "a process here can reserve (see ulimit -v)"
    require_room(spec, spaces, lambda one: one.address_space(device), room, "one session reserves at least", where)
    if caution:
        warn(spec.source, f"agent.net.gpu: {caution}, so this runs on the CPU.")
    return device


def gpu_room(memory: float) -> float:
    """What a process that has a GPU of this size to itself can use for tensors."""
    return max(0, memory * MEMORY_SHARE - devices.PROCESS_BYTES)


def _sessions_that_fit(spec: Spec, footprint: Footprint, device: str, trials: int) -> tuple[int, int]:
    """Of each trial: on the machine, and in one process."""
    each = footprint.address_space(device)
    in_a_process = resources.reservable(each * (spec.meta.max_session * trials + 1)) // each
    if device == "cuda":
        in_a_process = min(in_a_process, gpu_room(devices.gpu_memory() or 0) // footprint.on_gpu)
    in_all = resources.usable_memory() * MEMORY_SHARE // footprint.in_main_memory(device)
    return max(1, int(in_all // trials)), max(1, int(in_a_process // trials))


def _device(spec: Spec, spaces: Spaces) -> tuple[str, str | None]:
    """With why it is not a GPU, if that is worth a warning."""
    footprint, asked = measure(spec, spaces), bool(spec.net and spec.net.added.gpu is True)
    if not devices.wants_gpu(spec, spaces, footprint.parameters):
        return "cpu", "workers of one model share it in main memory" if asked else None
    if obstacle := devices.gpu_obstacle():
        return "cpu", obstacle if asked or devices.has_unused_gpu() else None
    room = gpu_room(devices.gpu_memory() or 0)
    if asked:
        require_room(spec, spaces, lambda one: one.on_gpu, room, "one session needs", "the GPU can give")
    if footprint.on_gpu > room:
        return "cpu", f"one session needs {footprint.on_gpu / 1e9:.1f} GB, and the GPU can give {room / 1e9:.1f} GB"
    return "cuda", None


def _compiles(spec: Spec, agent: Agent, threads: int, device: str) -> bool:
    asked = spec.meta.compile
    slower = device == "cpu" and threads > 1 and agent.nets.batched  # the kernels use one thread
    if not asked or (asked == "auto" and (spec.session_frames < _COMPILE_FRAMES or slower)):
        return False
    racing = spec.meta.distributed and "workers of one model change its weights in the middle of each other's updates"
    obstacle, worth_telling = agent.compile_obstacle() or racing, asked is True
    if not obstacle and device == "cpu":
        try:
            kernels()
        except NoKernels as missing:
            obstacle, worth_telling = str(missing), True
    if obstacle and worth_telling:
        warn(spec.source, f"meta.compile: {obstacle}, so this runs eagerly.")
    return not obstacle
