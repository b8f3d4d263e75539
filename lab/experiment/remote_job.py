"""A pack's segment on a Ray worker. It runs as it would on the caller's machine, and its events are relayed there."""

import contextlib
import logging
import os
import pickle
import queue
import shutil
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError, SpecWarning, describe
from lab.experiment.job import Segment
from lab.experiment.pack import Pack
from lab.search.mirror import Mirror, OnCaller
from lab.search.nodes import Reservation
from lab.spec.load import spec_from_dict
from lab.store.trial_record import DIED, Failure
from lab.train.events import Checkpointing, Event, Note, Reply

log = logging.getLogger("lab")
_GATHER_SECONDS = 1.0


@dataclass
class RemoteJob:
    """It trains in a thread, and gathers its messages for Tune's steps to `collect`. Training waits for the caller's
    `answer` only before a checkpoint, or if the job `awaits_reports`."""

    segment: Segment
    reservation: Reservation
    awaits_reports: bool
    """So that a callback can stop it at a definite frame."""
    planned: dict[str, Any]
    only_group: int | None
    fixed: bool
    """These three are as for `Pack`."""

    def start(self, code: Any, scratch: Path, on_caller: OnCaller | None) -> None:
        """`code` is the user's. On a cluster, it trains in a copy of the run folder."""
        self.mirror = Mirror(on_caller, self.segment.run, scratch / "run", self.segment.specs) if on_caller else None
        self.interrupt, self.state = threading.Event(), "training"
        self.outbox: queue.SimpleQueue[tuple[Sequence[int], Sequence[Event], str]] = queue.SimpleQueue()
        """Trials, their events, and whether the job is then training, waiting or over."""
        self.replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(code,), daemon=True).start()

    def collect(self) -> tuple[bytes, bool]:
        """The messages since the last call, and whether the job is over."""
        messages, deadline = [], time.monotonic() + _GATHER_SECONDS
        with contextlib.suppress(queue.Empty):
            while self.state == "training":
                trials, events, self.state = self.outbox.get(timeout=max(0, deadline - time.monotonic()))
                messages.append((trials, events))
        if self.mirror:  # before the messages, which count on the files
            self.mirror.send_changes()
            if self.state == "over":
                shutil.rmtree(self.mirror.copy, ignore_errors=True)
        return pickle.dumps(messages), self.state == "over"

    def answer(self, stop: bool, rows_written: bool) -> None:
        """A job that is stopped only checkpoints, since some of its trials may go on."""
        if stop:
            self.interrupt.set()
        if self.state == "waiting":
            self.state = "training"
            self.replies.put(Reply(False, rows_written))

    def _run(self, code: Any) -> None:
        log.setLevel(logging.DEBUG)
        log.filters = [self._forward]
        warnings.simplefilter("ignore", SpecWarning)  # the caller has shown them
        try:
            with code:
                self._train()
        except BaseException as error:
            log.debug("%s", traceback.format_exc())
            failure = Failure(str(error)) if isinstance(error, SpecError) else Failure(describe(error), field=DIED)
            self._hear(list(self.segment.specs), [failure])
        finally:
            log.filters = []
            self.outbox.put(([], [], "over"))

    def _train(self) -> None:
        if not self.reservation.gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would leave it the GPUs that others have reserved
        raw, run = self.segment.specs, self.mirror.copy if self.mirror else self.segment.run
        pack = Pack(
            {number: replace(spec_from_dict(own), source=f"t{number}/spec.json") for number, own in raw.items()},
            cores=max(1, int(self.reservation.cpu)),
            earlier=run,
            planned=self.planned,
            only_group=self.only_group,
            shares_gpu=0 < self.reservation.gpu < 1,
            fixed=self.fixed,
        )
        pack.run(replace(self.segment, run=run), self._hear, self.interrupt)

    def _hear(self, trials: Sequence[int], events: Sequence[Event]) -> Reply:
        waits = self.awaits_reports or Checkpointing in map(type, events)
        self.outbox.put((trials, events, "waiting" if waits else "training"))
        return self.replies.get() if waits else Reply(stop=False, rows_written=True)

    def _forward(self, record: logging.LogRecord) -> bool:
        """What is logged here goes to the caller's log instead."""
        level: Any = {logging.DEBUG: "debug", logging.INFO: "info"}.get(record.levelno, "warning")
        self.outbox.put(([], [Note(record.getMessage(), level)], "training"))
        return False
