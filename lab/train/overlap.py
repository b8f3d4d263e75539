"""`meta.overlap`: a copy of the agent collects the next round, while a thread learns from the last.

The two meet only between rounds, so no result depends on which is the faster.
"""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from typing import Any

import numpy as np
import torch

from lab.agent import Agent
from lab.algorithm.off_policy import OffPolicy
from lab.compile.arrays import ArrayFunction
from lab.core.errors import RunError, SpecError
from lab.core.state import State, Stateful, copied, equal
from lab.env.batch import EnvBatch
from lab.memory.base import Transition
from lab.ops.streams import Purpose, Streams, derive_seed
from lab.spaces.spaces import Columns
from lab.spec.released import began_by
from lab.train.rounds import RoundRunner

Steps = list[tuple[Any, ...]]
"""Each is a transition's fields, then its columns."""
FEWEST_STEPS = 128
"""In an off-policy round. Handing over a shorter one would cost more than overlapping gains."""
_OWN_STATE = "{name} changes its attributes as it acts, and acting and learning could not share them"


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
        _OWN_STATE.format(name=name): not equal(before, agent.learned()),
        "the env or a layer of the net draws from a global generator, which two threads cannot share": (
            agent.spaces.global_generators or any(net.stack.may_draw for net in agent.nets.built)
        ),
    }
    for reason in (reason for reason, holds in obstacles.items() if holds):
        raise SpecError(f"meta.overlap: cannot be used, since {reason}. Remove it.")


class _RoundBuffer:
    """The steps of one round: a transition's fields, and then its columns, each as `[length, S, E, ...]`."""

    bulk = ("arrays",)

    def __init__(self, length: int, device: torch.device | None) -> None:
        self.length, self.cursor, self.names = length, np.zeros(1, np.int64), list[str]()
        self.arrays: tuple[np.ndarray, ...] = ()
        self.writer, self.reader = ArrayFunction(self._write, self), ArrayFunction(self._read, self)
        for function in (self.writer, self.reader):
            function.compile(device)

    def __len__(self) -> int:
        return self.cursor.item()

    def add(self, transition: Transition[np.ndarray], columns: Columns) -> None:
        step = (*transition, *columns.values())
        if not self.arrays:
            self.names, self.arrays = list(columns), tuple(np.zeros((self.length, *x.shape), x.dtype) for x in step)
        self.writer(*transition, *(columns[name] for name in self.names))

    def next(self) -> tuple[Transition[np.ndarray], Columns]:
        step = self.reader()
        return Transition(*step[:7]), dict(zip(self.names, step[7:], strict=True))

    def take_over(self, other: "_RoundBuffer") -> None:
        self.names, self.arrays = other.names, self.arrays or tuple(map(np.empty_like, other.arrays))
        for ours, theirs in zip(self.arrays, other.arrays, strict=True):
            ours[...] = theirs
        self.cursor[0] = other.cursor[0] = 0

    def _write(self, *step: np.ndarray) -> None:
        for array, values in zip(self.arrays, step, strict=True):
            array[self.cursor[0]] = values
        self.cursor += 1

    def _read(self) -> list[np.ndarray]:
        step = [array.take(self.cursor[0], 0) for array in self.arrays]
        self.cursor += 1
        return step


class Overlap(Stateful):
    stored = "collector steps"

    def __init__(self, learner: Agent, collector: Agent, envs: Callable[[], EnvBatch]) -> None:
        self.learner, self.collector, self.envs, algorithm = learner, collector, envs, collector.algorithm
        setup, self.length = algorithm.setup, algorithm.horizon
        own = Streams([derive_seed(seed, Purpose.COLLECTOR) for seed in setup.seeds], setup.device)
        algorithm.random.load_state_dict(own.state_dict())
        if isinstance(algorithm, OffPolicy):
            steps = math.ceil(algorithm.options.training_frequency / setup.frames_per_step)
            self.length = steps * (1 if began_by(learner.spec.meta.defaults, "1.1") else -(-FEWEST_STEPS // steps))
        device = setup.device if learner.compiles_arrays else None
        self.collected, self.learned_from = _RoundBuffer(self.length, device), _RoundBuffer(self.length, device)
        self.loops = learner.can_loop and learner.compiles_arrays
        self.collecting = RoundRunner(collector, self._collect, self.length, learns=False)
        self.replaying = RoundRunner(learner, lambda: learner.store(*self.learned_from.next()), self.length)
        self.handed: State | None = None
        self.acting = threading.Lock()
        acts, learns = collector.updater.compiler, learner.updater.compiler
        if acts and learns:  # a CUDA graph is captured with no other thread at work
            acts.alone, learns.alone = self._after_learning, lambda: self.acting
        self.thread = ThreadPoolExecutor(
            1, "learner", *((torch.cuda.set_device, (setup.device,)) if setup.device.type == "cuda" else ())
        )
        self.learning: Future[None] | None = None
        self.race, self.began = Race(), math.nan
        sys.setswitchinterval(1e-4)  # or each return from native code waits 5 ms for the envs' Python

    @property
    def steps(self) -> Steps:
        fields, names = self.collected.arrays[:7], self.collected.names
        columns = dict(zip(names, self.collected.arrays[7:], strict=True))
        return [
            (*(x[at] for x in fields), {name: x[at] for name, x in columns.items()})
            for at in range(len(self.collected))
        ]

    @steps.setter
    def steps(self, steps: Steps) -> None:
        self.collected.cursor[0] = 0
        for *fields, columns in steps:
            self.collected.add(Transition(*fields), columns)

    def run(self, steps: int, interrupted: Callable[[], object]) -> None:
        """A full round waits for the next call, so that a report in between finds the learner idle."""
        if len(self.collected) == self.length:
            self.learned_from.take_over(self.collected)
            self.began = time.perf_counter()
            if self.race.at_once:
                self.learning = self.thread.submit(self.learn, self.length)
            else:
                self.learn(self.length)
        if self.loops:
            self.collecting.run(min(steps, self.length - len(self.collected)), interrupted)
        else:
            self._collect()
        if len(self.collected) == self.length:
            self.wait()
            self.race.note(time.perf_counter() - self.began)
            self.hand_over()

    def _collect(self) -> None:
        envs = self.envs()
        with self.acting:
            action = self.collector.act(envs.obs, envs.first)
        self.collected.add(envs.step(action), self.collector.columns | envs.columns)
        self.collector.algorithm.advance(envs.width)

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
        if steps := len(self.collected):
            self.learned_from.take_over(self.collected)
            self.learn(steps)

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
            raise RunError(f"meta.overlap: {_OWN_STATE.format(name=ours.spec.algorithm.name)}. Remove it.")
        ours.take_learned(theirs.learned())
        self.handed = copied(ours.learned())
        if theirs.observer.moments:
            ours.observer.mean.copy_(theirs.observer.mean)
            ours.observer.std.copy_(theirs.observer.std)

    @torch.no_grad()
    def learn(self, steps: int) -> None:
        while left := steps - len(self.learned_from):
            self.replaying.run(left) if self.loops else self.learner.observe(*self.learned_from.next())


class Race:
    """Whether a round is quicker with both sides `at_once`, or one after the other. The results are the same.

    The second way wins where there is no core to spare, or where both sides need Python and so wait for each other.
    """

    def __init__(self) -> None:
        self.at_once, self.rounds = True, 0
        self.seconds: dict[bool, deque[float]] = {True: deque(maxlen=3), False: deque(maxlen=3)}

    def note(self, seconds: float) -> None:
        """The way that has been the slower gets a round now and then."""
        if not math.isnan(seconds):
            self.seconds[self.at_once].append(seconds)
        self.rounds += 1
        quicker = min((True, False), key=lambda way: median(self.seconds[way] or [math.inf]))
        self.at_once = quicker != (self.rounds % 256 == 0 or (self.rounds > 4 and self.rounds.bit_count() == 1))
