"""Trains one group of sessions, and writes their checkpoints and policies."""

import contextlib
import signal
import threading
import time
import traceback
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any, Literal, Protocol

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from lab.env.carried import GLOBAL_GENERATORS, OwnGlobals
from lab.env.gym_copies import NOBODY
from lab.env.parallel import Helpers
from lab.errors import describe, describe_with_place
from lab.ops.schedules import crossed
from lab.ops.streams import Purpose, derive_seed
from lab.processes import keep_freed_memory, quieten_stdout, torch_threads
from lab.spec.resolve import resolve
from lab.spec.spec import Spec
from lab.store.checkpoints import Checkpoints, moved_to
from lab.store.logs import Report
from lab.store.migrations import upgrade_checkpoint
from lab.store.policy_files import PolicyFiles
from lab.store.trial_record import Failure, SessionState, Status
from lab.train import devices
from lab.train.evaluation import random_return
from lab.train.events import Checkpointing, Event, Note, RandomReturn, Reply, RunsEagerly, Started
from lab.train.group import SessionGroup
from lab.train.hogwild import join_model
from lab.train.job import Gauge, Job

CHECKPOINT_SECONDS = 60.0
CHECKPOINT_SHARE = 0.03
INEXACT = (
    "{env} did not repeat its episode from the same actions, so a new one starts. "
    "The run goes on, but not exactly as an unbroken one would."
)


class Channel(Protocol):
    """To the trial."""

    def send(self, events: Any) -> None: ...
    def recv(self) -> Any: ...


class _Abandoned(BaseException):
    """Episodes outside training are not worth making an interruption wait."""


def run_worker(pipe: Connection, job: Job, gauge: Gauge) -> None:
    """The whole of a worker process."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(gauge, "interrupt", True))
    keep_freed_memory()
    quieten_stdout()
    if job.plan.threads == 1:
        work(pipe, job, gauge)
    else:
        # OpenMP's thread pool does not survive a fork, but a new thread gets a new one.
        thread = threading.Thread(target=work, args=(pipe, job, gauge))
        thread.start()
        thread.join()


def work(line: Channel, job: Job, gauge: Gauge) -> None:
    """Trains the job's sessions, and leaves the process's settings as it found them."""
    numbers = job.plan.groups[job.group]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_threads(job.plan.threads))
        stack.enter_context(threadpool_limits(1, "blas"))  # NumPy's threads would fight torch's
        torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which are many times slower
        stack.callback(torch.set_flush_denormal, False)
        try:
            job.components.install()
            spec = resolve(job.spec)
            seed = derive_seed(spec.session_seed(numbers[0]), Purpose.GLOBAL)
            helpers = Helpers(job.plan.env_processes - 1, spec.meta.imports, seed)
            with OwnGlobals(GLOBAL_GENERATORS, seed), torch.no_grad(), np.errstate(all="ignore"), closing(helpers):
                Worker(job, spec, line, gauge, helpers).run()
        except (Exception, SystemExit) as error:
            failure = Failure(describe_with_place(error))
            states = [SessionState(session, "failed", gauge.frame, None, failure) for session in numbers]
            with contextlib.suppress(OSError):  # the trial has gone
                line.send([Note(traceback.format_exc(), level="debug"), *states])


class Worker:
    def __init__(self, job: Job, spec: Spec, line: Channel, gauge: Gauge, helpers: Helpers) -> None:
        self.job, self.spec, self.line, self.gauge = job, spec, line, gauge
        self.group = SessionGroup(
            spec,
            job.spaces,
            job.plan.groups[job.group],
            trial=job.trial,
            device=devices.claim(job.plan.device, job.group),
            mark=lambda row: setattr(gauge, "busy_row", row),
            pulse=self._pulse,
            helpers=helpers if helpers.members else None,
        )
        self.checkpoints = Checkpoints(job.folder, job.group)
        self.policy_files = PolicyFiles(job.folder, job.spec, job.spaces)
        self.unwritten: set[int] = set()  # rows whose policy files are out of date
        self.saved_frame, self.save_after = 0, time.monotonic() + CHECKPOINT_SECONDS
        self.told_to_stop, self.told_of_eager, self.filming = False, False, self.spec.meta.eval.video

    def run(self) -> None:
        group = self.group
        with closing(group.envs):
            self._start()
            if self.job.diagnose:
                from lab.train.diagnostics import diagnosing

                with diagnosing(group, lambda text: self._tell(text, "info")):
                    self._train()
            else:
                self._train()
            self._close()
        if self.job.group == 0 and not self.gauge.interrupt and (steps := self.job.baseline_steps):
            self._tell(f"Scoring a random policy, in at most {steps:,} steps (meta.random_baseline).", "info")
            with contextlib.suppress(_Abandoned):
                if (value := random_return(self.spec, self.job.spaces, steps, self._pulse)) is not None:
                    self._send(RandomReturn(value))

    def _pulse(self) -> None:
        self.gauge.pulse += 1
        if self.gauge.interrupt:
            raise _Abandoned

    def _start(self) -> None:
        job, group, meta = self.job, self.group, self.spec.meta
        device = group.agent.device
        saved = upgrade_checkpoint(self.checkpoints.load(self._tell, str(device)), self.spec)
        if saved and saved.get("device", "cpu") != device.type == "cuda":  # nothing says which belong on the host
            saved["group"]["agent"] = moved_to(saved["group"]["agent"], device)
        if meta.init_from and not saved:
            from lab.train.warm_start import load_initial_weights

            load_initial_weights(group.agent, job.plan.groups[job.group])
        group.start(saved and saved["group"], job.failed)
        if job.model:
            join_model(group.agent, job.model, str(meta.distributed))
        if job.plan.compiled:
            group.agent.compile()
        self.saved_frame = self.gauge.frame = group.frame
        self.unwritten = {row for row, session in enumerate(group.sessions) if session.status == "stopped"}
        notes = (
            [Note(f"Trial {job.trial}, process {job.group} goes on from frame {group.frame:,}.", level="info")]
            if saved
            else []
        )
        if group.envs.inexact:
            notes.append(Note(INEXACT.format(env=self.spec.env.name)))
        reported = {session.number: session.reported for session in group.sessions}
        self._send(Started(group.frame, reported), *notes, *group.states())

    def _train(self) -> None:
        group, gauge, every = self.group, self.gauge, self.spec.meta.checkpoint_frequency
        due = True  # a checkpoint is taken before its frame's rows, so a resume begins by writing them
        while not (gauge.interrupt or (due and group.finished)):
            if crossed(every, self.saved_frame, group.frame) if every else time.monotonic() >= self.save_after:
                self._checkpoint()
            if due:
                self._report()
                if self.told_to_stop or group.finished or gauge.interrupt:
                    break
            due = group.step()
            gauge.frame = group.frame
            if gauge.stop:
                break

    def _close(self) -> None:
        group = self.group
        # With no session left, the earlier checkpoint stays the newest, so that a resume tries them all again.
        if group.frame and any(session.status != "failed" for session in group.sessions):
            self._checkpoint()  # without the closing rows, so that a longer run can go on from here
        if not self.gauge.interrupt or group.finished:
            self._report("done" if group.finished else "stopped")
        if any(session.running for session in group.sessions):
            self._send(*group.states("interrupted"))

    def _report(self, closing: Status | None = None) -> None:
        events: list[Event] = []
        with contextlib.suppress(_Abandoned):  # the evaluation is then still due at the resume
            for event in self.group.report(closing):
                events.append(event)
        ended = {event.session for event in events if isinstance(event, SessionState)}
        if ended or closing:
            self._save_policies([row for row, session in enumerate(self.group.sessions) if session.number in ended])
        for event in events:
            if self.filming and isinstance(event, Report) and event.kind == "eval" and not self.gauge.interrupt:
                self._film(event.session)
        if (compiler := self.group.agent.algorithm.compiler) and compiler.failure and not self.told_of_eager:
            self.told_of_eager = True
            events.append(RunsEagerly())
        if events:
            self._send(*events)

    def _film(self, number: int) -> None:
        from lab.policy.playback import record_evaluation

        row = self.job.plan.groups[self.job.group].index(number)
        policy = {"frame": self.group.frame, "return": None, **self.group.agent.weights(row)}
        try:
            record_evaluation(self.policy_files.content(number, policy), self.job.folder / f"s{number}")
        except Exception as error:
            self.filming = False
            self._send(Note(f"meta.eval.video: recording failed, so there will be no more videos: {describe(error)}"))

    def _checkpoint(self) -> None:
        group, began, self.gauge.saving = self.group, time.monotonic(), True
        try:
            if not self._send(Checkpointing()).rows_written:
                raise OSError("the rows that it counts on are not on the disk")
            self.checkpoints.save(group.frame, {"device": group.agent.device.type, "group": group.state_dict()})
        except OSError as error:
            text = f"The checkpoint at frame {group.frame} could not be written ({error}). Earlier ones are intact."
            self._send(Note(text, level="error"))
        running = [row for row, session in enumerate(group.sessions) if session.running]
        for row in running:
            group.keep(row, "last")
        self._save_policies(running)
        now, self.gauge.saving = time.monotonic(), False
        self.saved_frame, self.save_after = group.frame, now + checkpoint_gap(now - began)

    def _save_policies(self, rows: list[int]) -> None:
        """Also tries again those that could not be written before."""
        self.unwritten.update(rows)
        try:
            for row in sorted(self.unwritten):
                session = self.group.sessions[row]
                self.policy_files.save(session.number, session.policies)
                self.unwritten.remove(row)
        except OSError as error:
            text = f"The policies at frame {self.group.frame} could not be written ({error}). Earlier ones are intact."
            self._send(Note(text, level="error"))

    def _tell(self, text: str, level: Literal["info", "warning"] = "warning") -> None:
        self._send(Note(text, level))

    def _send(self, *events: Event) -> Reply:
        """Waits for the trial's answer, so that a request to stop takes effect at a definite frame."""
        self.gauge.busy_row = NOBODY
        self.line.send(events)
        reply: Reply = self.line.recv()
        self.told_to_stop |= reply.stop
        return reply


def checkpoint_gap(cost: float) -> float:
    """The seconds to train after a checkpoint that took `cost` seconds."""
    return max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)
