"""Which changes to its spec a run can take when it resumes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lab.errors import SpecError
from lab.spec.load import spec_from_dict
from lab.spec.search_options import PBT
from lab.spec.spec import Spec
from lab.store.checkpoints import checkpoint_frames
from lab.store.records import read_record
from lab.store.run_folder import RunFolder, saved_spec, trial_records

CHANGEABLE = (
    *("env.max_frame", "meta.log_frequency", "meta.checkpoint_frequency", "meta.eval", "meta.trackers"),
    *("meta.stop_at_return", "meta.search_time_budget", "meta.search_resources", "agent.net.gpu"),
    *("meta.imports", "meta.random_baseline"),
)
"""Nothing in a checkpoint depends on these."""


def resumed_spec(folder: RunFolder, overrides: Mapping[str, Any]) -> tuple[Spec, bool]:
    """The run's spec with `overrides` applied, and whether that differs from what it has trained with."""
    trials = [record for record in trial_records(folder.path).values() if record]
    source, saved = str(folder.path / "spec.json"), saved_spec(folder.path)
    searching = folder.record["mode"] == "search"
    before = spec_from_dict(saved if searching else _trained_with(folder.path, saved), source=source)
    after = spec_from_dict(saved, overrides, source=source)
    changes = list(differences(before.to_dict(), after.to_dict()))
    allowed = [key.replace("env.max_frame", "meta.max_trial") if searching else key for key in CHANGEABLE]
    for path in changes:
        if not any(f"{path}.".startswith(f"{key}.") for key in allowed):
            raise SpecError(
                f"{source}: {path}: cannot change when a run resumes; only {', '.join(allowed)} can. "
                + ("Start a new search." if searching else "To start a new run from its weights, set meta.init_from.")
            )
    if after.meta.max_trial < before.meta.max_trial:
        raise SpecError(
            f"{source}: meta.max_trial: can only grow when a search resumes. It is {before.meta.max_trial}."
        )
    if "meta.max_trial" in changes and isinstance(after.meta.search_scheduler, PBT):
        raise SpecError(f"{source}: meta.max_trial: a population cannot grow once it has begun. Start a new search.")
    if "derived" in folder.record:  # a key that is set now follows no other
        folder.record["derived"] = [path for path in folder.record["derived"] if path not in changes]
    if "env.max_frame" in changes:
        frames = [session["frame"] for trial in trials for session in trial["sessions"]]
        if after.session_frames < (reached := max([0, *frames, *checkpoint_frames(folder.path / "t0")])):
            raise SpecError(
                f"{source}: env.max_frame: the run has already reached frame {reached}. Choose a larger number."
            )
    if bool(before.meta.eval.episodes) != bool(after.meta.eval.episodes):
        raise SpecError(
            f"{source}: meta.eval.episodes: evaluation cannot be turned on or off when a run resumes, since its score "
            "and best policy would mix two measures. To score a saved policy, use the eval mode."
        )
    if "meta.stop_at_return" in changes and before.meta.stop_at_return is not None and any(map(_met_goal, trials)):
        raise SpecError(
            f"{source}: meta.stop_at_return: cannot change once a session has stopped there, since that one cannot "
            "go on. To start a new run from this one's weights, set meta.init_from."
        )
    return after, bool(changes)


def _trained_with(run: Path, saved: dict[str, Any]) -> dict[str, Any]:
    """The trial's copy of the spec, so that an edit of spec.json is held to the same rules as an override."""
    if not (path := run / "t0" / "spec.json").is_file():
        return saved
    spec = read_record(path)
    return spec | {"name": saved["name"], "meta": spec["meta"] | {"imports": saved["meta"]["imports"]}}


def _met_goal(trial: dict[str, Any]) -> bool:
    stopped = any(session["status"] == "stopped" for session in trial["sessions"])
    return stopped and trial["stop_reason"] in (None, "stop_at_return")


def differences(before: Any, after: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from differences(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))
    elif before != after:
        yield path
