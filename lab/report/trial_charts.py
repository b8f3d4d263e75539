"""The charts of one trial, and the panel of return curves that every page has."""

import math
from collections.abc import Sequence

import numpy as np
from pydash import get

from lab.report.chart import GREY, INK, RED, Axis, Chart, Mark, Panel, colour, curve_marks
from lab.results.curves import Log, session_curve, trial_curve
from lab.results.trial import TrialResult
from lab.results.wording import brief, counted
from lab.store.logs import TRAIN_COLUMNS

LOG_TITLES: dict[Log, str] = {"train": "Training", "eval": "Greedy evaluation"}
BAND_CAPTION = "Bands are 95% intervals of the mean over sessions; wide ones run off the chart."
SCORES_CAPTION = "Mean score with its 95% interval. Faint dots are sessions."


def trial_charts(trial: TrialResult) -> tuple[Chart, Chart, Chart]:
    """Its returns, the user's own metrics, and its losses."""
    own = [returns_chart(trial.viewed(column=column)) for column in trial.own_scores if column != trial.scored_by]
    panels = [panel for chart in own for panel in chart.panels]
    return returns_chart(trial), Chart("info", BAND_CAPTION, panels, columns=2), _losses_chart(trial)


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
        panels.append(returns_panel(title, [trial], marks))
    if trial.wrappers and trial.scored_by == "return" and trial.knows_env_return:
        beneath = returns_chart(trial.viewed(unwrapped=True)).panels
        panels += [panel._replace(title=f"{panel.title}, beneath the wrappers") for panel in beneath]
    caption = f"Training returns include exploration; evaluation returns do not. {BAND_CAPTION}"
    return Chart("returns", caption, panels, columns=2)


def _losses_chart(trial: TrialResult) -> Chart:
    others, panels = (*TRAIN_COLUMNS, "env_return", *trial.own_scores), []
    titles = {column: brief(column) for column in trial.train if column not in others} | {"length": "episode length"}
    for column, title in titles.items():
        if marks := curve_marks(trial_curve(trial, "train", column), colour(0)):
            # Around a constant, plotly would span ±1, in which a learning rate looks like 0.
            low, high = np.nanmin(marks[-1].y), np.nanmax(marks[-1].y)
            limits = (min(0, 2 * low), max(0, 2 * low)) if low and math.isclose(low, high) else None
            panels.append(Panel(title, frames_axis([trial]), Axis(limits=limits), marks))
    return Chart("losses", BAND_CAPTION, panels, height=0.72, columns=3)


def returns_panel(title: str, trials: Sequence[TrialResult], marks: list[Mark], label: str = "Return") -> Panel:
    """Curves of these trials, over the return of a random policy."""
    if marks and (known := [trial.random_return for trial in trials if trial.random_return is not None]):
        end = max(mark.x.max() for mark in marks)
        marks = [Mark([0, end], [np.mean(known)] * 2, INK, "Random policy", shape="dotted", size=1.2), *marks]
    return Panel(title, frames_axis(trials), return_axis(trials, label), marks)


def frames_axis(trials: Sequence[TrialResult]) -> Axis:
    return Axis(" or ".join(sorted({"Samples trained on" if trial.offline else "Frames" for trial in trials})))


def return_axis(trials: Sequence[TrialResult], label: str) -> Axis:
    column = next((trial.scored_by for trial in trials if trial.scored_by != "return"), None)
    if column in (None, "env_return"):
        return Axis(f"{label} ({column})" if column else label)
    return Axis(label.replace("return", brief(column)) if "return" in label else brief(column))
