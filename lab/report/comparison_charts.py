"""The charts of a comparison: for each task, and over all tasks as in Agarwal et al. 2021."""

import itertools
import re
from dataclasses import replace

import numpy as np

from lab.report.chart import GREY, Axis, Chart, Line, Mark, Panel, row_axis, row_height
from lab.report.grid import AGGREGATE_TITLES, Grid
from lab.report.trial_charts import BAND_CAPTION, frames_axis, mean_line, random_line, return_axis, score_marks
from lab.results.curves import Log, seconds_at, session_curve
from lab.results.statistics import aggregate_iqm, performance_profile, probability_of_improvement
from lab.results.summary import own_scores
from lab.results.trial import TrialResult
from lab.results.wording import time_unit

CURVE_POINTS, MOST_PAIRS = 50, 10


def across(panels: list[Panel]) -> int:
    return 2 if len(panels) in (1, 2, 4) else 3


def curves_chart(grid: Grid, log: Log, name: str, *, against_time: bool = False, column: str = "") -> Chart:
    panels = []
    unit, size = time_unit(max(trial.wall_t for method in grid.methods for trial in method.trials.values()))
    for task, offline in itertools.product(grid.tasks, (False, True)):  # samples are no frames, but both take time
        trials = {method: method.trials[task] for method in reversed(grid.methods) if task in method.trials}
        trials = {method: trial for method, trial in trials.items() if (trial.offline and not against_time) == offline}
        trials = {method: trial.showing(column) for method, trial in trials.items()} if column else trials
        lines = [
            replace(line, x=seconds_at(trial, np.asarray(line.x)) / size) if against_time else line
            for method, trial in trials.items()
            for line in mean_line(trial, log, method.colour, method.label)
        ]
        if lines:
            x = Axis(f"Wall time ({unit})") if against_time else frames_axis([*trials.values()])
            y = return_axis([*trials.values()], "Training return" if log == "train" else "Evaluation return")
            panels.append(Panel(task + ", offline" * offline, x, y, [*random_line([*trials.values()], lines), *lines]))
    caption = (
        "Wall time depends on the machine, and on the trials that shared a pack." if against_time else BAND_CAPTION
    )
    return Chart(name, caption, panels, across(panels))


def own_metric_charts(grid: Grid) -> list[Chart]:
    trials = [trial for method in grid.methods for trial in method.trials.values()]
    columns = dict.fromkeys(name for trial in trials for name in own_scores(trial) if name != trial.scored_by)
    log: Log = "eval" if all(trial.evaluated for trial in trials) else "train"
    return [curves_chart(grid, log, "curves_" + re.sub(r"\W", "_", column), column=column) for column in columns]


def scores_chart(grid: Grid) -> Chart:
    panels = []
    for task in grid.lineup.scales:
        rows = [(row, m.trials[task], m.colour) for row, m in enumerate(grid.methods) if task in m.trials]
        marks = [mark for row, trial, colour in rows for mark in score_marks(trial.score, trial.scores, row, colour)]
        panels.append(Panel(task, return_axis([trial for _, trial, _ in rows], "Score"), variant_axis(grid), marks))
    caption = "Mean score with its 95% interval. Faint dots are sessions."
    return Chart("scores", caption, panels, across(panels), row_height(len(grid.methods)))


def variant_axis(grid: Grid) -> Axis:
    return row_axis([method.label for method in grid.methods])


def aggregate_chart(grid: Grid) -> Chart:
    panels = []
    for name, title in AGGREGATE_TITLES.items():
        marks = [
            mark
            for row, m in enumerate(grid.methods)
            for mark in score_marks(grid.aggregates[m][name], [], row, m.colour)
        ]
        panels += [Panel(title, Axis("Normalised score"), variant_axis(grid), marks)] if marks else []
    caption = "Whiskers are 95% intervals. The optimality gap is the mean shortfall from 1, so lower is better."
    return Chart("aggregate", caption, panels, 3, row_height(len(grid.methods)))


def aggregate_curves_chart(grid: Grid) -> Chart:
    scored = {
        method: {task: method.trials[task] for task in strata} for method, strata in grid.normalised.items() if strata
    }
    log: Log = "eval" if all(trial.evaluated for own in scored.values() for trial in own.values()) else "train"
    budgets = {task: max(own[task].frames for own in scored.values()) for task in next(iter(scored.values()), ())}
    every = [trial for own in scored.values() for trial in own.values()]
    if len({trial.offline for trial in every}) != 1:  # none, or some count frames and others samples
        return Chart("aggregate_curves", "", [])
    alike, shares = min(budgets.values()) > 0.98 * max(budgets.values()), np.linspace(0, 1, CURVE_POINTS + 1)[1:]
    lines = []
    for method, trials in reversed(scored.items()):
        tables = [
            grid.lineup.scales[task].normalised(_returns(trial, log, shares * budgets[task]))
            for task, trial in trials.items()
        ]
        value, low, high = np.array(
            [aggregate_iqm([table[:, point] for table in tables]) for point in range(CURVE_POINTS)]
        ).T
        if (known := ~np.isnan(value)).any():
            x = shares[known] * (max(budgets.values()) if alike else 100)
            lines.append(Line(x, value[known], method.colour, method.label, low=low[known], high=high[known]))
    x_axis = frames_axis(every) if alike else Axis(f"{frames_axis(every).label}, in % of each env's budget")
    caption = f"From {'evaluation' if log == 'eval' else 'training'} returns, with 95% intervals at each point."
    return Chart(
        "aggregate_curves",
        caption,
        [Panel("", x_axis, Axis("IQM of normalised score"), lines)] if lines else [],
    )


def profiles_chart(grid: Grid) -> Chart:
    scores = [score for strata in grid.normalised.values() for stratum in strata.values() for score in stratum]
    low, high = min([0, *scores]), max([1, *scores])
    thresholds = np.linspace(low - 0.02 * (high - low), high + 0.02 * (high - low), 200)
    lines = []
    for method, strata in reversed(grid.normalised.items()):
        if strata:
            share, below, above = performance_profile(list(strata.values()), thresholds)
            lines.append(Line(thresholds, share, method.colour, method.label, low=below, high=above))
    panel = Panel("", Axis("Normalised score τ"), Axis("Share of sessions above τ", limits=(-0.02, 1.02)), lines)
    return Chart("profiles", "Performance profiles, with 95% intervals at each point.", [panel] if lines else [])


def improvement_chart(grid: Grid) -> Chart:
    """Every pair, or with many variants, the leader against each other one."""
    ranked = sorted((m for m in grid.methods if grid.normalised[m]), key=lambda m: -grid.aggregates[m]["iqm"].value)
    pairs = list(itertools.islice(itertools.combinations(ranked, 2), MOST_PAIRS + 1))
    pairs = pairs if len(pairs) <= MOST_PAIRS else [(ranked[0], other) for other in ranked[1:]]
    marks: list[Mark] = [Line([0.5, 0.5], [-1, len(pairs)], GREY, width=1, dotted=True)]
    for row, (first, second) in enumerate(pairs):
        sides = (list(grid.normalised[method].values()) for method in (first, second))
        marks += score_marks(probability_of_improvement(*sides), [], row, first.colour)
    y = row_axis([f"{first.label} > {second.label}" for first, second in pairs])
    panel = Panel("", Axis("Probability of improvement", limits=(-0.02, 1.02)), y, marks)
    caption = "The chance that a session of the first scores above one of the second, with its 95% interval."
    return Chart("improvement", caption, [panel] if pairs else [], height=row_height(len(pairs)))


def _returns(trial: TrialResult, log: Log, frames: np.ndarray) -> np.ndarray:
    """`[seed, frame]`. One that reached its goal keeps its last return, and any other ends where it did."""
    rows = []
    for session in trial.sound_sessions:
        x, y = session_curve(session, log)
        beyond = None if trial.stop_reason == "stop_at_return" or session.frames >= 0.98 * frames[-1] else np.nan
        rows.append(np.interp(frames, x, y, np.nan, beyond) if len(x) else np.full(len(frames), np.nan))
    return np.mean(rows, 0, keepdims=True) if trial.shared_model else np.array(rows)
