"""The figures of a comparison: variants by tasks, and each variant over all its tasks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lab.report.methods import Method
from lab.results.contrasts import Contrast, against_best
from lab.results.lineup import Lineup
from lab.results.statistics import Estimate, aggregate_iqm, aggregate_mean, optimality_gap

AGGREGATES: dict[str, Callable[[Sequence[Sequence[float]]], Estimate]] = {
    "iqm": aggregate_iqm,
    "mean": aggregate_mean,
    "optimality_gap": optimality_gap,
}
AGGREGATE_TITLES = {"iqm": "IQM", "mean": "Mean", "optimality_gap": "Optimality gap"}


class Figure(NamedTuple):
    """One variant on one task."""

    score: Estimate
    contrast: Contrast
    seeds: int = 0
    remark: str = ""
    """Why it has no score, or why that is not the whole story."""


class Grid:
    def __init__(self, lineup: Lineup) -> None:
        self.lineup, self.methods, self.tasks = lineup, lineup.methods, list(lineup.tasks)
        self.figures: dict[tuple[Method, str], Figure] = {}
        for task in self.tasks:
            trials = [method.trials.get(task) for method in self.methods]
            contrasts = against_best([trial.merits if trial else [] for trial in trials])
            for method, trial, contrast in zip(self.methods, trials, contrasts, strict=True):
                if trial is None:
                    figure = Figure(Estimate(), contrast, remark="not run")
                elif math.isnan(trial.score.value):
                    some = f"{trial.failed_sessions} of {len(trial.sessions)} seeds "
                    failed = some * (0 < trial.failed_sessions < len(trial.sessions)) + "failed"
                    figure = Figure(trial.score, contrast, remark=failed if trial.status == "failed" else "no score")
                else:
                    figure = Figure(trial.score, contrast, len(trial.scores), "" if trial.finished else "unfinished")
                self.figures[method, task] = figure
        scored = [task for task in self.tasks if any(self.figures[method, task].seeds for method in self.methods)]
        self.normalised = {
            method: {
                task: lineup.scales[task].normalised(np.array(method.trials[task].scores)).tolist() for task in scored
            }
            if all(self.figures[method, task].seeds for task in scored)
            else {}
            for method in self.methods
        }
        """By method and task. One that lacks a task has none, since aggregates over unlike tasks say nothing."""
        self.aggregates = {
            method: {name: aggregate(list(strata.values())) for name, aggregate in AGGREGATES.items()}
            for method, strata in self.normalised.items()
        }

    def aggregate_rows(self) -> list[dict[str, object]]:
        return [
            {"variant": method.label}
            | {
                f"{name}{end}": value
                for name, estimate in self.aggregates[method].items()
                for end, value in zip(("", "_low", "_high"), estimate, strict=True)
            }
            | {"envs": len(strata), "seeds": sum(map(len, strata.values()))}
            for method, strata in self.normalised.items()
        ]
