"""Slow envs, stepped in several processes at once."""

import contextlib
import copyreg
import io
import itertools
import os
import pickle
import signal
from collections.abc import Sequence
from functools import partialmethod
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from lab.core.processes import end_child, process_context, start_child
from lab.core.snapshot import run_imports
from lab.env.generators import GlobalDraws
from lab.env.pool import NOBODY, Adapter, EnvSetup, Fault, Marker, Pool

WORTHWHILE_SECONDS = 600e-6
"""A vector step that is quicker than this loses more to messages between processes than it gains."""


class Helpers:
    """Processes that hold envs for this one. Training and every evaluation use the same ones."""

    def __init__(self, count: int, imports: Sequence[str]) -> None:
        self.members: list[tuple[Any, Connection, Any]] = []  # the process, its pipe, and the env that it is in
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


class ParallelPool(Pool):
    """A `Pool` in shares: this process steps the first, and a helper each other one.

    The results and the saved state are those of one pool, so the split can differ from run to run.
    """

    def __init__(self, setup: EnvSetup, count: int, mark: Marker, helpers: Helpers, elsewhere: bool = False) -> None:
        """If `elsewhere`, one helper has them all."""
        self.helpers, self.slot = helpers.members[: 1 if elsewhere else count - 1], next(helpers.slots)
        edges = [count * index // (len(self.helpers) + 1) for index in range(len(self.helpers) + 2)]
        edges = [0, 0, count] if elsewhere else edges
        self.shares = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        super().__init__(setup, count, mark)
        self.own = Pool(setup, edges[1], mark)
        for (_, pipe, _), share in zip(self.helpers, self.shares[1:], strict=True):
            with contextlib.suppress(OSError):
                pipe.send((self.slot, (setup, share.stop - share.start)))

    def _adapters(self) -> list[Adapter]:
        return []

    def move(self) -> None:
        actions = self.actions.reshape(len(self.live), -1, *self.actions.shape[1:])
        *arrays, self.info, columns = self._ask("step", actions)
        places = self.last, self.frames, self.reward, self.flags, self.env_return, *self.columns.values()
        for place, values in zip(places, (*arrays, *columns.values()), strict=True):
            place[...] = values

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Each argument, and each part of the result, has an entry for each env."""
        frame, evaluations = self.progress
        requests = [
            (method, [one[share] for one in arguments], self.live[share], (frame, evaluations and evaluations[share]))
            for share in self.shares
        ]
        for (_, pipe, _), request in zip(self.helpers, requests[1:], strict=True):
            with contextlib.suppress(OSError):  # a dead helper is noticed below
                _send(pipe, (self.slot, request))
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
                os._exit(min(abs(process.exitcode or 1), 255))  # the status of a crash on Windows fits no C int
        self.mark(NOBODY)
        for share, (_, faults) in zip(self.shares, answers, strict=True):
            for fault in faults:
                self.live[share.start + fault.env] = False
                self.faults.append(fault._replace(env=share.start + fault.env, step=self.clock.item()))
        return _joined([result for result, _ in answers], [share.stop - share.start for share in self.shares])

    reset, close = partialmethod(_ask, "reset"), partialmethod(_ask, "close")
    save, load, statistics = partialmethod(_ask, "save"), partialmethod(_ask, "load"), partialmethod(_ask, "statistics")


def _joined(shares: Sequence[Any], sizes: list[int]) -> Any:
    if isinstance(first := shares[0], tuple):  # flags have their seats on the last axis
        parts = zip(*shares, strict=True)
        return [np.hstack(own) if getattr(own[0], "dtype", "") == "bool" else _joined(own, sizes) for own in parts]
    if isinstance(first, dict):  # a share lacks the keys of `info` that none of its envs gave
        pairs, keys = list(zip(shares, sizes, strict=True)), dict.fromkeys(itertools.chain(*shares))
        return {key: np.concatenate([own.get(key, np.full(size, np.nan)) for own, size in pairs]) for key in keys}
    return np.concatenate(shares) if isinstance(first, np.ndarray) else [x for own in shares for x in own or ()]


def _answer(pool: Pool, method: str, arguments: list[Any], *standing: Any) -> tuple[Any, list[Fault]]:
    (pool.live[:], pool.progress), pool.faults = standing, []
    return getattr(pool, method)(*arguments), pool.faults


def _send(pipe: Connection, message: Any) -> None:
    """The pipe's own `send` would share each tensor of a checkpoint through a file descriptor."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduced}
    pickler.dump(message)
    pipe.send_bytes(buffer.getbuffer())


def _reduced(tensor: torch.Tensor) -> Any:
    """Plain pickling fails for torch's newer types, such as the uint32 of a RandomState."""
    torch.save(tensor, buffer := io.BytesIO())
    return _loaded, (buffer.getvalue(),)


def _loaded(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), weights_only=True)


def _serve(pipe: Connection, busy: Any, imports: Sequence[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _carry_on)
    torch.set_num_threads(1)
    run_imports(imports)
    held: dict[int, Pool] = {}
    draws = GlobalDraws()
    with contextlib.suppress(EOFError, OSError):
        while message := pipe.recv():
            slot, request = message
            if slot is None:
                pipe.send(draws.take())
            elif slot not in held:
                held[slot] = Pool(request[0], request[1], lambda index: setattr(busy, "value", index))
            else:
                _send(pipe, _answer(held.pop(slot) if request[0] == "close" else held[slot], *request))


def _carry_on(*_: object) -> None:
    """The parent still needs these envs for its last checkpoint. An env's own children would inherit SIG_IGN."""
