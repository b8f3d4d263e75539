"""Hands orders to Ray as it has room, and runs the routines that give them.

A routine is a generator. It yields what it is waiting for, and goes on once that is true.
"""

import itertools
import logging
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

import cloudpickle

from lab.core.errors import RunError
from lab.search.errand import Order, read_news
from lab.search.placement import Reservation
from lab.search.ray_process import RayProcess
from lab.search.shipping import Shipment
from lab.train.events import Hear

log = logging.getLogger("lab")
Routine = Generator[Callable[[], object], None, None]
POLL_SECONDS, PATIENCE_SECONDS = 0.1, 60


@dataclass
class Turn:
    """One order, from when it is handed over."""

    order: Order
    reservation: Reservation
    hear: Hear
    should_stop: Callable[[], bool]
    has_worker: bool = False
    stopped: bool = False
    over: bool = False
    failure: str | None = None


@dataclass(eq=False)
class Running:
    routine: Routine
    ready: Callable[[], object] = lambda: True
    done: bool = False


class Dispatcher:
    def __init__(self, ray: RayProcess, shipment: Shipment, interrupt: threading.Event) -> None:
        self.ray, self.interrupt = ray, interrupt
        self.routines: list[Running] = []
        self.turns: dict[int, Turn] = {}
        self.numbers = itertools.count()
        self.began: float | None = None
        """When the first turn had its worker."""
        self.complain_at = time.monotonic() + PATIENCE_SECONDS
        self.planned_for = ray.up
        self.queued: list[Reservation] = []
        """Those that found no room when the routines were last asked."""
        ray.send(cloudpickle.dumps(shipment))

    def spawn(self, routine: Routine) -> Running:
        """Where several could go on, the one that was spawned earlier does."""
        self.routines.append(running := Running(routine))
        return running

    def together(self, routines: Iterable[Routine]) -> Routine:
        spawned = [self.spawn(routine) for routine in routines]
        yield lambda: all(running.done for running in spawned)

    def has_room(self, reservation: Reservation) -> bool:
        """The room grows in step with the cluster."""
        before, now = (reservation.slots(nodes) or 1 for nodes in (self.planned_for, self.ray.up))
        if len(self.turns) < reservation.concurrent * max(before, now) // before:
            return True
        self.queued.append(reservation)
        return False

    def submit(self, turn: Turn) -> None:
        self.turns[number := next(self.numbers)] = turn
        self.ray.send((number, turn.reservation.bundle, pickle.dumps(turn.order)))

    def run(self, routine: Routine, chores: Iterable[Callable[[], None]]) -> None:
        """Until every routine has ended, or the run is interrupted and every worker has checkpointed."""
        self.spawn(routine)
        while True:
            while not self.interrupt.is_set() and (running := self._next_ready()):
                if (ready := next(running.routine, None)) is None:
                    running.done = True
                    self.routines.remove(running)
                else:
                    running.ready = ready
            at_work = any(turn.has_worker for turn in self.turns.values())
            if not self.routines or (self.interrupt.is_set() and not at_work):
                return
            self.ray.ask_for(self.queued)
            if message := self.ray.receive(POLL_SECONDS):
                self._hear(*message)
            self._complain_if_starved(at_work)
            for chore in chores:
                chore()

    def _next_ready(self) -> Running | None:
        self.queued = []
        return next((running for running in self.routines if running.ready()), None)

    def _hear(self, kind: str, number: int, detail: str | None) -> None:
        if kind == "error":
            if not self.interrupt.is_set():
                raise RunError(f"Ray failed ({detail}). Resume the run.")
            self.turns.clear()
        if not (turn := self.turns.get(number)):
            return
        if kind == "lost":
            turn.has_worker = False
            text = "Trial(s) %s lost their Ray worker, and go on from their last checkpoint."
            log.warning(text, ", ".join(map(str, turn.order.trials)))
        elif kind == "failed":
            turn.failure = detail
        else:
            turn.has_worker, self.began = True, self.began or time.monotonic()
            for trials, events in read_news(detail or "[]"):
                turn.hear(trials, events)
        if kind == "news":
            turn.stopped |= self.interrupt.is_set() or turn.should_stop()
            self.ray.send(turn.stopped)
        elif kind != "lost":
            self.turns.pop(number).over = True

    def _complain_if_starved(self, at_work: bool) -> None:
        if at_work or not (self.turns and self.ray.started):
            self.complain_at = time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > self.complain_at:
            self.complain_at += 10 * PATIENCE_SECONDS
            text = "No trial is running. Ray is starting a worker, or waiting for %g CPU(s) and %g GPU(s) on a node."
            log.warning(text, *next(iter(self.turns.values())).reservation[:2])
