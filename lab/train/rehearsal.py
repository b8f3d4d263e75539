"""Brings a throwaway agent to its updates within moments, however long its warm-up, its rollouts or its rounds."""

import contextlib
import copy
import itertools
import math
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lab.agent import Agent
from lab.core.errors import RunError, SpecError, blaming, describe_with_place, warn
from lab.core.processes import apart, torch_threads
from lab.env.generators import GLOBAL_GENERATORS, OwnGlobals
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.train.group import SessionGroup

_REAL_STEPS, _MOST_STEPS, MOST_CALLS = 32, 4096, 2**20
_PATIENCE_SECONDS = 10.0
"""How long a rehearsal waits for a round to come, and then for it to end."""
_WAITS = ("training_start_step", "training_frequency", "time_horizon", "num_step_returns")
_LOOPS = ("training_iter", "training_batch_iter", "training_epoch", "replay_ratio", "policy_delay")


class _LongRound(BaseException):
    """Not an Exception, so that an algorithm's own handlers let it through."""


class Rehearsal:
    """Takes an agent over. Within a round, only the first calls of each update are real, and the rest are counted."""

    def __init__(self, agent: Agent) -> None:
        algorithm: Any = agent.algorithm
        self.algorithm, self.last_frame, self.step_frames = algorithm, agent.spec.session_frames, agent.spec.step_frames
        self.calls: Counter[Any] = Counter()
        """Of the present round."""
        self.endless, self.deadline = False, math.inf
        algorithm.descend = self._counted(algorithm.descend, real=math.inf)
        algorithm.optimize = self._counted(algorithm.optimize, real=2)
        each, passes = algorithm.optimize_each, getattr(algorithm, "optimize_epochs", None)

        def few_minibatches(update: Any, batch_of: Any, data: Any, picks: Any) -> None:
            each(update, batch_of, data, picks[:2])

        def one_epoch(update: Any, steps: Any, epochs: int, size: int) -> None:
            self._count("epochs", epochs)
            passes(update, steps, min(1, epochs), size)  # type: ignore[misc]

        algorithm.optimize_each, algorithm.optimize_epochs = few_minibatches, one_epoch
        for memory in agent.memories:
            memory.sample = self._counted(memory.sample, real=2)  # type: ignore[method-assign]

    def play_round(self, step: Callable[[], object]) -> bool:
        """Steps until the agent has learned. False if it has not, in good time."""
        until = time.monotonic() + _PATIENCE_SECONDS
        for _ in range(_MOST_STEPS):
            if self.algorithm.frame >= self.last_frame or time.monotonic() > until:
                break
            self.calls.clear()
            self.deadline = time.monotonic() + _PATIENCE_SECONDS
            with contextlib.suppress(_LongRound):
                step()
            if self.calls:
                return True
        return False

    def skip_ahead(self) -> None:
        """To near the end of the run, which is past any warm-up of the algorithm's own."""
        frame, step = self.algorithm.frame, self.step_frames
        self.algorithm.advance(max(0, (self.last_frame - frame) // step - min(_MOST_STEPS, frame // step)) * step)

    def _counted(self, method: Callable[..., Any], real: float) -> Callable[..., Any]:
        results: dict[Any, Any] = {}

        def call(*arguments: Any, **keywords: Any) -> Any:
            key = method, arguments and getattr(arguments[0], "__code__", None)  # which update it is given
            if self._count(key) <= real:
                results[key] = method(*arguments, **keywords)
            return results[key]

        return call

    def _count(self, key: Any, calls: int = 1) -> int:
        self.calls[key] = count = self.calls[key] + calls
        self.endless |= count > MOST_CALLS
        if self.endless or (count > 2 and time.monotonic() > self.deadline):
            raise _LongRound
        return count


def hastened(spec: Spec, wait: int) -> Spec:
    """With rounds that are short and come within about `wait` steps, all in one thread."""
    run = spec.algorithm.get("bptt_steps") or 1
    limits = {f"agent.algorithm.{key}": max(1, wait // run) * run for key in _WAITS}
    limits |= {f"agent.algorithm.{key}": 1 for key in _LOOPS}
    limits["agent.memory.max_size"] = _MOST_STEPS * spec.env.num_envs
    alone = {"overlap": False, "distributed": False, "value_schedule": [], "stop_at_return": None}
    return capped(spec, limits).adjusted({f"meta.{key}": value for key, value in alone.items()})


def capped(spec: Spec, limits: Mapping[str, int]) -> Spec:
    values = ((f"{at}.{key}", value) for at, block in spec.blocks() for key, value in block if type(value) is int)
    return spec.adjusted({path: min(value, limits[path]) for path, value in values if path in limits})


@contextlib.contextmanager
def offstage() -> Iterator[None]:
    """As in a worker, but the global generators are put back, and nothing is shown or stopped at."""
    quiet = warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), contextlib.redirect_stdout(None)
    with contextlib.ExitStack() as stack:
        for context in (*quiet, torch_threads(1), torch.no_grad(), OwnGlobals(GLOBAL_GENERATORS, 0)):
            stack.enter_context(context)
        stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        sys.breakpointhook = lambda *_, **__: None
        yield


def rehearse(spec: Spec, spaces: Spaces) -> None:
    """Makes real updates on the env's own steps, early and late in the run. Raises SpecError if one fails."""
    subject = f"agent.algorithm: {spec.algorithm.name}"
    short = hastened(capped(spec, {"env.num_envs": 4, "agent.memory.batch_size": 1024}), 1024)

    def play() -> bool:
        try:
            with offstage():
                return _play(
                    SessionGroup(short, spaces, range(min(1 if spaces.one_in_a_process else 3, spec.meta.max_session)))
                )
        except (SpecError, RunError):
            raise
        except (Exception, SystemExit) as error:
            raise SpecError(f"{subject} failed in a trial update: {describe_with_place(error)}") from error

    with blaming(spec.source):
        learned = not spec.net or apart(play, subject)
    if not learned:
        warn(spec.source, f"{subject} made no update in a short trial, so its losses were not checked.")


def _play(group: SessionGroup) -> bool:
    """Whether it learned. The env is stepped only a few times, since it may be slow. Those steps then come again."""
    agent, seen, places = group.agent, list[Any](), itertools.cycle(range(_REAL_STEPS))
    observe = agent.observe

    def record(transition: Any, *rest: Any) -> None:
        if len(seen) == _REAL_STEPS - 1:  # so that they make an episode
            transition = transition._replace(truncated=~transition.terminated)
        seen.append(copy.deepcopy((transition, *rest)))
        observe(transition, *rest)

    def step() -> None:
        if len(seen) < _REAL_STEPS:
            group.step()
        else:
            transition, *rest = seen[next(places)]
            agent.act(transition.obs, transition.first)
            observe(transition, *rest)

    agent.observe = record  # type: ignore[method-assign, assignment]
    with contextlib.closing(group.envs):
        group.start()
        learned = (rehearsal := Rehearsal(agent)).play_round(step)
        if not rehearsal.endless:
            rehearsal.skip_ahead()
            learned |= rehearsal.play_round(step)
    for loss in agent.links.losses(agent.links.changes()):
        raise SpecError(f"agent.algorithm: {loss}")
    return learned
