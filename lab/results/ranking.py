"""Which trials of a run did best, and how much each searched value mattered."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lab.results.tasks import by_task
from lab.results.trial import TrialResult, searched_paths
from lab.results.wording import brief, exact, listed, rough, short_paths

MAX_CHOICES = 6


def standings(trials: list[TrialResult]) -> list[TrialResult]:
    """Every trial but the re-trainings: those that may win, best first, then the others in trial order.

    The order means something only within a task. Across tasks it serves to pick a trial where one must be picked.
    """
    originals = [trial for trial in trials if trial.retrain_of is None]
    contenders = sorted(
        (trial for trial in originals if trial.scored),
        key=lambda one: (
            one.finished,
            -(one.runoff or one).excess,
            one.runoff.merit if one.runoff else -math.inf,
            one.merit,
            one.mean_return,
        ),
        reverse=True,
    )
    return contenders + [trial for trial in originals if not trial.scored]


def standings_by_task(trials: list[TrialResult]) -> dict[str, list[TrialResult]]:
    tasks = by_task([trial for trial in trials if trial.retrain_of is None])
    return {task: standings(peers) for task, peers in tasks.items()}


def is_flattered(ordered: Sequence[TrialResult]) -> bool:
    """Whether the score of a task's best trial comes from seeds that helped to make it the best."""
    if not (reported := ordered[0].retraining):
        return len(ordered) > 1
    return not reported.is_final and sum(trial.retrained for trial in ordered) > 1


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


def trial_labels(trials: Sequence[TrialResult]) -> dict[TrialResult, str]:
    """Each trial's number, with the searched values in which they differ."""
    names = short_paths(
        [path for path in searched_paths(trials) if len({exact(t.searched.get(path)) for t in trials}) > 1]
    )

    def label(trial: TrialResult) -> str:
        values = ((name, trial.searched.get(path)) for path, name in names.items())
        texts = [f"{brief(name, 24)}={rough(x) if isinstance(x, float) else brief(x, 20)}" for name, x in values]
        return f"{trial.number}: {listed(texts, 4)}" if texts else f"Trial {trial.number}"

    return {trial: label(trial) for trial in trials}


def ended(trials: Sequence[TrialResult]) -> list[TrialResult]:
    return [trial for trial in trials if trial.status not in ("running", "interrupted")]


def importance(trials: Sequence[TrialResult], paths: Sequence[str]) -> dict[str, float]:
    """The share of the variance in the trials' ranks that each value explains alone, highest first.

    This is Kelley's epsilon squared, which discounts what chance would explain. Ranks let pruned and failed trials
    count, and stop one diverged trial from deciding the result. A value with too few trials to judge it is left out.
    """
    trials = ended(trials)
    merits = [(1 + trial.finished, trial.merit) if trial.scored else (0, 0.0) for trial in trials]
    if len(set(merits)) < 2:
        return {}
    ranks, bins, shares = pd.Series(merits).rank(), min(round(math.sqrt(len(trials))), 8), {}
    for path in paths:
        values = [trial.searched.get(path) for trial in trials]
        quantiles = is_continuous(values)
        groups = pd.Series(pd.qcut(values, bins, labels=False, duplicates="drop") if quantiles else map(exact, values))
        if 1 < (count := groups.nunique()) < len(trials) - 1:
            within = ((ranks - ranks.groupby(groups).transform("mean")) ** 2).sum() / (len(trials) - count)
            shares[path] = max(0.0, float(1 - within / ranks.var()))
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_continuous(values: Sequence[Any]) -> bool:
    """Numbers that repeat, and take only a few values, are choices."""
    return all(map(is_number, values)) and (len(set(values)) > MAX_CHOICES or len(set(values)) == len(values) > 2)
