"""The process that trains one group of sessions, and writes their checkpoints and policies."""

import contextlib
import os
import random
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Literal

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from lab.env.array import find_array_env
from lab.env.gym_copies import NOBODY
from lab.env.parallel import repays_processes
from lab.errors import describe, describe_with_place
from lab.experiment.checkpoint import Checkpoints
from lab.experiment.evaluation import random_return
from lab.experiment.events import (
    Checkpointing,
    Event,
    Failure,
    Note,
    RandomReturn,
    Reply,
    Report,
    SessionState,
    Started,
    Status,
)
from lab.experiment.hogwild import join_model
from lab.experiment.job import Gauge, Job
from lab.experiment.migrations import upgrade_checkpoint
from lab.experiment.policy_files import PolicyFiles
from lab.experiment.session import SessionGroup, session_seed
from lab.ops.schedules import crossed
from lab.ops.streams import Purpose, derive_seed
from lab.processes import exit_with_parent, keep_freed_memory
from lab.spec.resolve import resolve
from lab.spec.spec import Spec

CHECKPOINT_SECONDS = 60.0
CHECKPOINT_SHARE = 0.03
INEXACT = (
    "{env} did not repeat its episode from the same actions, so a new one starts. "
    "The run goes on, but not exactly as an unbroken one would."
)


def run_worker(job: Job, pipe: Connection, gauge: Gauge, parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(gauge, "interrupt", True))
    exit_with_parent(parent)
    keep_freed_memory()
    os.dup2(2, 1)  # whatever an env prints, stdout keeps to results
    # The inherited streams may lead to a progress bar whose lock was held during the fork.
    sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    if job.plan.threads == 1:
        _run(job, pipe, gauge)
    else:
        # OpenMP's thread pool does not survive a fork, but a new thread gets a new one.
        thread = threading.Thread(target=_run, args=(job, pipe, gauge))
        thread.start()
        thread.join()


def _run(job: Job, pipe: Connection, gauge: Gauge) -> None:
    torch.set_num_threads(job.plan.threads)
    threadpool_limits(1, "blas")  # NumPy's threads would fight torch's
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which are many times slower
    try:
        job.components.install()
        with torch.no_grad(), np.errstate(all="ignore"):
            Worker(job, pipe, gauge).run()
    except (EOFError, BrokenPipeError):  # the trial has gone
        return
    except Exception as error:
        failure = Failure(describe_with_place(error))
        states = [SessionState(session, "failed", gauge.frame, None, failure) for session in job.plan.groups[job.group]]
        pipe.send([Note(traceback.format_exc(), level="debug"), *states])


class Worker:
    def __init__(self, job: Job, pipe: Connection, gauge: Gauge) -> None:
        self.job, self.pipe, self.gauge = job, pipe, gauge
        self.spec, numbers = resolve(job.spec), job.plan.groups[job.group]
        env_processes = _env_processes(job, self.spec)
        _seed_global_generators(derive_seed(session_seed(self.spec, numbers[0]), Purpose.GLOBAL))
        self.group = SessionGroup(
            self.spec,
            job.spaces,
            numbers,
            trial=job.trial,
            device=torch.device(job.plan.device),
            mark=lambda row: setattr(gauge, "busy_row", row),
            env_processes=env_processes,
        )
        self.checkpoints = Checkpoints(job.folder, job.group)
        self.policy_files = PolicyFiles(job.folder, job.spec, job.spaces)
        self.unwritten: set[int] = set()  # rows whose policy files are out of date
        self.saved_frame, self.save_after = 0, time.monotonic() + CHECKPOINT_SECONDS
        self.told_to_stop, self.filming = False, self.spec.meta.eval.video

    def run(self) -> None:
        group = self.group
        with contextlib.closing(group.envs):
            self._start()
            if self.job.diagnose:
                from lab.experiment.diagnostics import diagnosing

                with diagnosing(group, lambda text: self._tell(text, "info")):
                    self._train()
            else:
                self._train()
            self._close()
        if self.job.group == 0 and not self.gauge.interrupt:
            steps = max(2500, self.spec.env.max_frame * self.spec.meta.max_session // 50)
            if (value := random_return(self.spec.env, self.job.spaces, steps)) is not None:
                self._send(RandomReturn(value))

    def _start(self) -> None:
        job, group, meta = self.job, self.group, self.spec.meta
        saved = upgrade_checkpoint(self.checkpoints.load(self._tell), self.spec)
        if meta.init_from and not saved:
            from lab.experiment.warm_start import load_initial_weights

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
                if self.told_to_stop or group.finished:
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
        if self.gauge.interrupt and not group.finished:
            self._send(*group.states("interrupted"))
        else:
            self._report("done" if group.finished else "stopped")

    def _report(self, closing: Status | None = None) -> None:
        events = list(self.group.report(closing))
        ended = {event.session for event in events if isinstance(event, SessionState)}
        if ended or closing:
            self._save_policies([row for row, session in enumerate(self.group.sessions) if session.number in ended])
        for event in events:
            if self.filming and isinstance(event, Report) and event.kind == "eval":
                self._film(event.session)
        if events:
            self._send(*events)

    def _film(self, number: int) -> None:
        from lab.experiment.playback import record_evaluation

        row = self.job.plan.groups[self.job.group].index(number)
        policy = {"frame": self.group.frame, "return": None, **self.group.agent.weights(row)}
        try:
            record_evaluation(self.policy_files.content(number, policy), self.job.folder / f"s{number}")
        except Exception as error:
            self.filming = False
            self._send(Note(f"meta.eval.video: recording failed, so there will be no more videos: {describe(error)}"))

    def _checkpoint(self) -> None:
        group, began = self.group, time.monotonic()
        try:
            if not self._send(Checkpointing()).rows_written:
                raise OSError("the rows that it counts on are not on the disk")
            self.checkpoints.save(group.frame, {"group": group.state_dict()})
        except OSError as error:
            text = f"The checkpoint at frame {group.frame} could not be written ({error}). Earlier ones are intact."
            self._send(Note(text, level="error"))
        running = [row for row, session in enumerate(group.sessions) if session.running]
        for row in running:
            group.keep(row, "last")
        self._save_policies(running)
        now = time.monotonic()
        self.saved_frame, self.save_after = group.frame, now + checkpoint_gap(now - began)

    def _save_policies(self, rows: list[int]) -> None:
        """Also tries again those that could not be written before."""
        self.unwritten.update(rows)
        try:
            for row in sorted(self.unwritten):
                self.policy_files.save(self.group.sessions[row])
                self.unwritten.remove(row)
        except OSError as error:
            text = f"The policies at frame {self.group.frame} could not be written ({error}). Earlier ones are intact."
            self._send(Note(text, level="error"))

    def _tell(self, text: str, level: Literal["info", "warning"] = "warning") -> None:
        self._send(Note(text, level))

    def _send(self, *events: Event) -> Reply:
        """Waits for the trial's answer, so that a request to stop takes effect at a definite frame."""
        self.gauge.busy_row = NOBODY
        self.pipe.send(events)
        reply: Reply = self.pipe.recv()
        self.told_to_stop |= reply.stop
        return reply


def checkpoint_gap(cost: float) -> float:
    """The seconds to train after a checkpoint that took `cost` seconds."""
    return max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)


def _env_processes(job: Job, spec: Spec) -> int:
    copies = len(job.plan.groups[job.group]) * spec.env.num_envs
    possible = job.cores > 1 and copies > 1 and not find_array_env(spec.env, copies)
    return job.cores if possible and repays_processes(spec.env, job.spaces, copies) else 1


def _seed_global_generators(seed: int) -> None:
    """For envs that draw from them: such a run repeats, though its sessions then depend on the grouping."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
