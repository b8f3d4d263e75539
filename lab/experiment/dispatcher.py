"""Trains packs on Ray's workers, a segment at a time, while their trials' records are kept here.

Between two segments a pack is only its trials' checkpoints. That is where trials are pruned, or take after others.
Searches and studies drive it with routines: generators that yield what they wait for, and go on once that is true.
"""

import logging
import math
import pickle
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from pydash import group_by, pick

from lab.core.errors import RunError
from lab.core.snapshot import current
from lab.experiment.job import Segment
from lab.experiment.progress import Board, Onlookers, displaying, load_report
from lab.experiment.remote_job import RemoteJob
from lab.experiment.session import GPU_FULL
from lab.experiment.trial import Trial, deliver, next_segment
from lab.search.nodes import Reservation
from lab.search.placement import Placement, form_packs
from lab.search.ray_process import RayProcess
from lab.spec.spec import Spec
from lab.store.checkpoints import checkpoint_frames
from lab.store.records import read_record
from lab.store.run_folder import RunFolder, trial_records
from lab.store.trial_record import LOST_WORKER, Failure, TrialRecord, is_settled
from lab.train.events import Callback, Event, Note, Regrouped
from lab.train.plan import with_added

log = logging.getLogger("lab")
Condition = Callable[[], object]
Routine = Generator[Condition, None, None]
_POLL_SECONDS, _PATIENCE_SECONDS = 0.1, 60


@dataclass(eq=False)
class PackHandle:
    """A pack as the caller sees it."""

    specs: dict[int, Spec]
    """Of the trials that have yet to end."""
    labels: Mapping[int, dict[str, Any]]
    """What to add to each trial.json."""
    reservation: Reservation
    groups: list[list[int]] | None = None
    """Set if the worker may not choose them."""
    spread: bool = False
    """Whether each group has a worker of its own."""
    budgeted: bool = False
    """Whether the time budget ends it."""
    trials: dict[int, Trial] = field(default_factory=dict)
    """Those that have been opened."""
    closing: bool = False
    """Whether its present segment only closes trials."""
    stopped: bool = False
    """Whether that segment is being cut short."""
    failures: set[str] = field(default_factory=set)
    """Why Ray gave it up."""

    @property
    def open(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.is_open]


class Dispatcher:
    def __init__(
        self,
        spec: Spec,
        folder: RunFolder,
        ray: RayProcess,
        placement: Placement,
        interrupt: threading.Event,
        callback: Callback | None,
    ) -> None:
        ray.send("code", cloudpickle.dumps(current()))  # the user's code goes to Ray once, for all the jobs
        self.folder, self.ray, self.placement = folder, ray, placement
        self.interrupt, self.callback = interrupt, callback
        self.budget, self.deadline = spec.meta.search_time_budget or math.inf, math.inf
        self.routines: dict[Routine, Condition] = {}
        """With what each waits for. Where several could go on, the one that was spawned earlier does."""
        self.trials: dict[int, Trial] = {}
        """The open ones."""
        self.board = Board(spec.name, self.trials)
        self.jobs: dict[int, PackHandle] = {}
        self.working: set[int] = set()
        """The remote jobs that are not over, by number, and those of them that have a worker."""
        self.queued: list[Reservation] = []
        """Those that found no room when the routines were last asked."""
        self.first_nodes, self.complain_at = ray.up, time.monotonic() + _PATIENCE_SECONDS

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def run(self, routine: Routine) -> None:
        """Until every routine has ended, or the run is interrupted and every worker has checkpointed."""
        self.spawn([routine])
        onlookers = Onlookers(self.folder.path, self.interrupt)
        self.board.settled = sum(map(is_settled, trial_records(self.folder.path).values()))
        with displaying(self.board.console, self.board.line, self.board.table):
            try:
                while self._run_routines():
                    self.ray.ask_for(self.queued)
                    if message := self.ray.receive(_POLL_SECONDS):
                        self._receive(*message)
                    elif len(self.working) == len(self.jobs):  # no worker is waiting to begin
                        load_report()
                    self._complain_if_starved()
                    onlookers(self.board.share)
            except BaseException:
                self.interrupt.set()
                raise
            finally:
                for trial in sorted(self.trials.values(), key=lambda trial: bool(trial.error)):
                    trial.stop_reason = None
                    trial.close()

    def spawn(self, routines: Iterable[Routine]) -> Condition:
        """They run side by side. The condition is that all have ended."""
        spawned = dict.fromkeys(routines, lambda: True)
        self.routines |= spawned
        return lambda: self.routines.keys().isdisjoint(spawned)

    def train(self, specs: dict[int, Spec], labels: Mapping[int, dict[str, Any]]) -> Routine:
        """These trials to their end, in packs."""

        def progress(number: int) -> object:
            """Trials that have come equally far go on together."""
            status, groups = map(self._record(number).get, ("status", "groups"))
            return number if status == "failed" else (str(groups), status == "done")

        def to_the_end(pack: list[int]) -> Routine:
            reservation = self.placement.like(specs[pack[0]]).reserve(len(packs), len(pack))
            return self.advance(PackHandle({number: specs[number] for number in pack}, labels, reservation))

        formed = form_packs(self.folder, self.placement, specs, specs, len(specs))
        packs = [part for pack in formed for part in group_by(pack, progress).values()]
        self.board.total += len(specs)
        yield self.spawn(map(to_the_end, packs))

    def train_spread(self, spec: Spec) -> str:
        """One trial, with its sessions shared out over the cluster. Returns its status."""
        groups = with_added(self._record(0).get("groups", []), self.placement.groups(spec))
        spread = not spec.meta.distributed  # workers of one model share a machine's memory
        reservation = self.placement.reserve(len(groups) if spread else 1, len(groups[0]) / spec.meta.max_session)
        self.board.total = 1
        self.run(self.advance(PackHandle({0: spec}, {0: {}}, reservation, groups if spread else None, spread)))
        return str(self._record(0).get("status", "interrupted"))

    def refuse(self, number: int, reason: str, labels: dict[str, Any]) -> None:
        """For a trial whose values make no spec."""
        record = TrialRecord(self.folder.path / f"t{number}", number, None, labels)
        record.fail(Failure(reason))
        record.write()
        self.board.total += 1
        self.board.end(self.folder.path, number)

    def open(self, pack: PackHandle) -> None:
        for number in [number for number in pack.specs if number not in pack.trials]:
            formed = next((one for one in self.folder.record.get("packs", ()) if number in one), [number])
            spec, labels = pack.specs[number], pack.labels[number] | {"pack": formed}
            trial = Trial(self.folder.path, number, spec, self.interrupt, self.callback, **labels)
            self.trials[number] = pack.trials[number] = trial

    def advance(self, pack: PackHandle, until: float = math.inf) -> Routine:
        """Until each trial has reached `until`, or ended. One that has been asked to stop is brought to its end."""
        while pack.open or (pack.specs and not pack.trials):
            yield lambda: self._has_room(pack) or (self._is_late(pack) and not pack.trials)
            if self._is_late(pack):
                for trial in pack.open:
                    trial.stop("time_budget")
                if not pack.trials:
                    return
            self.open(pack)
            stopping = [trial for trial in pack.open if trial.stop_reason]
            trials = [trial for trial in stopping if "groups" in trial.record.data] if stopping else pack.open
            pack.closing, pack.stopped, pack.failures = bool(stopping), False, set()
            if trials:
                yield from self._train_segment(pack, next_segment(trials, until, quiet=True), trials[0].record.data)
            for trial in stopping or trials:
                for failure in pack.failures if trial.is_open else ():
                    trial.record.fail(Failure(failure, field=LOST_WORKER))
                reached = max(checkpoint_frames(trial.folder), default=0) >= until
                if stopping or not trial.record.unfinished or not (pack.stopped or reached):
                    self._close(trial)
            if not (pack.stopped or stopping or any(trial.stop_reason for trial in pack.open)):
                return

    def _train_segment(self, pack: PackHandle, segment: Segment, record: dict[str, Any]) -> Routine:
        planned = ({"groups": pack.groups} if pack.groups else {}) | pick(
            record, "groups", "threads", "device", "compiled"
        )
        for group in range(len(planned["groups"])) if pack.spread else [None]:
            yield lambda: self._has_room(pack)
            job = RemoteJob(segment, pack.reservation, bool(self.callback), planned, group, fixed=bool(pack.groups))
            self.jobs[self.ray.submit(pack.reservation, job)] = pack
        yield lambda: pack not in self.jobs.values()

    def _run_routines(self) -> bool:
        """Each as far as it can go. Says whether there is anything left to wait for."""
        while not self.interrupt.is_set():
            self.queued = []
            if not (routine := next((routine for routine, ready in self.routines.items() if ready()), None)):
                return bool(self.routines)
            if condition := next(routine, None):
                self.routines[routine] = condition
            else:
                del self.routines[routine]
        return bool(self.working)

    def _has_room(self, pack: PackHandle) -> bool:
        """The room grows in step with the cluster."""
        before, now = (pack.reservation.slots(nodes) or 1 for nodes in (self.first_nodes, self.ray.up))
        few = len(self.jobs) < pack.reservation.concurrent * max(before, now) // before
        taken = [one.reservation for one in (pack, *self.jobs.values())]
        few &= not self.jobs or sum(one.cpu for one in taken) <= self.placement.most_cores
        if few and self.ray.has_cores(taken):
            return True
        self.queued.append(pack.reservation)
        return False

    def _is_late(self, pack: PackHandle) -> bool:
        return pack.budgeted and self.out_of_time

    def _receive(self, kind: str, number: int, detail: Any) -> None:
        self.working.discard(number)
        if kind == "error":
            if not self.interrupt.is_set():
                raise RunError(f"Ray failed ({detail}). Resume the run.")
            self.working.clear()
            return
        pack = self.jobs[number]
        if kind == "lost":
            text = "Trial(s) %s lost their Ray worker, and go on from their last checkpoint."
            log.warning(text, ", ".join(str(trial.number) for trial in pack.open))
        elif kind == "failed":
            self.jobs.pop(number).failures.add(detail)
        else:
            self.deadline = min(self.deadline, time.monotonic() + self.budget)
            written = [self._deliver(pack, *message) for message in (pickle.loads(detail) if detail else ())]
            if kind == "over":
                del self.jobs[number]
                return
            self.working.add(number)
            asked = any(trial.stop_reason for trial in pack.open) or self._is_late(pack)
            pack.stopped |= self.interrupt.is_set() or (asked and not pack.closing)
            self.ray.send("reply", pack.stopped, all(written[-1:]))

    def _deliver(self, pack: PackHandle, numbers: Sequence[int], events: Sequence[Event]) -> bool:
        """Says whether every row so far is in its file."""
        if events and isinstance(last := events[-1], Failure) and last.field == GPU_FULL:
            if not pack.stopped:  # else another of its groups has run out too, or it stops anyway
                pack.reservation, pack.stopped = pack.reservation.with_gpu(2 * pack.reservation.gpu), True
            text = f"ran out of GPU memory, and go on with {pack.reservation.gpu:.0%} of a GPU"
            events = [*events[:-1], Note(f"Trial(s) {', '.join(map(str, numbers))} {text}.")]
        reply = deliver(pack.trials, numbers, events)
        for trial in (pack.trials[number] for number in numbers) if Regrouped in map(type, events) else ():
            if len(trial.record.data["groups"]) == 1 and not trial.record.unfinished and not trial.error:
                self._close(trial)  # it has left the batch, for a resume too
        return reply.rows_written

    def _close(self, trial: Trial) -> None:
        if self.trials.pop(trial.number, None):
            trial.close()
            self.board.end(self.folder.path, trial.number, trial)
            if trial.record.data["errors"]:
                self.folder.note(errors=[*self.folder.record["errors"], *trial.record.data["errors"]])

    def _record(self, number: int) -> dict[str, Any]:
        return read_record(self.folder.path / f"t{number}" / "trial.json")

    def _complain_if_starved(self) -> None:
        if self.working or not (self.jobs and self.ray.started):
            self.complain_at = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > self.complain_at:
            self.complain_at += 10 * _PATIENCE_SECONDS
            text = "No trial is running. Ray is starting a worker, or waiting for %g CPU(s) and %g GPU(s) on a node."
            log.warning(text, *next(iter(self.jobs.values())).reservation[:2])
