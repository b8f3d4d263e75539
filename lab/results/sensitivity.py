"""How much each tuned variant depends on its hyperparameters, from the trials of its search."""

import math
from collections.abc import Iterator
from statistics import fmean, median_low
from typing import Any

from lab.report.chart import Axis, Chart, Panel, row_height
from lab.report.comparison_charts import across, variant_axis
from lab.report.grid import Grid
from lab.report.methods import Method
from lab.report.parameters import importance
from lab.report.trial_charts import score_marks
from lab.results.statistics import Estimate
from lab.results.trial import TrialResult, searched_paths

COLUMNS = ("variant", "env", "trials", "failed", "best", "median", "worst", "sensitivity", "most_important", "chosen")


def sensitivity_rows(grid: Grid) -> list[dict[str, Any]]:
    """`sensitivity` is what the median trial loses against the best, in normalised score. A failed one counts last."""
    rows = []
    for method, task, trials in _searches(grid):
        scores, shares = _scores(trials), importance(trials, searched_paths(trials))
        scale, typical = grid.lineup.scales[task].normalised, _typical(trials)
        worst, *_, best = sorted(scores * 2)[:: trials[0].sign]
        figures = (best, typical, worst, scale(best) - scale(typical))
        leading = next((path for path, share in shares.items() if share), "")
        values = (
            method.label,
            task,
            len(trials),
            len(trials) - len(scores),
            *figures,
            leading,
            method.trials[task].searched,
        )
        rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def mean_sensitivity(rows: list[dict[str, Any]]) -> dict[str, float]:
    variants = dict.fromkeys(row["variant"] for row in rows)
    return {variant: fmean(row["sensitivity"] for row in rows if row["variant"] == variant) for variant in variants}


def sensitivity_chart(grid: Grid) -> Chart:
    marks: dict[str, list[Any]] = {}
    for method, task, trials in _searches(grid):
        scores = _scores(trials)
        spread = Estimate(_typical(trials), min(scores), max(scores))
        marks.setdefault(task, []).extend(score_marks(spread, scores, grid.methods.index(method), method.colour))
    panels = [Panel(task, Axis("Score in tuning"), variant_axis(grid), own) for task, own in marks.items() if own]
    caption = "A dot for each trial of the search, a pruned one as it then stood. The diamond is the median trial."
    return Chart("sensitivity", caption, panels, across(panels), row_height(len(grid.methods)))


def _searches(grid: Grid) -> Iterator[tuple[Method, str, list[TrialResult]]]:
    for task in grid.lineup.scales:
        for method in grid.methods:
            rivals = [trial for run in method.runs if run.task == task for trial in run.rivals]
            if (
                _scores(trials := [trial for trial in rivals if trial.status not in ("running", "interrupted")])
                and len(trials) > 1
            ):
                yield method, task, trials


def _scores(trials: list[TrialResult]) -> list[float]:
    return [trial.score.value for trial in trials if trial.scored]


def _typical(trials: list[TrialResult]) -> float:
    middle = median_low(trial.merit if trial.scored else -math.inf for trial in trials)
    return trials[0].sign * middle if math.isfinite(middle) else math.nan
