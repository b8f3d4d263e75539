"""The charts of a comparison: for each task, and over all tasks as in Agarwal et al. 2021."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from lab.report.chart import GREY, Axis, Chart, Mark, Panel, colour, curve_marks, interval_marks, row_axis, row_height
from lab.report.trial_charts import BAND_CAPTION, SCORES_CAPTION, frames_axis, return_axis, returns_panel
from lab.results.comparison import ComparisonResult
from lab.results.curves import Curve, Log, reached, seed_returns, trial_curve
from lab.results.statistics import Estimate, aggregate_iqm, performance_profile, probability_of_improvement
from lab.results.variants import Variant
from lab.results.wording import time_unit

CURVE_POINTS, MOST_PAIRS = 50, 10
AGGREGATE_TITLES = {"iqm": "IQM", "mean": "Mean", "optimality_gap": "Optimality gap"}
Intervals = Mapping[Variant, tuple[Estimate, Sequence[float]]]


def curves_chart(result: ComparisonResult, log: Log, name: str, *, in_time: bool = False, column: str = "") -> Chart:
    unit, size = time_unit(max(entry.trial.wall_t for entry in result.entries))
    panels, label = [], "Training return" if log == "train" else "Evaluation return"
    for task, offline in itertools.product(result.tasks, (False, True)):  # samples are no frames, but both take time
        trials, marks = [], []
        for variant in reversed(result.variants):
            if (trial := variant.trials.get(task)) and (trial.offline and not in_time) == offline:
                trials.append(trial.viewed(column=column) if column else trial)
                curve = trial_curve(trials[-1], log)
                curve = curve._replace(frames=reached(trial, "wall_t", curve.frames) / size) if in_time else curve
                marks += curve_marks(curve, colour(variant.number), variant.label)
        panel = returns_panel(task + ", offline" * offline, trials, log, marks, label)
        panels.append(panel._replace(x=Axis(f"Wall time ({unit})")) if in_time else panel)
    caption = "Wall time depends on the machine, and on the trials that shared a pack." if in_time else BAND_CAPTION
    return Chart(name, caption, panels)


def own_metric_charts(result: ComparisonResult) -> list[Chart]:
    trials = [trial for variant in result.variants for trial in variant.trials.values()]
    columns = dict.fromkeys(name for trial in trials for name in trial.own_scores if name != trial.scored_by)
    log: Log = "eval" if all(trial.evaluated for trial in trials) else "train"
    return [curves_chart(result, log, "curves_" + re.sub(r"\W", "_", column), column=column) for column in columns]


def scores_chart(result: ComparisonResult) -> Chart:
    panels = []
    for task, entries in result.tasks.items():
        rows = {one: (trial.score, trial.scores) for one in result.variants if (trial := one.trials.get(task))}
        panels.append(_variants_panel(result, task, return_axis([entry.trial for entry in entries], "Score"), rows))
    return Chart("scores", SCORES_CAPTION, panels, row_height(len(result.variants)))


def sensitivity_chart(result: ComparisonResult) -> Chart:
    tasks: dict[str, dict[Variant, tuple[Estimate, list[float]]]] = {}
    for variant, scores, row in result.sensitivities:
        tasks.setdefault(row["env"], {})[variant] = Estimate(row["median"], min(scores), max(scores)), scores
    panels = [_variants_panel(result, task, Axis("Score in tuning"), rows) for task, rows in tasks.items()]
    caption = "A dot for each trial of the search, a pruned one as it then stood. The diamond is the median trial."
    return Chart("sensitivity", caption, panels, row_height(len(result.variants)))


def aggregate_chart(result: ComparisonResult) -> Chart:
    panels = []
    for name, title in AGGREGATE_TITLES.items():
        rows = {variant: (own[name], ()) for variant, own in result.aggregates.items()}
        panels.append(_variants_panel(result, title, Axis("Normalised score"), rows))
    caption = "Whiskers are 95% intervals. The optimality gap is the mean shortfall from 1, so lower is better."
    return Chart("aggregate", caption, panels, row_height(len(result.variants)))


def aggregate_curves_chart(result: ComparisonResult) -> Chart:
    tasks = list(next(iter(result.normalised.values())))
    every = [variant.trials[task] for variant in result.normalised for task in tasks]
    if len({trial.offline for trial in every}) > 1:  # some count frames, and others samples
        return Chart("aggregate_curves", "", [])
    log: Log = "eval" if all(trial.evaluated for trial in every) else "train"
    budgets = {task: max(variant.trials[task].frames for variant in result.normalised) for task in tasks}
    alike, shares = min(budgets.values()) > 0.98 * max(budgets.values()), np.linspace(0, 1, CURVE_POINTS + 1)[1:]
    marks = []
    for variant in reversed(result.normalised):
        tables = [result.scales[t].normalised(seed_returns(variant.trials[t], log, shares * budgets[t])) for t in tasks]
        points = np.array([aggregate_iqm([table[:, at] for table in tables]) for at in range(CURVE_POINTS)])
        known = ~np.isnan(points[:, 0])
        x = shares[known] * (max(budgets.values()) if alike else 100)
        marks += curve_marks(Curve(x, *points[known].T), colour(variant.number), variant.label)
    x_axis = Axis(frames_axis(every).label + ", in % of each env's budget" * (not alike))
    caption = f"From {'evaluation' if log == 'eval' else 'training'} returns, with 95% intervals at each point."
    return Chart("aggregate_curves", caption, [Panel("", x_axis, Axis("IQM of normalised score"), marks)])


def profiles_chart(result: ComparisonResult) -> Chart:
    scores = np.hstack([0, 1, *(stratum for strata in result.normalised.values() for stratum in strata.values())])
    thresholds, marks = np.linspace(scores.min() - 0.02 * np.ptp(scores), scores.max() + 0.02 * np.ptp(scores), 200), []
    for variant, strata in reversed(result.normalised.items()):
        curve = Curve(thresholds, *performance_profile(list(strata.values()), thresholds))
        marks += curve_marks(curve, colour(variant.number), variant.label)
    panel = Panel("", Axis("Normalised score τ"), Axis("Share of sessions above τ", limits=(-0.02, 1.02)), marks)
    return Chart("profiles", "Performance profiles, with 95% intervals at each point.", [panel])


def improvement_chart(result: ComparisonResult) -> Chart:
    """Every pair, or with many variants, the leader against each other one."""
    ranked = sorted(result.normalised, key=lambda variant: -result.aggregates[variant]["iqm"].value)
    pairs = list(itertools.islice(itertools.combinations(ranked, 2), MOST_PAIRS + 1))
    pairs = pairs if len(pairs) <= MOST_PAIRS else [(ranked[0], other) for other in ranked[1:]]
    marks = [Mark([0.5, 0.5], [-1, len(pairs)], GREY, shape="dotted", size=1)] if pairs else []
    for row, pair in enumerate(pairs):
        sides = (list(result.normalised[variant].values()) for variant in pair)
        marks += interval_marks(probability_of_improvement(*sides), [], row, colour(pair[0].number))
    y = row_axis([f"{first.label} > {second.label}" for first, second in pairs])
    panel = Panel("", Axis("Probability of improvement", limits=(-0.02, 1.02)), y, marks)
    caption = "The chance that a session of the first scores above one of the second, with its 95% interval."
    return Chart("improvement", caption, [panel], row_height(len(pairs)))


def _variants_panel(result: ComparisonResult, title: str, x: Axis, rows: Intervals) -> Panel:
    """A row for each variant, with an estimate and the scores behind it."""
    marks = [mark for one, own in rows.items() for mark in interval_marks(*own, one.number, colour(one.number))]
    return Panel(title, x, row_axis([variant.label for variant in result.variants]), marks)
