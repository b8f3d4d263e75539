"""The runs under a folder, from their small files alone."""

import contextlib
import csv
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pydash import get, has, uniq

from lab.core.errors import SpecError, suggest
from lab.results.settings import score_sign
from lab.store.housekeeping import PROGRESS, Pace, is_live, size_of
from lab.store.records import is_run, read_record

COLUMNS = (
    "name",
    "env",
    "algorithm",
    "status",
    "score",
    "tags",
    "size",
    "mode",
    "created",
    "notes",
    "path",
    "progress",
)
DEPTH = 3


def list_runs(data_dir: str | os.PathLike[str] = "data", where: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """A row for each run, oldest first. `where` maps columns or dotted spec paths to a value that they have or hold."""
    if not (root := Path(data_dir).expanduser()).is_dir():
        raise SpecError(f"{root}: is not a folder. Give the one that holds your runs, with --data-dir.")
    runs = [_read(folder) for folder in _run_folders(root, DEPTH)]
    for key in where or {}:
        if runs and key not in COLUMNS and not any(has(spec, key) for _, spec in runs):
            raise SpecError(f"{key}: is neither a column nor a key of any run's spec. {suggest(key, COLUMNS)}")
    for key, wanted in (where or {}).items():
        runs = [(row, spec) for row, spec in runs if _matches(row.get(key, get(spec, key, ...)), wanted)]
    rows = [
        row | {"env": ", ".join(row["env"]), "algorithm": ", ".join(row["algorithm"]), "size": size_of(row["path"])}
        for row, _ in runs
    ]
    return pd.DataFrame(sorted(rows, key=lambda row: (row["created"], row["path"])), columns=list(COLUMNS))


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for path in filter(Path.is_dir, folder.iterdir()):
            if is_run(path):
                yield path
            elif depth > 1:
                yield from _run_folders(path, depth - 1)


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    row: dict[str, Any] = {"name": folder.name, "env": [], "algorithm": [], "status": "unreadable", "score": math.nan}
    row |= {"tags": [], "mode": "", "created": "", "notes": "", "path": folder}
    with contextlib.suppress(SpecError, LookupError, TypeError):
        record, spec = (read_record(folder / name) for name in ("run.json", "spec.json"))
        cells = record.get("cells") or [{"env": spec["env"]["name"], "variant": spec["agent"]["algorithm"]["name"]}]
        row |= {"name": record["name"], "mode": record["mode"], "created": str(record.get("created", ""))}
        row |= {"tags": spec["meta"].get("tags", []), "notes": spec["meta"].get("notes", "")}
        row |= {"env": uniq([cell["env"] for cell in cells]), "algorithm": uniq([cell["variant"] for cell in cells])}
        if record["mode"] != "study":
            row["score"] = _score(folder / "summary.csv", score_sign(spec))
        begun = (folder / ".lock").exists() or (folder / PROGRESS).exists()  # on Windows, a look removes the lock
        killed = record["status"] == "running" and begun and not is_live(folder)
        row["progress"] = 1.0 if record["status"] == "done" else (Pace.read(folder) or [math.nan])[0]
        return row | {"status": "interrupted" if killed else record["status"]}, spec
    return row, {}


def _score(summary: Path, sign: int) -> float:
    """A search's is its winner's, on fresh seeds if it has that. One over several tasks has none."""

    def standing(row: dict[str, str]) -> tuple[float, ...]:
        finished = row["status"] == "done" or row["stop_reason"] == "stop_at_return"
        merits = (-math.inf if x in ("", "n/a") else sign * float(x) for x in (row["retrain_score"], row["score"]))
        return row.get("winner") == "true", finished, *merits

    with contextlib.suppress(OSError, ValueError, LookupError, csv.Error), summary.open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if not row["retrain_of"] and "task" not in row]
        _, _, *merits = max(standing(row) for row in rows if row["status"] != "failed" or len(rows) == 1)
        return sign * next(filter(math.isfinite, merits), math.nan)
    return math.nan


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(value, list) and not isinstance(wanted, list):
        return any(_matches(item, wanted) for item in value)
    return bool(value == wanted or (isinstance(value, str | Path) and str(value) == str(wanted)))
