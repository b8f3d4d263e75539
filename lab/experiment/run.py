"""Starts and resumes runs."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pydash import get, set_

from lab.algorithm.base import AlgorithmOptions
from lab.core.code_files import digest
from lab.core.errors import Interrupted, RunError, SpecError, blaming, describe
from lab.core.secrecy import expanded
from lab.core.snapshot import current
from lab.core.waiting import importing
from lab.experiment.pack import Pack
from lab.experiment.progress import Onlookers, load_report, showing_progress
from lab.experiment.trial import Trial, deliver, next_segment
from lab.memory.datasets import fingerprint
from lab.search.own_ray import end_idle_ray, own_ray
from lab.search.placement import Placement, env_key, least_reservation, may_use_gpu, this_machine
from lab.search.ray_process import RayProcess, cluster_address
from lab.spaces.spaces import Spaces
from lab.spec.meta_options import LabelOptions
from lab.spec.search_space import parse_search, with_usual_search
from lab.spec.spec import Spec
from lab.spec.study import study_cells
from lab.store.branching import branched, budgets_of, is_trial
from lab.store.files import given_folder, new_folder, numbered_folders
from lab.store.housekeeping import PROGRESS
from lab.store.records import is_run, read_record, read_run_record, write_spec
from lab.store.run_folder import RunFolder, trial_records, write_labels
from lab.store.trial_record import Failure, is_settled
from lab.store.user_code import keep_code, resumed_code, take_snapshot
from lab.train.checkpointing import require_nothing_lost
from lab.train.checks import check, check_for_cluster, completed
from lab.train.console import catching_signals, logging_to_stderr
from lab.train.events import Callback
from lab.train.resuming import LABELS, check_study, resumed_spec

log = logging.getLogger("lab")
MODES = ("dev", "train", "search", "study")
_DEV_FRAMES = 3_000
_Fill = Callable[[RunFolder, threading.Event], str]
"""Work that has been checked. It fills a run folder until it is done or the event is set, and returns the status."""


def start_run(
    spec: Spec,
    mode: str,
    data_dir: str | os.PathLike[str] | None,
    callback: Callback | None = None,
    ray_address: str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    edited_code: bool = False,
) -> Path:
    """Everything that can be checked is checked before the folder is made. A `run_dir` that holds this run resumes."""
    if mode not in MODES:
        raise SpecError(f"mode: should be one of {', '.join(MODES)} (it is {mode!r}).")
    spec = completed(spec)
    spec = _shortened(spec) if mode == "dev" else with_usual_search(spec) if mode == "search" else spec
    run_dir = None if run_dir is None else Path(data_dir or "").expanduser() / Path(run_dir).expanduser()
    if run_dir and is_run(run_dir):
        if (held := read_run_record(run_dir)["mode"]) != mode:
            raise SpecError(f"{run_dir}: holds a run in {held} mode, not {mode}. Choose another --run-dir.")
        return resume_run(run_dir, None, callback, ray_address, spec, edited_code)
    with logging_to_stderr(), take_snapshot(spec.to_dict()), ExitStack() as stack:
        fill, specs = _prepare(spec, mode, None, callback, ray_address, stack)
        if spec.choices and mode != "study":
            log.info("%s", spec.explanation)
        entries = _demos_entry(specs) | ({"derived": spec.derived_paths} if mode in ("search", "study") else {})
        if starts := {one.meta.init_from for one in specs if one.meta.init_from}:
            from lab.train.warm_start import weights_hash

            entries["init_from"] = {source: weights_hash(source) for source in starts}
        path = given_folder(run_dir) if run_dir else new_folder(Path(data_dir or "data").expanduser(), spec.name)
        folder = RunFolder.create(spec, mode, path, **entries)
        with folder.writing():
            return _carry_out(folder, fill)


def resume_run(
    path: Path,
    overrides: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    ray_address: str | None = None,
    wanted: Spec | None = None,
    edited_code: bool = False,
) -> Path:
    if is_trial(path):
        return _take_further(
            path,
            overrides or {},
            partial(resume_run, callback=callback, ray_address=ray_address, edited_code=edited_code),
        )
    folder = RunFolder(path)
    with logging_to_stderr(), folder.writing(), resumed_code(folder.path, edited_code) as code, ExitStack() as stack:
        (spec, changed), mode = resumed_spec(folder, overrides or {}, wanted), folder.record["mode"]
        relabelled = bool(changed) and all(path.startswith(LABELS) for path in changed)
        if relabelled:  # no training needs to go on for that
            write_labels(folder.path, spec.meta.model_dump(mode="json", include=set(LabelOptions.model_fields)))
        over = folder.record["status"] == "done" and (relabelled or not (changed or folder.record["errors"]))
        if over and (mode != "study" or relabelled):
            if relabelled:
                log.info("Its labels have been changed.")
            elif mode == "search":
                log.info("This search is done. To go on, resume it with -s meta.max_trial=... or -s env.max_frame=...")
            else:
                log.info("This run is done. To go on, resume it with -s env.max_frame=... or -s meta.max_session=...")
            return _carry_out(folder, None)  # it may have been killed while it drew its report
        for trial, record in trial_records(folder.path).items() if mode != "study" else ():
            if not (mode == "search" and is_settled(record)):
                require_nothing_lost(trial, record)
        take_snapshot(spec.to_dict(), code)
        fill, specs = _prepare(spec, mode, folder, callback, ray_address, stack)
        folder.record |= _demos_entry(specs, folder.record)
        keep_code(folder.path, code, folder.record)
        if changed:
            write_spec(folder.path, spec.to_dict())
        return _carry_out(folder, fill)


def _take_further(trial: Path, overrides: Mapping[str, Any], resume: Callable[..., Path]) -> Path:
    """One trial of a search or a study goes on as a run of its own, so that it gains nothing over its rivals."""
    if read_run_record(trial.absolute().parent)["mode"] in ("dev", "train") and trial.name == "t0":
        return resume(trial.absolute().parent, overrides)
    with logging_to_stderr(), branched(trial) as (path, is_whole):
        with resumed_code(path, edited=False):
            spec, _ = resumed_spec(RunFolder(path), overrides)  # before any training
        reached = max((session["frame"] for session in read_record(trial / "trial.json")["sessions"]), default=0)
        if spec.session_frames < reached:
            raise SpecError(f"{trial}: env.max_frame: it has already reached frame {reached}. Choose a larger number.")
        log.info("%s goes on as %s.", trial, path)
        if not is_whole and (earlier := [frames for frames in budgets_of(trial) if frames < spec.env.max_frame]):
            log.info("It kept no checkpoint, so it first trains up to its old budget again.")
            write_spec(path, set_(read_record(path / "spec.json"), "env.max_frame", earlier[0]))
            for frames in earlier:
                resume(path, {"env.max_frame": frames})
        return resume(path, {"env.max_frame": spec.env.max_frame, **overrides})


def _demos_entry(specs: Sequence[Spec], earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """For run.json. At a resume the data may have moved, and a study may have more, but none may have changed."""
    now = {
        one.demos: digest(one.demonstrator.encode())
        if one.demonstrator
        else fingerprint(expanded(one.demos, "agent.demos"))
        for one in {one.demos: one for one in specs}.values()
        if one.demos
    }
    before = now if earlier is None else earlier.get("demos", {})
    more_cells = earlier and earlier["mode"] == "study" and before.items() <= now.items()
    if set(now.values()) != set(before.values()) and not more_cells:
        raise SpecError(
            f"agent.demos: this run began with {' and '.join(before) or 'none'}, and the data has changed since. "
            "Put it back, or start a new run."
        )
    return {"demos": now} if now else {}


def _prepare_here(spec: Spec, mode: str, earlier: RunFolder | None, callback: Callback | None) -> _Fill:
    planned = read_record(earlier.path / "t0" / "trial.json") if earlier else {}
    pack = Pack({0: spec}, diagnose=mode == "dev", earlier=earlier.path if earlier else None, planned=planned)

    def fill(folder: RunFolder, interrupt: threading.Event) -> str:
        plan, sessions = pack.plan, f"{spec.meta.max_session} session(s) of {spec.session_frames:,} frames"
        place = f"{len(plan.groups)} process(es), on the {'GPU' if plan.device == 'cuda' else 'CPU'}"
        place += ", compiled" * plan.compiled
        log.info("%s: %s on %s, %s in %s", spec.name, spec.algorithm.name, spec.env.name, sessions, place)
        trial, onlookers = Trial(folder.path, 0, spec, interrupt, callback), Onlookers(folder.path, interrupt)

        def meanwhile(core_to_spare: bool) -> None:
            onlookers(lambda: fmean(pack.frames) / spec.session_frames)
            if core_to_spare:
                load_report()

        with showing_progress(trial, pack.frames, live=mode != "dev"), closing(trial):
            try:
                pack.run(next_segment([trial]), partial(deliver, {0: trial}), interrupt, meanwhile)
            except Exception as error:
                trial.record.add_error(Failure(describe(error)))
                raise
        return str(trial.record.data["status"])

    return fill


def _prepare(
    spec: Spec,
    mode: str,
    earlier: RunFolder | None,
    callback: Callback | None,
    ray_address: str | None,
    stack: ExitStack,
) -> tuple[_Fill, list[Spec]]:
    """The work, and the specs that it trains. `stack` ends what has been started if the work is refused."""
    if mode in ("dev", "train") and not ray_address:
        return _prepare_here(spec, mode, earlier, callback), [spec]
    if mode == "dev":
        raise SpecError("ray_address: a dev run stays on this machine. Remove it, or use train or search.")
    address = cluster_address(ray_address)
    nodes = [] if address else [this_machine()]
    own = None if address else stack.enter_context(own_ray(nodes[0], current().files))  # it starts during the checks
    with importing():
        from lab.experiment.dispatcher import Dispatcher
        from lab.experiment.search import Search
        from lab.experiment.study import Study, check_cells
        from lab.search.sampling import Sampler

    derived = earlier.record.get("derived", []) if earlier else None
    space = parse_search(spec, derived) if mode == "search" else None
    cells = study_cells(spec, derived) if mode == "study" else []
    for trial in check_study(earlier, cells) if earlier and cells else ():
        require_nothing_lost(trial, read_record(trial / "trial.json"))
    specs = [cell.spec for cell in cells] or [spec]

    def checked(one: Spec) -> Spaces:
        resuming = bool(earlier) and not (space or cells)
        return check_for_cluster(one, resuming) if address else check(one, resuming=resuming)[0]

    spaces = check_cells(cells, checked) if cells else {env_key(spec): checked(spec)}
    ray = own or stack.enter_context(closing(RayProcess(address)))
    if address:
        end_idle_ray()
        needs = [(one, spaces[env_key(one)]) for one in specs]
        ray.start(measures_gpus=any(may_use_gpu(*need) for need in needs))
        for need in needs:
            nodes = ray.nodes(least_reservation(*need))
    with blaming(spec.source):
        placement = Placement(specs[0], spaces, nodes, ray.grows)
        if space:
            Sampler(space, spec).check()

    def fill(folder: RunFolder, interrupt: threading.Event) -> str:
        with own.serving(current().files, interrupt) if own else closing(ray):
            dispatcher = Dispatcher(spec, folder, ray, placement, interrupt, callback)
            if cells:
                return Study(spec, cells, dispatcher).run()
            return Search(spec, space, dispatcher).run() if space else dispatcher.train_spread(spec)

    return fill, specs


def _carry_out(folder: RunFolder, fill: _Fill | None) -> Path:
    try:
        with catching_signals() as interrupt:
            if fill:
                _record_outcome(folder, fill, interrupt)
            load_report()
            from lab.report.report import write_report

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


def _has_a_conclusion(run: Path) -> bool:
    """Whether some trial has rules, a test or traces to play."""
    specs = (read_record(trial / "spec.json") for trial in (run, *numbered_folders(run, "t").values()))
    keys = ("meta.baselines", "meta.test", "env.constraints")
    return any(get(spec, "meta.traces") is True or any(get(spec, key) for key in keys) for spec in specs)


def _record_outcome(folder: RunFolder, fill: _Fill, interrupt: threading.Event) -> None:
    status, late = "failed", []
    try:
        folder.update("running")
        outcome = fill(folder, interrupt)
        if outcome != "interrupted" and ((plays := _has_a_conclusion(folder.path)) or "concluded" in folder.record):
            from lab.experiment.conclusion import conclude

            try:
                conclude(folder, interrupt, plays)
            except (SpecError, RunError) as error:  # what was trained is still reported, and a resume tries again
                log.error("%s", error)
                outcome, late = "failed", [{"message": str(error)}]
        status = outcome
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        folder.update(status)
        if late:
            folder.note(errors=[*folder.record["errors"], *late])
        if status == "done":
            (folder.path / PROGRESS).unlink(missing_ok=True)


def _shortened(spec: Spec) -> Spec:
    """One eager session, just long enough for some updates."""
    options = spec.algorithm.options
    needed = options.frames_for_some_updates(spec.env.num_envs) if isinstance(options, AlgorithmOptions) else 0
    frames = min(spec.env.max_frame, max(_DEV_FRAMES, needed))
    spec = spec.adjusted({"meta.test": None})  # a trial run is no reason to look at the test
    evaluation = {"frequency": frames, "episodes": min(spec.meta.eval.episodes, 3), "final_episodes": None}
    alone = {"meta.max_session": 1, "meta.compile": False, "meta.overlap": False}
    paced = {"meta.log_frequency": max(1, frames // 10), "meta.eval": spec.meta.eval.model_copy(update=evaluation)}
    return spec.adjusted({"env.max_frame": frames} | alone | paced)
