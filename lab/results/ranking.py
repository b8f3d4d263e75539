"""Which trials of a run did best."""

import math
from collections.abc import Sequence

from lab.results.tasks import by_task
from lab.results.trial import TrialResult
from lab.results.wording import brief, listed

FLATTERED = "The best trial's score comes from seeds that helped to choose it, so it is likely too high."


def standings(trials: list[TrialResult]) -> list[TrialResult]:
    """Every trial but the re-trainings: those that may win, best first, then the others in trial order.

    The order means something only within a task. Across tasks it serves to pick a trial where one must be picked.
    """
    originals = [trial for trial in trials if trial.retrain_of is None]
    contenders = sorted((trial for trial in originals if trial.scored), key=_merit, reverse=True)
    return contenders + [trial for trial in originals if not trial.scored]


def standings_by_task(trials: list[TrialResult]) -> dict[str, list[TrialResult]]:
    tasks = by_task([trial for trial in trials if trial.retrain_of is None])
    return {task: standings(rivals) for task, rivals in tasks.items()}


def is_flattered(ordered: Sequence[TrialResult]) -> bool:
    """Whether the score of a task's best trial comes from seeds that helped to make it the best."""
    if not (reported := ordered[0].retraining):
        return len(ordered) > 1
    return not reported.is_final and sum(trial.retrained for trial in ordered) > 1


def lacking_scores(trials: list[TrialResult]) -> str | None:
    """What to say where the last evaluation of some sessions does not have the column that is the score."""
    lacking = [(trial, count) for trial in trials if (count := sum(map(math.isnan, trial.scores)))]
    names = [f"trial {trial.number} ({count} of {len(trial.scores)} sessions)" for trial, count in lacking]
    if not lacking:
        return None
    return (
        f"There is no score where no episode of the last evaluation had {lacking[0][0].scored_by}: "
        f"{listed(names, 5)}. Let the env give it in every episode."
    )


def no_single_winner(trials: list[TrialResult]) -> str | None:
    """What to say where one trial is taken as the best although the trials played several tasks."""
    tasks = standings_by_task(trials)
    best = {task: ordered[0] for task, ordered in tasks.items() if ordered[0].scored}
    if len(tasks) < 2 or not best:
        return None
    winners = listed([f"trial {trial.number} on {brief(task, 80)}" for task, trial in best.items()], 5)
    return (
        f"The trials played {len(tasks)} different tasks, whose returns cannot be compared, so there is no single "
        f"winner. The best of each: {winners}. best_spec.json and the default policy are those of trial "
        f"{standings(trials)[0].number}, only because its raw score leads."
    )


def _merit(trial: TrialResult) -> tuple[float, ...]:
    fresh_score = trial.runoff.merit if trial.runoff else -math.inf
    return trial.finished, fresh_score, trial.merit, trial.mean_return
