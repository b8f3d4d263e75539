"""What every algorithm must provide, and what it gets for that."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lab.algorithm.setup import Setup
from lab.algorithm.updater import Learner, Metrics, Update, descend
from lab.compile.tape import Level, can_repeat, repeatable, taping
from lab.core import options as base_options
from lab.core.options import Fraction
from lab.core.state import Stateful
from lab.memory.base import MemoryKind, Transition
from lab.net import options as net_options
from lab.net.network import Network
from lab.ops.schedules import Schedules
from lab.ops.streams import Streams
from lab.spaces.actions import ActionKind


class AlgorithmOptions(base_options.Options):
    gamma: Fraction = 0.99
    """The discount."""

    def frames_for_some_updates(self, envs: int) -> int:
        """How long a `dev` run has to be."""
        return 0

    def in_reward_units(self) -> bool:
        """Whether a key is set that is meant in the env's units of reward. Rewards then stay as they are by default."""
        return False


class Algorithm(Stateful):
    """Options, `act` and `update`. Subclass `OnPolicy` or `OffPolicy`, which decide when to call `update`.

    Every tensor leads with the session axis. Whatever data it keeps in attributes is checkpointed.
    """

    Options: ClassVar[type[base_options.Options]] = AlgorithmOptions
    NetOptions: ClassVar[type[base_options.Options] | None] = net_options.NetOptions
    """The keys of `agent.net` that it acts on, beside the body's."""
    MemoryOptions: ClassVar[type[base_options.Options]] = base_options.Options
    """The keys of `agent.memory` that it acts on, beside the memory's."""
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("Discrete", "MultiDiscrete", "MultiBinary", "Box")
    forms: ClassVar[dict[ActionKind, "type[Algorithm]"]] = {}
    """The classes that stand in for this one, and not for its subclasses, with other kinds of action."""
    memory_kinds: ClassVar[tuple[MemoryKind, ...]] = ()
    traceable: ClassVar[bool] = False
    """Whether `meta.compile` should try to trace `act` and `update`. What cannot be traced runs eagerly."""
    carries_state: ClassVar[bool] = False
    """Whether it can train a net that carries recurrent state through the episode."""
    reads_behaviour: ClassVar[bool] = False
    """Whether it wants the column `outputs` of the net that acted, where that may be older than the one that learns."""
    has_greedy: ClassVar[bool] = True
    """If not, evaluation uses `act`."""
    return_size: ClassVar[float] = 5.0
    """The size of discounted return that its other defaults suit. `env.return_size` overrules it."""
    usual_search: ClassVar[dict[str, Any]] = {
        "agent.net.optim_spec.lr__loguniform": [1e-4, 3e-3],
        "agent.algorithm.gamma__choice": [0.9, 0.97, 0.99, 0.997],
    }
    """What `search` tunes if the spec has no such block. Keys that the spec lacks, or sets itself, are passed over."""
    unsaved: ClassVar[tuple[str, ...]] = ("scheduled",)

    actor: Network
    """The net that acts, which is saved as the policy."""

    def __init__(self, options: Any, setup: Setup) -> None:
        self.options, self.setup, self.actions, self.random = options, setup, setup.spaces.actions, setup.updater.random
        self.frame, self.opt_steps = 0, np.zeros(setup.sessions, np.int64)
        self.scheduled = Schedules(options, setup.max_frame, setup.device)
        """The present value of each `Schedule` option, by its name without `_spec`."""
        self.keep_episode_state(0)
        self.memory = setup.new_memory(self)

    # What a subclass replaces

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        """Values for keys of `algorithm`, `memory`, `net`, `env` and `meta` that a spec leaves out."""
        return {}

    @classmethod
    def is_offline(cls, options: Any) -> bool:
        """Whether it learns from `agent.demos` alone. No env is then stepped, and frames count samples."""
        return False

    def act(self, outputs: Tensor, random: Streams) -> Tensor:
        """Exploring actions `[S, E, ...]`, from the first head of `actor`."""
        return self.actions.distribution(outputs).sample(random)

    def greedy(self, outputs: Tensor) -> Tensor:
        return self.actions.distribution(outputs).mode()

    def probabilities(self, outputs: Tensor) -> Tensor | None:
        """Of each choice, if it acts by drawing from the softmax of its outputs."""
        return self.actions.softmax(outputs) if type(self).act is Algorithm.act else None

    def step_columns(self, outputs: Tensor, action: Tensor) -> dict[str, Tensor]:
        """Values `[S, E, ...]` to keep with the step that was just chosen. They come back in a batch's `columns`."""
        return {}

    @repeatable
    def observe(self, transition: Transition[np.ndarray]) -> bool:
        """Takes one vector step, and learns if that is due. Says whether all sessions did."""
        self.memory.add(transition)
        return self.learn_if_due()

    def learn_if_due(self) -> bool:
        raise NotImplementedError

    def values(self, obs: Tensor) -> Tensor | None:
        """Its estimate `[S, B]` of the return from each observation, if it learns one. The probes check this."""
        return None

    @property
    def horizon(self) -> int:
        """Vector steps in a rollout, or episodes in a round."""
        return 1

    @property
    @repeatable
    def warming_up(self) -> bool:
        """While this holds, training takes uniformly random actions."""
        return False

    # What it calls

    @repeatable
    def optimize(self, update: Update, *arguments: Any) -> Metrics:
        """Runs one minibatch update, compiled if that is on, and counts and logs it."""
        with torch.enable_grad():
            metrics = self.setup.updater.run(update, *arguments)
        self.opt_steps += 1
        return metrics

    def optimize_each(self, update: Update, batch_of: Callable[..., Any], data: Any, picks: Tensor) -> None:
        """`optimize(update, batch_of(data, pick))` for each pick along the first axis."""
        if not self.setup.updater.compiles or type(self).optimize is not Algorithm.optimize:
            for pick in picks:
                self.optimize(update, batch_of(data, pick))
            return
        with torch.enable_grad():
            self.setup.updater.run_each(update, batch_of, data, picks)
        self.opt_steps += len(picks)

    def descend(self, loss: Tensor, *nets: Learner, where: Tensor | None = None) -> None:
        """One optimiser step on `nets`, in all sessions or those with `where` `[S, 1]` set.

        The loss is averaged within each session and summed over sessions.
        """
        norm = descend(loss, nets, self.setup.sessions, getattr(self.setup.net, "clip_together", False), where)
        if norm is not None and self.setup.updater.logged is not None:
            self.setup.updater.unasked.setdefault("grad_norm" if self.actor in nets else "critic_grad_norm", norm)

    def log(self, **metrics: Tensor) -> None:
        """Adds columns to train.csv, each with the mean of the values since the last row."""
        self.setup.updater.log(metrics)

    @repeatable
    def begin_round(self) -> None:
        """Brings the learning rates up to the current frame."""
        for net in self.setup.nets.built:
            if net.stepper:
                net.stepper.schedule(self.frame, self.setup.max_frame)

    def keep_episode_state(self, size: int) -> None:
        """Makes `episode_state` `[S, E, size]`, which `act` changes in place. Each episode starts with zeros."""
        self.episode_state = torch.zeros(self.setup.sessions, self.setup.envs, size, device=self.setup.device)

    # What the lab calls

    @repeatable
    def advance(self, frames: int) -> None:
        self.frame += frames
        self.scheduled.move_to(self.frame)
        if (tape := taping.get()) is not None:
            tape += (Level(place, at, self.frame) for place, at in self.scheduled.courses())

    def begin_episodes(self, first: Tensor | np.ndarray) -> None:
        """Clears `episode_state` where `first` `[S, E]` is set."""
        if self.episode_state.shape[-1]:
            self.episode_state.masked_fill_(torch.as_tensor(first, device=self.setup.device).unsqueeze(-1), 0)

    def steps_until_learning(self) -> int:
        """Up to the next step after which `learn_if_due` may do anything. All that come before only fill the memory."""
        memory: Any = self.memory
        return memory.steps_until_ready() if can_repeat(self, "learn_if_due", "memory.ready") else 1

    def repeating_steps(self) -> tuple[int, int]:
        """If from here on it does just the same every so many steps: that number, and for how many steps it holds."""
        return 0, 0

    def row_parts(self) -> list[Any]:
        return [self.setup.nets, self.setup.rewards, *self.setup.row_numbers, *self.scheduled.values()]

    # What it tells the checks and the plan before a run

    @classmethod
    def kinds_of_action(cls) -> tuple[ActionKind, ...]:
        return (*cls.action_kinds, *vars(cls).get("forms", ()))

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
    def skips_absent(self) -> bool:
        """Whether it can pass over the steps that an agent was away for."""
        return not self.memory or self.memory.skips_absent

    @property
    def first_update_frame(self) -> int:
        """At the earliest."""
        return 0

    @property
    def updates_per_frame(self) -> float:
        """Roughly. It decides whether compiling, or more processes, would pay."""
        return 0.0
