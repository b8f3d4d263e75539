"""The charts of a search, and of population-based training. Each takes the trials in the order of their standings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.report import chart
from lab.report.chart import GREY, INK, PALE, RED, Axis, Chart, Mark, Panel, colour, row_axis, row_height
from lab.report.trial_charts import LOG_TITLES, SCORES_CAPTION, frames_axis, returns_panel
from lab.results.curves import trial_curve
from lab.results.ranking import importance, trial_labels
from lab.results.trial import TrialResult, searched_paths
from lab.results.wording import brief, number, short_paths

HIGHLIGHTED, ALL_IN_COLOUR, LEADERS, NAMED_ROWS = 5, 8, 10, 32
CROWD = 30  # more lines than this are drawn fainter
SCORE_COLOURS = ("#d9d04a", "#6cc26b", "#21918c", "#3b528b", "#440154")  # lowest to highest
# From the bottom of a chart to its top: each kind of trial, with the colour, shape and size of its points.
KINDS: dict[str, tuple[str, Any, float]] = {
    "Failed": (RED, "cross", 6),
    "Unfinished": (GREY, "ring", 6),
    "Pruned": ("#8c6d31", "ring", 6),
    "Finished": (GREY, "dot", 7),
    "Best": (colour(0), "diamond", 11),
}
WINNER = "The winner's line"


def highlights(trials: Sequence[TrialResult]) -> dict[TrialResult, str]:
    """The colours of the leading trials, or of all, if they are few."""
    few = len(trials) <= ALL_IN_COLOUR
    return {trial: colour(place) for place, trial in enumerate(trials) if few or (place < HIGHLIGHTED and trial.scored)}


def curves_chart(trials: list[TrialResult]) -> Chart:
    colours, opacity, panels = highlights(trials), 0.35 if len(trials) > CROWD else 0.8, []
    labels = line_labels(trials)
    for log, title in LOG_TITLES.items():
        marks = []
        for trial in trials[len(colours) :]:  # those cut short come last, and so are not drawn over
            curve, kind, hover = trial_curve(trial, log, band=False), _kind(trial), f"Trial {trial.number}"
            if kind == "Finished":
                marks += chart.curve_marks(curve, PALE, "Other trials", hover=hover, size=1, opacity=opacity)
            else:
                style = {"hover": hover, "shape": "dotted", "size": 1.2, "opacity": opacity + 0.15}
                marks += chart.curve_marks(curve, KINDS[kind][0], kind, **style)
        for trial, shade in reversed(colours.items()):
            marks += chart.curve_marks(trial_curve(trial, log, band=trial is trials[0]), shade, labels[trial])
        panels.append(returns_panel(title, trials, log, marks))
    return Chart("returns", "Every trial's mean return. The best has its 95% band.", panels, height=1.15)


def leaders_chart(trials: list[TrialResult]) -> Chart:
    leaders, marks = [trial for trial in trials[:LEADERS] if trial.scored], []
    for row, trial in enumerate(leaders):
        if fresh := trial.retraining:
            marks += chart.interval_marks(fresh.score, fresh.scores, row + 0.18, INK, "On fresh seeds")
        marks += chart.interval_marks(trial.score, trial.scores, row - 0.18 * bool(fresh), PALE, "In the search")
    panel = Panel(
        "Leading trials",
        Axis("Score"),
        row_axis([f"Trial {trial.number}" + _caveat(trial) for trial in leaders]),
        marks,
    )
    return Chart("scores", SCORES_CAPTION, [panel], row_height(len(leaders)))


def importance_chart(trials: list[TrialResult]) -> Chart:
    names = short_paths(searched_paths(trials))
    shares = importance(trials, list(names))
    notes = [(share, row, f"{share:.2f}") for row, share in enumerate(shares.values())]
    bars = [Mark([0, share], [row, row], colour(0), hover=[text] * 2, size=20) for share, row, text in notes]
    x, y = Axis("Share of variance in rank", limits=(0, 1.1)), row_axis([brief(names[path], 28) for path in shares])
    caption = "How much of the trials' order each value explains alone, beyond chance. Interactions are not counted."
    caption += f" With {len(trials)} trials this is a rough guide." * (len(trials) < 30)
    return Chart("importance", caption, [Panel("Parameter importance", x, y, bars, notes)], row_height(len(shares)))


def values_chart(trials: list[TrialResult], *, ranked: bool = True) -> Chart:
    """Score against each searched value."""
    caption, scores = "A point for each trial. Equal values are spread a little sideways.", _scores(trials)
    if np.isnan(scores).all():
        return Chart("score_by_value", caption, [])
    low, gap, divider = np.nanmin(scores), 0.08 * (np.nanmax(scores) - np.nanmin(scores) or 1), []
    if np.isnan(scores).any():
        caption += " Trials that failed or have no score lie below the grey line."
        divider = [Mark([-1, 2], [low - gap] * 2, PALE, hover="No score\nbelow this line", size=1)]
    kinds = np.array(["Best" if ranked and trial is trials[0] else _kind(trial) for trial in trials])
    y, hovers, panels = np.nan_to_num(scores, nan=low - 2 * gap), np.array(list(map(_hover, trials))), []
    for path, name in short_paths(searched_paths(trials)).items():
        x, axis = chart.value_axis([trial.searched.get(path) for trial in trials], brief(path, 44))
        if not axis.grid:  # choices are spread out, so that equal scores do not hide each other
            x = x + np.random.default_rng(0).uniform(-0.18, 0.18, len(x)) / len(np.unique(x))
        marks = [
            Mark(x[own], y[own], shade, kind, hovers[own].tolist(), shape, size, 0.75 if kind == "Finished" else 1)
            for kind, (shade, shape, size) in KINDS.items()
            if (own := kinds == kind).any()
        ]
        panels.append(Panel(brief(name, 28), axis, Axis("Score"), [*divider, *marks]))
    return Chart("score_by_value", caption, panels, height=0.85)


def parallel_chart(trials: list[TrialResult]) -> Chart:
    """Parallel coordinates, from plain lines: plotly's own kind needs WebGL, which not every browser has."""
    names, scores = short_paths(searched_paths(trials)), _scores(trials)
    columns = [chart.value_axis([trial.searched.get(path) for trial in trials]) for path in names]
    places, axes = zip(*columns, chart.number_axis(scores), strict=True)
    x, y = np.arange(len(axes)), np.nan_to_num(np.stack(places, axis=1), nan=-0.08)
    edges = np.linspace(np.nanmin(scores), np.nanmax(scores), len(SCORE_COLOURS) + 1)
    marks, opacity = [], 0.85 if len(trials) <= CROWD else 0.5
    # By score, so that the legend reads from high to low. The axes and the best trial go on top.
    for index in sorted(range(1, len(trials)), key=lambda i: (trials[i].scored, trials[i].finished, y[i, -1])):
        kind, hover = _kind(trials[index]), _hover(trials[index])
        if kind == "Finished":
            band = int(np.searchsorted(edges[1:-1], scores[index], side="right"))
            label = f"Score {number(edges[band])} to {number(edges[band + 1])}"
            marks.append(Mark(x, y[index], SCORE_COLOURS[band], label, hover, size=1.3, opacity=opacity))
        else:
            marks.append(Mark(x, y[index], KINDS[kind][0], kind, hover, "dotted", size=1, opacity=opacity))
    marks += [Mark([at, at], [0, 1], INK, size=1) for at in x]
    marks.append(Mark(x, y[0], colour(0), f"Best: trial {trials[0].number}", _hover(trials[0]), size=3))
    notes = [(at, height, text) for at, axis in enumerate(axes) for height, text in (axis.ticks or {}).items()]
    ticks: dict[float, str] = dict(enumerate([*(brief(name, 24) for name in names.values()), "score"]))
    bottom = Axis(ticks=ticks, limits=(-0.06 * len(x), (len(x) - 1) * 1.07), grid=False)
    panel = Panel("Parallel coordinates", bottom, Axis(ticks={}, limits=(-0.1, 1.04), grid=False), marks, notes)
    caption = "A line for each trial, through its searched values to its score."
    return Chart("parallel_coordinates", caption, [panel] if names else [], height=1.25, columns=1)


def winning_schedule(best: TrialResult) -> list[dict[str, Any]]:
    return list(best.record.get("schedule") or [{"frame": 0, "values": best.searched}])


def lineage_chart(trials: list[TrialResult]) -> Chart:
    steps = {trial.number: trial.record.get("lineage", []) for trial in trials}
    rows, slant = {number: row for row, number in enumerate(sorted(steps))}, 0.03 * trials[0].frames
    marks = [Mark([0, trial.frames], [rows[trial.number]] * 2, PALE, size=1) for trial in trials]
    for child, step in ((child, step) for child, own in steps.items() for step in own):
        x, y, hover = step["frame"], rows[child], f"Trial {child} takes after trial {step['parent']}"
        marks.append(Mark([x - slant, x], [rows[step["parent"]], y], GREY, hover=hover, size=0.8))
        marks.append(Mark([x], [y], GREY, "Took after a stronger trial", [hover], "dot", size=5))
    frame, holder = trials[0].frames, trials[0].number
    path = [(frame, rows[holder])]  # the winner's ancestors, from the end backwards
    while earlier := [step for step in steps[holder] if step["frame"] < frame]:
        frame, child, holder = earlier[-1]["frame"], holder, earlier[-1]["parent"]
        path += [(frame, rows[child]), (frame - slant, rows[holder])]
    frames, places = zip(*path, (0, rows[holder]), strict=True)
    marks.append(Mark(frames, places, colour(0), WINNER, size=3))
    y_axis = row_axis([f"Trial {number}" * (len(rows) <= NAMED_ROWS) for number in rows])
    caption = "At each dot, a weak trial took the state of the one at the thin line's start, and changed its values."
    panel = Panel("Lineage", frames_axis(trials), y_axis, marks)
    return Chart("lineage", caption, [panel], row_height(min(len(rows), 20)), columns=1)


def schedule_chart(trials: list[TrialResult]) -> Chart:
    histories = [*map(_history, trials), winning_schedule(trials[0])]
    ends, panels = [*(trial.frames for trial in trials), trials[0].frames], []
    for path, name in short_paths(searched_paths(trials)).items():
        places, axis = chart.value_axis([step["values"][path] for history in histories for step in history])
        heights, marks = np.split(places, np.cumsum(list(map(len, histories)))[:-1]), []
        for history, end, y in zip(histories, ends, heights, strict=True):
            x = np.repeat([*(step["frame"] for step in history), end], 2)[1:-1]
            shade, label, size = (colour(0), WINNER, 3) if history is histories[-1] else (PALE, "Each trial", 1)
            marks.append(Mark(x, y.repeat(2), shade, label, size=size))
        panels.append(Panel(brief(name, 28), frames_axis(trials), axis._replace(grid=True), marks))
    return Chart("schedule", "The searched values through the run. best_spec.json replays the winner's.", panels)


def _history(trial: TrialResult) -> list[dict[str, Any]]:
    steps = trial.record.get("lineage", [])
    return [{"frame": 0, "values": steps[0]["before"] if steps else trial.searched}, *steps]


def _scores(trials: Sequence[TrialResult]) -> np.ndarray:
    return np.array([trial.score.value if trial.scored else np.nan for trial in trials])


def _kind(trial: TrialResult) -> str:
    if trial.status == "failed" or (trial.finished and not trial.scored):
        return "Failed"
    return "Finished" if trial.finished else "Pruned" if trial.outcome == "pruned" else "Unfinished"


def _hover(trial: TrialResult) -> str:
    values = (f"{brief(path, 60)} = {brief(value)}" for path, value in trial.searched.items())
    return "\n".join([f"Trial {trial.number}, {trial.outcome}", f"score {trial.score}", *values])


def line_labels(trials: Sequence[TrialResult]) -> dict[TrialResult, str]:
    return {trial: label + _caveat(trial) for trial, label in trial_labels(trials).items()}


def _caveat(trial: TrialResult) -> str:
    return "" if trial.finished else f" ({trial.outcome})"
