"""Slow envs, stepped in several processes at once."""

import contextlib
import itertools
import os
import signal
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from lab.core.processes import end_child, process_context, start_child
from lab.core.snapshot import run_imports
from lab.core.state import State
from lab.env.base import Copies, Fault, Step
from lab.env.carried import GlobalDraws
from lab.env.gym_copies import NOBODY, GymCopies, Marker
from lab.spaces.spaces import Columns, Spaces
from lab.spec.env_options import EnvOptions

WORTHWHILE_SECONDS = 600e-6
"""A vector step that is quicker than this loses more to messages between processes than it gains."""


class Helpers:
    """Processes that hold envs for this one. Training and every evaluation use the same ones."""

    def __init__(self, count: int, imports: Sequence[str]) -> None:
        self.members: list[tuple[Any, Connection, Any]] = []  # the process, its pipe, and the copy that it is in
        self.slots = itertools.count()
        for _ in range(count):
            busy = process_context().RawValue("i", NOBODY)
            child = start_child(_serve, busy, imports)
            self.members.append((*child, busy))

    def draws(self) -> tuple[str, ...]:
        """The global generators that any of them has drawn from since the last call."""
        drawn: tuple[str, ...] = ()
        for _, pipe, _ in self.members:
            with contextlib.suppress(EOFError, OSError):  # the next step notices a dead helper
                pipe.send((None, None))
                drawn += pipe.recv()
        return drawn

    def close(self) -> None:
        for process, pipe, _ in self.members:
            with contextlib.suppress(OSError):
                pipe.send(None)
            end_child(process, 5)


class ParallelCopies(Copies):
    """This process steps the first share of the copies, and a helper each other share.

    The results are those of `GymCopies`, and so is the saved state, so the split can differ from run to run.
    """

    def __init__(
        self, options: EnvOptions, spaces: Spaces, count: int, mark: Marker, cut_at: int | None, helpers: Helpers
    ) -> None:
        super().__init__(count)
        self.helpers, self.slot = helpers.members[: count - 1], next(helpers.slots)
        edges = [count * index // (len(self.helpers) + 1) for index in range(len(self.helpers) + 2)]
        self.shares = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self.own, self.mark = GymCopies(options, spaces, edges[1], mark, cut_at), mark
        for (_, pipe, _), share in zip(self.helpers, self.shares[1:], strict=True):
            with contextlib.suppress(OSError):
                pipe.send((self.slot, partial(GymCopies, options, spaces, share.stop - share.start, cut_at=cut_at)))

    def reset(self, seeds: Sequence[int], statistics: Sequence[State]) -> np.ndarray:
        return np.concatenate(self._ask("reset", seeds, statistics))

    def step(self, actions: np.ndarray) -> Step:
        steps: list[Step] = self._ask("step", actions)
        fields = (
            None if shares[0] is None else np.concatenate(shares)
            for shares in zip(*(x[:7] for x in steps), strict=True)
        )

        def joined(parts: list[Any]) -> Columns:
            absent = [np.full(len(step.reward), np.nan) for step in steps]
            return {
                key: np.concatenate([own.get(key, blank) for own, blank in zip(parts, absent, strict=True)])
                for key in dict.fromkeys(itertools.chain(*parts))
            }

        return Step._make([*fields, joined([x.info for x in steps]), joined([x.columns for x in steps]), None])

    def statistics(self, copy: int) -> State:
        wanted = np.arange(len(self.live)) == copy
        return next(states[0] for states in self._ask("statistics", wanted) if states)

    def save(self) -> list[Any]:
        return [copy for share in self._ask("save") for copy in share]

    def load(self, saved: Sequence[Any], frames: np.ndarray) -> np.ndarray:
        lost, replaced = zip(*self._ask("load", saved, frames), strict=True)
        frames[:] = np.concatenate(replaced)
        return np.concatenate(lost)

    def close(self) -> None:
        self._ask("close")

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        requests = [
            (
                method,
                [argument[share] for argument in arguments],
                self.live[share],
                self.frame,
                self.evaluations and self.evaluations[share],
            )
            for share in self.shares
        ]
        for (_, pipe, _), request in zip(self.helpers, requests[1:], strict=True):
            with contextlib.suppress(OSError):  # a dead helper is noticed below
                pipe.send((self.slot, request))
        answers = [_answer(self.own, *requests[0])]
        for (process, pipe, busy), share in zip(self.helpers, self.shares[1:], strict=True):
            try:
                while not pipe.poll(1) and process.is_alive():  # its env's own children may hold the pipe open
                    self.mark(NOBODY if busy.value == NOBODY else share.start + busy.value)
                if not pipe.poll():
                    raise EOFError
                answers.append(pipe.recv())
            except (EOFError, OSError):
                # Go down as if the env had been in this process: whoever supervises it knows what to do.
                process.join()
                self.mark(NOBODY if busy.value == NOBODY else share.start + busy.value)
                os._exit(abs(process.exitcode or 1))
        self.mark(NOBODY)
        for share, (_, faults) in zip(self.shares, answers, strict=True):
            for fault in faults:
                self.live[share.start + fault.copy] = False
                self.faults.append(fault._replace(copy=share.start + fault.copy))
        return [result for result, _ in answers]


def _answer(copies: GymCopies, method: str, arguments: list[Any], *standing: Any) -> tuple[Any, list[Fault]]:
    (copies.live[:], copies.frame, copies.evaluations), copies.faults = standing, []
    if method == "statistics":
        return [copies.statistics(copy) for copy in np.flatnonzero(arguments[0]).tolist()], []
    result = getattr(copies, method)(*arguments)
    return (result, arguments[1]) if method == "load" else result, copies.faults


def _serve(pipe: Connection, busy: Any, imports: Sequence[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _carry_on)
    torch.set_num_threads(1)
    run_imports(imports)
    held: dict[int, GymCopies] = {}
    draws = GlobalDraws()
    with contextlib.suppress(EOFError, OSError):
        while message := pipe.recv():
            slot, request = message
            if slot is None:
                pipe.send(draws.take())
            elif slot not in held:
                held[slot] = request(lambda index: setattr(busy, "value", index))
            else:
                pipe.send(_answer(held.pop(slot) if request[0] == "close" else held[slot], *request))


def _carry_on(*_: object) -> None:
    """The parent still needs these envs for its last checkpoint. An env's own children would inherit SIG_IGN."""
