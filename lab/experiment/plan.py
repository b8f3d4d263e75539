"""Checks that a spec can run, and decides how. The same spec on the same machine always gets the same plan."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, Literal

from lab.agent.agent import Agent
from lab.agent.idle import warn_of_idle_settings
from lab.algorithm.compiled import compile_obstacle
from lab.env import parallel
from lab.env.array import find_array_env
from lab.env.inspection import Findings, inspect_env
from lab.env.make import load_env_code
from lab.errors import SpecError, SpecWarning
from lab.experiment import devices, resources
from lab.experiment.evaluation import spare_steps
from lab.experiment.session import session_seed
from lab.ops.streams import Purpose, env_seed
from lab.processes import apart, torch_threads
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec, blaming

MEMORY_SHARE = 0.85
MAX_WORKERS, MAX_ENVS = 64, 2**20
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
    env_processes: int = 1
    """How many step each group's envs. This changes no result, so it may depend on the clock."""

    def continuing(self, earlier: dict[str, Any], spec: Spec, cores: int) -> "Plan":
        """For a trial whose checkpoints fix its groups. What changes its rounding stays as it was, where it can."""
        groups, automatic = earlier["groups"], spec.net and spec.net.options.gpu == "auto"
        device = "cpu" if automatic and earlier["device"] == "cpu" else self.device
        fitting = self.concurrent * max(map(len, self.groups)) // max(map(len, groups))
        room = cores if device == "cpu" else self.concurrent
        concurrent = len(groups) if spec.meta.distributed else max(1, min(len(groups), room, fitting))
        threads = earlier["threads"] if device == earlier["device"] else 1 if device != "cpu" else cores // concurrent
        helped = min(self.env_processes, max(1, cores // concurrent))
        return Plan(groups, concurrent, max(1, threads), device, earlier["compiled"] and self.compiled, helped)


def check(
    spec: Spec,
    cores: int | None = None,
    resuming: bool = False,
    depth: Literal["reset", "steps", "episode"] = "steps",
    here: bool = False,
) -> tuple[Spaces, Plan]:
    """Builds one session's env and agent, without training or writing. Raises SpecError if the spec cannot run.

    `depth` is how far the env is tried. That happens in a process of its own, unless `here`.
    """
    with blaming(spec.source), torch_threads(1):
        _require_within_limits(spec)
        for tracker in spec.trackers:
            tracker.cls.check(tracker.options)
        findings = _inspect(spec, depth, here)
        spaces = findings.spaces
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
            _hint_at_convolutions(spec, agent)
        cores = trial_cores(spec, cores)
        plan = _plan(spec, agent, cores)
        return spaces, replace(plan, env_processes=_env_processes(spec, plan, findings, cores))


def _require_within_limits(spec: Spec) -> None:
    sessions, most = spec.meta.max_session, max(MAX_WORKERS, 2 * resources.usable_cores())
    if spec.meta.distributed and sessions > most:
        raise SpecError(
            f"meta.max_session: with meta.distributed each session is a process, and the limit here is {most} "
            f"(it is {sessions}). Lower it."
        )
    evaluated = min(spec.meta.eval.num_envs, spec.meta.eval.final_episodes or spec.meta.eval.episodes)
    for key, envs in (("env.num_envs", spec.env.num_envs), ("meta.eval.num_envs", evaluated)):
        if sessions * envs > MAX_ENVS:
            raise SpecError(
                f"{key}: {sessions} sessions of {envs:,} make {sessions * envs:,} envs, and the limit is "
                f"{MAX_ENVS:,}. Lower it, or meta.max_session."
            )


def _inspect(spec: Spec, depth: str, here: bool) -> Findings:
    load_env_code(spec.env.name)
    inspect = partial(
        inspect_env,
        spec.env,
        convolutional=spec.convolutional,
        seed=env_seed(session_seed(spec, 0), Purpose.TRAINING_ENV, 0),
        steps=0 if depth == "reset" else spare_steps(spec)[0],
        thorough=depth == "episode",
    )
    findings = inspect() if here else apart(inspect, f"env.name: {spec.env.name}")
    for note in findings.notes:
        warnings.warn(f"{spec.source}: {note}", SpecWarning, stacklevel=1)
    return findings


def _hint_at_convolutions(spec: Spec, agent: Agent) -> None:
    images = [leaf for leaf in agent.spaces.observations.leaves if leaf.kind == "pixels" or len(leaf.env_shape) > 2]
    if images and spec.net and not spec.net_was_named and min(images[0].env_shape[:2]) > 1 and images[0].size >= 100:
        text = (
            f"agent.net.type: the observation has an image of shape {images[0].env_shape}, which {spec.net.name} "
            f'flattens. "ConvNet" usually learns better. To keep {spec.net.name} without this warning, name it.'
        )
        warnings.warn(f"{spec.source}: {text}", SpecWarning, stacklevel=1)


def _env_processes(spec: Spec, plan: Plan, findings: Findings, cores: int) -> int:
    copies = len(plan.groups[0]) * spec.env.num_envs
    slow = findings.step_seconds and median(findings.step_seconds) * copies > parallel.WORTHWHILE_SECONDS
    return max(1, min(copies, cores // plan.concurrent)) if slow and not find_array_env(spec.env, copies) else 1


def trial_cores(spec: Spec, offered: int | None = None) -> int:
    return min(offered or resources.usable_cores(), spec.meta.cores or math.inf)  # type: ignore[return-value]


def _warn_if_too_short(spec: Spec, agent: Agent) -> None:
    if spec.session_frames < (needed := agent.algorithm.first_update_frame):
        text = f"env.max_frame: the first update comes at frame {needed:,}, so this run learns nothing. Raise it."
        warnings.warn(f"{spec.source}: {text}", SpecWarning, stacklevel=1)


def _plan(spec: Spec, agent: Agent, cores: int) -> Plan:
    sessions, device = spec.meta.max_session, _device(spec, agent)
    updates = spec.session_frames * agent.algorithm.updates_per_frame
    parameters = sum(net.stack.params.numel() for net in agent.nets.built)
    fitting = _sessions_that_fit(spec, agent)
    large = parameters >= LARGE_PARAMETERS
    worthwhile = large or sessions * spec.session_frames >= SPLIT_FRAMES or sessions * updates >= SPLIT_UPDATES
    worthwhile &= not _all_overhead(spec, agent, parameters)
    concurrent = min(cores, sessions, fitting) if worthwhile and device == "cpu" else 1
    if device == "cuda":
        concurrent = min(cores, sessions, fitting, devices.usable_gpus())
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


def _device(spec: Spec, agent: Agent) -> str:
    obstacle = "workers of one model share it in main memory" if spec.meta.distributed else None
    if devices.wants_gpu(spec, agent) and not (obstacle := devices.gpu_obstacle()):
        return "cuda"
    if obstacle and spec.net and (spec.net.options.gpu is True or "torch" in obstacle):
        warnings.warn(f"{spec.source}: agent.net.gpu: {obstacle}, so this runs on the CPU.", SpecWarning, stacklevel=1)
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
