"""Checks that a spec can run, and decides how. The same spec on the same machine always gets the same plan."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from lab.agent.agent import Agent
from lab.agent.idle import warn_of_idle_settings
from lab.algorithm.compiled import compile_obstacle
from lab.env.array import find_array_env
from lab.env.make import inspect_env
from lab.errors import SpecError, SpecWarning
from lab.experiment import resources
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec, blaming

MEMORY_SHARE = 0.85
SPLIT_FRAMES, SPLIT_UPDATES = 20_000, 1_000
"""A trial with fewer frames and updates than these, over all its sessions, ends before a second process would help."""
SPLIT_WORK = 2_000_000
"""Sessions times parameters times the rows of a batch. Below this, half of the sessions take about as long as all."""
COMPILE_UPDATES = 20_000
"""Compiling takes about as long as this many updates gain from it; a little longer for DQN, and shorter for SAC."""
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

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Plan":
        return cls(*(record[name] for name in cls.__dataclass_fields__))


def check(spec: Spec, cores: int | None = None, resuming: bool = False) -> tuple[Spaces, Plan]:
    """Builds one session's env and agent, without training or writing. Raises SpecError if the spec cannot run."""
    with blaming(spec.source):
        for tracker in spec.trackers:
            tracker.cls.check(tracker.options)
        spaces = inspect_env(spec.env)
        try:
            agent = Agent(spec, spaces, [0])
        except MemoryError as error:
            raise SpecError(f"agent.memory.max_size: is more than this machine can hold ({error}). Lower it.") from None
        if spec.meta.init_from and not resuming:  # a checkpoint takes its place, so it may have gone by then
            from lab.experiment.warm_start import check_initial_weights

            check_initial_weights(agent)
        _warn_if_too_short(spec, agent)
        if not resuming:
            warn_of_idle_settings(agent)
        return spaces, _plan(spec, agent, trial_cores(spec, cores))


def trial_cores(spec: Spec, offered: int | None = None) -> int:
    return min(offered or resources.usable_cores(), spec.meta.cores or math.inf)  # type: ignore[return-value]


def _warn_if_too_short(spec: Spec, agent: Agent) -> None:
    if spec.session_frames < (needed := agent.algorithm.first_update_frame):
        text = f"env.max_frame: the first update comes at frame {needed:,}, so this run learns nothing. Raise it."
        warnings.warn(f"{spec.source}: {text}", SpecWarning, stacklevel=1)


def _plan(spec: Spec, agent: Agent, cores: int) -> Plan:
    sessions, device = spec.meta.max_session, _device(spec)
    updates = spec.session_frames * agent.algorithm.updates_per_frame
    parameters = sum(net.stack.params.numel() for net in agent.nets.built)
    fitting = _sessions_that_fit(spec, agent)
    large = parameters >= LARGE_PARAMETERS
    worthwhile = large or sessions * spec.session_frames >= SPLIT_FRAMES or sessions * updates >= SPLIT_UPDATES
    worthwhile &= not _all_overhead(spec, agent, parameters)
    concurrent = min(cores, sessions, fitting) if worthwhile and device == "cpu" else 1
    count = max(concurrent, math.ceil(sessions / (fitting // concurrent)))
    if spec.meta.distributed:
        count = concurrent = sessions
    groups = [list(range(sessions * index // count, sessions * (index + 1) // count)) for index in range(count)]
    threaded = parameters >= THREADED_DENSE_PARAMETERS if _all_batched(agent) else large
    threads = max(1, cores // concurrent) if threaded else 1
    return Plan(groups, concurrent, threads, device, _compiles(spec, agent, updates, device))


def _all_batched(agent: Agent) -> bool:
    return all(net.stack.batched for net in agent.nets.built)


def _all_overhead(spec: Spec, agent: Agent, parameters: int) -> bool:
    """Whether neither the envs nor the updates have enough work in them to share out."""
    sessions, rows = spec.meta.max_session, getattr(spec.memory and spec.memory.options, "batch_size", math.inf)
    batched = find_array_env(spec.env, sessions * spec.env.num_envs) and _all_batched(agent)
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


def _device(spec: Spec) -> str:
    wanted = spec.net and spec.net.options.gpu
    if wanted and torch.cuda.is_available() and not spec.meta.distributed:
        return "cuda"
    if wanted is True:
        reason = "workers of one model share it in main memory" if spec.meta.distributed else "there is no GPU"
        warnings.warn(f"{spec.source}: agent.net.gpu: {reason}, so this runs on the CPU.", SpecWarning, stacklevel=1)
    return "cpu"


def _compiles(spec: Spec, agent: Agent, updates: float, device: str) -> bool:
    asked = spec.meta.compile
    slower = device == "cpu" and any(net.stack.wide for net in agent.nets.built)  # it would lose oneDNN's products
    if not asked or (asked == "auto" and (updates < COMPILE_UPDATES or slower)):
        return False
    obstacle = compile_obstacle(agent.algorithm, bool(spec.meta.distributed), device)
    if obstacle and (asked is True or "compiler" in obstacle):
        warnings.warn(f"{spec.source}: meta.compile: {obstacle}, so this runs eagerly.", SpecWarning, stacklevel=1)
    return not obstacle
