"""A run folder as Python objects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from lab.core.errors import SpecError
from lab.results.summary import summary_frame
from lab.results.trial import read_trials
from lab.store.logs import EVAL_COLUMNS, TRAIN_COLUMNS
from lab.store.records import read_record


@dataclass(frozen=True, eq=False)
class Run:
    """The results of a run. Each table is read when first used; load the run again to see later progress."""

    path: Path
    spec: dict[str, Any] = field(repr=False)
    status: str
    errors: list[dict[str, Any]] = field(repr=False)
    changed_files: list[str] = field(repr=False, default_factory=list)  # the user's, between resumes

    @cached_property
    def train(self) -> pd.DataFrame:
        """Every trial's train.csv, with a last column `trial`."""
        return _stack({trial.number: trial.train for trial in read_trials(self.path)}, TRAIN_COLUMNS)

    @cached_property
    def eval(self) -> pd.DataFrame:
        """Every trial's eval.csv, with a last column `trial`."""
        return _stack({trial.number: trial.eval for trial in read_trials(self.path)}, EVAL_COLUMNS)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row per trial, with the columns of summary.csv."""
        return summary_frame(read_trials(self.path))

    def _repr_html_(self) -> str:
        from lab.report.notebook import run_html

        return run_html(self)


def load_run(path: str | PathLike[str]) -> Run:
    """Open a run folder, finished or not. Raises SpecError if it is not one, or its format is too new."""
    folder = Path(path)
    hint = "Give a folder that a run wrote, such as data/<name>_<timestamp>."
    if not folder.is_dir():
        raise SpecError(f"{folder} is not a run folder: {'it is a file' if folder.exists() else 'not found'}. {hint}")
    record = read_record(folder / "run.json")
    spec = read_record(folder / "spec.json")
    if not record or not spec:
        raise SpecError(f"{folder} is not a run folder: it has no {'spec' if record else 'run'}.json. {hint}")
    changed = list(dict.fromkeys(change["file"] for change in record.get("code_changes", [])))
    return Run(folder, spec, record.get("status", "running"), record.get("errors", []), changed)


def _stack(tables: dict[int, pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    names = dict.fromkeys([*columns, *(name for table in tables.values() for name in table.columns)])
    # An empty table would turn the others' integer columns into floats.
    filled = [table.assign(trial=number) for number, table in tables.items() if not table.empty]
    return (pd.concat(filled, ignore_index=True) if filled else pd.DataFrame()).reindex(columns=[*names, "trial"])
