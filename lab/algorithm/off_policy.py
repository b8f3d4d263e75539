"""The schedule of off-policy learning: rounds of replayed batches."""

import math
from typing import Any, ClassVar, cast

import numpy as np

from lab.algorithm.base import Algorithm, AlgorithmOptions
from lab.algorithm.setup import Setup
from lab.algorithm.updater import Metrics
from lab.compile.tape import can_repeat, repeatable
from lab.core.errors import SpecError
from lab.core.options import Count, Fraction, Options, PerRow, PositiveCount, idle_if
from lab.memory.base import MemoryKind, Sample
from lab.memory.wrappers import WithDemos
from lab.net.options import NetOptions, RegressionOptions, TargetOptions
from lab.ops.schedules import crossed, steps_to_cross

_ONLINE_KEYS = "training_start_step training_frequency training_iter training_batch_iter explore_var_spec action_noise"
_ROUND = """learn_if_due begin_round train optimize after_step update_targets
memory.sample memory.draw memory.without_absent memory.read memory.as_sample memory.update_priorities"""
"""The methods that a round calls. A loop can repeat the round only if all of them are `@repeatable`."""
_ONLINE_PATHS = (
    *(f"agent.algorithm.{key}" for key in (*_ONLINE_KEYS.split(), "ou_theta", "action_policy", "sde_sample_freq")),
    *("agent.memory.max_size", "agent.memory.use_cer", "env.num_envs"),
)


class OffPolicyOptions(AlgorithmOptions):
    training_start_step: Count = 1000
    """Rounds begin once more than this many frames are stored."""
    training_frequency: PositiveCount = 1
    """Frames between rounds. There is at most one round for each vector step."""
    training_iter: PositiveCount = 1
    """Batches drawn in a round. The default grows with `env.num_envs`."""
    training_batch_iter: PositiveCount = 1
    """Updates on each batch."""
    demo_share: Fraction = 0.5
    """The share of each batch that comes from `agent.demos`. At 1, no env is stepped."""

    def frames_for_some_updates(self, envs: int) -> int:
        return self.training_start_step + max(2 * envs * self.training_frequency, 500)


class TargetNetOptions(NetOptions, RegressionOptions, TargetOptions):
    pass


class OffPolicy(Algorithm):
    """Calls `update(sample)` on replayed batches, and keeps each `net.target()` following its original.

    If `update` returns an absolute `td_error` `[S, B]`, it sets the sampled transitions' priorities.
    """

    Options: ClassVar[type[Options]] = OffPolicyOptions
    NetOptions: ClassVar[type[Any] | None] = TargetNetOptions
    memory_kinds: ClassVar[tuple[MemoryKind, ...]] = ("replay",)
    reads_rewards: ClassVar[bool] = True
    """If not, demonstrations need only observations and actions."""
    return_size = 20.0
    usual_search = Algorithm.usual_search | {
        "agent.net.polyak_coef__loguniform": [0.003, 0.05],
        "agent.memory.n_step__choice": [1, 3, 10],
    }

    options: OffPolicyOptions

    @classmethod
    def is_offline(cls, options: Any) -> bool:
        return getattr(options, "demo_share", None) == 1

    @property
    def carries_state(self) -> bool:  # type: ignore[override]
        return self.memory.replayed_steps is not None

    def idle_settings(self) -> dict[str, str]:
        paths = ("agent.memory.burn_in", "agent.memory.bptt_steps")
        return (
            idle_if(
                "burn_in" in dict(self.memory.options) and not self.carries_state,
                "no net carries recurrent state",
                *paths,
            )
            | idle_if(not self.setup.demos, "agent.demos is not set", "agent.algorithm.demo_share")
            | idle_if(self.is_offline(self.options), "no env is stepped in offline learning", *_ONLINE_PATHS)
        )

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        return {"algorithm": {"training_iter": num_envs}, "memory": {"name": "Replay"}}

    def update(self, batch: Sample) -> Metrics:
        raise NotImplementedError

    @repeatable
    def train(self, batch: Sample) -> Metrics:
        return self.optimize(self.update, batch)

    @repeatable
    def update_targets(self, since: int) -> bool:
        """Moves the target nets if that has come due after frame `since`, or if it is due at every chance."""
        keys = self.setup.net
        if not isinstance(keys, TargetOptions):
            return False
        if due := keys.update_frequency == 1 or crossed(keys.update_frequency, since, self.frame):
            self.setup.updater.compiled(self._follow)
        return due

    def _follow(self) -> Metrics:
        for online in self.setup.nets.built:
            for target in online.targets:
                target.follow(online, self.setup.net.online_share)
        return {}

    @repeatable
    def learn_if_due(self) -> bool:
        options, before = self.options, self.frame - self.setup.frames_per_step
        if self.frame <= options.training_start_step:
            return False
        due = crossed(options.training_frequency, before, self.frame)
        if due:
            self.begin_round()
            for _ in range(options.training_iter):
                batch = self.memory.sample(self.random)
                for _ in range(options.training_batch_iter):
                    metrics = self.train(batch)
                if "td_error" in metrics:
                    self.memory.update_priorities(metrics["td_error"])
        self.after_step(before)
        return due

    def learn_offline(self) -> None:
        """One update on demonstrations, whose samples count as frames."""
        before, observer, demos = self.frame, self.setup.nets.observer, cast(WithDemos, self.memory).demos
        if observer.moments and not observer.moments.count.any():
            ends = [*2 ** np.arange(12), *range(4096, len(demos.steps.obs), 4096)]  # outliers show against the earlier
            for frames in filter(len, np.split(demos.steps.obs, ends)):
                observer.record(np.broadcast_to(frames, (self.setup.sessions, *frames.shape)))
                observer.refresh()
        self.advance(demos.options.batch_size)
        self.begin_round()
        self.train(demos.sample(self.random))
        self.after_step(before)

    @repeatable
    def after_step(self, before: int) -> None:
        self.update_targets(before)

    def rare_intervals(self) -> list[int]:
        """The frames between the things that it does apart from its rounds."""
        keys = self.setup.net
        return [keys.update_frequency] if isinstance(keys, TargetOptions) else []

    def steps_until_learning(self) -> int:
        options, step = self.options, self.setup.frames_per_step
        if can_repeat(self, "learn_if_due") and self.frame < options.training_start_step:
            return steps_to_cross(options.training_start_step, self.frame, step)
        if not can_repeat(self, "learn_if_due", "after_step", "update_targets"):
            return 1
        return min(
            steps_to_cross(one, self.frame, step) for one in (options.training_frequency, *self.rare_intervals())
        )

    def repeating_steps(self, rounds: int = 1, since: int | None = None) -> tuple[int, int]:
        """The same comes again after this many `rounds`. What is rare was last looked for at frame `since`."""
        options, step, frame = self.options, self.setup.frames_per_step, self.frame
        frames = math.lcm(options.training_frequency, step) * rounds
        if frame % frames or frame <= options.training_start_step or self.setup.spaces.has_absences:
            return 0, 0
        if not can_repeat(self, *_ROUND.split()):
            return 0, 0
        rare = [one for one in self.rare_intervals() if one > step and frames % one]
        ends = (one * ((frame if since is None else min(frame, since)) // one + 1) for one in rare)
        return frames // step, max(0, (min(ends, default=2**62) - 1 - frame) // step)

    @property
    def first_update_frame(self) -> int:
        return 0 if self.is_offline(self.options) else self.options.training_start_step + 1

    @property
    def updates_per_frame(self) -> float:
        options = self.options
        if self.is_offline(options):
            return 1 / self.memory.options.batch_size
        return (
            options.training_iter
            * options.training_batch_iter
            / max(options.training_frequency, self.setup.frames_per_step)
        )


class DelayedActorOptions(OffPolicyOptions):
    gamma: PerRow[Fraction] = 0.99
    """The discount."""
    policy_delay: PositiveCount = 1
    """Critic updates for each update of the actor and the targets."""


class OffPolicyActorCritic(OffPolicy):
    """Starts with random actions, and calls `update(sample, with_actor)`. Targets move when the actor does."""

    options: DelayedActorOptions

    def __init__(self, options: DelayedActorOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        if not self.actions.bounded:
            raise SpecError(
                f"agent.algorithm.name: {type(self).__name__} squashes actions between their bounds, and this env's "
                "have none. Bound them with a wrapper, or use PPO."
            )
        self.targets_moved = 0  # the frame at which they last did

    def update(self, batch: Sample, with_actor: bool = True) -> Metrics:
        raise NotImplementedError

    @repeatable
    def train(self, batch: Sample) -> Metrics:
        with_actor = (int(self.opt_steps[0]) + 1) % self.options.policy_delay == 0
        metrics = self.optimize(self.update, batch, with_actor)
        if with_actor and self.update_targets(self.targets_moved):
            self.targets_moved = self.frame
        return metrics

    @repeatable
    def after_step(self, before: int) -> None:
        pass

    def repeating_steps(self, rounds: int = 1, since: int | None = None) -> tuple[int, int]:
        return super().repeating_steps(self.options.policy_delay, self.targets_moved)

    @property
    @repeatable
    def warming_up(self) -> bool:
        return self.frame < self.options.training_start_step
