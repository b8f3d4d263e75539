"""`lab.load_run`: a run's results as DataFrames, and as a notebook shows them."""

import base64
from collections.abc import Sequence
from functools import cached_property
from html import escape
from os import PathLike

import pandas as pd

from lab.report import comparison_charts, search_charts
from lab.report.chart import Chart
from lab.report.table import ResultTable
from lab.report.trial_charts import returns_chart
from lab.results.comparison import ComparisonResult
from lab.results.run import RESULT_TYPES, RunResult
from lab.results.trial import read_trials
from lab.store.logs import EVAL_COLUMNS, TRAIN_COLUMNS

NOTEBOOK_ROWS = 20


class Run(RunResult):
    """The results of a run. Each table is read when first used; load the run again to see later progress."""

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
        return self.summary_table().frame().astype(RESULT_TYPES)

    @cached_property
    def study(self) -> ComparisonResult | None:
        """The comparison of its cells, if it is a study."""
        return ComparisonResult([self.path], opened=self) if "cells" in self.record else None

    def summary_table(self) -> ResultTable:
        """In a study, the trial that scores a cell has that cell's remark."""
        rows, columns = self.summary_rows()
        remarks = {entry.trial.number: ", ".join(entry.remarks) for entry in self.study.entries} if self.study else {}
        rows = [row | {"remark": remarks.get(row["trial"], "")} for row in rows] if remarks else rows
        return ResultTable(rows, columns)

    def __repr__(self) -> str:
        return f"Run(path={self.path!r}, status={self.status!r})"

    def _repr_html_(self) -> str:
        title, trials = f"{self.name} ({self.status})", self.ranked
        if result := self.study:
            chart = comparison_charts.curves_chart(result, "train", "returns")
            return notebook_html(title, ResultTable(*result.summary_rows()).frame(), chart)
        chart = returns_chart(trials[0]) if len(trials) == 1 else search_charts.curves_chart(trials)
        return notebook_html(title, self.summary, chart)


def load_run(path: str | PathLike[str]) -> Run:
    """Open a run folder, finished or not. Raises SpecError if it is not one, or its format is too new."""
    return Run(path)


def notebook_html(title: str, summary: pd.DataFrame, chart: Chart) -> str:
    from lab.report.figures import images  # opening a run does not wait for matplotlib

    names = dict.fromkeys([*summary.filter(["variant", "env"]), *summary.loc[:, :"frames"], "remark"])
    shown = summary.filter([name for name in names if name not in ("iqm_low", "iqm_high", "path", "run")])
    table = shown.to_html(index=False, max_rows=NOTEBOOK_ROWS, float_format="{:.4g}".format, na_rep="")
    sources = (f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images(chart).values())
    pictures = "".join(f'<img alt="Learning curves" width="800" src="{source}">' for source in sources)
    return f"<p><b>{escape(title)}</b></p>{table}{pictures}"


def _stack(tables: dict[int, pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    names = dict.fromkeys([*columns, *(name for table in tables.values() for name in table.columns)])
    # An empty table would turn the others' integer columns into floats.
    filled = [table.assign(trial=number) for number, table in tables.items() if not table.empty]
    return (pd.concat(filled, ignore_index=True) if filled else pd.DataFrame()).reindex(columns=[*names, "trial"])
