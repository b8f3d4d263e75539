"""Starts and resumes runs."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lab.errors import Interrupted, RunError, SpecError, describe
from lab.experiment.console import logging_to_stderr, showing_progress
from lab.experiment.earlier_work import require_nothing_lost
from lab.experiment.events import Callback, Report
from lab.experiment.interruption import catching_signals
from lab.experiment.plan import Plan
from lab.experiment.resuming import resumed_spec
from lab.experiment.run_folder import RunFolder, trial_records
from lab.experiment.trial import Trial
from lab.experiment.trial_record import is_settled
from lab.experiment.user_code import keep_code
from lab.spec.spec import Spec
from lab.storage import write_json

log = logging.getLogger("lab")
MODES = ("dev", "train", "search")
DEV_FRAMES = 3_000
Work = Callable[[RunFolder, threading.Event], str]
"""Fills a run folder until it is done or the event is set, and returns the run's status."""


def start_run(
    spec: Spec, mode: str, data_dir: Path, callback: Callback | None = None, ray_address: str | None = None
) -> Path:
    """Everything that can be checked is checked before the folder is made."""
    if mode not in MODES:
        raise SpecError(f"mode: should be one of {', '.join(MODES)} (it is {mode!r}).")
    with logging_to_stderr():
        spec = _shortened(spec) if mode == "dev" else spec
        work = _prepare(spec, mode, callback, ray_address)
        folder = RunFolder.create(spec, mode, data_dir)
        with folder.writing():
            return _carry_out(folder, work)


def resume_run(
    path: Path,
    overrides: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    ray_address: str | None = None,
) -> Path:
    folder = RunFolder(path)
    with logging_to_stderr(), folder.writing():
        spec, changed = resumed_spec(folder, overrides or {})
        if folder.record["status"] == "done" and not (changed or folder.record["errors"]):
            if folder.record["mode"] == "search":
                log.info("This search is done. To train its winner for longer, train best_spec.json.")
            else:
                log.info("This run is done. To train it further, add -s env.max_frame=...")
            return _carry_out(folder, None)  # it may have been killed while it drew its report
        searching = folder.record["mode"] == "search"
        for trial, record in trial_records(folder.path).items():
            if not (searching and is_settled(record)):
                require_nothing_lost(trial, record)
        work = _prepare(spec, folder.record["mode"], callback, ray_address, folder.path / "t0")
        keep_code(folder.path, spec, folder.record)
        if changed:
            write_json(folder.path / "spec.json", spec.to_dict())
        return _carry_out(folder, work)


def _prepare(
    spec: Spec, mode: str, callback: Callback | None, ray_address: str | None, earlier: Path | None = None
) -> Work:
    if mode == "search" or ray_address:
        from lab.experiment.search import prepare_on_ray

        return prepare_on_ray(spec, mode, callback, ray_address, resuming=bool(earlier) and mode != "search")
    from lab.experiment.trackers import tracking

    trial = Trial(spec, diagnose=mode == "dev", earlier=earlier)

    def ask(report: Report) -> None:
        if callback and callback(report) is False:
            trial.stop("callback")

    def work(folder: RunFolder, interrupt: threading.Event) -> str:
        trial_folder = folder.path / "t0"
        log.info("%s", _headline(spec, trial.plan))
        with (
            showing_progress(spec.name, trial.frames, spec.session_frames, live=mode != "dev") as show,
            tracking(spec, trial_folder, 0) as track,
        ):
            return str(trial.run(trial_folder, [show, track, ask], interrupt)["status"])

    return work


def _headline(spec: Spec, plan: Plan) -> str:
    return (
        f"{spec.name}: {spec.algorithm.name} on {spec.env.name}, {spec.meta.max_session} session(s) of "
        f"{spec.session_frames:,} frames in {len(plan.groups)} process(es), "
        f"on the {'GPU' if plan.device == 'cuda' else 'CPU'}"
        + (", compiled (which takes about half a minute the first time)" if plan.compiled else "")
    )


def _carry_out(folder: RunFolder, work: Work | None) -> Path:
    try:
        with catching_signals() as interrupt:
            if work:
                _record_outcome(folder, work, interrupt)
            from lab.analysis.report import write_report

            write_report(folder.path)
    except KeyboardInterrupt:
        raise Interrupted(folder.path) from None
    except OSError as error:
        raise RunError(
            f"{folder.path}: writing failed ({describe(error)}). Once that is mended, resume the run."
        ) from error
    if folder.record["status"] == "interrupted":
        raise Interrupted(folder.path)
    return folder.path


def _record_outcome(folder: RunFolder, work: Work, interrupt: threading.Event) -> None:
    status = "failed"
    try:
        folder.update("running")
        status = work(folder, interrupt)
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        folder.update(status)


def _shortened(spec: Spec) -> Spec:
    """One eager session, just long enough for some updates."""
    options, envs = spec.algorithm.options, spec.env.num_envs
    rounds = 2 * envs * getattr(options, "time_horizon", getattr(options, "training_frequency", 1))
    frames = min(spec.env.max_frame, max(DEV_FRAMES, getattr(options, "training_start_step", 0) + max(rounds, 500)))
    evaluation = {"frequency": frames, "episodes": min(spec.meta.eval.episodes, 3), "final_episodes": None}
    meta = {
        "max_session": 1,
        "compile": False,
        "log_frequency": max(1, frames // 10),
        "eval": spec.meta.eval.model_copy(update=evaluation),
    }
    return replace(spec, env=spec.env.model_copy(update={"max_frame": frames}), meta=spec.meta.model_copy(update=meta))
