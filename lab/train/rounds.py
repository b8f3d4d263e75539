"""Runs many steps of training, with their updates, in one call of the kernels or as one CUDA graph."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from lab.agent import Agent
from lab.compile.checking import Stale
from lab.compile.loop import Loop, LoopTape, taped
from lab.env.batch import EnvBatch

MOMENT = 0.05
"""The seconds that Python should stay away at most, since it has to hear of an interruption."""
LONGEST = 256
"""Of the steps on one tape."""


class RoundRunner:
    """The algorithm says which of the coming steps are alike. One pass of those is taped, and a `Loop` repeats it.

    Where its learning cannot be taped, as PPO's, or is not alike, as at a sync of the targets, the loop only collects.
    """

    stored = ""

    def __init__(self, agent: Agent, envs: EnvBatch) -> None:
        self.agent, self.envs, self.algorithm = agent, envs, agent.algorithm
        self.loops: dict[Any, tuple[Loop, dict[str, Any]]] = {}
        """Each with what a pass adds to the algorithm's counters."""
        self.tries: Counter[Any] = Counter()
        self.pace = 8.0
        """The steps that take about a `MOMENT`."""

    def run(self, steps: int, interrupted: Callable[[int], object]) -> None:
        """At least one step, and at most this many."""
        algorithm, envs, began, first = self.algorithm, self.envs, time.perf_counter(), self.algorithm.frame
        left = envs.prepare(min(steps, int(self.pace) + 1))
        pool, width, deadline = envs.pool, envs.width, began + 4 * MOMENT

        def enough() -> object:
            return interrupted(pool.clock.item() * width) or pool.faults or time.perf_counter() > deadline

        while left:
            length, alike = algorithm.repeating_steps()
            if length > left and algorithm.frame == first and length <= min(steps, alike, LONGEST):
                left = envs.prepare(length)
            times = min(left, alike) // length if 0 < length <= LONGEST else 0
            if not (made := times and length * self._repeat(length, times, enough)):
                made = self._repeat(0, min(left, algorithm.steps_until_learning()), enough)
                self.agent.learn_if_due()
            left = 0 if enough() else left - made
        envs.collect()
        self.pace = min(2 * self.pace, MOMENT * (algorithm.frame - first) / width / (time.perf_counter() - began))

    def _repeat(self, length: int, times: int, enough: Callable[[], object]) -> int:
        """Passes of `length` steps with their learning, or for 0, of one step without. Returns how many it made."""
        algorithm, key = self.algorithm, (length, self.algorithm.warming_up)
        if key in self.loops and self.loops[key][0].change():
            del self.loops[key]
        if key not in self.loops:
            self.tries[key] += 1
            if self.tries[key] > 1 and self.tries[key].bit_count() == 1:  # ever more rarely
                self._tape(key, length)
                return 1
            if not length:
                self._collect()
            return int(not length)
        loop, counts = self.loops[key]
        made = loop.run(algorithm.frame, times, enough)
        if label := loop.play.pauses and loop.change():
            raise Stale(f"the env has changed {label}, which compiled code reads")
        for name, count in counts.items():
            setattr(algorithm, name, getattr(algorithm, name) + made * count)
        algorithm.advance(0)
        if length:
            algorithm.begin_round()
        return made

    def _tape(self, key: Any, length: int) -> None:
        algorithm, frame, before = self.algorithm, self.algorithm.frame, self._counters()
        with taped(LoopTape()) as tape:
            for _ in range(length or 1):
                self._collect()
                if length:
                    self.agent.learn_if_due()
        frames, after = algorithm.frame - frame, self._counters()
        counts = {name: after[name] - count for name, count in before.items() if after.get(name) != count}
        if not tape.spoiled and {*counts.values()} <= {frames, counts.get("opt_steps")}:
            self.loops[key] = Loop(tape, frame, frames, self.envs.most_steps, self.agent.device), counts

    def _collect(self) -> None:
        agent, envs = self.agent, self.envs
        agent.store(envs.step(agent.act(envs.obs, envs.first)), envs.columns)

    def _counters(self) -> dict[str, int]:
        held = vars(self.algorithm) | {"opt_steps": self.algorithm.opt_steps.item(0)}
        return {name: value for name, value in held.items() if type(value) is int}
