"""The charts of one trial, and the panel of return curves that every page has."""

import math
from collections.abc import Sequence

import numpy as np
from pydash import get

from lab.report.chart import GREY, INK, PALETTE, RED, Axis, Chart, Mark, Panel, colour, curve_marks
from lab.results.curves import Log, session_curve, trial_curve
from lab.results.trial import TrialResult
from lab.results.verdicts import levels
from lab.results.wording import brief, counted
from lab.store.logs import TRAIN_COLUMNS

LOG_TITLES: dict[Log, str] = {"train": "Training", "eval": "Greedy evaluation"}
BAND_CAPTION = "Bands are 95% intervals of the mean over sessions; wide ones run off the chart."
SCORES_CAPTION = "Mean score with its 95% interval. Faint dots are sessions."


def trial_charts(trial: TrialResult) -> tuple[Chart, Chart, Chart]:
    """Its returns, the user's own metrics, and its losses."""
    own = [returns_chart(trial.viewed(column=column)) for column in trial.own_scores if column != trial.scored_by]
    panels = [panel for chart in own for panel in chart.panels]
    return returns_chart(trial), Chart("info", BAND_CAPTION, panels, columns=2), losses_chart([("", colour(0), trial)])


def returns_chart(trial: TrialResult) -> Chart:
    panels = []
    for log, title in LOG_TITLES.items():
        title += ", on the evaluation env" * (log == "eval" and bool(get(trial.spec, "meta.eval.env")))
        marks = []
        for session in trial.sessions:
            shade, label, opacity = (RED, "Failed", 0.8) if session.status == "failed" else (GREY, "Sessions", 0.45)
            hover = f"Session {session.number}"
            marks += curve_marks(session_curve(session, log), shade, label, hover=hover, size=0.8, opacity=opacity)
        if count := len(trial.sound_sessions):
            marks += curve_marks(trial_curve(trial, log), colour(0), f"Mean of {counted(count, 'session')}")
        panels.append(returns_panel(title, [trial], log, marks))
    if trial.wrappers and trial.scored_by == "return" and trial.knows_env_return:
        beneath = returns_chart(trial.viewed(unwrapped=True)).panels
        panels += [panel._replace(title=f"{panel.title}, beneath the wrappers") for panel in beneath]
    caption = f"Training returns include exploration; evaluation returns do not. {BAND_CAPTION}"
    return Chart("returns", caption, panels, columns=2)


def losses_chart(lines: Sequence[tuple[str, str, TrialResult]], name: str = "losses") -> Chart:
    """Of trials with their labels and colours. A constant takes no panel, and only a lone trial has a band."""
    trials, panels = [trial for *_, trial in lines], []
    scores = {"return", "return itself", "env_return", *(column for trial in trials for column in trial.own_scores)}
    for column in dict.fromkeys(x for trial in trials for x in logged_columns(trial, "train") if x not in scores):
        curves = [trial_curve(trial, "train", column, band=len(lines) == 1) for trial in trials]
        if any(curve.mean.size and constant_of(curve.mean) is None for curve in curves):
            drawn = reversed(list(zip(curves, lines, strict=True)))
            marks = [mark for curve, (label, shade, _) in drawn for mark in curve_marks(curve, shade, label, size=1.5)]
            panels.append(Panel(column_title(column), frames_axis(trials), Axis(), marks))
    return Chart(name, "", panels, height=0.72, columns=3 + (len(panels) > 9))


def logged_columns(trial: TrialResult, log: Log) -> list[str]:
    """Without those that say when a row was written. `return` is whatever it is scored by."""
    names = next((session.train if log == "train" else session.eval for session in trial.sessions), {})
    return ["return", *(name for name in names if name not in (*TRAIN_COLUMNS, trial.scored_by)), "length"]


def column_title(column: str) -> str:
    return "episode length" if column == "length" else brief(column)


def constant_of(values: np.ndarray) -> float | None:
    low, high = np.nanmin(values), np.nanmax(values)
    return float(low) if math.isclose(low, high, rel_tol=1e-6) else None


def returns_panel(
    title: str, trials: Sequence[TrialResult], log: Log, marks: list[Mark], label: str = "Return"
) -> Panel:
    """Curves of these trials, over what a random policy and the rules get, and any limit."""
    shades, end = {"Random policy": INK, "Limit": RED}, max((mark.x.max() for mark in marks), default=0)
    flat = [
        Mark(
            [0, end],
            [level] * 2,
            shades.get(name) or colour(-index % len(PALETTE)),
            name,
            shape="dotted",
            size=1.2 if name in shades else 1.8,
        )
        for index, (name, level) in enumerate(levels(list(trials), log).items() if marks else (), start=3)
    ]
    return Panel(title, frames_axis(trials), return_axis(trials, label), [*flat, *marks])


def frames_axis(trials: Sequence[TrialResult]) -> Axis:
    return Axis(" or ".join(sorted({"Samples trained on" if trial.offline else "Frames" for trial in trials})))


def return_axis(trials: Sequence[TrialResult], label: str) -> Axis:
    column = next((trial.scored_by for trial in trials if trial.scored_by != "return"), None)
    if column in (None, "env_return"):
        return Axis(f"{label} ({column})" if column else label)
    return Axis(label.replace("return", brief(column)) if "return" in label else brief(column))
