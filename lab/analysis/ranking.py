"""Which trials of a run did best."""

import math

from lab.analysis.run import Run
from lab.analysis.trial import Trial, read_trials


def ranked_trials(run: Run) -> list[int]:
    """The trials that may win, best first, from the folder as it is now. Failed and NaN trials never may."""
    return [trial.number for trial in standings(read_trials(run.path)) if trial.scored]


def best_trial(run: Run) -> int | None:
    return next(iter(ranked_trials(run)), None)


def standings(trials: list[Trial]) -> list[Trial]:
    """Every trial but the re-trainings: those that may win, best first, then the others in trial order."""
    originals = [trial for trial in trials if trial.retrain_of is None]
    contenders = sorted((trial for trial in originals if trial.scored), key=_merit, reverse=True)
    return contenders + [trial for trial in originals if not trial.scored]


def _merit(trial: Trial) -> tuple[float, ...]:
    fresh_score = trial.retraining.score.value if trial.retraining else -math.inf
    # Ties are common where the return has a ceiling, and go to the trial that got there sooner.
    strength = trial.metrics["strength"]
    return trial.finished, fresh_score, trial.score.value, -math.inf if math.isnan(strength) else strength
