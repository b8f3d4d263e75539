"""Runs one trial: a worker process for each group of sessions, watched from here.

Only `dev` trains in the caller's process, for debuggers. Elsewhere a crash takes down nothing that cannot be restarted.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from lab.agent import Agent
from lab.env.components import ShippedComponents
from lab.env.gym_copies import NOBODY
from lab.errors import describe
from lab.experiment.session import run_worker, work
from lab.processes import end_child, how_it_ended, torch_threads
from lab.spec.spec import Spec
from lab.store.checkpoints import Checkpoints, checkpoint_frames, latest_group
from lab.store.log_writer import Table
from lab.store.logs import Report
from lab.store.migrations import upgrade_checkpoint
from lab.store.records import read_record, write_spec
from lab.store.trial_record import Failure, SessionState, TrialRecord
from lab.train.checks import check
from lab.train.earlier_work import spaces_to_go_on_with
from lab.train.evaluation import spare_steps
from lab.train.events import Checkpointing, Event, Note, RandomReturn, Reply, RunsEagerly, Started
from lab.train.hogwild import SharedModel, share_model
from lab.train.job import Gauge, Job
from lab.train.plan import trial_cores
from lab.train.watched import DirectChannel, Watched

log = logging.getLogger("lab")
POLL_SECONDS = 0.1


class Trial:
    """Making one checks the spec and writes nothing. `run` continues from whatever checkpoints the folder has.

    `earlier` is that folder, if it may have any.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        number: int = 0,
        cores: int | None = None,
        diagnose: bool = False,
        earlier: Path | None = None,
    ) -> None:
        self.spec, self.number, self.diagnose = spec, number, diagnose
        cores = 1 if diagnose else trial_cores(spec, cores)
        self.spaces, self.plan = check(spec, cores, bool(earlier and checkpoint_frames(earlier)), here=diagnose)
        if earlier and (record := read_record(earlier / "trial.json")).get("sessions"):
            self.spaces = spaces_to_go_on_with(earlier, self.spaces, spec.env.name)
            self.plan = self.plan.continuing(record, spec, cores)
        self.stop_reason: str | None = None
        self.frames = [0] * spec.meta.max_session
        """How far each session has come. For progress displays."""

    def stop(self, reason: str) -> None:
        """Ends each session at its next report, with a final evaluation and policy."""
        self.stop_reason = self.stop_reason or reason

    def run(
        self,
        folder: Path,
        listeners: Sequence[Callable[[Report], object]] = (),
        interrupt: threading.Event | None = None,
        **labels: Any,
    ) -> dict[str, Any]:
        """Returns what trial.json then holds, `labels` included. Setting `interrupt` checkpoints and ends the trial."""
        self.folder, self.listeners, self.interrupt = folder, listeners, interrupt or threading.Event()
        self.record = TrialRecord(folder, self.spec, self.number, asdict(self.plan), labels)
        write_spec(folder, self.spec.to_dict())
        self.tables = {kind: Table(folder, kind) for kind in ("train", "eval")}
        self.record.write()
        self.heard: dict[tuple[int, str], int] = {}
        self.workers: list[Watched] = []
        self.write_failed = False
        try:
            if self.diagnose:
                self._work_here(*self._jobs())
            else:
                self._supervise(self._jobs())
        except Exception as error:  # as when a callback raises: save what can be saved, then let the error through
            self.record.add_error(Failure(describe(error)))
            self.interrupt.set()
            self.listeners = ()
            with contextlib.suppress(Exception):
                self._supervise([])
            raise
        finally:
            for worker in self.workers:
                end_child(worker.process)
            self.record.close(self.stop_reason, self.interrupt.is_set())
            self.record.write()
        for table in self.tables.values():
            table.sort()
        return self.record.data

    def _jobs(self) -> list[Job]:
        job = partial(
            Job,
            spec=self.spec.to_dict(),
            components=ShippedComponents(self.spec.meta.imports),
            spaces=self.spaces,
            plan=self.plan,
            folder=self.folder.absolute(),
            trial=self.number,
            diagnose=self.diagnose,
            baseline_steps=spare_steps(self.spec)[1] if self.record.data["random_return"] is None else 0,
            model=self._shared_model(),
        )
        return [job(group=group) for group in range(len(self.plan.groups))]

    @torch_threads(1)
    def _shared_model(self) -> SharedModel | None:
        if not self.spec.meta.distributed:
            return None
        agent = Agent(self.spec, self.spaces, [self.spec.session_seed(0)])
        latest = latest_group(self.folder)
        if latest is not None and (saved := Checkpoints(self.folder, latest).load(log.warning)):
            upgrade_checkpoint(saved, self.spec)
            agent.nets.load_state_dict(saved["group"]["agent"]["nets"])
        elif self.spec.meta.init_from:
            from lab.train.warm_start import load_initial_weights

            load_initial_weights(agent, [0])
        return share_model(agent)

    def _supervise(self, waiting: list[Job]) -> None:
        while True:
            while (
                waiting
                and len(self.workers) < self.plan.concurrent
                and not (self.interrupt.is_set() or self.stop_reason)
            ):
                self.workers.append(Watched.started(run_worker, waiting.pop(0)))
            if not self.workers:
                return
            ready = wait([worker.pipe for worker in self.workers], POLL_SECONDS)
            for worker in list(self.workers):
                if worker.pipe in ready:
                    worker.heard()
                if not self._look_after(worker):
                    end_child(worker.process)
                    self.workers.remove(worker)
                    continue
                alive = (
                    self._listen(worker) if worker.pipe in ready else worker.process.is_alive() or worker.pipe.poll()
                )
                if not alive and self._bury(worker):
                    waiting.insert(0, worker.job)

    def _work_here(self, job: Job) -> None:
        worker, done = Watched(job, Gauge(0, NOBODY)), threading.Event()
        raised: list[Exception] = []

        def answer(events: Sequence[Event]) -> Reply:
            worker.heard()
            rows_written = True
            try:
                rows_written = self._handle(events)
            except Exception as error:  # as in a worker's trial, it comes out after a checkpoint
                raised.append(error)
                self.listeners = ()
                self.interrupt.set()
            self._pass_on_interrupt(worker)
            return Reply(self.stop_reason is not None, rows_written)

        def look_after() -> None:
            while not done.wait(POLL_SECONDS):
                if not self._look_after(worker):
                    os.kill(os.getpid(), signal.SIGINT)  # a second signal raises KeyboardInterrupt
                    return

        threading.Thread(target=look_after, daemon=True).start()
        try:
            with contextlib.redirect_stdout(sys.stderr):
                work(DirectChannel(answer), job, worker.gauge)
        finally:
            done.set()
        if raised:
            raise raised[0]

    def _look_after(self, worker: Watched) -> bool:
        """False once it has kept an interruption waiting for too long."""
        self._pass_on_interrupt(worker)
        worker.gauge.stop = self.stop_reason == "time_budget"  # the next report may be far off
        for session in self.record.running(self.plan.groups[worker.job.group]):
            self.frames[session] = worker.gauge.frame
        return worker.is_in_time()

    def _listen(self, worker: Watched) -> bool:
        """Handles one message. False once the worker has gone."""
        try:
            events = worker.pipe.recv()
        except (EOFError, OSError):
            return False
        rows_written = False
        try:
            rows_written = self._handle(events)
        finally:
            self._pass_on_interrupt(worker)
            with contextlib.suppress(OSError):
                worker.pipe.send(Reply(self.stop_reason is not None, rows_written))
        return True

    def _pass_on_interrupt(self, worker: Watched) -> None:
        if self.interrupt.is_set():
            worker.gauge.interrupt = True

    def _handle(self, events: Sequence[Event]) -> bool:
        """Says whether every row so far is in its file."""
        for event in events:
            match event:
                case Report():
                    self.tables[event.kind].add(event)
                case Started(_, reported):
                    for kind, table in self.tables.items():
                        table.keep_until(ends := {session: frames[kind] for session, frames in reported.items()})
                        if lacking := table.lacks(ends):
                            log.warning("%s has lost rows of session(s) %s, which stay missing.", table.path, lacking)
                case SessionState():
                    self.record.update(event)
                    self.frames[event.session] = event.frame
                case RandomReturn(value):
                    self.record.data["random_return"] = value
                case RunsEagerly():
                    self.record.data["compiled"] = False
                case Note(text, "error"):
                    self.record.add_error(Failure(text))
                case Note(text, level):
                    getattr(log, level)("%s", text)
        rows_written = False
        with self._outlasting_write_errors():
            for table in self.tables.values():
                table.write(sync=any(isinstance(event, Checkpointing) for event in events))
            rows_written = True
            if not all(isinstance(event, Report) for event in events):
                self.record.write()
        for report in (event for event in events if isinstance(event, Report)):
            if report.frame > self.heard.get((report.session, report.kind), -1):  # a restarted group repeats itself
                self.heard[report.session, report.kind] = report.frame
                for listener in self.listeners:
                    listener(report)
        return rows_written

    @contextlib.contextmanager
    def _outlasting_write_errors(self) -> Iterator[None]:
        """A disk that is full now may have room by the end, and all that is unwritten is still in memory."""
        try:
            yield
        except OSError as error:
            if not self.write_failed:
                self.record.add_error(Failure(f"Results could not be written ({error}). They wait in memory."))
            self.write_failed = True

    def _bury(self, worker: Watched) -> bool:
        """Fails the sessions that a worker's end has cost. Says whether its group should be started again."""
        end_child(worker.process, 10)
        worker.pipe.close()
        self.workers.remove(worker)
        group, row = self.plan.groups[worker.job.group], worker.gauge.busy_row
        in_env = row != NOBODY and bool(self.record.running([group[row]]))
        where = f" inside this session's {self.spec.env.name}" if in_env else ""
        message = f"the worker process {how_it_ended(worker.process)}{where}"
        failure = Failure(message, field="process")
        for session in [group[row]] if in_env else self.record.running(group):
            self.record.update(SessionState(session, "failed", worker.gauge.frame, None, failure))
        worker.job.failed = [state for state in self.record.failures if state.session in group]
        return bool(self.record.running(group))
