"""Slow envs, stepped in several processes at once."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from lab.env.base import Copies, Fault, Step
from lab.env.gym_copies import NOBODY, GymCopies, Marker
from lab.processes import ShippedComponents, exit_with_parent, process_context
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions

WORTHWHILE_SECONDS = 600e-6
"""A vector step that is quicker than this loses more to messages between processes than it gains."""


class ParallelCopies(Copies):
    """This process steps the first share of the copies, and a helper process each other share.

    The results are those of `GymCopies`, and so is the saved state, so the split can differ from run to run.
    """

    def __init__(
        self,
        options: EnvOptions,
        spaces: Spaces,
        count: int,
        mark: Marker,
        cut_at: int | None,
        processes: int,
        imports: Sequence[str],
    ) -> None:
        super().__init__(count)
        edges = [count * index // processes for index in range(processes + 1)]
        self.shares = [slice(start, stop) for start, stop in pairwise(edges)]
        self.own, self.mark = GymCopies(options, spaces, edges[1], mark, cut_at), mark
        context, self.helpers = process_context(), []
        for share in self.shares[1:]:
            pipe, far_end = context.Pipe()
            busy = context.RawValue("i", NOBODY)
            make = partial(GymCopies, options, spaces, share.stop - share.start, cut_at=cut_at)
            arguments = (far_end, busy, ShippedComponents(imports), make, os.getpid())
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            far_end.close()
            self.helpers.append((process, pipe, busy))

    def reset(self, seeds: Sequence[int]) -> np.ndarray:
        return np.concatenate(self._ask("reset", seeds))

    def step(self, actions: np.ndarray) -> Step:
        return Step(*map(np.concatenate, zip(*self._ask("step", actions), strict=True)))

    def save(self) -> list[Any]:
        return [copy for share in self._ask("save") for copy in share]

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        lost, replaced = zip(*self._ask("load", saved, frames), strict=True)
        frames[:] = np.concatenate(replaced)
        return np.concatenate(lost)

    def close(self) -> None:
        self.own.close()
        for process, pipe, _ in self.helpers:
            with contextlib.suppress(OSError):
                pipe.send(None)
            process.join(5)
            process.kill()

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        requests = [(method, self.live[share], [argument[share] for argument in arguments]) for share in self.shares]
        for (_, pipe, _), request in zip(self.helpers, requests[1:], strict=True):
            with contextlib.suppress(OSError):  # a dead helper is noticed below
                pipe.send(request)
        answers = [_answer(self.own, *requests[0])]
        for (process, pipe, busy), share in zip(self.helpers, self.shares[1:], strict=True):
            try:
                answers.append(pipe.recv())
            except (EOFError, OSError):
                # Go down as if the env had been in this process: whoever supervises it knows what to do.
                process.join()
                self.mark(NOBODY if busy.value == NOBODY else share.start + busy.value)
                os._exit(abs(process.exitcode or 1))
        for share, (_, faults) in zip(self.shares, answers, strict=True):
            for fault in faults:
                self.live[share.start + fault.copy] = False
                self.faults.append(fault._replace(copy=share.start + fault.copy))
        return [result for result, _ in answers]


def _answer(copies: GymCopies, method: str, live: np.ndarray, arguments: list[Any]) -> tuple[Any, list[Fault]]:
    copies.live[:], copies.faults = live, []
    result = getattr(copies, method)(*arguments)
    return (result, arguments[1]) if method == "load" else result, copies.faults


def _serve(
    pipe: Connection, busy: Any, components: ShippedComponents, make: Callable[[Marker], GymCopies], parent: int
) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the parent still needs these envs for its last checkpoint
    exit_with_parent(parent)
    torch.set_num_threads(1)
    components.install()
    copies = make(lambda index: setattr(busy, "value", index))
    with contextlib.suppress(EOFError, OSError), contextlib.closing(copies):
        while request := pipe.recv():
            pipe.send(_answer(copies, *request))


def repays_processes(options: EnvOptions, spaces: Spaces, count: int) -> bool:
    """Times a few steps of one env. The answer changes no result, so it may depend on the clock."""
    with contextlib.closing(GymCopies(options, spaces, 1, lambda index: None)) as copies:
        copies.reset([0])
        action, seconds = spaces.actions.to_env(np.zeros((1, *spaces.actions.shape), spaces.actions.dtype)), []
        for _ in range(9):
            began = time.perf_counter()
            copies.step(action)
            seconds.append(time.perf_counter() - began)
    return float(np.median(seconds)) * count > WORTHWHILE_SECONDS
