"""The charts of a search. Each takes the trials in the order of their standings."""

from collections.abc import Sequence

import numpy as np

from lab.report.chart import (
    GREY,
    INK,
    PALE,
    RED,
    Axis,
    Bars,
    Caption,
    Chart,
    Line,
    Mark,
    Panel,
    Points,
    colour,
    row_axis,
    row_height,
)
from lab.report.parameters import importance, linear_scale, searched_scale
from lab.report.trial_charts import (
    BAND_CAPTION,
    LOG_TITLES,
    frames_axis,
    mean_line,
    random_line,
    return_axis,
    score_marks,
)
from lab.results.curves import Log, trial_curve
from lab.results.trial import TrialResult, searched_paths
from lab.results.wording import brief, number, short_paths, with_interval

HIGHLIGHTED = 5
LEADERS = 10
CROWD = 30  # more lines than this are drawn fainter
SCORE_COLOURS = ("#d9d04a", "#6cc26b", "#21918c", "#3b528b", "#440154")  # lowest to highest
CUT_SHORT_COLOURS = {"Failed": RED, "Pruned": "#8c6d31", "Unfinished": GREY}


def highlights(trials: Sequence[TrialResult]) -> dict[int, str]:
    """The colours of the leading trials, by trial number."""
    return {trial.number: colour(place) for place, trial in enumerate(trials[:HIGHLIGHTED]) if trial.scored}


def curves_chart(trials: list[TrialResult]) -> Chart:
    colours = highlights(trials)
    others = trials[len(colours) :]  # those cut short come last, and so are not drawn over
    panels = []
    for log, title in LOG_TITLES.items():
        lines: list[Line] = []
        for trial in others:
            lines += _background_line(trial, log, opacity=0.35 if len(trials) > CROWD else 0.8)
        for trial in reversed(trials[: len(colours)]):
            lines += mean_line(trial, log, colours[trial.number], _label(trial))
        if lines:
            panels.append(Panel(title, frames_axis(trials), return_axis(trials), [*random_line(trials, lines), *lines]))
    return Chart("returns", f"Every trial's mean return, the leaders in colour. {BAND_CAPTION}", panels, height=1.15)


def leaders_chart(trials: list[TrialResult]) -> Chart:
    leaders = [trial for trial in trials[:LEADERS] if trial.scored]
    marks: list[Mark] = []
    for row, trial in enumerate(leaders):
        if fresh := trial.retraining:
            marks += score_marks(fresh.score, fresh.scores, row + 0.18, INK, "On fresh seeds")
        marks += score_marks(trial.score, trial.scores, row - 0.18 * bool(fresh), PALE, "In the search")
    panels = [Panel("Leading trials", Axis("Score"), row_axis(list(map(_label, leaders))), marks)] if leaders else []
    caption = "Mean score with its 95% interval. Faint dots are sessions."
    return Chart("scores", caption, panels, height=row_height(len(leaders)))


def importance_chart(trials: list[TrialResult]) -> Chart:
    names = short_paths(searched_paths(trials))
    shares = importance(trials, list(names))
    bars = Bars(list(shares.values()), range(len(shares)), colour(0))
    notes = [Caption(share, row, f"{share:.2f}") for row, share in enumerate(shares.values())]
    x, y = Axis("Share of variance in rank", limits=(0, 1.1)), row_axis([brief(names[path], 28) for path in shares])
    caption = "How much of the trials' order each value explains alone, beyond chance. Interactions are not counted."
    if len(trials) < 30:
        caption += f" With {len(trials)} trials this is a rough guide."
    panels = [Panel("Parameter importance", x, y, [bars], notes)] if shares else []
    return Chart("importance", caption, panels, height=row_height(len(shares)))


def values_chart(trials: list[TrialResult], *, ranked: bool = True) -> Chart:
    """Score against each searched value."""
    caption = "A point for each trial. Equal values are spread a little sideways."
    scores = _scores(trials)
    if np.isnan(scores).any():
        caption += " Trials that failed or have no score lie below the grey line."
    if np.isnan(scores).all():
        return Chart("score_by_value", caption, [])
    low, high = np.nanmin(scores), np.nanmax(scores)
    gap = 0.08 * (high - low or 1)
    heights = np.nan_to_num(scores, nan=low - 2 * gap)
    divider = (
        [Line([-1, 2], [low - gap] * 2, PALE, hover="No score\nbelow this line", width=1)]
        if np.isnan(scores).any()
        else []
    )
    kinds = np.array(["Best" if ranked and trial is trials[0] else _kind(trial) for trial in trials])
    hovers = np.array([_hover(trial) for trial in trials])
    panels = []
    for path, name in short_paths(searched_paths(trials)).items():
        scale = searched_scale(trials, path)
        x = scale.positions
        if scale.discrete:  # spread out, so that equal scores do not hide each other
            x = x + np.random.default_rng(0).uniform(-0.18, 0.18, len(x)) / len(np.unique(x))
        marks = [
            _trial_points(kind, x[kinds == kind], heights[kinds == kind], hovers[kinds == kind].tolist())
            for kind in ("Failed", "Unfinished", "Pruned", "Finished", "Best")
            if kind in kinds
        ]
        axis = Axis(brief(path, 44), scale.ticks, (-0.05, 1.05), grid=not scale.discrete)
        panels.append(Panel(brief(name, 28), axis, Axis("Score"), [*divider, *marks]))
    return Chart("score_by_value", caption, panels, columns=2 if len(panels) in (1, 2, 4) else 3, height=0.85)


def parallel_chart(trials: list[TrialResult]) -> Chart:
    """Parallel coordinates, from plain lines: plotly's own kind needs WebGL, which not every browser has."""
    caption = "A line for each trial, through its searched values to its score."
    names, scores = short_paths(searched_paths(trials)), _scores(trials)
    if not names or np.isnan(scores).all():
        return Chart("parallel_coordinates", caption, [])
    scales = [*(searched_scale(trials, path) for path in names), linear_scale(scores)]
    positions = np.nan_to_num(np.stack([scale.positions for scale in scales], axis=1), nan=-0.08)
    x = np.arange(len(scales))
    lines = [
        _parallel_line(trial, x, heights, (np.nanmin(scores), np.nanmax(scores)), 0.85 if len(trials) <= CROWD else 0.5)
        for trial, heights in zip(trials, positions, strict=True)
    ]
    lines[0] = Line(x, positions[0], colour(0), f"Best: trial {trials[0].number}", _hover(trials[0]), width=3)
    # Axes and best trial on top, then by score, so that the legend reads from high to low.
    order = sorted(range(1, len(trials)), key=lambda i: (trials[i].scored, trials[i].finished, positions[i, -1]))
    axes = [Line([at, at], [0, 1], INK, width=1) for at in x]
    notes = [Caption(at, height, text) for at, scale in enumerate(scales) for height, text in scale.ticks.items()]
    ticks: dict[float, str] = dict(enumerate([*(brief(name, 24) for name in names.values()), "score"]))
    bottom = Axis(ticks=ticks, limits=(-0.06 * len(x), (len(x) - 1) * 1.07), grid=False)
    marks = [*(lines[index] for index in order), *axes, lines[0]]
    panel = Panel("Parallel coordinates", bottom, Axis(ticks={}, limits=(-0.1, 1.04), grid=False), marks, notes)
    return Chart("parallel_coordinates", caption, [panel], columns=1, height=1.25)


def _scores(trials: Sequence[TrialResult]) -> np.ndarray:
    return np.array([trial.score.value if trial.scored else np.nan for trial in trials])


def _kind(trial: TrialResult) -> str:
    if trial.status == "failed" or (trial.finished and not trial.scored):
        return "Failed"
    return "Finished" if trial.finished else "Pruned" if trial.outcome == "pruned" else "Unfinished"


def _hover(trial: TrialResult) -> str:
    values = (f"{brief(path, 60)} = {brief(value)}" for path, value in trial.searched.items())
    return "\n".join([f"Trial {trial.number}, {trial.outcome}", f"score {with_interval(trial.score)}", *values])


def _label(trial: TrialResult) -> str:
    return f"Trial {trial.number}" + ("" if trial.finished else f" ({trial.outcome})")


def _background_line(trial: TrialResult, log: Log, opacity: float) -> list[Line]:
    curve, kind, hover = trial_curve(trial, log, band=False), _kind(trial), f"Trial {trial.number}"
    if not len(curve.frames):
        return []
    if kind == "Finished":
        return [Line(curve.frames, curve.mean, PALE, "Other trials", hover, width=1, opacity=opacity)]
    return [
        Line(
            curve.frames,
            curve.mean,
            CUT_SHORT_COLOURS[kind],
            kind,
            hover,
            width=1.2,
            opacity=opacity + 0.15,
            dotted=True,
        )
    ]


def _trial_points(kind: str, x: np.ndarray, y: np.ndarray, hovers: list[str]) -> Points:
    if kind == "Best":
        return Points(x, y, colour(0), kind, hovers, shape="diamond", size=11)
    if kind == "Finished":
        return Points(x, y, GREY, kind, hovers, opacity=0.75)
    return Points(x, y, CUT_SHORT_COLOURS[kind], kind, hovers, shape="cross" if kind == "Failed" else "ring", size=6)


def _parallel_line(trial: TrialResult, x: np.ndarray, y: np.ndarray, span: tuple[float, float], opacity: float) -> Line:
    kind = _kind(trial)
    if kind != "Finished":
        return Line(x, y, CUT_SHORT_COLOURS[kind], kind, _hover(trial), width=1, opacity=opacity, dotted=True)
    edges = np.linspace(*span, len(SCORE_COLOURS) + 1)
    band = int(np.searchsorted(edges[1:-1], trial.score.value, side="right"))
    label = f"Score {number(edges[band])} to {number(edges[band + 1])}"
    return Line(x, y, SCORE_COLOURS[band], label, _hover(trial), width=1.3, opacity=opacity)
