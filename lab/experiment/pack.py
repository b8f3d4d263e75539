"""Runs a pack, which is one trial or several that share a batch: a worker process for each group of sessions.

It is the same on this machine and on a Ray worker. Only `dev` trains in the caller's process, for debuggers. Elsewhere
a crash takes down nothing that cannot be restarted.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from lab.agent import Agent
from lab.compile.toolchain import kernels
from lab.core.processes import KILLED, end_child, how_it_ended, press_ctrl_c, start_child, torch_threads
from lab.core.row_values import RowsDiffer
from lab.env.pool import NOBODY
from lab.experiment.job import Job, Segment, WorkerHandle
from lab.experiment.session import GPU_FULL, after_mishap, run_worker, work
from lab.spec.spec import Spec
from lab.store.checkpoints import Checkpoints, checkpoint_frames
from lab.store.trial_record import DIED, Failure, SessionState
from lab.train.checkpointing import halved, latest_nets, spaces_to_go_on_with
from lab.train.checks import check
from lab.train.events import Event, Hear, Note, Recorded, Regrouped, Reply
from lab.train.hogwild import SharedModel, share_model
from lab.train.resources import usable_cores

_POLL_SECONDS = 0.1
_MOST_DEATHS = 3
"""Of the workers that go on from one checkpoint. Two at the same frame are enough, and so are any two crashes."""


class Pack:
    """Making one checks the spec and writes nothing. `run` continues from whatever checkpoints the trials have.

    `earlier` is the run folder, if they may have any, and `planned` what has been settled of the plan.
    Out of GPU memory, one that `shares_gpu` ends with that failure. Any other halves its batch of trials, and then its
    group of sessions, unless the groups are `fixed`.
    """

    def __init__(
        self,
        specs: Mapping[int, Spec],
        *,
        cores: int | None = None,
        diagnose: bool = False,
        earlier: Path | None = None,
        planned: Mapping[str, Any] | None = None,
        only_group: int | None = None,
        shares_gpu: bool = False,
        fixed: bool = False,
    ) -> None:
        self.shares_gpu, self.fixed, self.cores = shares_gpu, fixed or diagnose, usable_cores()
        self.specs, self.diagnose, planned = specs, diagnose, planned or {}
        first, spec = next(iter(specs.items()))
        self.spec, folder = spec, earlier and earlier / f"t{first}"
        if only_group is not None:  # the others run on other machines
            spec = replace(spec, meta=spec.meta.model_copy(update={"max_session": len(planned["groups"][only_group])}))
        cores = 1 if diagnose else cores
        begun = bool(folder and checkpoint_frames(folder))
        self.spaces, self.plan = check(spec, cores, begun, here=diagnose, trials=len(specs))
        if folder and "groups" in planned:
            self.spaces = spaces_to_go_on_with(folder, self.spaces, spec.env.name)
            self.plan = self.plan.continuing(asdict(self.plan) | dict(planned), spec, cores)
        self.groups = list(range(len(self.plan.groups))) if only_group is None else [only_group]
        self.frames = [0] * self.spec.meta.max_session
        """How far each session has come. For progress displays."""

    def run(
        self, segment: Segment, hear: Hear, interrupt: threading.Event, meanwhile: Callable[[bool], object] = bool
    ) -> None:
        """Setting `interrupt` checkpoints and ends it. `meanwhile` is often told whether a core is to spare."""
        self.hear, self.interrupt, self.stopping = hear, interrupt, False
        for session in segment.done:
            self.frames[session] = self.spec.session_frames
        self.ended = {(state.trial, state.session): state for state in segment.failed}
        self.workers: list[WorkerHandle] = []
        folder = segment.run / f"t{next(iter(self.specs))}"
        model = self._shared_model(folder)
        begun = [group for group in self.groups if segment.closing and Checkpoints(folder, group).paths()]
        job = partial(Job, **vars(segment), spaces=self.spaces, plan=self.plan, model=model)
        groups = [group for group in begun or self.groups if not segment.done >= set(self.plan.groups[group])]
        self.waiting = [job(group=group, diagnose=self.diagnose) for group in groups]
        self._record_plan()
        try:
            if self.diagnose:
                while self.waiting and not (interrupt.is_set() or self.stopping):
                    self._work_here(self.waiting.pop(0))
            else:
                self._supervise(meanwhile)
        finally:
            for worker in self.workers:
                end_child(worker.process)

    def _record_plan(self) -> None:
        placed = {"visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
        build = kernels().build if self.plan.compiled and self.plan.device == "cpu" else None
        self.hear(list(self.specs), [Recorded(asdict(self.plan) | placed | {"kernels": build})])

    @torch_threads(1)
    def _shared_model(self, folder: Path) -> SharedModel | None:
        if not self.spec.meta.distributed:
            return None
        agent = Agent(self.spec, self.spaces, [self.spec.session_seed(0)])
        if nets := latest_nets(folder, self.spec, self.spaces):
            agent.nets.load_state_dict(nets)
        elif self.spec.meta.init_from:
            from lab.train.warm_start import load_initial_weights

            load_initial_weights(agent, [0])
        return share_model(agent)

    def _supervise(self, meanwhile: Callable[[bool], object]) -> None:
        while True:
            while not (self.interrupt.is_set() or self.stopping) and (job := self._next_job()):
                job.plan, job.failed = self.plan, [state for state in self.ended.values() if state.failure]
                worker = WorkerHandle(job)
                worker.process, worker.pipe = start_child(run_worker, job, worker.gauge)
                self.workers.append(worker)
            if not self.workers:
                return
            meanwhile(not wait([worker.pipe for worker in self.workers], _POLL_SECONDS) and self._has_spare_core())
            for worker in list(self.workers):
                if not self._listen(worker):
                    self._bury(worker)
                elif not self._look_after(worker):
                    end_child(worker.process)
                    self.workers.remove(worker)

    def _has_spare_core(self) -> bool:
        each = max(self.plan.threads, self.plan.env_processes) + self.spec.meta.overlap
        return each * len(self.workers) < self.cores

    def _next_job(self) -> Job | None:
        """A group's number tells its GPU, so it waits for that one."""
        places = self.plan.concurrent
        taken = {worker.job.group % places for worker in self.workers if self.plan.device == "cuda"}
        free = (index for index, job in enumerate(self.waiting) if job.group % places not in taken)
        return None if len(self.workers) >= places or (index := next(free, None)) is None else self.waiting.pop(index)

    def _work_here(self, job: Job) -> None:
        worker, done = WorkerHandle(job), threading.Event()

        def look_after() -> None:
            while not done.wait(_POLL_SECONDS):
                if not self._look_after(worker):
                    press_ctrl_c()  # a second signal raises KeyboardInterrupt
                    return

        threading.Thread(target=look_after, daemon=True).start()
        try:
            with contextlib.redirect_stdout(sys.stderr):
                work(partial(self._pass_on, worker), job, worker.gauge)
        finally:
            done.set()

    def _look_after(self, worker: WorkerHandle) -> bool:
        """False once it has kept an interruption waiting for too long."""
        if self.interrupt.is_set():
            worker.gauge.interrupt = True
        for _, session in self._running(worker):
            self.frames[session] = worker.gauge.frame
        return worker.is_in_time()

    def _running(self, worker: WorkerHandle) -> list[tuple[int, int]]:
        return [row for row in worker.job.rows if row not in self.ended and row not in worker.left]

    def _listen(self, worker: WorkerHandle) -> bool:
        """Answers its message, if it has sent one. False once the worker has gone."""
        try:
            alive = worker.process.is_alive()  # asked first, so that its last words are not missed
            if not worker.pipe.poll():
                return bool(alive)
            events = worker.pipe.recv()
        except (EOFError, OSError):
            return False
        reply = self._pass_on(worker, events)
        with contextlib.suppress(OSError):
            worker.pipe.send(reply)
        return True

    def _pass_on(self, worker: WorkerHandle, events: Sequence[Event]) -> Reply:
        job, worker.asked = worker.job, None
        if events and isinstance(last := events[-1], Failure) and last.field == GPU_FULL:
            events = [*events[:-1], *self._make_room(worker, last)]
        for event in events:
            match event:
                case SessionState(session, status, frame, trial=trial):
                    self.frames[session] = frame
                    if status == "running":
                        worker.first_frame = frame
                    elif status == "interrupted":
                        worker.left.add((trial, session))
                    else:
                        self.ended.setdefault((trial, session), event)
                case Recorded({"random_return": _}):
                    job.baseline_steps = 0
                case Regrouped(batches):
                    worker.left.update(job.rows)
                    self.waiting[:0] = [replace(job, specs={k: job.specs[k] for k in batch}) for batch in batches]
        reply = self.hear(list(job.specs), events)
        self.stopping |= reply.stop
        if self.interrupt.is_set():
            worker.gauge.interrupt = True
        return reply

    def _make_room(self, worker: WorkerHandle, failure: Failure) -> list[Event]:
        """Tries the work again with fewer sessions on the GPU."""
        job, sessions = worker.job, self.plan.groups[worker.job.group]
        if self.shares_gpu:
            worker.left.update(job.rows)
            self.stopping = True
            return [failure]
        alone = all(other is worker or other.job.group != job.group for other in self.workers)
        if len(job.specs) == 1 and len(sessions) > 1 and alone and not self.fixed:
            with contextlib.suppress(RowsDiffer):
                self.plan = halved(self.plan, job.group, self.specs, self.spaces, job.run)
                self._record_plan()
                due = [job, *(other for other in self.waiting if other.group == job.group)]
                self.waiting += [replace(other, group=len(self.plan.groups) - 1) for other in due]
                text = f"{job.title}: ran out of GPU memory, so its {len(sessions)} sessions go on in two groups."
                return [Note(text), Regrouped([list(job.specs)])]
        text = f"{failure.message}. Free the GPU and resume, or lower the size of a batch or of the nets."
        return after_mishap(job, Failure(text, field=DIED), worker.gauge.frame)

    def _bury(self, worker: WorkerHandle) -> None:
        """A worker that has died goes on from its checkpoint. Only if it dies again is that put down to its work."""
        end_child(worker.process, 10)
        worker.pipe.close()
        self.workers.remove(worker)
        if not (running := self._running(worker)):
            return
        job, frame, row = worker.job, worker.gauge.frame, worker.gauge.busy_row
        message, earlier = f"the worker process {how_it_ended(worker.process)}", job.deaths
        killed = worker.process.exitcode in KILLED
        again = [died for began, died, _ in earlier if began == worker.first_frame]
        crashed_again = not (killed or all(was_killed for *_, was_killed in earlier))
        job.deaths = [*earlier, (worker.first_frame, frame, killed)]
        if frame not in again and len(again) + 1 < _MOST_DEATHS and not crashed_again:
            events: list[Event] = [Note(f"{job.title}: {message} at frame {frame:,}, and goes on from its checkpoint.")]
        elif row != NOBODY and job.rows[row] in running:
            (trial, session), job.deaths = job.rows[row], []
            failure = Failure(f"{message} inside this session's {self.spec.env.name}", field=DIED)
            events = [SessionState(session, "failed", frame, None, failure, trial)]
        else:
            events = after_mishap(job, Failure(message, field=DIED), frame)
        self._pass_on(worker, events)
        if trials := list(dict.fromkeys(trial for trial, _ in self._running(worker))):
            self._pass_on(worker, [Regrouped([trials])])
