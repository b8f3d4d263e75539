"""The driver's side: hands trials to the workers that Tune places, reuses and restarts, and hears their news.

A Tune trial is a turn on a worker. It gets its number and values only once it runs, when the most results are known.
"""

import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError

from lab.env.components import ShippedComponents
from lab.errors import RunError, SpecError, describe
from lab.search.batch import Batch, Driver
from lab.search.board import Board
from lab.search.messages import News, Order
from lab.search.mirror import Mirror, receive
from lab.search.placement import Reservation
from lab.search.shipping import ShippedFiles
from lab.search.trainable import TrialWorker
from lab.spec.load import with_values
from lab.spec.spec import Spec
from lab.store.logs import Report
from lab.store.records import write_spec
from lab.store.trial_record import LOST_WORKER, open_record, record_failure, record_interruption
from lab.track import tracking

log = logging.getLogger("lab")
RESTARTS = 3
PATIENCE_SECONDS = 60


@dataclass
class _Running:
    number: int
    spec: Spec
    labels: dict[str, Any]
    folder: Path
    track: Callable[[Report], None]
    """Trackers run in the driver, where their stores and logins are."""
    trackers: contextlib.ExitStack
    has_worker: bool = False
    stop_reason: str | None = None
    heard: dict[tuple[int, str], int] = field(default_factory=dict)


def run_batch(driver: Driver, batch: Batch) -> None:
    """Returns once every trial has ended, the time has run out or the run is interrupted."""
    if not batch.numbers or driver.interrupt.is_set():
        return
    reservation = driver.placement.reserve(len(batch.numbers))
    log.info(
        "%s: %d trial(s), %d at a time, each with %g CPU(s) and %g GPU(s)",
        *(batch.title, len(batch.numbers), reservation.concurrent, reservation.cpu, reservation.gpu),
    )
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(reservation.concurrent + 1)  # until the Ray session ends
    with Board(batch.title, len(batch.numbers)) as board:
        dispatcher = _Dispatcher(driver, batch, reservation, board)
        try:
            # Once, unless a turn was used up by a worker that kept failing before it had a trial.
            while dispatcher.waiting and not dispatcher.running and not dispatcher.stop_all():
                _tuner(dispatcher, reservation, driver.session.storage).fit()
        except (tune.TuneError, RayError) as error:
            if not driver.interrupt.is_set():
                raise RunError(f"{driver.folder.path}: Ray failed ({describe(error)}). Resume the run.") from error
        finally:
            for running in dispatcher.running.values():
                with running.trackers:
                    record_interruption(running.folder)
    if dispatcher.error:
        raise dispatcher.error


def _tuner(dispatcher: "_Dispatcher", reservation: Reservation, storage: Path) -> tune.Tuner:
    return tune.Tuner(
        tune.with_resources(TrialWorker, {"cpu": reservation.cpu, "gpu": reservation.gpu}),
        tune_config=tune.TuneConfig(
            num_samples=len(dispatcher.waiting),
            reuse_actors=True,
            max_concurrent_trials=reservation.concurrent if reservation.limited_by_memory else None,
        ),
        run_config=tune.RunConfig(
            storage_path=str(storage),
            callbacks=[dispatcher],
            stop=dispatcher,
            failure_config=tune.FailureConfig(max_failures=RESTARTS),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )


def _cause(error: object) -> str:
    """Ray's errors end with the cause, after a traceback."""
    return " ".join(str(error).split())[-500:]


class _Dispatcher(tune.Callback, tune.Stopper):
    def __init__(self, driver: Driver, batch: Batch, reservation: Reservation, board: Board) -> None:
        self.driver, self.batch, self.reservation, self.board = driver, batch, reservation, board
        self.files = ShippedFiles({}, Path.cwd()) if driver.session.private else ShippedFiles.of(driver.spec)
        self.waiting = deque(batch.numbers)
        self.running: dict[str, _Running] = {}
        """By Tune's id."""
        self.deadline: float | None = None
        self.complain_at = time.monotonic() + PATIENCE_SECONDS
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its settings for `Tuner.restore`, which is never used

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if self._interrupted or self._out_of_time:
            return not any(running.has_worker for running in self.running.values())
        return not (self.waiting or self.running)

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.board.refresh()
        if time.monotonic() > self.complain_at:
            self.complain_at = time.monotonic() + 10 * PATIENCE_SECONDS
            log.warning(
                "No trial is running. Ray is starting a worker, or waiting for %g CPU(s) and %g GPU(s) on a node.",
                *self.reservation[:2],
            )

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        self.complain_at = time.monotonic() + PATIENCE_SECONDS
        worker, news = trial.temporary_state.ray_actor, result.pop("news")
        with self._deferring_errors():
            if news is not None:
                self._hear(trial.trial_id, news)
            elif running := self._next_for(trial.trial_id):
                try:
                    self._start(running, worker)
                except RayError as error:
                    log.warning("Trial %d could not be handed to its worker: %s", running.number, _cause(error))
                    ray.kill(worker)  # so that Tune starts another
        if running := self.running.get(trial.trial_id):
            if news and news.ended:  # and could not be written down
                running.has_worker = False
            worker.answer.remote(
                running.stop_reason or ("time_budget" if self._out_of_time else None), self._interrupted
            )

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if running := self.running.get(trial.trial_id):
            running.has_worker = False
            log.warning("Trial %d lost its Ray worker, and goes on from its last checkpoint.", running.number)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with self._deferring_errors():
            if running := self.running.get(trial.trial_id):
                running.has_worker = False
            if running := self._next_for(trial.trial_id):
                cause = _cause(trial.get_error())
                record_failure(running.folder, f"its Ray worker failed {RESTARTS + 1} times: {cause}", LOST_WORKER)
                self._release(trial.trial_id)

    @property
    def _interrupted(self) -> bool:
        return self.driver.interrupt.is_set() or self.error is not None

    @property
    def _out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """As when a callback raises or the disk fills: the trials checkpoint first."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def _next_for(self, turn: str) -> _Running | None:
        """The trial that this turn had before its worker was lost, or else the next that can start."""
        if self._interrupted or self._out_of_time:
            return None
        while turn not in self.running and self.waiting and (assignment := self.batch.assign(self.waiting[0])):
            number = self.waiting.popleft()
            folder = self.driver.folder.path / f"t{number}"
            open_record(folder, number, assignment.labels)
            try:
                spec = with_values(replace(self.driver.spec, search=None), assignment.values)
            except SpecError as error:
                record_failure(folder, str(error))
                self._end(number)
            else:
                write_spec(folder, spec.to_dict())
                trackers = contextlib.ExitStack()
                track = trackers.enter_context(tracking(spec, folder, number))
                self.running[turn] = _Running(number, spec, assignment.labels, folder, track, trackers)
        return self.running.get(turn)

    def _start(self, running: _Running, worker: Any) -> None:
        driver, mirrored = self.driver, not self.driver.session.private
        if self.batch.seconds and self.deadline is None:
            self.deadline = time.monotonic() + self.batch.seconds
        order = Order(
            driver.make_trial,
            running.number,
            running.spec.to_dict(),
            running.labels,
            running.folder,
            mirrored,
            self.files,
            ShippedComponents(running.spec.meta.imports),
            cores=max(1, int(self.reservation.cpu)),
            has_gpu=self.reservation.gpu > 0,
            awaited=frozenset(("train", "eval")) if driver.callback else self.batch.awaited,
        )
        ray.get(worker.accept.remote(order))
        for piece in Mirror(running.folder).changes() if mirrored else ():
            ray.get(worker.receive.remote(piece))
        worker.begin.remote()
        running.has_worker = True
        self.board.start(running.number, running.spec, running.labels)

    def _hear(self, turn: str, news: News) -> None:
        running = self.running[turn]
        for level, text in news.logs:
            log.log(level, "%s", text)
        for piece in news.pieces:
            if piece.name != "spec.json":  # the worker's names its own copies of the imported files
                receive(running.folder, piece)
        news.pieces.clear()  # Tune holds on to its results
        for report in news.reports:
            if report.frame > running.heard.get((report.session, report.kind), -1):  # a restart repeats some
                running.heard[report.session, report.kind] = report.frame
                with self._deferring_errors():
                    self._steer(running, report)
        if news.ended:
            if news.failure:
                record_failure(running.folder, news.failure)
            self._release(turn)

    def _steer(self, running: _Running, report: Report) -> None:
        self.board.hear(report)
        running.track(report)
        if self.batch.prunes(running.spec, report):
            running.stop_reason = running.stop_reason or "pruned"
        if self.driver.callback and not self.error and self.driver.callback(report) is False:
            running.stop_reason = running.stop_reason or "callback"

    def _release(self, turn: str) -> None:
        running = self.running.pop(turn)
        running.trackers.close()
        self._end(running.number)

    def _end(self, number: int) -> None:
        self.board.end(self.driver.folder.path, number)
        self.batch.ended(number)
        self.driver.folder.update("running")
