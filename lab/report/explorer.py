"""What the explorer of a page can show: every logged column of each trial or variant. explorer.js draws it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from lab.report.chart import PALETTE, number_axis, value_axis
from lab.report.trial_charts import LOG_TITLES, column_title, constant_of, frames_axis, logged_columns, return_axis
from lab.results.curves import MAX_POINTS, reached, resampled
from lab.results.statistics import ALPHA
from lab.results.trial import TrialResult
from lab.results.verdicts import levels
from lab.results.wording import brief, number, short_paths

MOST_VALUES, FEWEST_POINTS = 1_500_000, 20
"""Curves have fewer points where a page would otherwise hold more values than this."""
MOST_AXES = 8


class Line(NamedTuple):
    number: int
    label: str
    colour: str
    trials: Mapping[str, TrialResult]
    """By task."""
    values: Mapping[str, Any] = {}
    """The settings in which it differs from the others, by path."""
    chosen: bool = True


@dataclass
class Explorer:
    lines: Sequence[Line]
    noun: str = "trial"
    parallel: bool = False
    """Whether to draw the lines' values as parallel coordinates too."""

    def content(self) -> tuple[dict[str, Any], np.ndarray]:
        """A description, and the numbers that its `at`s point into.

        For each log those are the frames, the updates and the seconds, and then `[column, session, frame]`.
        """
        trials = [trial for line in self.lines for trial in line.trials.values()]
        size = sum(len(trial.drawn_sessions) * len(logged_columns(trial, "train")) for trial in trials)
        points, arrays, at = min(MAX_POINTS, max(FEWEST_POINTS, MOST_VALUES // max(1, size))), [np.zeros(0, "f4")], 0
        tasks, (axes, places) = list(dict.fromkeys(task for line in self.lines for task in line.trials)), self._axes()
        lines, varying, constants = [], dict[str, bool](), dict[str, set[float]]()
        for line, own in zip(self.lines, places, strict=True):
            logs = []
            for task, trial, log in ((*pair, log) for pair in line.trials.items() for log in LOG_TITLES):
                grid, table = resampled(trial, log, names := logged_columns(trial, log), points)
                if not (kept := np.flatnonzero(~np.isnan(table).all((1, 2)))).size:
                    continue
                keys = [f"{log}/{names[index]}" for index in kept]
                for key, values in zip(keys, table[kept], strict=True):
                    if (constant := constant_of(values)) is not None:
                        constants.setdefault(key, set()).add(constant)
                    varying[key] = varying.get(key, False) or constant is None
                clocks = [grid, *(reached(trial, name, grid) for name in ("opt_step", "wall_t"))]
                arrays += [np.concatenate(clocks).astype("f4"), _coarse(table[kept].ravel())]
                shape = {"points": len(grid), "sessions": table.shape[1], "pooled": trial.shared_model}
                logs.append({"task": tasks.index(task), "columns": keys, "at": at, **shape})
                at += arrays[-2].size + arrays[-1].size
            lines.append(
                dict(zip(("number", "label", "colour"), line, strict=False))
                | {"chosen": line.chosen, "places": own, "logs": logs}
            )
        scores = [key for key in varying if _is_score(key)]
        columns = [
            {
                "key": key,
                "title": _title(key, trials),
                "score": key in scores,
                "constant": None
                if varying[key] or key in scores
                else ", ".join(map(number, sorted(constants[key])[:4])) + ", …" * (len(constants[key]) > 4),
            }
            for key in (*scores, *(key for key in varying if key not in scores))
        ]
        most = max((len(trial.sessions) for trial in trials), default=1)
        return {
            **{"noun": self.noun, "lines": lines, "columns": columns, "axes": axes, "parallel": self.parallel},
            "tasks": [{"name": task, **self._about(task, scores)} for task in tasks],
            "student": [0, 0, *scipy.special.stdtrit(np.arange(1, most), 1 - ALPHA / 2).round(4).tolist()],
            "palette": PALETTE,
        }, np.concatenate(arrays)

    def _about(self, task: str, keys: Sequence[str]) -> dict[str, Any]:
        trials = [line.trials[task] for line in self.lines if task in line.trials]
        split = {key: key.partition("/") for key in keys}
        flat = {key: levels(trials, log, None if name == "return" else name) for key, (log, _, name) in split.items()}
        return {"levels": {key: list(own.items()) for key, own in flat.items()}, "frames": frames_axis(trials).label}

    def _axes(self) -> tuple[list[dict[str, Any]], list[list[float | None]]]:
        """One for each value that differs, and one for the score. Then where each line lies on them, from 0 to 1."""
        paths = list(dict.fromkeys(path for line in self.lines for path in line.values))[:MOST_AXES]
        drawn = [
            value_axis([line.values.get(path) for line in self.lines], brief(name, 24))
            for path, name in short_paths(paths).items()
        ]
        firsts = [next(iter(line.trials.values())) for line in self.lines]
        scores = np.array([trial.score.value if trial.scored else np.nan for trial in firsts])
        if len(self.lines) > 1 and not np.isnan(scores).all() and all(len(line.trials) == 1 for line in self.lines):
            drawn.append(number_axis(scores, "score"))
        axes = [
            {"name": axis.label, "ticks": list((axis.ticks or {}).items()), "choices": not axis.grid}
            for _, axis in drawn
        ]
        rows = np.reshape([places for places, _ in drawn], (len(drawn), len(self.lines))).T
        return axes, [[None if np.isnan(x) else round(x, 4) for x in row.tolist()] for row in rows]


def _title(key: str, trials: Sequence[TrialResult]) -> str:
    log, _, name = key.partition("/")
    name = return_axis(trials, "return").label if name == "return" else column_title(name)
    return f"Evaluation {name}" if log == "eval" else f"Training {name}" if _is_score(key) else name


def _is_score(key: str) -> bool:
    return bool(re.match(r"\w+/(return($| |_vs_)|info\.)", key))


def _coarse(values: np.ndarray) -> np.ndarray:
    """Rounded to the four digits that a screen can show, after which they take half the room."""
    with np.errstate(over="ignore"):
        bits = values.astype("f4").view(np.uint32)
    return ((bits + 0x200) & np.uint32(0xFFFFFC00)).view("f4")
