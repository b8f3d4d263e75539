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


def session_curve(session: SessionResult, log: Log, column: str = "return") -> tuple[np.ndarray, np.ndarray]:
    """Frames and values. A long log is averaged in runs of rows, each placed at its last frame."""
    rows = session.train if log == "train" else session.eval
    present = ~np.isnan(rows[column])
    frames, values = rows["frame"][present], rows[column][present]
    if len(frames) <= MAX_POINTS:
        return frames, values
    edges = np.linspace(0, len(frames), MAX_POINTS + 1).astype(int)
    return frames[edges[1:] - 1], np.add.reduceat(values, edges[:-1]) / np.diff(edges)


def trial_curve(trial: TrialResult, log: Log, column: str = "return", *, band: bool = True) -> Curve:
    """The mean over the sessions that did not fail (over all, if all did), with its 95% interval."""
    sessions = trial.sound_sessions or trial.sessions
    curves = [(session, *session_curve(session, log, column)) for session in sessions]
    curves = [curve for curve in curves if len(curve[1])]
    if not curves:
        return Curve(np.empty(0), np.empty(0))
    grid = _grid([frames for _, frames, _ in curves])
    if trial.strict:  # from the first failure on, the mean would be that of the survivors
        grid = grid[grid <= min(session.frames for session in sessions if session.status == "failed")]
    # A session that has ended keeps its last return. Dropping it would bend the mean towards the slow learners.
    table = np.stack(
        [
            np.interp(grid, frames, values, np.nan, None if column == "return" and _ended(session) else np.nan)
            for session, frames, values in curves
        ]
    )
    if band and not trial.shared_model:
        return Curve(grid, *mean_band(table))
    return Curve(grid, np.ma.masked_invalid(table).mean(axis=0).filled(np.nan))


def seconds_at(trial: TrialResult, frames: np.ndarray) -> np.ndarray:
    """The wall time by which the trial's sessions had reached each frame."""
    logs = [session.train for session in trial.sound_sessions or trial.sessions if len(session.train["frame"])]
    times = [np.interp(frames, np.r_[0, log["frame"]], np.r_[0, log["wall_t"]]) for log in logs]
    return np.max(times, axis=0) if times else np.full(len(frames), np.nan)


def _ended(session: SessionResult) -> bool:
    return session.status in ("done", "stopped")


def _grid(frames: Sequence[np.ndarray]) -> np.ndarray:
    grid = np.unique(np.concatenate(frames))
    return grid if len(grid) <= MAX_POINTS else grid[np.linspace(0, len(grid) - 1, MAX_POINTS).round().astype(int)]
