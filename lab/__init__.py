"""Lockstep Lab: deep reinforcement learning whose seeds train together. `__all__` is the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from lab import ops, testing
    from lab.algorithm import (
        A2C,
        A3C,
        ACER,
        BC,
        DDPG,
        DDQN,
        DQN,
        PPO,
        PPOSIL,
        PQN,
        QRDQN,
        SAC,
        SARSA,
        SIL,
        TD3,
        TD3BC,
        TQC,
        ActorCritic,
        CrossQ,
        DiscreteCrossQ,
        DiscreteSAC,
        DoubleDQN,
        Rainbow,
        Random,
        Reinforce,
        SoftActorCritic,
        VanillaDQN,
    )
    from lab.algorithm.base import Algorithm
    from lab.algorithm.off_policy import OffPolicy
    from lab.algorithm.on_policy import OnPolicy
    from lab.algorithm.policy_value import Experience
    from lab.algorithm.setup import Setup
    from lab.api import load_policy, load_spec, resume, run
    from lab.core.errors import Interrupted, RunError, SpecError, SpecWarning
    from lab.core.options import Count, Fraction, NonNegative, Options, PerRow, Positive, PositiveCount, Real, idle_if
    from lab.core.registry import register
    from lab.env.array import ArrayEnv
    from lab.env.curriculum import Progress
    from lab.memory.base import Memory, MemorySetup, Sample, Transition
    from lab.memory.rollout import Rollout
    from lab.net.base import Inputs, Net
    from lab.net.heads import Head
    from lab.net.network import Network
    from lab.net.options import CriticOptions, PolicyHeadOptions
    from lab.net.torch_optimizer import OptimizerSpec
    from lab.ops.schedules import Schedule
    from lab.ops.streams import Streams
    from lab.policy.policy import Policy
    from lab.report.comparison import Comparison, compare
    from lab.report.run import Run, load_run
    from lab.results.inventory import list_runs
    from lab.store.logs import Report
    from lab.track.base import Tracker

# Names load at first use, so that `--help` does not wait for torch, nor `load_policy` for pandas.
_HOMES = {
    "lab.policy.policy": "Policy",
    "lab.algorithm": "A2C A3C ACER ActorCritic BC CrossQ DDPG DDQN DQN DiscreteCrossQ DiscreteSAC DoubleDQN PPO "
    "PPOSIL PQN QRDQN Rainbow Random Reinforce SAC SARSA SIL SoftActorCritic TD3 TD3BC TQC VanillaDQN",
    "lab.algorithm.base": "Algorithm",
    "lab.algorithm.setup": "Setup",
    "lab.algorithm.off_policy": "OffPolicy",
    "lab.algorithm.on_policy": "OnPolicy",
    "lab.algorithm.policy_value": "Experience",
    "lab.report.comparison": "Comparison compare",
    "lab.results.inventory": "list_runs",
    "lab.report.run": "Run load_run",
    "lab.api": "load_policy load_spec resume run",
    "lab.env.array": "ArrayEnv",
    "lab.env.curriculum": "Progress",
    "lab.core.errors": "Interrupted RunError SpecError SpecWarning",
    "lab.store.logs": "Report",
    "lab.track.base": "Tracker",
    "lab.memory.base": "Memory MemorySetup Sample Transition",
    "lab.memory.rollout": "Rollout",
    "lab.net.base": "Inputs Net",
    "lab.net.heads": "Head",
    "lab.net.network": "Network",
    "lab.net.options": "CriticOptions PolicyHeadOptions",
    "lab.net.torch_optimizer": "OptimizerSpec",
    "lab.ops.schedules": "Schedule",
    "lab.ops.streams": "Streams",
    "lab.core.options": "Count Fraction NonNegative Options PerRow Positive PositiveCount Real idle_if",
    "lab.core.registry": "register",
    "torch": "Tensor",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = sorted([*_HOME_OF, "ops", "testing"])


def __getattr__(name: str) -> Any:
    if name in _HOME_OF:
        return getattr(importlib.import_module(_HOME_OF[name]), name)
    if name in __all__:
        return importlib.import_module(f"lab.{name}")
    raise AttributeError(f"module 'lab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
