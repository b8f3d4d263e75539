"""Sessions' logs, which may differ in length and have gaps, as curves on one grid of frames."""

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


def trial_curve(trial: TrialResult, log: Log, column: str = "return", *, band: bool = True) -> Curve:
    """The mean over the sessions that did not fail (over all, if all did), with its 95% interval."""
    sessions = trial.sound_sessions or trial.sessions
    if not (curves := [(s.status, curve) for s in sessions if len((curve := session_curve(s, log, column)).frames)]):
        return Curve(np.empty(0), np.empty(0))
    grid = np.unique(np.concatenate([curve.frames for _, curve in curves]))
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), MAX_POINTS)).round().astype(int)]
    if trial.strict:  # from the first failure on, the mean would be that of the survivors
        grid = grid[grid <= min(session.frames for session in sessions if session.status == "failed")]
    # A session that has ended keeps its last return. Dropping it would bend the mean towards the slow learners.
    kept = ("done", "stopped") if column == "return" else ()
    table = np.stack([np.interp(grid, *own[:2], np.nan, None if status in kept else np.nan) for status, own in curves])
    if band and not trial.shared_model:
        return Curve(grid, *mean_band(table))
    return Curve(grid, np.ma.masked_invalid(table).mean(axis=0).filled(np.nan))


def seconds_at(trial: TrialResult, frames: np.ndarray) -> np.ndarray:
    """The wall time by which the trial's sessions had reached each frame."""
    logs = [session.train for session in trial.sound_sessions or trial.sessions if len(session.train["frame"])]
    times = [np.interp(frames, np.r_[0, log["frame"]], np.r_[0, log["wall_t"]]) for log in logs]
    return np.max(times, axis=0) if times else np.full(len(frames), np.nan)


def seed_returns(trial: TrialResult, log: Log, frames: np.ndarray) -> np.ndarray:
    """`[seed, frame]`. One that reached its goal keeps its last return, and any other ends where it did."""
    rows = []
    for session in trial.sound_sessions:
        x, y, *_ = session_curve(session, log)
        beyond = None if trial.stop_reason == "stop_at_return" or session.frames >= 0.98 * frames[-1] else np.nan
        rows.append(np.interp(frames, x, y, np.nan, beyond) if len(x) else np.full(len(frames), np.nan))
    return np.mean(rows, 0, keepdims=True) if trial.shared_model else np.array(rows)
