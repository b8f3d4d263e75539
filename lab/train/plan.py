"""Decides how a trial runs. The same spec on the same machine always gets the same plan."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from lab.agent import Agent
from lab.compile.toolchain import NoKernels, kernels
from lab.env import parallel
from lab.env.array import find_array_env
from lab.env.inspection import Findings
from lab.errors import SpecError, SpecWarning
from lab.spec.spec import Spec
from lab.train import devices, resources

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
    sessions, device = spec.meta.max_session, _device(spec, agent)
    cores = max(1, cores // (1 + spec.meta.overlap))
    parameters = agent.nets.parameter_count
    fitting = max(1, _sessions_that_fit(spec, agent) // trials)
    large, worthwhile = parameters >= LARGE_PARAMETERS, worth_splitting(spec, agent, trials)
    concurrent = min(cores, sessions, fitting) if worthwhile and device == "cpu" else 1
    if device == "cuda":
        concurrent = min(cores, sessions, fitting, devices.usable_gpus())
    count = max(concurrent, math.ceil(sessions / (fitting // concurrent)))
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


def _sessions_that_fit(spec: Spec, agent: Agent) -> int:
    needed, usable = max(1, agent.nbytes), resources.usable_memory() * MEMORY_SHARE
    together = spec.meta.max_session if spec.meta.distributed else 1
    if needed * together > usable:
        who = "the workers need" if together > 1 else "one session needs"
        raise SpecError(
            f"agent.memory: {who} {needed * together / 1e9:.1f} GB, "
            f"and this machine can give {usable / 1e9:.1f} GB. Lower agent.memory.max_size, or the size of a rollout."
        )
    return int(usable // needed)


def _device(spec: Spec, agent: Agent) -> str:
    obstacle = "workers of one model share it in main memory" if spec.meta.distributed else None
    if devices.wants_gpu(spec, agent) and not (obstacle := devices.gpu_obstacle()):
        return "cuda"
    if obstacle and spec.net and (spec.net.added.gpu is True or (not spec.meta.distributed and devices.has_idle_gpu())):
        warnings.warn(f"{spec.source}: agent.net.gpu: {obstacle}, so this runs on the CPU.", SpecWarning, stacklevel=1)
    return "cpu"


def _compiles(spec: Spec, agent: Agent, threads: int, device: str) -> bool:
    asked = spec.meta.compile
    slower = device == "cpu" and threads > 1 and agent.nets.batched  # the kernels use one thread
    if not asked or (asked == "auto" and (spec.session_frames < COMPILE_FRAMES or slower)):
        return False
    racing = spec.meta.distributed and "workers of one model change its weights in the middle of each other's updates"
    obstacle, worth_telling = agent.algorithm.compile_obstacle() or racing, asked is True
    if not obstacle and device == "cpu":
        try:
            kernels()
        except NoKernels as missing:
            obstacle, worth_telling = str(missing), True
    if obstacle and worth_telling:
        warnings.warn(f"{spec.source}: meta.compile: {obstacle}, so this runs eagerly.", SpecWarning, stacklevel=1)
    return not obstacle
