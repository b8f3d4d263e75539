"""Decides how a trial runs. The same spec on the same machine always gets the same plan."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from lab.agent import Agent
from lab.compile.toolchain import NoKernels, kernels
from lab.core.errors import SpecWarning
from lab.env import parallel
from lab.env.array import find_array_env
from lab.env.inspection import Findings
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.train import devices, resources
from lab.train.footprint import measure, require_an_end, require_room

MEMORY_SHARE = 0.85
SPLIT_FRAMES, SPLIT_UPDATES = 20_000, 1_000
"""A trial with fewer frames and updates than these, over all its sessions, ends before a second process would help."""
SPLIT_WORK = 2_000_000
"""Sessions times parameters times the rows of a batch. Below this, half of the sessions take about as long as all."""
COMPILE_FRAMES = 1_000
"""A shorter run would not repay the tracing."""
LARGE_PARAMETERS = 50_000
"""From here a second process always pays, and so do threads for layers such as convolutions."""
THREADED_DENSE_PARAMETERS = 1_000_000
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

    def continuing(self, earlier: dict[str, Any], spec: Spec, cores: int) -> "Plan":
        """For a trial whose checkpoints fix its groups. What changes its rounding stays as it was, where it can."""
        groups, automatic = with_added(earlier["groups"], self.groups), spec.net and spec.net.added.gpu == "auto"
        device = "cpu" if automatic and earlier["device"] == "cpu" else self.device
        fitting = self.concurrent * max(map(len, self.groups)) // max(map(len, groups))
        room = cores if device == "cpu" else self.concurrent
        concurrent = len(groups) if spec.meta.distributed else max(1, min(len(groups), room, fitting))
        threads = earlier["threads"] if device == earlier["device"] else 1 if device != "cpu" else cores // concurrent
        helped = min(self.env_processes, max(1, cores // concurrent))
        return Plan(groups, concurrent, max(1, threads), device, earlier["compiled"] and self.compiled, helped)


def _env_processes(spec: Spec, plan: Plan, findings: Findings, cores: int, trials: int) -> int:
    copies = len(plan.groups[0]) * spec.env.num_envs
    slow = findings.step_seconds and median(findings.step_seconds) * copies * trials > parallel.WORTHWHILE_SECONDS
    return (
        max(1, min(copies, cores // plan.concurrent))
        if slow and findings.spaces.form == "single" and not find_array_env(spec.env)
        else 1
    )


def evenly(numbers: Sequence[int], count: int) -> list[list[int]]:
    return [list(numbers[len(numbers) * i // count : len(numbers) * (i + 1) // count]) for i in range(count)]


def with_added(groups: list[list[int]], planned: list[list[int]]) -> list[list[int]]:
    """Sessions that a resume adds get groups of their own, as they are `planned` for a trial that has them all."""
    added = range(sum(map(len, groups)), sum(map(len, planned)))
    return [*groups, *evenly(added, min(len(added), len(planned)))]


def trial_cores(spec: Spec, offered: int | None = None) -> int:
    return min(offered or resources.usable_cores(), spec.meta.cores or math.inf)  # type: ignore[return-value]


def make_plan(spec: Spec, agent: Agent, findings: Findings, cores: int, trials: int = 1) -> Plan:
    """For a pack of this many `trials`, each group has its sessions of them all."""
    sessions, (device, caution) = spec.meta.max_session, find_room(spec, agent.spaces)
    if caution:
        warnings.warn(f"{spec.source}: agent.net.gpu: {caution}, so this runs on the CPU.", SpecWarning, stacklevel=1)
    cores = max(1, cores // (1 + spec.meta.overlap))
    parameters = agent.nets.parameter_count
    fitting, in_a_process = (
        max(1, count // trials) for count in _sessions_that_fit(spec, agent.spaces, device, trials)
    )
    large, worthwhile = parameters >= LARGE_PARAMETERS, worth_splitting(spec, agent, trials)
    concurrent = min(cores, sessions, fitting) if worthwhile and device == "cpu" else 1
    if device == "cuda":
        concurrent = min(cores, sessions, fitting, devices.usable_gpus())
    count = max(concurrent, math.ceil(sessions / min(in_a_process, fitting // concurrent)))
    if spec.meta.distributed:
        count = concurrent = sessions
    groups = evenly(range(sessions), count)
    threaded = parameters >= THREADED_DENSE_PARAMETERS if agent.nets.batched else large
    threads = max(1, cores // concurrent) if threaded else 1
    plan = Plan(groups, concurrent, threads, device, _compiles(spec, agent, threads, device))
    return replace(plan, env_processes=_env_processes(spec, plan, findings, cores, trials))


def worth_splitting(spec: Spec, agent: Agent, trials: int = 1) -> bool:
    parameters = agent.nets.parameter_count
    frames = trials * spec.meta.max_session * spec.session_frames
    long = frames >= SPLIT_FRAMES or frames * agent.algorithm.updates_per_frame >= SPLIT_UPDATES
    return (parameters >= LARGE_PARAMETERS or long) and not _all_overhead(spec, agent, trials * parameters)


def _all_overhead(spec: Spec, agent: Agent, parameters: int) -> bool:
    """Whether neither the envs nor the updates have enough work in them to share out."""
    sessions, rows = spec.meta.max_session, (spec.memory and spec.memory.get("batch_size")) or math.inf
    batched = find_array_env(spec.env) and agent.nets.batched
    return bool(batched and sessions * parameters * rows < SPLIT_WORK)


def find_room(spec: Spec, spaces: Spaces) -> tuple[str, str | None]:
    """The device, and why it is not a GPU if that is worth a warning. Raises SpecError unless one session fits.

    It builds nothing large, so it can come before an agent is built.
    """
    require_an_end(spec, spaces)
    device, caution = _device(spec, spaces)
    together, here = spec.meta.max_session if spec.meta.distributed else 1, "this machine can give"
    who, memory = "the workers need" if together > 1 else "one session needs", resources.usable_memory() * MEMORY_SHARE
    require_room(spec, spaces, lambda one: together * one.in_main_memory(device), memory, who, here)
    room = resources.reservable(measure(spec, spaces).address_space(device))
    where = "a process here can reserve (see ulimit -v)"
    require_room(spec, spaces, lambda one: one.address_space(device), room, "one session reserves at least", where)
    return device, caution


def gpu_room(memory: float) -> float:
    """What a process that has a GPU of this size to itself can use for tensors."""
    return max(0, memory * MEMORY_SHARE - devices.PROCESS_BYTES)


def _sessions_that_fit(spec: Spec, spaces: Spaces, device: str, trials: int) -> tuple[int, int]:
    """On the machine, and in one process."""
    footprint = measure(spec, spaces)
    each = footprint.address_space(device)
    in_a_process = resources.reservable(each * (spec.meta.max_session * trials + 1)) // each
    if device == "cuda":
        in_a_process = min(in_a_process, gpu_room(devices.gpu_memory() or 0) // footprint.on_gpu)
    return int(resources.usable_memory() * MEMORY_SHARE // footprint.in_main_memory(device)), int(in_a_process)


def _device(spec: Spec, spaces: Spaces) -> tuple[str, str | None]:
    footprint, asked = measure(spec, spaces), bool(spec.net and spec.net.added.gpu is True)
    if not devices.wants_gpu(spec, spaces, footprint.parameters):
        return "cpu", "workers of one model share it in main memory" if asked else None
    if obstacle := devices.gpu_obstacle():
        return "cpu", obstacle if asked or devices.has_idle_gpu() else None
    room = gpu_room(devices.gpu_memory() or 0)
    if asked:
        require_room(spec, spaces, lambda one: one.on_gpu, room, "one session needs", "the GPU can give")
    if footprint.on_gpu > room:
        return "cpu", f"one session needs {footprint.on_gpu / 1e9:.1f} GB, and the GPU can give {room / 1e9:.1f} GB"
    return "cuda", None


def _compiles(spec: Spec, agent: Agent, threads: int, device: str) -> bool:
    asked = spec.meta.compile
    slower = device == "cpu" and threads > 1 and agent.nets.batched  # the kernels use one thread
    if not asked or (asked == "auto" and (spec.session_frames < COMPILE_FRAMES or slower)):
        return False
    racing = spec.meta.distributed and "workers of one model change its weights in the middle of each other's updates"
    obstacle, worth_telling = agent.compile_obstacle() or racing, asked is True
    if not obstacle and device == "cpu":
        try:
            kernels()
        except NoKernels as missing:
            obstacle, worth_telling = str(missing), True
    if obstacle and worth_telling:
        warnings.warn(f"{spec.source}: meta.compile: {obstacle}, so this runs eagerly.", SpecWarning, stacklevel=1)
    return not obstacle
