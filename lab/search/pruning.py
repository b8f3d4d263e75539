"""ASHA on the mean over a trial's sessions, among the trials of one task."""

import math
from collections import defaultdict
from collections.abc import Hashable
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from lab.analysis.tasks import task_key
from lab.analysis.trial import TrialResult
from lab.spec.search_options import SearchScheduler
from lab.spec.spec import Spec

WINDOW = 0.75
"""A session's return at a rung is its mean from this share of the rung's frames on."""


class Pruner:
    """Asks Ray's scheduler, and leaves the stopping to the trial, which then ends with an evaluation and a policy."""

    def __init__(self, spec: Spec, options: SearchScheduler, most_frames: int) -> None:
        grace, factor = options.grace_period or max(1, spec.session_frames // 10), options.reduction_factor
        evaluation = spec.meta.eval
        self.kind = "eval" if evaluation.episodes and evaluation.frequency <= grace else "train"
        self.rungs: list[float] = []
        while (rung := grace * factor ** len(self.rungs)) < most_frames:
            self.rungs.append(rung)
        # Its last rung lies beyond ours, so that it never stops a trial merely for having finished.
        limit: Any = max(grace, most_frames) * factor**2
        self.schedulers: dict[Hashable, ASHAScheduler] = defaultdict(
            lambda: ASHAScheduler("frame", "mean", "max", limit, grace, factor, stop_last_trials=False)
        )
        self.returns: dict[int, dict[int, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
        self.passed: dict[int, int] = {}
        self.pruned: set[int] = set()

    def hear(self, trial: int, sessions: int, session: int, frame: int, value: float, task: Hashable = None) -> bool:
        """Takes one return of a trial that has `sessions` sessions. Says whether that trial should stop."""
        handle: Any = SimpleNamespace(trial_id=trial)  # all that the scheduler reads of a trial
        controller: Any = None
        asha = self.schedulers[task]
        if trial not in self.passed:
            self.passed[trial] = 0
            asha.on_trial_add(controller, handle)
        curves = self.returns[trial]
        curves[session][frame] = value
        reached = min(map(max, curves.values())) if len(curves) == sessions else 0
        for rung in self.rungs[self.passed[trial] :]:
            if rung > reached or trial in self.pruned:
                break
            self.passed[trial] += 1
            result = {"frame": rung, "mean": fmean(_return_at(rung, curve) for curve in curves.values())}
            if asha.on_trial_result(controller, handle, result) == asha.STOP:
                self.pruned.add(trial)
        return trial in self.pruned

    def recall(self, trial: TrialResult) -> None:
        """Puts a trial from before a resume back on the rungs that it had reached."""
        table = trial.eval if self.kind == "eval" else trial.train
        task, column = task_key(trial.spec), "env_return" if trial.unwrapped and trial.wrappers else "return"
        for session, frame, value in table.reindex(columns=["session", "frame", column]).itertuples(index=False):
            if math.isfinite(value):
                self.hear(trial.number, len(trial.sessions), int(session), int(frame), value, task)
                self.pruned.discard(trial.number)  # the order of arrival is lost, so old verdicts are not redone

    def forget(self, trial: int) -> None:
        self.returns.pop(trial, None)


def _return_at(rung: float, curve: dict[int, float]) -> float:
    end = min(frame for frame in curve if frame >= rung)
    return fmean(value for frame, value in curve.items() if rung * WINDOW < frame <= end)
