"""`meta.overlap`: a copy of the agent collects the next round, while a thread learns from the last.

The two meet only between rounds, so no result depends on which is the faster.
"""

import math
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from lab.agent import Agent
from lab.algorithm.behaviour import Behaviour
from lab.algorithm.off_policy import OffPolicy
from lab.core.errors import SpecError
from lab.core.state import Stateful
from lab.env.batch import EnvBatch
from lab.memory.base import Transition
from lab.ops.streams import Purpose, Streams, derive_seed, to_device

Steps = list[tuple[Any, ...]]
"""Each is a transition's fields, the net's outputs that chose its action, and its columns."""


def _acts_in_its_own_way(agent: Agent) -> bool:
    methods = (getattr(type(agent.algorithm), name, None) for name in ("act", "distribution"))
    return any(method and not method.__module__.startswith("lab.") for method in methods)


def check_overlap(agent: Agent) -> None:
    algorithm, name = agent.algorithm, agent.spec.algorithm.name
    obstacles = {
        "the sessions are workers of one model": agent.spec.meta.distributed,
        f"{name} has no ratio to correct for an older policy. PPO, ACER and off-policy algorithms can overlap": not (
            isinstance(algorithm, OffPolicy) or isinstance(getattr(algorithm, "behaviour", None), Behaviour)
        ),
        f"{name} acts in its own way and keeps state, which acting and learning could not share": _acts_in_its_own_way(
            agent
        )
        and algorithm.undeclared(),
        "the env or a layer of the net draws from a global generator, which two threads cannot share": (
            agent.spaces.global_generators or any(net.stack.may_draw for net in agent.nets.built)
        ),
    }
    for reason in (reason for reason, holds in obstacles.items() if holds):
        raise SpecError(f"meta.overlap: cannot be used, since {reason}. Remove it.")


class Overlap(Stateful):
    stored = "collector steps"

    def __init__(self, learner: Agent, collector: Agent) -> None:
        self.learner, self.collector, algorithm = learner, collector, collector.algorithm
        setup = algorithm.setup
        own = Streams([derive_seed(seed, Purpose.COLLECTOR) for seed in setup.seeds], setup.device)
        algorithm.random.load_state_dict(own.state_dict())
        off_policy = isinstance(algorithm, OffPolicy)
        self.length = (
            math.ceil(algorithm.options.training_frequency / setup.frames_per_step) if off_policy else algorithm.horizon
        )
        self.steps: Steps = []
        self.acts_in_its_own_way = _acts_in_its_own_way(learner)  # and so may read any net
        self.thread = ThreadPoolExecutor(
            1, "learner", *((torch.cuda.set_device, (setup.device,)) if setup.device.type == "cuda" else ())
        )
        self.learning: Future[None] | None = None
        sys.setswitchinterval(1e-4)  # or each return from native code waits 5 ms for the envs' Python

    def step(self, envs: EnvBatch) -> None:
        """A full round waits for the next step, so that a report in between finds the learner idle."""
        if len(self.steps) == self.length:
            self.learning, self.steps = self.thread.submit(self._learn, self.steps), []
        action, outputs = self.collector.act_and_tell(envs.obs, envs.first)
        self.steps.append((*envs.step(action), outputs, envs.columns))
        self.collector.algorithm.advance(envs.width)
        if len(self.steps) == self.length:
            self.wait()
            self.hand_over()

    def wait(self) -> None:
        if learning := self.learning:
            self.learning = None
            learning.result()

    def finish(self) -> None:
        """Learns from the last round too."""
        self.wait()
        if len(self.steps) == self.length:
            self._learn(self.steps)
            self.steps = []

    def hand_over(self) -> None:
        """Gives the collector the learner's policy."""
        theirs, ours = self.learner, self.collector
        for net, learned in zip(ours.nets.built, theirs.nets.built, strict=True):
            if net is ours.algorithm.actor or self.acts_in_its_own_way:
                for copy, original in zip((net, *net.targets), (learned, *learned.targets), strict=True):
                    copy.follow(original, 1)
        if theirs.observer.moments:
            ours.observer.mean.copy_(theirs.observer.mean)
            ours.observer.std.copy_(theirs.observer.std)

    @torch.no_grad()
    def _learn(self, steps: Steps) -> None:
        algorithm = self.learner.algorithm
        if isinstance(behaviour := getattr(algorithm, "behaviour", None), Behaviour):
            outputs, actions = (np.concatenate([step[field] for step in steps], 1) for field in (-2, 1))
            algorithm.note_behaviour(*(to_device(values, self.learner.device) for values in (outputs, actions)))
            behaviour.steps += behaviour.steps.pop().chunk(len(steps), 1)
        for step in steps:
            self.learner.observe(Transition(*step[:-2]), step[-1])
