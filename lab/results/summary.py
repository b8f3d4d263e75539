"""The summary: a row per trial, as a DataFrame or as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydash import pick

from lab.results.metrics import METRICS
from lab.results.ranking import standings_by_task
from lab.results.statistics import Estimate
from lab.results.trial import TrialResult, searched_paths
from lab.store.files import write_atomic

RESULT_TYPES = {
    **dict.fromkeys(["score", "score_low", "score_high", "iqm", "iqm_low", "iqm_high", "train_return"], "float64"),
    **dict.fromkeys(["sessions", "failed_sessions", "frames"], "int64"),
    "wall_t": "float64",
    "stop_reason": "object",
    "retrain_of": "Int64",
    **dict.fromkeys(["retrain_score", "retrain_score_low", "retrain_score_high", *METRICS], "float64"),
}


def summary_frame(trials: list[TrialResult]) -> pd.DataFrame:
    columns, rows = _table(trials)
    return pd.DataFrame(rows, columns=columns).astype(RESULT_TYPES)


def write_summary(path: Path, trials: list[TrialResult]) -> None:
    write_csv(path, *_table(trials))


def results(trial: TrialResult) -> dict[str, Any]:
    """A trial's values for the columns of `RESULT_TYPES`, without those that do not apply to it."""
    stop = {"stop_reason": trial.stop_reason, "retrain_of": trial.retrain_of}
    return {
        **_spread("score", trial.score),
        **_spread("iqm", trial.iqm),
        "train_return": trial.train_return,
        "sessions": len(trial.sessions),
        "failed_sessions": trial.failed_sessions,
        "frames": trial.frames,
        "wall_t": trial.wall_t,
        **{name: value for name, value in stop.items() if value is not None},
        **(_spread("retrain_score", trial.retraining.score) if trial.retraining else {}),
        **trial.metrics,
        **{name: x for column, estimate in own_scores(trial).items() for name, x in _spread(column, estimate).items()},
    }


def own_scores(trial: TrialResult) -> dict[str, Estimate]:
    """The user's metrics, scored as the return is; and that too, if something else is the score."""
    columns = ["return"] * (trial.scored_by not in ("return", "env_return")) + trial.own_columns
    return {column: trial.showing(column).score for column in columns}


def columns_with_own(columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> list[str]:
    own = (name for row in rows for name in row if name.startswith(("info.", "return")))
    return list(dict.fromkeys([*columns, *own]))


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> None:
    """A key that a row lacks leaves its cell empty, and NaN reads n/a."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name, "")) for name in columns] for row in rows)
    write_atomic(path, text.getvalue())


def _table(trials: list[TrialResult]) -> tuple[list[str], list[dict[str, Any]]]:
    """Columns and rows. Where scores are not simply the returns on one task, the last columns say what they are."""
    rows = [_row(trial) for trial in trials]
    columns = columns_with_own(["trial", "status", *searched_paths(trials), *RESULT_TYPES], rows)
    if any("variant" in trial.record for trial in trials):
        for row, trial in zip(rows, trials, strict=True):
            row |= pick(trial.record, "variant", "env") | {"stage": "tuning" if trial.record.get("tuning") else "final"}
        return ["trial", "variant", "env", "stage", *columns[1:]], rows
    tasks = standings_by_task(trials)
    if len(tasks) == 1 and any(trial.is_final for trial in trials):  # no column of scores need put it first
        columns.append("winner")
        for row, trial in zip(rows, trials, strict=True):
            row["winner"] = trial is next(iter(tasks.values()))[0]
    if len(tasks) > 1:
        columns += ["task", "best_of_task"]
        names = {trial.number: task for task, ordered in tasks.items() for trial in ordered}
        best = {ordered[0] for ordered in tasks.values() if ordered[0].scored}
        for row, trial in zip(rows, trials, strict=True):
            original = trial.number if trial.retrain_of is None else trial.retrain_of
            row |= {"task": names.get(original, ""), "best_of_task": trial in best}
    if any(trial.unwrapped or trial.scored_by != "return" for trial in trials):
        columns.append("scored_by")
        for row, trial in zip(rows, trials, strict=True):
            row["scored_by"] = trial.scored_by
    return columns, rows


def _row(trial: TrialResult) -> dict[str, Any]:
    return {**trial.searched, "trial": trial.number, "status": trial.status, **results(trial)}


def _spread(name: str, estimate: Estimate) -> dict[str, float]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        is_formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value
    if isinstance(value, float) and math.isnan(value):
        return "n/a"
    return json.dumps(value, ensure_ascii=False)
