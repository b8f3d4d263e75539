"""What every algorithm must provide, and what it gets for that."""

from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.descent import Learner, descend
from lab.algorithm.metrics import MetricLog, Metrics
from lab.algorithm.setup import Setup
from lab.compile.compiler import Compiler
from lab.core import options as base_options
from lab.core.options import Fraction, PerRow
from lab.core.row_values import Column, RowBlocks, RowNumber, RowsDiffer, column, evaluated
from lab.core.rows import has_rows
from lab.core.state import State, Stateful, declared
from lab.memory.base import Memory, MemoryKind, MemorySetup, Sample, Transition
from lab.memory.rewards import RewardScale
from lab.net import options as net_options
from lab.net.network import Network
from lab.net.recurrent import RecurrentNet
from lab.net.stepper import Stepper, TorchStepper
from lab.ops.schedules import Schedule
from lab.ops.streams import Purpose, Streams, derive_seed, to_device
from lab.spaces.actions import ActionKind


class AlgorithmOptions(base_options.Options):
    gamma: Fraction = 0.99
    """The discount."""

    def frames_for_some_updates(self, envs: int) -> int:
        """How long a `dev` run has to be."""
        return 0


class RowDiscount(base_options.Options):
    """The lab's own algorithms put this first. A user's new one keeps a plain `gamma` unless it asks."""

    gamma: PerRow[Fraction] = 0.99
    """The discount."""


def discount_of(options: base_options.Options) -> Column:
    """A user's options may have a `gamma` of their own making, or none."""
    gamma = dict(options).get("gamma", 1.0)
    return column(gamma) if isinstance(gamma, RowNumber) else float(gamma)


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
    """Whether `meta.compile` should try to trace `act` and `update`. What cannot be traced runs eagerly."""
    forms: ClassVar[dict[ActionKind, "type[Algorithm]"]] = {}
    """The classes that stand in for this one, and not for its subclasses, with other kinds of action."""
    not_by_row: ClassVar[tuple[str, ...]] = ()
    """The tensors and arrays of a user's subclass that do not lead with the session axis."""

    stored = "frame opt_steps random metrics episode_state memory takes_raw_rewards uncompiled"
    unsaved: ClassVar[tuple[str, ...]] = ("schedules", "levels", "scheduled", "compiler", "_logged", "_row")
    by_row = "opt_steps episode_state"

    actor: Network
    """The net that acts, which is saved as the policy."""
    memory: Memory

    def __init__(self, options: Any, setup: Setup) -> None:
        self.options, self.setup, self.actions = options, setup, setup.spaces.actions
        self.net_options: Any = setup.nets.net and setup.nets.net.added
        self.frame = 0
        self.opt_steps = np.zeros(setup.sessions, np.int64)
        self.random = Streams([derive_seed(seed, Purpose.LEARNER) for seed in setup.seeds], setup.device)
        self.metrics = MetricLog(setup.sessions, setup.device)
        self._logged: Metrics = {}
        self._row: int | None = None  # the session whose round this is, if it is not everyone's
        self.schedules = {
            key.removesuffix("_spec"): value for key, value in options if isinstance(value, Schedule | RowBlocks)
        }
        self.levels = {name: self._now(schedule) for name, schedule in self.schedules.items()}
        self.scheduled: dict[str, Any] = {
            name: RowNumber(torch.tensor(level[:, 0], dtype=torch.float32, device=setup.device))
            if isinstance(level, np.ndarray)
            else torch.tensor(level, device=setup.device)
            for name, level in self.levels.items()
        }
        """The present value of each `Schedule` option, by its name without `_spec`."""
        self.keep_episode_state(0)
        self.compiler: Compiler | None = None
        self.uncompiled: list[str] = []
        """The methods that have turned out not to be traceable."""
        self.memory = cast(Memory, setup.memory and self._build_memory(setup.memory.cls, setup.memory.options))
        self.takes_raw_rewards = False
        """Whether `observe` gets rewards before they are normalised, because its replay does that as it is read."""
        if setup.memory and setup.reward_scale:
            memory = setup.memory.cls
            self.takes_raw_rewards = memory.scales_rewards or memory.kind == "replay"
            if self.takes_raw_rewards and not memory.scales_rewards:
                self._scale_samples(setup.reward_scale)

    def _build_memory(self, cls: type[Memory], options: Any) -> Memory:
        return cls(options, self.memory_setup())

    def _scale_samples(self, scale: RewardScale) -> None:
        """On the memory itself, so that it holds for an algorithm with an `observe` of its own too."""
        sample = self.memory.sample

        def scaled(*arguments: Any, **keywords: Any) -> Sample:
            batch: Sample = sample(*arguments, **keywords)
            return batch._replace(reward=scale(batch.reward)) if self.takes_raw_rewards else batch

        self.memory.sample = scaled  # type: ignore[method-assign]

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        """Values for keys of `algorithm`, `memory`, `net` and `meta` that a spec leaves out."""
        return {}

    @classmethod
    def is_offline(cls, options: Any) -> bool:
        """Whether it learns from `agent.demos` alone. No env is then stepped, and frames count samples."""
        return False

    @classmethod
    def kinds_of_action(cls) -> tuple[ActionKind, ...]:
        return (*cls.action_kinds, *vars(cls).get("forms", ()))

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

    def descend(self, loss: Tensor, *nets: Learner, where: Tensor | None = None) -> None:
        """One optimiser step on `nets`, in all sessions or those with `where` `[S, 1]` set.

        The loss is averaged within each session and summed over sessions.
        """
        together = isinstance(self.net_options, net_options.SharedBodyOptions) and self.net_options.clip_together
        descend(loss, nets, self.setup.sessions, together, where)

    def log(self, **metrics: Tensor) -> None:
        """Adds columns to train.csv, from anywhere inside an update."""
        self._logged.update(metrics)

    def optimize(self, update: Callable[..., Metrics], *arguments: Any) -> Metrics:
        """Runs one minibatch update, compiled if that is on, and counts and logs it."""
        with torch.enable_grad():
            metrics = self.compiled(self._logging, update, *arguments)
        self.opt_steps += 1
        return metrics

    def optimize_each(
        self, update: Callable[..., Metrics], batch_of: Callable[..., Any], data: Any, picks: Tensor
    ) -> None:
        """`optimize(update, batch_of(data, pick))` for each pick along the first axis, compiled as a single call."""
        if not self.compiler or type(self).optimize is not Algorithm.optimize:
            for pick in picks:
                self.optimize(update, batch_of(data, pick))
            return
        with torch.enable_grad():
            self.compiler.repeat(self._on_batch, (batch_of, update, data), picks)
        self.opt_steps += len(picks)

    def compiled(self, method: Callable[..., Metrics], *arguments: Any) -> Metrics:
        """Calls a method that maps tensors to a dict of them, through a compiled program if that is on."""
        compiler = self.compiler
        # A round of whole episodes has random numbers of its own, and another length each time.
        with self.setup.nets.noise.on(self.random, loud=False):
            return compiler(method, *arguments) if compiler and compiler.random is self.random else method(*arguments)

    def _on_batch(
        self, batch_of: Callable[..., Any], update: Callable[..., Metrics], data: Any, pick: Tensor
    ) -> Metrics:
        self._logging(update, batch_of(data, pick))
        return {}

    def _logging(self, update: Callable[..., Metrics], *arguments: Any) -> Metrics:
        with self.setup.nets.noise.on(self.random):
            metrics = update(*arguments) | self._logged
        self._logged.clear()
        self.metrics.add(metrics, self._row)
        return metrics

    def compile_obstacle(self) -> str | None:
        """Why it is not worth trying to compile it, if it is not."""
        if not self.traceable:
            return f"{type(self).__name__} is not marked as traceable"
        if any(net.stack.may_draw for net in self.setup.nets.built):
            return "a layer of the net runs once for each session, with random numbers of its own"
        if any(isinstance(stepper, TorchStepper) for stepper in self.steppers()):
            return "one of torch's optimisers runs once for each session"
        return None

    def row_attributes(self, sessions: int) -> Iterator[tuple[object, str]]:
        yield from super().row_attributes(sessions)
        yield from self.setup.nets.row_attributes(sessions)
        numbers = (*self.setup.row_numbers, *self.scheduled.values())
        yield from ((number, "values") for number in numbers if isinstance(number, RowNumber))
        if self.setup.reward_scale:
            yield from self.setup.reward_scale.moments.row_attributes(sessions)
        common = declared(type(self), "not_by_row")
        yield from (
            (self, name) for name, x in self.undeclared().items() if name not in common and has_rows(x, sessions)
        )

    def advance(self, frames: int) -> None:
        """Moves the clock on, and `scheduled` with it."""
        self.frame += frames
        for name, schedule in self.schedules.items():
            if isinstance(schedule, RowBlocks):
                if schedule.moves:
                    self.levels[name] = self._now(schedule)
                    self.scheduled[name].values.copy_(torch.as_tensor(self.levels[name])[:, 0], non_blocking=True)
            elif schedule.name != "no_decay" and (value := self._now(schedule)) != self.levels[name]:
                self.levels[name] = value
                self.scheduled[name].fill_(value)

    def _now(self, schedule: Schedule | RowBlocks) -> Column:
        return evaluated(schedule, lambda one: one.at(self.frame, self.setup.max_frame))

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.advance(0)

    def begin_round(self) -> None:
        """Brings the learning rates up to the current frame."""
        for stepper in self.steppers():
            stepper.schedule(self.frame, self.setup.max_frame)

    def steppers(self) -> list[Stepper]:
        return [net.stepper for net in self.setup.nets.built if net.stepper]

    def report(self, sessions: list[int]) -> list[dict[str, float]]:
        """For each of these sessions, the mean of each metric since its last report, and the scheduled values."""
        idle: Container[str] = ()
        with suppress(RowsDiffer):
            idle = self.options.idle_keys()
        values = {name: level for name, level in self.levels.items() if f"{name}_spec.start_val" not in idle}
        values |= {"lr": self.actor.stepper.rate} if self.actor.stepper else {}
        return [
            means | {name: float(value[row, 0] if np.ndim(value) else value) for name, value in values.items()}  # type: ignore[index]
            for row, means in zip(sessions, self.metrics.take(sessions), strict=True)
        ]

    def memory_setup(self) -> MemorySetup:
        setup, gamma = self.setup, discount_of(self.options)
        bodies = filter(None, (setup.nets.net, setup.nets.critic_net))
        recurrent = any(issubclass(body.cls, RecurrentNet) and not body.get("seq_len") for body in bodies)
        shapes = (setup.sessions, setup.envs, setup.spaces, setup.nets.observer.history)
        return MemorySetup(
            *shapes,
            gamma,
            self.horizon,
            setup.max_frame,
            setup.device,
            setup.reward_scale,
            recurrent,
            setup.shape_reward,
            setup.make_env,
        )

    def idle_settings(self) -> dict[str, str]:
        """The spec paths that cannot affect this algorithm as it was built, each with the reason."""
        return {}

    def cautions(self) -> list[str]:
        """Warnings about how it was built, each led by a spec path."""
        return []

    def faults(self) -> list[str]:
        """Likewise, what would make a new run learn or act wrongly, so that it is refused."""
        head = next(iter(self.actor.models(0)[0].heads.values()))
        if self.setup.spaces.observations.mask_size and not head.per_action:
            return ["env.action_mask: the head that acts cannot obey masks. Make it with per_action=True."]
        return []

    @property
    def skips_idle(self) -> bool:
        """Whether it can pass over steps that meant nothing."""
        return not self.memory or self.memory.skips_idle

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
