"""Which changes to its spec a run can take when it resumes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError
from lab.core.secrecy import is_secret
from lab.spec.load import spec_from_dict
from lab.spec.meta_options import PBT
from lab.spec.plain import search_leaves
from lab.spec.resolve import resolve
from lab.spec.spec import Spec
from lab.spec.study import Cell
from lab.store.checkpoints import checkpoint_frames
from lab.store.records import is_finished, read_record
from lab.store.run_folder import RunFolder, saved_spec, trial_records
from lab.store.trial_record import is_settled, recipe

LABELS = ("meta.tags", "meta.notes", "meta.reference_scores")
CHANGEABLE = (
    *("env.max_frame", "meta.log_frequency", "meta.checkpoint_frequency", "meta.eval", "meta.trackers"),
    *("meta.stop_at_return", "meta.search_time_budget", "meta.search_resources", "agent.net.gpu"),
    *("meta.imports", "agent.demos", "meta.random_baseline", "meta.test", "meta.baselines", "meta.traces"),
    *("meta.cores", *LABELS),
)
"""Nothing in a checkpoint depends on these."""


def resumed_spec(folder: RunFolder, overrides: Mapping[str, Any], wanted: Spec | None = None) -> tuple[Spec, list[str]]:
    """The run's spec with `overrides` applied, and the paths at which that differs from what it has trained with.

    `wanted` is a spec that was given with `--run-dir`. Only a study's may differ, as `check_study` allows.
    """
    source, saved, mode = str(folder.path / "spec.json"), saved_spec(folder.path), folder.record["mode"]
    before = spec_from_dict(saved if mode in ("search", "study") else _trained_with(folder.path, saved), source=source)
    if wanted and wanted.meta.defaults != before.meta.defaults:  # the lab has been upgraded since the run began
        raw = wanted.without(wanted.derived_paths)
        wanted = spec_from_dict(raw, {"meta.defaults": before.meta.defaults}, source=wanted.source)
    after = wanted or spec_from_dict(saved, overrides, source=source)
    changes = list(differences(before.to_dict(), after.to_dict()))
    if wanted and mode != "study" and (others := [path for path in changes if not path.startswith(LABELS)]):
        fixed = [
            path for path in others if not _within(path, _changeable(mode == "search", not after.meta.distributed))
        ]
        advice = (
            "A run cannot change that, so choose another --run-dir."
            if fixed
            else f"Choose another --run-dir, or change this run with resume -s {others[0]}=..."
        )
        raise SpecError(f"{folder.path}: holds a run of another spec: {(fixed or others)[0]} differs. {advice}")
    if "derived" in folder.record:  # a key that is set now follows no other
        kept = [path for path in folder.record["derived"] if path not in changes]
        folder.record["derived"] = wanted.derived_paths if wanted and mode == "study" else kept
    if mode != "study":
        _check_changes(before.to_dict(), after, source, trial_records(folder.path), searching=mode == "search")
    return after, changes


def check_study(folder: RunFolder, cells: Sequence[Cell]) -> list[Path]:
    """Raises SpecError unless each cell that has trained is as it was. Returns the trials that will go on."""
    by_label, going_on = {(cell.variant, cell.env): cell for cell in cells}, []
    for entry in folder.record.get("cells", []):
        where = f"{folder.path}: study ({entry['variant']} on {entry['env']})"
        if not (cell := by_label.get((entry["variant"], entry["env"]))):
            raise SpecError(f"{where}: has gone from the spec. A resume can only add variants and envs. Put it back.")
        if cell.spec.search != entry["search"] or len(entry["tuning"]) != (cell.space.trials if cell.space else 0):
            raise SpecError(f"{where}: its search and meta.max_trial cannot change. Give the new one another label.")
        for number in (entry["trial"], *entry["tuning"]):
            trial = folder.path / f"t{number}"
            record, before = read_record(trial / "trial.json"), read_record(trial / "spec.json")
            scored = number == entry["trial"]
            if before:
                after = cell.spec
                if cell.space and record.get("searched"):
                    after = cell.space.applied(cell.spec, recipe(record))
                before["meta"] |= after.meta.model_dump(include={"imports", *["seed", "max_session"] * (not scored)})
                before = resolve(before, source=where).to_dict()  # with the keys that later releases have added
                _check_changes(before, after, where, {trial: record}, searching=bool(cell.space), in_study=True)
            going_on += [trial] * (cell_goes_on(record, cell.spec) if scored else not is_settled(record))
    return going_on


def cell_goes_on(record: dict[str, Any], spec: Spec) -> bool:
    """Whether the trial that scores a cell of a study has more to do. One that failed is tried again."""
    sessions = record.get("sessions", [])
    short = any(session["status"] == "done" and session["frame"] < spec.session_frames for session in sessions)
    return short or len(sessions) < spec.meta.max_session or not is_finished(record.get("status"), record)


def _changeable(searching: bool, independent: bool, in_study: bool = False) -> list[str]:
    # A trial that has ended is not evaluated again, and a rule has to play the episodes of its evaluation.
    fixed = ["meta.baselines"] * (searching or in_study) + ["meta.test", "meta.traces"] * in_study
    keys = [key for key in CHANGEABLE if key not in fixed and not (searching and in_study and key == "env.max_frame")]
    return keys + ["meta.max_trial"] * searching + ["meta.max_session"] * (independent and (in_study or not searching))


def _within(path: str, keys: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{key}.") for key in keys)


def _check_changes(
    before: dict[str, Any],
    after: Spec,
    source: str,
    trials: Mapping[Path, dict[str, Any]],
    searching: bool,
    in_study: bool = False,
) -> None:
    changes, meta = list(differences(before, after.to_dict())), before["meta"]
    allowed = _changeable(searching, not after.meta.distributed, in_study)
    for path in changes:
        if path.startswith(("meta.eval.env", "meta.eval.max_t")):
            raise SpecError(
                f"{source}: {path}: cannot change, since the scores would mix two tasks. Use the eval mode."
            )
        if not is_secret(path) and not _within(path, allowed):
            raise SpecError(
                f"{source}: {path}: cannot change when a run resumes; only {', '.join(allowed)} can. "
                + ("Start a new search." if searching else "To start a new run from its weights, set meta.init_from.")
            )
    for key in ("max_trial", "max_session"):
        if getattr(after.meta, key) < meta[key]:
            raise SpecError(f"{source}: meta.{key}: can only grow when a run resumes. It is {meta[key]}.")
    if "meta.max_trial" in changes and isinstance(after.meta.search_scheduler, PBT):
        raise SpecError(f"{source}: meta.max_trial: a population cannot grow once it has begun. Start a new search.")
    if "env.max_frame" in changes and searching:
        reasons = {
            "its search block draws that key": any(
                path.startswith("env.max_frame__") for path, _ in search_leaves(after.search or {})
            ),
            "it is a population": isinstance(after.meta.search_scheduler, PBT),
            "it is not done. Resume it as it is first": not trials or not all(map(is_settled, trials.values())),
        }
        for reason in (reason for reason, holds in reasons.items() if holds):
            raise SpecError(f"{source}: env.max_frame: this search's budget cannot grow, since {reason}.")
    if "env.max_frame" in changes:
        frames = [session["frame"] for trial in trials.values() for session in trial.get("sessions", ())]
        if after.session_frames < (reached := max([0, *frames, *(f for at in trials for f in checkpoint_frames(at))])):
            raise SpecError(
                f"{source}: env.max_frame: the run has already reached frame {reached}. Choose a larger number."
            )
    if bool(meta["eval"]["episodes"]) != bool(after.meta.eval.episodes):
        raise SpecError(
            f"{source}: meta.eval.episodes: evaluation cannot be turned on or off when a run resumes, since its score "
            "and best policy would mix two measures. To score a saved policy, use the eval mode."
        )
    if "meta.stop_at_return" in changes and meta["stop_at_return"] is not None and any(map(_met_goal, trials.values())):
        raise SpecError(
            f"{source}: meta.stop_at_return: cannot change once a session has stopped there, since that one cannot "
            "go on. To start a new run from this one's weights, set meta.init_from."
        )


def _trained_with(run: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """The trial's copy of the spec, so that an edit of spec.json is held to the same rules as an override."""
    if not (path := run / "t0" / "spec.json").is_file():
        return saved
    spec = read_record(path)
    return spec | {"name": saved["name"], "meta": spec["meta"] | {"imports": saved["meta"]["imports"]}}


def _met_goal(trial: dict[str, Any]) -> bool:
    stopped = any(session["status"] == "stopped" for session in trial.get("sessions", ()))
    return stopped and trial["stop_reason"] in (None, "stop_at_return")


def differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from differences(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    elif before != after:
        yield path
