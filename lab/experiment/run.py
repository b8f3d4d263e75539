"""Starts and resumes runs."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from lab.algorithm.base import AlgorithmOptions
from lab.errors import Interrupted, RunError, SpecError, describe
from lab.experiment.pack import Pack
from lab.experiment.trial import Trial, deliver
from lab.processes import torch_threads
from lab.spec.search_space import parse_search
from lab.spec.spec import Spec, blaming
from lab.store.records import read_record, write_spec
from lab.store.run_folder import RunFolder, trial_records
from lab.store.trial_record import Failure, is_settled
from lab.store.user_code import keep_code
from lab.train.checks import check
from lab.train.console import logging_to_stderr, showing_progress
from lab.train.earlier_work import require_nothing_lost
from lab.train.events import Callback
from lab.train.interruption import catching_signals
from lab.train.plan import Plan
from lab.train.resuming import resumed_spec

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
    with logging_to_stderr(), ExitStack() as stack:
        spec = _shortened(spec) if mode == "dev" else spec
        work = _prepare(spec, mode, callback, ray_address, None, stack)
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
    with logging_to_stderr(), folder.writing(), ExitStack() as stack:
        spec, changed = resumed_spec(folder, overrides or {})
        if folder.record["status"] == "done" and not (changed or folder.record["errors"]):
            if folder.record["mode"] == "search":
                log.info("This search is done. To draw more trials, add -s meta.max_trial=...")
            else:
                log.info("This run is done. To train it further, add -s env.max_frame=...")
            return _carry_out(folder, None)  # it may have been killed while it drew its report
        searching = folder.record["mode"] == "search"
        for trial, record in trial_records(folder.path).items():
            if not (searching and is_settled(record)):
                require_nothing_lost(trial, record)
        work = _prepare(spec, folder.record["mode"], callback, ray_address, folder, stack)
        keep_code(folder.path, spec, folder.record)
        if changed:
            write_spec(folder.path, spec.to_dict())
        return _carry_out(folder, work)


def _prepare(
    spec: Spec,
    mode: str,
    callback: Callback | None,
    ray_address: str | None,
    earlier: RunFolder | None,
    stack: ExitStack,
) -> Work:
    if mode == "search" or ray_address:
        return _prepare_on_ray(spec, mode, callback, ray_address, earlier, stack)
    planned = read_record(earlier.path / "t0" / "trial.json") if earlier else {}
    pack = Pack({0: spec}, diagnose=mode == "dev", earlier=earlier.path if earlier else None, planned=planned)

    def work(folder: RunFolder, interrupt: threading.Event) -> str:
        log.info("%s", _headline(spec, pack.plan))
        with showing_progress(spec.name, pack.frames, spec.session_frames, live=mode != "dev") as show:
            trial = Trial(folder.path, 0, spec, interrupt, show, callback)
            with closing(trial):
                baseline = trial.record.data["random_return"] is None
                try:
                    pack.run(folder.path, partial(deliver, {0: trial}), interrupt, baseline=baseline)
                except Exception as error:
                    trial.record.add_error(Failure(describe(error)))
                    raise
        return str(trial.record.data["status"])

    return work


def _prepare_on_ray(
    spec: Spec,
    mode: str,
    callback: Callback | None,
    ray_address: str | None,
    earlier: RunFolder | None,
    stack: ExitStack,
) -> Work:
    """The work of a search, or of `train` on a cluster. Ray runs until that work is done, or `stack` closes."""
    from lab.experiment.on_ray import OnRay
    from lab.experiment.search import Search
    from lab.search.dispatch import Dispatcher
    from lab.search.placement import Placement
    from lab.search.ray_process import RayProcess, cluster_address, this_machine
    from lab.search.sampling import Sampler
    from lab.search.shipping import Shipment

    if mode == "dev":
        raise SpecError("ray_address: a dev run stays on this machine. Remove it, or use train or search.")
    space = parse_search(spec, earlier.record.get("derived", []) if earlier else None) if mode == "search" else None
    spaces, _ = check(spec, resuming=bool(earlier) and mode != "search")
    address = cluster_address(ray_address)
    ray = stack.enter_context(closing(RayProcess(address))) if address else None
    nodes = ray.nodes() if ray else [this_machine()]
    with blaming(spec.source), torch_threads(1):
        placement = Placement(spec, spaces, nodes)
        if space:
            Sampler(space, spec).check()

    def work(folder: RunFolder, interrupt: threading.Event) -> str:
        try:
            with closing(ray or RayProcess(None)) as process:
                dispatcher = Dispatcher(process, Shipment.of(spec, with_files=bool(address)), interrupt)
                on_ray = OnRay(spec, folder, dispatcher, placement, callback)
                if not space:
                    return on_ray.train_spread(spec)
                folder.note(derived=space.derived)
                return Search(spec, space, on_ray).run()
        finally:
            keep_code(folder.path, spec, folder.record, "while this run trained")  # each new worker reads them afresh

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
    options = spec.algorithm.options
    needed = options.frames_for_some_updates(spec.env.num_envs) if isinstance(options, AlgorithmOptions) else 0
    frames = min(spec.env.max_frame, max(DEV_FRAMES, needed))
    evaluation = {"frequency": frames, "episodes": min(spec.meta.eval.episodes, 3), "final_episodes": None}
    meta = {
        "max_session": 1,
        "compile": False,
        "log_frequency": max(1, frames // 10),
        "eval": spec.meta.eval.model_copy(update=evaluation),
    }
    return replace(spec, env=spec.env.model_copy(update={"max_frame": frames}), meta=spec.meta.model_copy(update=meta))
