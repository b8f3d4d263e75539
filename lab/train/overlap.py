"""`meta.overlap`: a copy of the agent collects the next round, while a thread learns from the last.

The two meet only between rounds, so no result depends on which is the faster.
"""

import math
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from lab.agent import Agent
from lab.algorithm.off_policy import OffPolicy
from lab.core.errors import RunError, SpecError
from lab.core.state import State, Stateful, copied, equal
from lab.env.batch import EnvBatch
from lab.memory.base import Transition
from lab.ops.streams import Purpose, Streams, derive_seed

Steps = list[tuple[Any, ...]]
"""Each is a transition's fields, then its columns."""
OWN_STATE = "{name} changes its attributes as it acts, and acting and learning could not share them"


def check_overlap(agent: Agent) -> None:
    algorithm, name = agent.algorithm, agent.spec.algorithm.name
    before, shape = copied(agent.learned()), (algorithm.setup.sessions, algorithm.setup.envs)
    frames: np.ndarray = np.zeros((*shape, agent.spaces.observations.frame_size), agent.spaces.observations.dtype)
    with torch.no_grad():
        outputs = agent.new_actor(shape[1]).outputs(frames, np.ones(shape, bool))
        algorithm.act(outputs, algorithm.random)
    obstacles = {
        "the sessions are workers of one model": agent.spec.meta.distributed,
        f"{name} has no ratio to correct for an older policy. PPO, ACER and off-policy algorithms can overlap": not (
            isinstance(algorithm, OffPolicy) or algorithm.reads_behaviour
        ),
        OWN_STATE.format(name=name): not equal(before, agent.learned()),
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
        self.handed: State | None = None
        self.acting = threading.Lock()
        acts, learns = collector.updater.compiler, learner.updater.compiler
        if acts and learns:  # a CUDA graph is captured with no other thread at work
            acts.alone, learns.alone = self._after_learning, lambda: self.acting
        self.thread = ThreadPoolExecutor(
            1, "learner", *((torch.cuda.set_device, (setup.device,)) if setup.device.type == "cuda" else ())
        )
        self.learning: Future[None] | None = None
        sys.setswitchinterval(1e-4)  # or each return from native code waits 5 ms for the envs' Python

    def step(self, envs: EnvBatch) -> None:
        """A full round waits for the next step, so that a report in between finds the learner idle."""
        if len(self.steps) == self.length:
            self.learning, self.steps = self.thread.submit(self._learn, self.steps), []
        with self.acting:
            action = self.collector.act(envs.obs, envs.first)
        self.steps.append((*envs.step(action), self.collector.columns | (envs.columns or {})))
        self.collector.algorithm.advance(envs.width)
        if len(self.steps) == self.length:
            self.wait()
            self.hand_over()

    def wait(self) -> None:
        if learning := self.learning:
            self.learning = None
            learning.result()

    def _after_learning(self) -> AbstractContextManager[None]:
        self.acting.release()  # the learner may need it to finish
        try:
            self.wait()
        finally:
            self.acting.acquire()
        return nullcontext()

    def finish(self) -> None:
        """Learns from the last round too."""
        self.wait()
        if len(self.steps) == self.length:
            self._learn(self.steps)
            self.steps = []

    def hand_over(self) -> None:
        """Gives the collector all that the learner has learned."""
        theirs, ours = self.learner, self.collector
        for net, learned in zip(ours.nets.built, theirs.nets.built, strict=True):
            for copy, original in zip((net, *net.targets), (learned, *learned.targets), strict=True):
                copy.follow(original, 1)
            if not net.stack.batched:  # only then can a module have attributes that change
                for model, source in zip(net.stack.models, learned.stack.models, strict=True):
                    model.load_attributes(source.attributes(net.stack.usual), net.stack.usual)
        if self.handed is not None and not equal(self.handed, ours.learned()):
            raise RunError(f"meta.overlap: {OWN_STATE.format(name=ours.spec.algorithm.name)}. Remove it.")
        ours.take_learned(theirs.learned())
        self.handed = copied(ours.learned())
        if theirs.observer.moments:
            ours.observer.mean.copy_(theirs.observer.mean)
            ours.observer.std.copy_(theirs.observer.std)

    @torch.no_grad()
    def _learn(self, steps: Steps) -> None:
        for step in steps:
            self.learner.observe(Transition(*step[:-1]), step[-1])
