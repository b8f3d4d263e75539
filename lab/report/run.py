"""`lab.load_run`: a run's results as DataFrames, and as a notebook shows them."""

import base64
from collections.abc import Sequence
from functools import cached_property
from html import escape
from os import PathLike

import pandas as pd

from lab.report import comparison_charts, search_charts
from lab.report.chart import Chart
from lab.report.labels import checked
from lab.report.table import ResultTable
from lab.report.trial_charts import returns_chart
from lab.results.comparison import ComparisonResult
from lab.results.findings import Finding, findings_of, summarised
from lab.results.ranking import trial_labels
from lab.results.run import RESULT_TYPES, RunResult
from lab.results.scales import reference_of
from lab.results.trial import read_trials
from lab.store.logs import EVAL_COLUMNS, TRAIN_COLUMNS
from lab.store.records import read_json

NOTEBOOK_ROWS = 20
LABELS = "labels.json"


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
        return ComparisonResult([self.path], opened=self, labels=self.labels) if "cells" in self.record else None

    @cached_property
    def labels(self) -> dict[str, str]:
        """The names that the report mode has given its variants, in their order."""
        return checked(read_json(file), False) if (file := self.path / LABELS).is_file() else {}

    @cached_property
    def findings(self) -> pd.DataFrame:
        """Why trials did badly: `trial`, `kind`, and a `message` with the evidence and a setting to try."""
        found, _ = self.named_findings
        if result := self.study:
            trials = [one.trials[task].number for task in result.tasks for one in result.variants if task in one.trials]
            found = [finding._replace(trial=trials[finding.trial]) for finding in found]
        return pd.DataFrame(sorted(found, key=lambda one: one.trial), columns=list(Finding._fields))

    @cached_property
    def named_findings(self) -> tuple[list[Finding], dict[int, str]]:
        if self.study:
            return self.study.findings
        found = [one for own in self.tasks.values() for one in findings_of(own, reference_of(own[0]))]
        return found, {trial.number: label for trial, label in trial_labels(self.ranked).items()}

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
        said = "".join(f"<p>{escape(line)}</p>" for line in summarised(*self.named_findings, NOTEBOOK_ROWS))
        return notebook_html(title, self.summary, chart) + said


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
