"""Readies trials that have ended to go on: as a run of their own, or from their first frame again."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydash import omit, pick, set_

from lab.core.errors import SpecError
from lab.store.checkpoints import checkpoint_frames
from lab.store.files import new_folder, numbered_folders
from lab.store.housekeeping import is_live
from lab.store.records import is_run, read_record, read_run_record, write_json, write_spec

_OF_ITS_SEARCH = (
    "searched",
    "pack",
    "retrain_of",
    "final",
    "standings",
    "lineage",
    "schedule",
    "variant",
    "env",
    "tuning",
)


def is_trial(path: Path) -> bool:
    return bool(re.fullmatch(r"t\d+", path.name)) and is_run(path.absolute().parent)


@contextlib.contextmanager
def branched(trial: Path) -> Iterator[tuple[Path, bool]]:
    """A new run folder beside the trial's own, and whether that has its progress. A refusal removes it again."""
    source = trial.absolute().parent
    record, spec, own = read_run_record(source), read_record(trial / "spec.json"), read_record(trial / "trial.json")
    if not (spec and own):
        known = ", ".join(map(str, numbered_folders(source, "t"))) or "none"
        raise SpecError(f"{trial}: is no trial that has trained. Trials here: {known:.200}.")
    if is_live(source) and own["status"] == "running":
        raise SpecError(f"{trial}: is still training. Wait for it to end, or stop its run.")
    name, is_whole = f"{record['name']}_{trial.name}", bool(checkpoint_frames(trial))
    path, spec = new_folder(source.parent, name), omit(spec, "search", "study") | {"name": name}
    try:
        if (source / "imports").is_dir():
            shutil.copytree(source / "imports", path / "imports")
        if is_whole:
            shutil.copytree(
                trial,
                path / "t0",
                ignore=shutil.ignore_patterns(
                    "graph", "trackers", "tensorboard", "wandb", "test.csv", "behaviour.json"
                ),
            )
            write_json(path / "t0" / "trial.json", omit(own, *_OF_ITS_SEARCH) | {"trial": 0})
            write_spec(path / "t0", spec)
        write_spec(path, spec)
        fresh = {
            "name": name,
            "mode": "train",
            "status": "interrupted",
            "errors": [],
            "branched_from": f"{source.name}/{trial.name}",
        }
        fresh["created"] = datetime.now().astimezone().isoformat()
        write_json(path / "run.json", omit(record, "packs", "derived", "cells", "tuning_sessions") | fresh)
        yield path, is_whole
    except SpecError:
        shutil.rmtree(path)
        raise


def budgets_of(trial: Path) -> list[int]:
    """Each that it has had, in order. Its schedules bend at each, so training it again has to stop at each."""
    record, now = read_record(trial / "trial.json"), read_record(trial / "spec.json")["env"]["max_frame"]
    return sorted({*record.get("earlier_budgets", ()), *record.get("budgets_to_repeat", ()), now})


def rewind(trial: Path) -> None:
    """To before its first frame, and to its first budget. It keeps its values, and how it was judged."""
    record, budgets = (
        pick(read_record(trial / "trial.json"), "format_version", "trial", *_OF_ITS_SEARCH),
        budgets_of(trial),
    )
    fresh = {"status": "interrupted", "sessions": [], "errors": [], "budgets_to_repeat": budgets}
    write_json(trial / "trial.json", record | fresh)
    write_spec(trial, set_(read_record(trial / "spec.json"), "env.max_frame", budgets[0]))
    for folder in numbered_folders(trial, "s").values():
        shutil.rmtree(folder)
    for log in ("train.csv", "eval.csv"):
        (trial / log).unlink(missing_ok=True)
