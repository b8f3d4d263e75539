"""Trains packs on Ray's workers, a stretch at a time, while their trials' records are kept here.

Between two stretches a pack is only its trials' checkpoints. That is where trials are pruned, or take after others.
"""

import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydash import group_by

from lab.experiment.pack import Pack
from lab.experiment.session import GPU_FULL
from lab.experiment.trial import Trial, deliver
from lab.search.board import Board
from lab.search.dispatch import Dispatcher, Routine, Turn
from lab.search.packs import Packer
from lab.search.placement import Placement, Reservation
from lab.search.shipping import Shipment
from lab.spec.load import spec_from_dict
from lab.spec.meta_options import MAX_TRIALS
from lab.spec.spec import Spec
from lab.store.checkpoints import checkpoint_frames
from lab.store.records import read_record
from lab.store.run_folder import RunFolder
from lab.store.trial_record import LOST_WORKER, Failure, SessionState, TrialRecord
from lab.train.events import Callback, Event, Hear, Note, Refused, Regrouped, Reply
from lab.train.fresh_report import FreshReport
from lab.train.plan import with_added

PLANNED = ("groups", "threads", "device", "compiled", "ends")


@dataclass
class Stretch:
    """The order that a worker gets. See `Pack`."""

    run: Path
    specs: dict[int, dict[str, Any]]
    reservation: Reservation
    planned: dict[str, Any]
    only_group: int | None
    until: float
    closing: bool
    baseline: bool
    failed: list[SessionState]
    done: set[int]
    awaits_reports: bool
    fixed: bool

    @property
    def trials(self) -> list[int]:
        return list(self.specs)

    def carry_out(self, shipment: Shipment, scratch: Path, run: Path, hear: Hear, stop: threading.Event) -> None:
        if not self.reservation.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would leave it the GPUs that others have reserved
        specs = {
            number: replace(spec_from_dict(raw), source=f"t{number}/spec.json")
            for number, raw in zip(self.specs, shipment.install(list(self.specs.values()), scratch), strict=True)
        }
        cores = max(1, int(self.reservation.cpu))
        pack = Pack(
            specs,
            cores=cores,
            earlier=run,
            planned=self.planned,
            only_group=self.only_group,
            shares_gpu=0 < self.reservation.gpu < 1,
            fixed=self.fixed,
        )
        pack.run(
            run,
            hear,
            stop,
            until=self.until,
            closing=self.closing,
            baseline=self.baseline,
            failed=self.failed,
            done=self.done,
            one_of_many=True,
        )


@dataclass
class Roster:
    """A pack as the driver sees it."""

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

    @property
    def open(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.is_open]


class OnRay:
    def __init__(
        self, spec: Spec, folder: RunFolder, dispatcher: Dispatcher, placement: Placement, callback: Callback | None
    ) -> None:
        self.folder, self.dispatcher, self.placement, self.callback = folder, dispatcher, placement, callback
        self.packer, self.board, self.seconds = (
            Packer(folder, placement),
            Board(spec.name),
            spec.meta.search_time_budget,
        )
        self.trials: dict[int, Trial] = {}
        """The open ones."""

    def run(self, routine: Routine) -> None:
        with self.board:
            try:
                self.dispatcher.run(routine, [self.board.refresh, FreshReport(self.folder.path)])
            except BaseException:
                self.dispatcher.interrupt.set()
                raise
            finally:
                for trial in sorted(self.trials.values(), key=lambda trial: bool(trial.error)):
                    trial.stop_reason = None
                    trial.close()

    @property
    def out_of_time(self) -> bool:
        began = self.dispatcher.began
        return bool(self.seconds and began and time.monotonic() >= began + self.seconds)

    def refuse(self, number: int, reason: str, labels: dict[str, Any]) -> None:
        """For a trial whose values make no spec."""
        record = TrialRecord(self.folder.path / f"t{number}", number, None, labels)
        record.fail(Failure(reason))
        record.write()
        self.board.end(self.folder.path, number)

    def open(self, roster: Roster) -> None:
        for number in [number for number in roster.specs if number not in roster.trials]:
            spec, labels = (
                roster.specs[number],
                roster.labels[number] | {"pack": list(self.packer.known.get(number, [number]))},
            )
            trial = Trial(
                self.folder.path, number, spec, self.dispatcher.interrupt, self.board.hear, self.callback, **labels
            )
            self.trials[number] = roster.trials[number] = trial
            self.board.start(number, spec, labels)

    def train(self, specs: dict[int, Spec], labels: Mapping[int, dict[str, Any]]) -> Routine:
        """These trials to their end, in packs."""

        def progress(number: int) -> str:
            """Trials that have come equally far go on together."""
            record = read_record(self.folder.path / f"t{number}" / "trial.json")
            return str(
                number if record.get("status") == "failed" else (record.get("groups"), record.get("status") == "done")
            )

        packs = [
            part for pack in self.packer.packs(specs, specs, len(specs)) for part in group_by(pack, progress).values()
        ]
        self.board.expect(len(specs))
        yield from self.dispatcher.together(
            self.advance(
                Roster(
                    {k: specs[k] for k in pack},
                    labels,
                    self.placement.like(specs[pack[0]]).reserve(len(packs), len(pack)),
                )
            )
            for pack in packs
        )

    def train_spread(self, spec: Spec) -> str:
        """One trial, with its sessions shared out over the cluster. Returns its status."""
        groups = with_added(
            read_record(self.folder.path / "t0" / "trial.json").get("groups", []), self.placement.groups(spec)
        )
        spread = not spec.meta.distributed  # workers of one model share a machine's memory
        reservation = self.placement.reserve(len(groups) if spread else 1, len(groups[0]) / spec.meta.max_session)
        self.board.expect(1)
        self.run(self.advance(Roster({0: spec}, {0: {}}, reservation, groups if spread else None, spread)))
        return str(read_record(self.folder.path / "t0" / "trial.json").get("status", "interrupted"))

    def advance(self, roster: Roster, until: float = math.inf) -> Routine:
        """Until each trial has reached `until`, or ended. One that has been asked to stop is brought to its end."""

        def late() -> bool:
            return roster.budgeted and self.out_of_time

        shared_out = 0 < roster.reservation.gpu < 1 and self.placement.asked.gpu is None and not roster.spread
        if roster.specs and shared_out:  # a search may have drawn larger sizes than those that it was planned for
            own = self.placement.like(next(iter(roster.specs.values())))
            roster.reservation = roster.reservation.with_gpu(own.reserve(MAX_TRIALS, len(roster.specs)).gpu)
        while roster.open or (roster.specs and not roster.trials):
            yield lambda: self.dispatcher.has_room(roster.reservation) or (late() and not roster.trials)
            if late():
                for trial in roster.open:
                    trial.stop("time_budget")
                if not roster.trials:
                    return
            self.open(roster)
            stopping = [trial for trial in roster.open if trial.stop_reason]
            trials = [trial for trial in stopping if "groups" in trial.record.data] if stopping else roster.open
            turns = [self._turn(roster, trials, until, group) for group in self._groups(roster) if trials]
            for turn in turns:
                yield lambda: self.dispatcher.has_room(roster.reservation)
                self.dispatcher.submit(turn)
            yield lambda turns=turns: all(turn.over for turn in turns)  # type: ignore[misc]
            cut_short = any(turn.stopped for turn in turns)
            for trial in stopping or trials:
                for failure in {turn.failure for turn in turns if turn.failure and trial.is_open}:
                    trial.record.fail(Failure(failure, field=LOST_WORKER))
                reached = max(checkpoint_frames(trial.folder), default=0) >= until
                if stopping or not trial.record.unfinished or not (cut_short or reached):
                    self._close(trial)
            if not (cut_short or stopping or any(trial.stop_reason for trial in roster.open)):
                return

    def _groups(self, roster: Roster) -> Sequence[int | None]:
        return range(len(roster.groups)) if roster.groups and roster.spread else [None]

    def _turn(self, roster: Roster, trials: list[Trial], until: float, group: int | None) -> Turn:
        closing, record, by_number = bool(trials[0].stop_reason), trials[0].record.data, {t.number: t for t in trials}
        planned = {key: record[key] for key in PLANNED if key in record}
        order = Stretch(
            self.folder.path,
            {trial.number: trial.spec.to_dict() for trial in trials},
            roster.reservation,
            {"groups": roster.groups} | planned if roster.groups else planned,
            group,
            math.inf if closing else until,
            closing,
            baseline=any(trial.record.data["random_return"] is None for trial in trials),
            failed=[state for trial in trials for state in trial.record.failures],
            done=set.intersection(*(trial.record.done for trial in trials)),
            awaits_reports=bool(self.callback),
            fixed=bool(roster.groups),
        )

        def hear(numbers: Sequence[int], events: Sequence[Event]) -> Reply:
            self.board.at_work(numbers)
            if events and isinstance(last := events[-1], Refused) and last.field == GPU_FULL:
                roster.reservation, turn.stopped = order.reservation.with_gpu(2 * order.reservation.gpu), True
                text = f"ran out of GPU memory, and go on with {roster.reservation.gpu:.0%} of a GPU"
                events = [*events[:-1], Note(f"Trial(s) {', '.join(map(str, numbers))} {text}.")]
            reply = deliver(by_number, numbers, events)
            for trial in trials if Regrouped in map(type, events) and len(record["groups"]) == 1 else ():
                if not trial.record.unfinished and not trial.error:  # it has left the batch, for a resume too
                    self._close(trial)
            return reply

        def should_stop() -> bool:
            asked = any(trial.stop_reason for trial in trials if trial.is_open)
            return not closing and (asked or (roster.budgeted and self.out_of_time))

        turn = Turn(order, roster.reservation, hear, should_stop)
        return turn

    def _close(self, trial: Trial) -> None:
        if self.trials.pop(trial.number, None):
            trial.close()
            self.board.end(self.folder.path, trial.number)
            if trial.record.data["errors"]:
                self.folder.note(errors=[*self.folder.record["errors"], *trial.record.data["errors"]])
