"""Lockstep Lab: deep reinforcement learning whose seeds train together. `__all__` is the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lab import testing
    from lab.agent.policy import Policy
    from lab.algorithm.base import Algorithm, Setup
    from lab.algorithm.off_policy import OffPolicy
    from lab.algorithm.on_policy import OnPolicy
    from lab.analysis.run import Run, load_run
    from lab.api import load_policy, load_spec, resume, run
    from lab.env.array import ArrayEnv
    from lab.errors import Interrupted, RunError, SpecError, SpecWarning
    from lab.experiment.events import Report
    from lab.experiment.trackers.base import Tracker
    from lab.memory.base import Memory, MemorySetup, Sample, Transition
    from lab.memory.rollout import Rollout
    from lab.net.base import Inputs, Net
    from lab.net.options import CriticOptions, PolicyHeadOptions
    from lab.ops.schedules import Schedule
    from lab.ops.streams import Streams
    from lab.options import Options
    from lab.registry import register

__all__ = [
    "Algorithm",
    "ArrayEnv",
    "CriticOptions",
    "Inputs",
    "Interrupted",
    "Memory",
    "MemorySetup",
    "Net",
    "OffPolicy",
    "OnPolicy",
    "Options",
    "Policy",
    "PolicyHeadOptions",
    "Report",
    "Rollout",
    "Run",
    "RunError",
    "Sample",
    "Schedule",
    "Setup",
    "SpecError",
    "SpecWarning",
    "Streams",
    "Tracker",
    "Transition",
    "load_policy",
    "load_run",
    "load_spec",
    "register",
    "resume",
    "run",
    "testing",
]

# Names load at first use, so that `--help` does not wait for torch, nor `load_policy` for pandas.
_HOMES = {
    "agent.policy": ("Policy",),
    "algorithm.base": ("Algorithm", "Setup"),
    "algorithm.off_policy": ("OffPolicy",),
    "algorithm.on_policy": ("OnPolicy",),
    "analysis.run": ("Run", "load_run"),
    "api": ("load_policy", "load_spec", "resume", "run"),
    "env.array": ("ArrayEnv",),
    "errors": ("Interrupted", "RunError", "SpecError", "SpecWarning"),
    "experiment.events": ("Report",),
    "experiment.trackers.base": ("Tracker",),
    "memory.base": ("Memory", "MemorySetup", "Sample", "Transition"),
    "memory.rollout": ("Rollout",),
    "net.base": ("Inputs", "Net"),
    "net.options": ("CriticOptions", "PolicyHeadOptions"),
    "ops.schedules": ("Schedule",),
    "ops.streams": ("Streams",),
    "options": ("Options",),
    "registry": ("register",),
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("lab.testing")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"lab.{home}"), name)
    raise AttributeError(f"module 'lab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
