"""ASHA's rungs, and its verdict at each among the trials of one task."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping

import optuna

from lab.spec.meta_options import ASHA
from lab.spec.spec import Spec


class Pruner:
    def __init__(self, spec: Spec, options: ASHA, most_frames: int) -> None:
        grace, factor = options.grace_period or max(1, spec.session_frames // 10), options.reduction_factor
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
