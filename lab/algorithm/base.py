"""What every algorithm is given, and what it must provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lab import options as base_options
from lab.algorithm.compiled import Compiler
from lab.algorithm.metrics import MetricLog, Metrics
from lab.memory.base import MemoryKind, MemorySetup, Sample, Transition
from lab.memory.reward_scale import RewardScale
from lab.net import options as net_options
from lab.net.factory import NetFactory
from lab.net.network import Network
from lab.net.stepper import Stepper
from lab.ops.schedules import Schedule
from lab.ops.streams import Purpose, Streams, derive_seed, to_device
from lab.options import Fraction
from lab.registry import Choice
from lab.spaces.actions import ActionKind
from lab.spaces.spaces import Spaces
from lab.state import Stateful


@dataclass(frozen=True)
class Setup:
    seeds: Sequence[int]
    """One for each session."""
    envs: int
    spaces: Spaces
    max_frame: int
    device: torch.device
    nets: NetFactory
    memory: Choice | None
    reward_scale: RewardScale | None = None
    """With `env.normalize_reward`."""

    @property
    def sessions(self) -> int:
        return len(self.seeds)

    @property
    def net(self) -> Any:
        """The options under `agent.net`."""
        return self.nets.net and self.nets.net.options


class AlgorithmOptions(base_options.Options):
    gamma: Fraction = 0.99
    """The discount."""


class Algorithm(Stateful):
    """Options, `act` and `update`. Subclass `OnPolicy` or `OffPolicy`, which decide when to call `update`.

    Every tensor leads with the session axis. Tensors, numbers and nets kept as attributes are checkpointed.
    """

    Options: ClassVar[type[base_options.Options]] = AlgorithmOptions
    NetOptions: ClassVar[type[base_options.Options] | None] = net_options.NetOptions
    """The keys of `agent.net` that it acts on, beside the body's."""
    MemoryOptions: ClassVar[type[base_options.Options]] = base_options.Options
    """The keys of `agent.memory` that it acts on, beside the memory's."""
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("Discrete", "MultiDiscrete", "MultiBinary", "Box")
    memory_kinds: ClassVar[tuple[MemoryKind, ...]] = ()
    carries_state: ClassVar[bool] = False
    """Whether it can train a net that carries recurrent state through the episode."""
    has_greedy: ClassVar[bool] = True
    """If not, evaluation uses `act`."""
    traceable: ClassVar[bool] = False
    """Whether `act` and `update` have no Python-side state, so that `meta.compile` may trace them. Not inherited."""

    unsaved = ("counted", "schedules", "compiler")

    actor: Network
    """The net that acts, which is saved as the policy."""

    def __init__(self, options: Any, setup: Setup) -> None:
        self.options, self.setup, self.actions = options, setup, setup.spaces.actions
        self.frame = 0
        self.opt_steps = np.zeros(setup.sessions, np.int64)
        self.random = Streams([derive_seed(seed, Purpose.LEARNER) for seed in setup.seeds], setup.device)
        self.metrics = MetricLog(setup.sessions, setup.device)
        self.counted = np.ones(setup.sessions, np.int64)  # which sessions the current round is for
        self.schedules = {key.removesuffix("_spec"): value for key, value in options if isinstance(value, Schedule)}
        self.levels = {name: self._now(schedule) for name, schedule in self.schedules.items()}
        self.scheduled = {name: torch.tensor(level, device=setup.device) for name, level in self.levels.items()}
        """The present value of each `Schedule` option, by its name without `_spec`."""
        self.keep_episode_state(0)
        self.compiler: Compiler | None = None
        self.memory: Any = setup.memory and setup.memory.cls(setup.memory.options, self.memory_setup())
        self.takes_raw_rewards = False
        """Whether `observe` gets rewards before they are normalised, because its replay does that as it is read."""
        if setup.memory and setup.reward_scale:
            memory = setup.memory.cls
            self.takes_raw_rewards = memory.scales_rewards or memory.kind == "replay"
            if self.takes_raw_rewards and not memory.scales_rewards:
                self._scale_samples(setup.reward_scale)

    def _scale_samples(self, scale: RewardScale) -> None:
        """On the memory itself, so that it holds for an algorithm with an `observe` of its own too."""
        sample = self.memory.sample

        def scaled(*arguments: Any, **keywords: Any) -> Sample:
            batch: Sample = sample(*arguments, **keywords)
            return batch._replace(reward=scale(batch.reward)) if self.takes_raw_rewards else batch

        self.memory.sample = scaled

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        """Values for keys of `algorithm`, `memory`, `net` and `meta` that a spec leaves out."""
        return {}

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        """Exploring actions `[S, E, ...]`, from the first head of `actor`."""
        return self.actions.distribution(outputs).sample(random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return self.actions.distribution(outputs).mode()

    def note_behaviour(self, outputs: Tensor, action: Tensor) -> None:
        """Follows each `act` of a worker whose weights may have changed by the time that it learns from the step."""

    def keep_episode_state(self, size: int) -> None:
        """Makes `episode_state` `[S, E, size]`, which `act` changes in place. Each episode starts with zeros."""
        self.episode_state = torch.zeros(self.setup.sessions, self.setup.envs, size, device=self.setup.device)

    def begin_episodes(self, first: np.ndarray) -> None:
        """Clears `episode_state` where `first` `[S, E]` is set."""
        if self.episode_state.shape[-1] and first.any():
            self.episode_state.masked_fill_(to_device(first, self.setup.device).unsqueeze(-1), 0)

    def observe(self, transition: Transition[np.ndarray]) -> bool:
        """Takes one vector step, and learns if that is due. Says whether all sessions did."""
        raise NotImplementedError

    def descend(self, loss: Tensor, *nets: Network) -> None:
        """One optimiser step on `nets`. The loss is averaged within each session and summed over sessions."""
        if not loss.dim() or loss.shape[0] != self.setup.sessions:
            raise ValueError(f"the loss has shape {tuple(loss.shape)}, without the session axis. Leave out .mean().")
        total = loss.sum().div(loss.numel() // self.setup.sessions)
        grads = torch.autograd.grad(total, [leaf for net in nets for leaf in net.leaves], materialize_grads=True)
        for net in nets:
            net.step(grads[: len(net.leaves)])
            grads = grads[len(net.leaves) :]

    def optimize(self, update: Callable[..., Metrics], *arguments: Any) -> Metrics:
        """Runs one minibatch update, compiled if that is on, and counts and logs it."""
        with torch.enable_grad():
            metrics = self.compiler(update, *arguments) if self.compiler else update(*arguments)
        self.opt_steps += self.counted
        self.metrics.add(metrics)
        return metrics

    def advance(self, frames: int) -> None:
        """Moves the clock on, and `scheduled` with it."""
        self.frame += frames
        for name, schedule in self.schedules.items():
            if schedule.name != "no_decay" and (value := self._now(schedule)) != self.levels[name]:
                self.levels[name] = value
                self.scheduled[name].fill_(value)

    def _now(self, schedule: Schedule) -> float:
        return schedule.at(self.frame, self.setup.max_frame)

    def begin_round(self) -> None:
        """Brings the learning rates up to the current frame."""
        for stepper in self.steppers():
            stepper.schedule(self.frame, self.setup.max_frame)

    def steppers(self) -> list[Stepper]:
        return [net.stepper for net in self.setup.nets.built if net.stepper]

    def report(self, sessions: list[int]) -> list[dict[str, float]]:
        """For each of these sessions, the mean of each metric since its last report, and the scheduled values."""
        values = self.levels | ({"lr": self.actor.stepper.rate} if self.actor.stepper else {})
        return [means | values for means in self.metrics.take(sessions)]

    def memory_setup(self) -> MemorySetup:
        setup, gamma = self.setup, getattr(self.options, "gamma", 1.0)
        shapes = (setup.sessions, setup.envs, setup.spaces, setup.nets.observer.history)
        return MemorySetup(*shapes, gamma, self.horizon, setup.max_frame, setup.device, setup.reward_scale)

    def idle_settings(self) -> dict[str, str]:
        """The spec paths that cannot affect this algorithm as it was built, each with the reason."""
        return {}

    def cautions(self) -> list[str]:
        """Warnings about how it was built, each led by a spec path."""
        return []

    @property
    def horizon(self) -> int:
        """Vector steps in a rollout, or episodes in a round."""
        return 1

    @property
    def warming_up(self) -> bool:
        """While this holds, training takes uniformly random actions."""
        return False

    @property
    def first_update_frame(self) -> int:
        """At the earliest."""
        return 0

    @property
    def updates_per_frame(self) -> float:
        """Roughly. It decides whether compiling, or more processes, would pay."""
        return 0.0

    def values(self, obs: Tensor) -> Tensor | None:
        """Its estimate `[S, B]` of the return from each observation, if it learns one. The probes check this."""
        return None
