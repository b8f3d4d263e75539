"""Sessions' logs, which may differ in length and have gaps, as curves on one grid of frames."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from lab.results.statistics import mean_band
from lab.results.trial import SessionResult, TrialResult

MAX_POINTS = 200

Log = Literal["train", "eval"]


class Curve(NamedTuple):
    frames: np.ndarray
    mean: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def session_curve(session: SessionResult, log: Log, column: str = "return") -> Curve:
    """A long log is averaged in runs of rows, each placed at its last frame."""
    rows = session.train if log == "train" else session.eval
    present = ~np.isnan(rows[column])
    frames, values = rows["frame"][present], rows[column][present]
    if len(frames) <= MAX_POINTS:
        return Curve(frames, values)
    edges = np.linspace(0, len(frames), MAX_POINTS + 1).astype(int)
    return Curve(frames[edges[1:] - 1], np.add.reduceat(values, edges[:-1]) / np.diff(edges))


def resampled(trial: TrialResult, log: Log, columns: Sequence[str], points: int) -> tuple[np.ndarray, np.ndarray]:
    """At most so many frames, and `[column, session, frame]` for the trial's `drawn_sessions`.

    Each value is the mean of the rows since the frame before. Gaps are bridged, and what is unknown is NaN.
    """
    logs = [session.train if log == "train" else session.eval for session in trial.drawn_sessions]
    grid = np.unique(np.concatenate([[], *(rows["frame"] for rows in logs)]))
    if trial.strict:  # from the first failure on, the mean would be that of the survivors
        grid = grid[grid <= min(session.frames for session in trial.sessions if session.status == "failed")]
    if len(grid) > points:
        grid = grid[np.linspace(0, len(grid), points + 1).astype(int)[1:] - 1]
    table = np.full((len(columns), len(logs), len(grid)), np.nan)
    for index, rows in enumerate(logs):
        ends = np.searchsorted(rows["frame"], grid, "right")
        if not (filled := np.flatnonzero(np.diff(ends, prepend=0))).size:
            continue
        values = np.stack([rows.get(name, rows["frame"] * np.nan)[: ends[-1]] for name in columns])
        starts, known = np.r_[0, ends[filled[:-1]]], ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(np.where(known, values, 0), starts, 1) / np.add.reduceat(known * 1.0, starts, 1)
        table[:, index, filled] = means
    # A session that has ended keeps its last return. Dropping it would bend the mean towards the slow learners.
    ended = [session.status in ("done", "stopped") for session in trial.drawn_sessions]
    gaps = np.isnan(table)
    for column, index in np.argwhere((gaps[..., 1:] > gaps[..., :-1]).any(-1)):
        own, known = table[column, index], ~gaps[column, index]
        beyond = None if ended[index] and columns[column] == "return" else np.nan
        own[:] = np.interp(grid, grid[known], own[known], np.nan, beyond)
    return grid, table


def trial_curve(trial: TrialResult, log: Log, column: str = "return", *, band: bool = True) -> Curve:
    """The mean over the sessions that did not fail (over all, if all did), with its 95% interval."""
    grid, (table,) = resampled(trial, log, [column], MAX_POINTS)
    known = ~np.isnan(table).all(0)
    mean, low, high = mean_band(table[:, known])
    return Curve(grid[known], mean, *((low, high) if band and not trial.shared_model else ()))


def reached(trial: TrialResult, column: str, frames: np.ndarray) -> np.ndarray:
    """The wall time, or the count of updates, by which the trial's sessions had reached each frame."""
    logs = [session.train for session in trial.drawn_sessions if len(session.train["frame"])]
    values = [np.interp(frames, np.r_[0, log["frame"]], np.r_[0, log[column]]) for log in logs]
    return np.max(values, axis=0) if values else np.full(len(frames), np.nan)


def seed_returns(trial: TrialResult, log: Log, frames: np.ndarray) -> np.ndarray:
    """`[seed, frame]`. One that reached its goal keeps its last return, and any other ends where it did."""
    rows = []
    for session in trial.sound_sessions:
        x, y, *_ = session_curve(session, log)
        beyond = None if trial.stop_reason == "stop_at_return" or session.frames >= 0.98 * frames[-1] else np.nan
        rows.append(np.interp(frames, x, y, np.nan, beyond) if len(x) else np.full(len(frames), np.nan))
    return np.mean(rows, 0, keepdims=True) if trial.shared_model else np.array(rows)
