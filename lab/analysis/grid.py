"""The figures of a comparison: variants by tasks, and each variant over all its tasks."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lab.analysis.contrasts import Contrast, against_best
from lab.analysis.lineup import Lineup
from lab.analysis.methods import Method
from lab.analysis.statistics import Estimate, aggregate_iqm, aggregate_mean, optimality_gap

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
                    figure = Figure(trial.score, contrast, remark="failed" if trial.status == "failed" else "no score")
                else:
                    failed = f"{trial.failed_sessions} of {len(trial.sessions)} seeds failed" * bool(
                        trial.failed_sessions
                    )
                    ended = trial.finished or trial.status == "failed"
                    figure = Figure(trial.score, contrast, len(trial.scores), failed if ended else "unfinished")
                self.figures[method, task] = figure
        self.normalised = {
            method: {
                task: lineup.scales[task].normalised(np.array(trial.scores)).tolist()
                for task, trial in method.trials.items()
                if self.figures[method, task].seeds
            }
            for method in self.methods
        }
        """By method and task, where it has a score."""
        self.aggregates = {
            method: {name: aggregate(list(strata.values())) for name, aggregate in AGGREGATES.items()}
            for method, strata in self.normalised.items()
        }

    def is_complete(self, method: Method) -> bool:
        """Whether it has a score on every task that any has."""
        return len(self.normalised[method]) == len(self.lineup.scales)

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
