"""The charts of population-based training. Each takes the trials in the order of their standings."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lab.report.chart import GREY, PALE, Axis, Chart, Line, Mark, Panel, Points, colour, row_axis, row_height
from lab.report.parameters import value_scale
from lab.report.trial_charts import frames_axis
from lab.results.trial import TrialResult, searched_paths
from lab.results.wording import brief, short_paths

WINNER = "The winner's line"
LABELLED = 32


def winning_schedule(best: TrialResult) -> list[dict[str, Any]]:
    return list(best.record.get("schedule") or [{"frame": 0, "values": best.searched}])


def lineage_chart(trials: list[TrialResult]) -> Chart:
    by_number = {trial.number: trial for trial in trials}
    rows = {number: row for row, number in enumerate(sorted(by_number))}
    marks: list[Mark] = [Line([0, trial.frames], [rows[trial.number]] * 2, PALE, width=1) for trial in trials]
    for trial in trials:
        for step in _steps(trial):
            x, y = step["frame"], rows[trial.number]
            hover = f"Trial {trial.number} takes after trial {step['parent']}"
            marks.append(
                Line([x - 0.03 * trials[0].frames, x], [rows[step["parent"]], y], GREY, hover=hover, width=0.8)
            )
            marks.append(Points([x], [y], GREY, "Took after a stronger trial", [hover], size=5))
    path = list(_ancestry(trials[0], by_number))
    marks.append(Line([x for x, _ in path], [rows[number] for _, number in path], colour(0), WINNER, width=3))
    names = [f"Trial {number}" if len(rows) <= LABELLED else "" for number in rows]
    caption = (
        "At each dot, a weak trial took the state of the one that the thin line comes from, and changed its values."
    )
    return Chart(
        "lineage",
        caption,
        [Panel("Lineage", frames_axis(trials), row_axis(names), marks)],
        1,
        row_height(min(len(rows), 20)),
    )


def schedule_chart(trials: list[TrialResult]) -> Chart:
    histories = [*map(_history, trials), winning_schedule(trials[0])]
    ends, panels = [*(trial.frames for trial in trials), trials[0].frames], []
    for path, name in short_paths(searched_paths(trials)).items():
        scale = value_scale([step["values"][path] for history in histories for step in history])
        heights = np.split(scale.positions, np.cumsum(list(map(len, histories)))[:-1])
        lines = []
        for history, end, y in zip(histories, ends, heights, strict=True):
            x = np.repeat([*(step["frame"] for step in history), end], 2)[1:-1]
            shade, label, width = (colour(0), WINNER, 3) if history is histories[-1] else (PALE, "Each trial", 1)
            lines.append(Line(x, y.repeat(2), shade, label, width=width))
        panels.append(
            Panel(brief(name, 28), frames_axis(trials), Axis(brief(name, 28), scale.ticks, (-0.05, 1.05)), lines)
        )
    return Chart("schedule", "The searched values through the run. best_spec.json replays the winner's.", panels)


def _steps(trial: TrialResult) -> list[dict[str, Any]]:
    return list(trial.record.get("lineage", ()))


def _history(trial: TrialResult) -> list[dict[str, Any]]:
    steps = _steps(trial)
    return [{"frame": 0, "values": steps[0]["before"] if steps else trial.searched}, *steps]


def _ancestry(trial: TrialResult, trials: dict[int, TrialResult]) -> Iterator[tuple[float, int]]:
    """Frames and trials, from the end backwards."""
    frame, slant = trial.frames, 0.03 * trial.frames
    yield frame, trial.number
    while earlier := [step for step in _steps(trial) if step["frame"] < frame]:
        frame = earlier[-1]["frame"]
        yield frame, trial.number
        trial = trials[earlier[-1]["parent"]]
        yield frame - slant, trial.number
    yield 0, trial.number
