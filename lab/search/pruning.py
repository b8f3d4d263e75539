"""How a trial stands partway through, and ASHA's verdict on that, among the trials of one task."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from statistics import fmean

import numpy as np
import optuna

from lab.analysis.trial import TrialResult
from lab.spec.search_options import ASHA
from lab.spec.spec import Spec

WINDOW = 0.25
"""A standing is the mean over this share of the frames before a rung."""


def judged_log(spec: Spec, period: int) -> str:
    """Greedy evaluation, if there is one at least every `period` frames, or no other return."""
    return "eval" if spec.offline or (spec.meta.eval.episodes and spec.meta.eval.frequency <= period) else "train"


def standing(trial: TrialResult, kind: str, start: float, stop: float) -> float | None:
    """The mean of its sessions' merits between these frames, or their latest. None if one has none, or failed."""
    means = []
    for session in trial.sessions:
        frames, returns = (getattr(session, kind)[name] for name in ("frame", "return"))
        known = ~np.isnan(returns) & (frames < stop)
        if session.status == "failed" or not known.any():
            return None
        recent = returns[known & (frames > start)]
        means.append(recent.mean() if len(recent) else returns[known][-1])
    return trial.sign * fmean(means) if means else None


class Pruner:
    def __init__(self, spec: Spec, options: ASHA, most_frames: int) -> None:
        grace, factor = options.grace_period or max(1, spec.session_frames // 10), options.reduction_factor
        self.kind = judged_log(spec, grace)
        self.rungs: list[int] = []
        while (rung := math.ceil(grace * factor ** len(self.rungs))) < most_frames:
            self.rungs.append(rung)
        # Optuna's halving pruner takes trials one by one. A study for each rung lets a pack be judged as a whole.
        self.rule = optuna.pruners.PercentilePruner(100 / factor, n_startup_trials=0)
        self.studies: dict[Hashable, optuna.Study] = defaultdict(lambda: optuna.create_study(direction="maximize"))

    def judge(self, rung: int, task: Hashable, standings: Mapping[int, float]) -> list[int]:
        """Those that are not in the top share of all that have come to this rung, these included."""
        study = self.studies[rung, task]
        arrivals = {k: optuna.trial.create_trial(value=x, intermediate_values={0: x}) for k, x in standings.items()}
        study.add_trials(arrivals.values())
        return [number for number, trial in arrivals.items() if self.rule.prune(study, trial)]
