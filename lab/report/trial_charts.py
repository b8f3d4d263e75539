"""The charts of one trial, and the marks that other charts make from trials."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydash import get

from lab.report.chart import GREY, INK, RED, Axis, Chart, Line, Mark, Panel, Points, colour
from lab.results.curves import Log, session_curve, trial_curve
from lab.results.statistics import Estimate
from lab.results.summary import own_scores
from lab.results.trial import TrialResult
from lab.results.wording import brief, counted, with_interval
from lab.store.logs import TRAIN_COLUMNS

LOG_TITLES: dict[Log, str] = {"train": "Training", "eval": "Greedy evaluation"}
BAND_CAPTION = "Bands are 95% intervals of the mean over sessions; wide ones run off the chart."


def returns_chart(trial: TrialResult, name: str = "returns") -> Chart:
    panels = []
    for log, title in LOG_TITLES.items():
        title += ", on the evaluation env" * (log == "eval" and bool(get(trial.spec, "meta.eval.env")))
        if lines := _session_lines(trial, log):
            if trial.sound_sessions:
                lines += mean_line(trial, log, colour(0), f"Mean of {counted(len(trial.sound_sessions), 'session')}")
            panels.append(
                Panel(title, frames_axis([trial]), return_axis([trial]), [*random_line([trial], lines), *lines])
            )
    if trial.wrappers and trial.scored_by == "return" and trial.knows_env_return:
        beneath = returns_chart(trial.viewed(unwrapped=True)).panels
        panels += [replace(panel, title=f"{panel.title}, beneath the wrappers") for panel in beneath]
    return Chart(name, f"Training returns include exploration; evaluation returns do not. {BAND_CAPTION}", panels)


def own_metrics_chart(trial: TrialResult, name: str = "info") -> Chart:
    panels = [
        panel
        for column in own_scores(trial)
        if column != trial.scored_by
        for panel in returns_chart(trial.showing(column)).panels
    ]
    return Chart(name, BAND_CAPTION, panels)


def losses_chart(trial: TrialResult, name: str = "losses") -> Chart:
    columns = [
        column for column in trial.train.columns if column not in (*TRAIN_COLUMNS, "env_return", *trial.own_columns)
    ]
    titles = {column: brief(column) for column in columns} | {"length": "episode length"}
    lines = {title: mean_line(trial, "train", colour(0), column=column) for column, title in titles.items()}
    panels = [
        Panel(title, frames_axis([trial]), _value_axis(marks[0]), marks) for title, marks in lines.items() if marks
    ]
    return Chart(name, BAND_CAPTION, panels, columns=3, height=0.72)


def frames_axis(trials: Sequence[TrialResult]) -> Axis:
    return Axis(" or ".join(sorted({"Samples trained on" if trial.offline else "Frames" for trial in trials})))


def return_axis(trials: Sequence[TrialResult], label: str = "Return") -> Axis:
    column = next((trial.scored_by for trial in trials if trial.scored_by != "return"), None)
    if column in (None, "env_return"):
        return Axis(f"{label} ({column})" if column else label)
    return Axis(label.replace("return", brief(column)) if "return" in label else brief(column))


def mean_line(trial: TrialResult, log: Log, line_colour: str, label: str = "", column: str = "return") -> list[Line]:
    """A trial's mean with its band, or nothing if it has no such rows."""
    curve = trial_curve(trial, log, column)
    return (
        [Line(curve.frames, curve.mean, line_colour, label, low=curve.low, high=curve.high)]
        if len(curve.frames)
        else []
    )


def random_line(trials: Sequence[TrialResult], lines: Sequence[Line]) -> list[Line]:
    """The return of a random policy, from zero to the end of the other lines."""
    known = [trial.random_return for trial in trials if trial.random_return is not None]
    if not known:
        return []
    end = max(np.max(line.x) for line in lines)
    return [Line([0, end], [np.mean(known)] * 2, INK, "Random policy", width=1.2, dotted=True)]


def score_marks(
    estimate: Estimate, scores: Sequence[float], row: float, mark_colour: str, label: str = ""
) -> list[Mark]:
    """One row of a chart of intervals: the estimate, its whisker, and a faint dot for each session."""
    if math.isnan(estimate.value):
        return []
    value, low, high = ([part] for part in estimate)
    return [
        Points(scores, [row] * len(scores), mark_colour, label, size=5.5, opacity=0.35),
        Points(value, [row], mark_colour, label, [with_interval(estimate)], low, high, "x", "diamond", size=9),
    ]


def _value_axis(line: Line) -> Axis:
    """Around a constant, plotly would span ±1, in which a learning rate looks like 0."""
    low, high = np.nanmin(line.y), np.nanmax(line.y)
    return Axis(limits=(min(0, 2 * low), max(0, 2 * low))) if low and math.isclose(low, high) else Axis()


def _session_lines(trial: TrialResult, log: Log) -> list[Line]:
    lines = []
    for session in trial.sessions:
        frames, returns = session_curve(session, log)
        line_colour, label, opacity = (RED, "Failed", 0.8) if session.status == "failed" else (GREY, "Sessions", 0.45)
        if len(frames):
            hover = f"Session {session.number}"
            lines.append(Line(frames, returns, line_colour, label, hover, width=0.8, opacity=opacity))
    return lines
