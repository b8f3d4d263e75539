"""Runs many steps of training, with their updates, in one call of the kernels or as one CUDA graph."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from lab.agent import Agent
from lab.compile.checking import Stale
from lab.compile.loop import Loop
from lab.compile.tape import LoopTape, taped
from lab.core.errors import describe

MOMENT = 0.05
"""The seconds that Python should stay away at most, since it has to hear of an interruption."""
LONGEST = 256
"""The most steps on one tape."""


class RoundRunner:
    """The algorithm says which of the coming steps are alike. One pass of those is taped, and a `Loop` repeats it.

    Where its learning cannot be taped, as PPO's, or is not alike, as at a sync of the targets, the loop only collects.
    """

    stored = ""

    def __init__(
        self, agent: Agent, collect: Callable[[], None], most: int, longest: int = LONGEST, learns: bool = True
    ) -> None:
        """`collect` is one step without its learning. A call has at `most` so many, and a tape at most `longest`."""
        self.agent, self.algorithm, self.collect = agent, agent.algorithm, collect
        self.most, self.longest, self.learns = most, longest, learns
        self.loops: dict[Any, tuple[Loop, dict[tuple[int, str], int]]] = {}
        """Each with what a pass adds to the counters of those that are `counting`."""
        self.counting = self.algorithm, self.algorithm.memory
        self.tries: Counter[Any] = Counter()
        self.pace = 8.0
        """The steps that take about a `MOMENT`."""

    def run(self, steps: int, interrupted: Callable[[], object] = bool) -> None:
        """At least one step, and at most this many. `interrupted` is asked wherever Python has a part."""
        algorithm, began, done = self.algorithm, time.perf_counter(), 0

        def enough() -> object:
            return interrupted() or time.perf_counter() > began + 4 * MOMENT

        while not done or (done < min(steps, self.pace) and not enough()):
            left, wanted = steps - done, int(self.pace) + 1 - done
            length, alike = algorithm.repeating_steps() if self.learns and self.longest else (0, 0)
            times = min(left, alike, wanted + length) // length if 0 < length <= self.longest else 0
            if not (made := times and length * self._repeat(length, times, enough)):
                quiet = algorithm.steps_until_learning() if self.learns or algorithm.warming_up else left
                made = self._repeat(0, min(left, wanted, quiet), enough)
                if self.learns:
                    self.agent.learn_if_due()
            done += made
        self.pace = min(2 * self.pace, self.most, MOMENT * done / (time.perf_counter() - began))

    def _repeat(self, length: int, times: int, enough: Callable[[], object]) -> int:
        """Passes of `length` steps with their learning, or for 0, of one step without. Returns how many it made."""
        algorithm, key = self.algorithm, (length, self.algorithm.warming_up)
        if key in self.loops and self.loops[key][0].change():
            del self.loops[key], self.tries[key]
        if key not in self.loops:
            self.tries[key] += 1
            if self.tries[key] > 1 and self.tries[key].bit_count() == 1:  # ever more rarely
                self._tape(key, length)
                return 1
            if not length:
                self.collect()
            return int(not length)
        loop, counts = self.loops[key]
        made = loop.run(algorithm.frame, times, enough)
        if label := loop.play.pauses and loop.change():
            raise Stale(f"the env has changed {label}, which compiled code reads")
        for (owner, name), count in counts.items():
            setattr(self.counting[owner], name, getattr(self.counting[owner], name) + made * count)
        algorithm.advance(0)
        if length:
            algorithm.begin_round()
        return made

    def _tape(self, key: Any, length: int) -> None:
        algorithm, frame, before = self.algorithm, self.algorithm.frame, self._counters()
        with taped(LoopTape()) as tape:
            for _ in range(length or 1):
                self.collect()
                if length:
                    self.agent.learn_if_due()
        frames, after = algorithm.frame - frame, self._counters()
        counts = {name: after[name] - count for name, count in before.items() if after[name] != count}
        if tape.spoiled or not {*counts.values()} <= {frames, counts.get((0, "opt_steps"))}:
            return
        try:
            self.loops[key] = Loop(tape, frame, frames, self.most, self.agent.device), counts
        except Exception as error:  # this should cost speed, and not the run
            warnings.warn(
                f"meta.compile: a round runs eagerly, since joining it failed with {describe(error)}.", stacklevel=1
            )

    def _counters(self) -> dict[tuple[int, str], int]:
        held = {(owner, name): x for owner, one in enumerate(self.counting) for name, x in vars(one).items()}
        return {key: x for key, x in held.items() if type(x) is int} | {
            (0, "opt_steps"): self.algorithm.opt_steps.item(0)
        }
