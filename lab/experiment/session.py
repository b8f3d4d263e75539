"""Trains one group of sessions, and writes their checkpoints and policies."""

import contextlib
import itertools
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from lab.compile.checking import Stale
from lab.core.errors import describe, describe_with_place
from lab.core.processes import keep_freed_memory, quieten_stdout, torch_threads
from lab.env.boundary import LATE_MASK
from lab.env.generators import GLOBAL_GENERATORS, GlobalDraws, OwnGlobals
from lab.env.parallel import Helpers
from lab.env.pool import NOBODY
from lab.experiment.job import Gauge, Job
from lab.ops.schedules import crossed
from lab.ops.streams import Purpose, derive_seed
from lab.spaces.spaces import Spaces
from lab.spec.resolve import resolve
from lab.spec.spec import Spec
from lab.store.checkpoints import Checkpoints
from lab.store.logs import Report
from lab.store.policy_files import PolicyFiles
from lab.store.trial_record import DIED, Failure, SessionState, Status
from lab.train import devices
from lab.train.checkpointing import GroupCheckpoints
from lab.train.diagnostics import diagnosing
from lab.train.evaluation import random_return
from lab.train.events import Checkpointing, Event, Level, Note, Recorded, Regrouped, Reply, Started
from lab.train.group import SessionGroup
from lab.train.hogwild import join_model

_CHECKPOINT_SECONDS = 60.0
_CHECKPOINT_SHARE = 0.03
_FIRST_VERIFIED_SECONDS = 5.0
GPU_FULL = "gpu_memory"
"""The `field` of a failure that less on the GPU may mend."""
_INEXACT = (
    "{env} did not repeat its episode from the same actions, so a new one starts. "
    "The run goes on, but not exactly as an unbroken one would."
)
_Send = Callable[[Sequence[Event]], Reply]
"""To the pack. It waits for the reply, so that a request to stop takes effect at a definite frame."""


class _Abandoned(BaseException):
    """Episodes outside training are not worth making an interruption wait."""


class _Discovery(Exception):
    """The env has shown what its first steps did not. The group goes back, and does as if it had known."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces


def run_worker(pipe: Connection, job: Job, gauge: Gauge) -> None:
    """The whole of a worker process."""

    def send(events: Sequence[Event]) -> Reply:
        pipe.send(events)
        reply: Reply = pipe.recv()
        return reply

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(gauge, "interrupt", True))
    keep_freed_memory()
    quieten_stdout()
    if job.plan.threads == 1:
        work(send, job, gauge)
    else:
        # OpenMP's thread pool does not survive a fork, but a new thread gets a new one.
        thread = threading.Thread(target=work, args=(send, job, gauge))
        thread.start()
        thread.join()


def work(send: _Send, job: Job, gauge: Gauge) -> None:
    """Trains the job's sessions, and leaves the process's settings as it found them."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_threads(job.plan.threads))
        stack.enter_context(threadpool_limits(1, "blas"))  # NumPy's threads would fight torch's
        torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which are many times slower
        stack.callback(torch.set_flush_denormal, False)
        try:
            specs = {trial: resolve(spec) for trial, spec in job.specs.items()}
            first, session = job.rows[0]
            seed = derive_seed(specs[first].session_seed(session), Purpose.GLOBAL)
            helpers = Helpers(max(job.plan.env_processes - 1, job.spaces.one_in_a_process), specs[first].meta.imports)
            with OwnGlobals(GLOBAL_GENERATORS, seed), torch.no_grad(), np.errstate(all="ignore"), closing(helpers):
                while again := Worker(job, specs, send, gauge, helpers).run():
                    job = again
        except (Exception, SystemExit) as error:
            with contextlib.suppress(OSError, EOFError):  # the pack has gone
                send([Note(traceback.format_exc(), level="debug"), *_after_error(job, error, gauge.frame)])


def _after_error(job: Job, error: BaseException, frame: int) -> list[Event]:
    message = describe_with_place(error)
    if job.plan.device == "cuda" and devices.ran_out_of_memory(error) and not isinstance(error, MemoryError):
        return [Failure(message, field=GPU_FULL)]
    # Neither says anything of the trial's values, so it keeps its checkpoints, and a resume tries it again.
    loading = not frame and any(os.path.isdir(job.run / f"t{trial}" / "checkpoint") for trial in job.specs)  # noqa: PTH112
    return after_mishap(job, Failure(message, field=DIED if loading or "CUDA error" in message else None), frame)


def after_mishap(job: Job, failure: Failure, frame: int) -> list[Event]:
    """For what cannot be pinned on a row. The batch is halved until the trial that it comes from is alone."""
    if len(trials := list(job.specs)) == 1:
        return [SessionState(session, "failed", frame, None, failure, trial) for trial, session in job.rows]
    text = f"{job.title}: cannot go on as one batch, and go back to their checkpoints in two: {failure.message}"
    return [Note(text, "info"), Regrouped([trials[: len(trials) // 2], trials[len(trials) // 2 :]])]


class Worker:
    """Goes on from the job's checkpoints, and trains until its sessions end, or it has to hand them on."""

    def __init__(self, job: Job, specs: dict[int, Spec], send: _Send, gauge: Gauge, helpers: Helpers) -> None:
        self.job, self.spec, self.send, self.gauge = job, next(iter(specs.values())), send, gauge
        self.unwritten: set[int] = set()  # rows whose policy files are out of date
        self.saved_frame, self.save_after = 0, time.monotonic() + _CHECKPOINT_SECONDS
        self.told_to_stop, self.filming = job.closing, self.spec.meta.eval.video
        self.routine: Level = "debug" if job.quiet else "info"
        self.told: set[str] = set()
        sessions, device = job.plan.groups[job.group], devices.claim(job.plan.device, job.group % job.plan.concurrent)
        files = {trial: Checkpoints(job.run / f"t{trial}", job.group) for trial in specs}
        self.checkpoints = GroupCheckpoints(files, self.spec, job.spaces, len(sessions), device, self._tell)
        self.spaces = self.checkpoints.spaces
        self.policy_files = {k: PolicyFiles(job.run / f"t{k}", spec, self.spaces) for k, spec in job.specs.items()}
        self.stale = job.stale or any(state.get("stale") for state in self.checkpoints.states)
        self.group = SessionGroup(
            specs,
            self.spaces,
            sessions,
            device=device,
            mark=lambda row: setattr(gauge, "busy_row", row),
            pulse=self._pulse,
            helpers=helpers if helpers.members else None,
            compiled=job.plan.compiled and not self.stale,
            frame=self.checkpoints.frame,
            ends=job.ends,
        )
        self.helpers, self.draws = helpers, GlobalDraws()

    def run(self) -> Job | None:
        """Returns a job to go back to the checkpoints with, if what came since has turned out not to count."""
        try:
            with closing(self.group.envs):
                self._start()
                findings = diagnosing(self.group, lambda text: self._tell(text, "info"))
                with findings if self.job.diagnose else contextlib.nullcontext():
                    self._train()
                self._close()
        except _Discovery as discovery:
            self.group.shared.put_back()
            return replace(self.job, spaces=discovery.spaces)
        except Stale as stale:
            self._tell(
                f"meta.compile: {stale}. {self.job.title} goes back to frame {self.saved_frame:,}, and on eagerly."
            )
            self.group.shared.put_back()
            return replace(self.job, stale=True)
        self._hand_on()
        return None

    def _hand_on(self) -> None:
        going_on = self._going_on()
        some_ended = len(going_on) < len(self.job.specs)
        if self.job.group == 0 and some_ended and not self.gauge.interrupt and (steps := self.job.baseline_steps):
            self._tell(f"Scoring a random policy, in at most {steps:,} steps (meta.random_baseline).", self.routine)
            with contextlib.suppress(_Abandoned):
                if (value := random_return(self.spec, self.spaces, steps, self._pulse)) is not None:
                    self._send(Recorded({"random_return": value}))
        if going_on and some_ended:
            self._send(Regrouped([going_on]))

    def _going_on(self) -> list[int]:
        return list(dict.fromkeys(session.trial for session in self.group.sessions if session.running))

    def _pulse(self) -> None:
        self.gauge.pulse += 1
        if self.gauge.interrupt:
            raise _Abandoned

    def _reach(self, frame: int) -> object:
        self.gauge.frame = frame
        return self.gauge.interrupt

    def _start(self) -> None:
        job, group, meta = self.job, self.group, self.spec.meta
        saved, statistics = self.checkpoints.take(group), []
        if meta.init_from and not saved:
            from lab.train.warm_start import load_initial_weights

            statistics = load_initial_weights(group.agent, [session for _, session in job.rows])
        group.start(saved, job.failed, statistics)
        group.stale, self.saved_frame = self.stale, group.frame
        self.gauge.frame = group.frame
        self._look_for_discoveries()
        if job.model:
            join_model(group.agent, job.model, str(meta.distributed))
        self.unwritten = {row for row, session in enumerate(group.sessions) if session.status == "stopped"}
        notes = [Note(f"{job.title} goes on from frame {group.frame:,}.", self.routine)] if saved else []
        if group.envs.inexact:
            notes.append(Note(_INEXACT.format(env=self.spec.env.name)))
        started = (Started(one.trial, one.number, one.reported, one.status == "failed") for one in group.sessions)
        self._send(*started, *notes, *group.states())

    def _train(self) -> None:
        group, gauge, every = self.group, self.gauge, self.spec.meta.checkpoint_frequency
        began, verify_after = time.monotonic(), _FIRST_VERIFIED_SECONDS
        due = True  # a checkpoint is taken before its frame's rows, so a resume begins by writing them
        while not (gauge.interrupt or (due and group.finished)):
            if crossed(every, self.saved_frame, group.frame) if every else time.monotonic() >= self.save_after:
                self._checkpoint()
            if due and (seconds := time.monotonic() - began) > verify_after:
                group.verify()
                verify_after = 4 * seconds
            if due:
                self.checkpoints.try_splitting(group)
                self._tell_fallbacks()
                self._report()
                shrunk = len(self._going_on()) < len(self.job.specs)
                # One that is stopped as it starts still takes a step, so that it has a score.
                if (self.told_to_stop and group.frame) or shrunk or gauge.interrupt or group.frame >= self.job.until:
                    break
            until = min(self.job.until, (group.frame // every + 1) * every if every else math.inf)
            due = group.step(0 if self.told_to_stop else until, self._reach) or self.told_to_stop
            due |= group.frame >= self.job.until
            gauge.frame = group.frame

    def _tell_fallbacks(self) -> None:
        for text in (*self.group.agent.fallbacks(), *self.group.envs.fallbacks()) if self.job.group == 0 else ():
            if text not in self.told:
                self.told.add(text)
                self._tell(text, self.routine)

    def _look_for_discoveries(self) -> None:
        """Before anything counts. Until an env first draws from a generator, it cannot matter whose that is."""
        if (spaces := self.spaces.drawing_from(self.draws.take() + self.helpers.draws())) != self.spaces:
            raise _Discovery(spaces)
        masked = any(LATE_MASK in (session.failure or ()) for session in self.group.sessions)
        if masked and not (self.saved_frame or spaces.gives_mask) and spaces.actions.choices:
            raise _Discovery(spaces.masked())

    def _close(self) -> None:
        group = self.group
        if group.frame and not (self.job.closing and group.frame == self.saved_frame):
            self._checkpoint()  # without the closing rows, so that a longer run can go on from here
        if group.finished or (self.told_to_stop and not self.gauge.interrupt):
            self._report("done" if group.finished else "stopped")
        if math.isfinite(self.job.until) and not (self.gauge.interrupt or self.told_to_stop):
            self._report(rung=self.job.until)
        if any(session.running for session in group.sessions):
            self._send(*group.states("interrupted"))

    def _report(self, closing: Status | None = None, rung: float | None = None) -> None:
        events: list[Event] = []
        with contextlib.suppress(_Abandoned):  # the evaluation is then still due at the resume
            for event in itertools.chain(self.group.standings(rung) if rung else (), self.group.report(closing)):
                events.append(event)
        self._look_for_discoveries()
        ended = {(event.trial, event.session) for event in events if isinstance(event, SessionState)}
        if ended or closing:
            self._save_policies([row for row, place in enumerate(self.job.rows) if place in ended])
        for event in events:
            if self.filming and isinstance(event, Report) and event.kind == "eval" and not self.gauge.interrupt:
                self._film(event.trial, event.session)
        if events:
            self._send(*events)

    def _film(self, trial: int, number: int) -> None:
        from lab.policy.playback import record_evaluation

        files, policy = self.policy_files[trial], self.group.policy(self.job.rows.index((trial, number)))
        try:
            record_evaluation(files.content(number, policy), files.trial_folder / f"s{number}")
        except Exception as error:
            self.filming = False
            self._tell(f"meta.eval.video: recording failed, so there will be no more videos: {describe(error)}")

    def _checkpoint(self) -> None:
        self._look_for_discoveries()
        self.group.verify()
        if all(session.status == "failed" for session in self.group.sessions):
            return
        group, began, self.gauge.saving = self.group, time.monotonic(), True
        with self._writing("checkpoint"):
            if not self._send(Checkpointing()).rows_written:
                raise OSError("the rows that it counts on are not on the disk")
            self.checkpoints.save(group)
        running = [row for row, session in enumerate(group.sessions) if session.running]
        for row in running:
            group.keep(row, "last")
        self._save_policies(running)
        now, self.gauge.saving = time.monotonic(), False
        self.saved_frame, self.save_after = group.frame, now + checkpoint_gap(now - began)

    def _save_policies(self, rows: list[int]) -> None:
        """Also tries again those that could not be written before."""
        self.unwritten.update(rows)
        with self._writing("policies"):
            for row in sorted(self.unwritten):
                session = self.group.sessions[row]
                self.policy_files[session.trial].save(session.number, session.policies)
                self.unwritten.remove(row)

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """Training goes on, since a disk that is full now may have room later."""
        try:
            yield
        except OSError as error:
            text = f"The {what} at frame {self.group.frame} could not be written ({error}). Earlier ones are intact."
            self._tell(text, "error")

    def _tell(self, text: str, level: Level = "warning") -> None:
        self._send(Note(text, level))

    def _send(self, *events: Event) -> Reply:
        self.gauge.busy_row = NOBODY
        reply = self.send(events)
        self.told_to_stop |= reply.stop
        return reply


def checkpoint_gap(cost: float) -> float:
    """The seconds to train after a checkpoint that took `cost` seconds."""
    return max(_CHECKPOINT_SECONDS, cost / _CHECKPOINT_SHARE)
