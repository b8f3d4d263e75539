"""The runs of a comparison: the trial that stands for each, what tells them apart, and their normalised scores."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydash import get

from lab.analysis.chart import colour
from lab.analysis.files import read_record
from lab.analysis.ranking import standings
from lab.analysis.run import Run
from lab.analysis.trial import Trial, read_trials
from lab.analysis.wording import brief, short_paths


@dataclass(frozen=True)
class Entrant:
    run: Run
    trial: Trial
    picked_from: int  # how many trials it is the best of
    colour: str
    label: str

    @property
    def env(self) -> str:
        return str(get(self.trial.spec, "env.name"))

    @property
    def algorithm(self) -> str:
        return str(get(self.trial.spec, "agent.algorithm.name"))

    @property
    def settings(self) -> dict[str, Any]:
        """The trial's spec by dotted path, without its name and search space."""
        return dict(_flatten({key: value for key, value in self.trial.spec.items() if key not in ("name", "search")}))

    @property
    def has_score(self) -> bool:
        return not math.isnan(self.trial.score.value)


def enter(runs: Sequence[Run]) -> list[Entrant]:
    """Label runs by name and mode. Namesakes add the settings they differ in, if few, or use their folders' names."""
    entrants = []
    for index, run in enumerate(runs):
        ordered = standings(read_trials(run.path)) or [Trial(run.path, 0)]
        name = brief(run.spec.get("name", run.path.name))
        if (mode := read_record(run.path / "run.json").get("mode")) in ("dev", "search"):
            name += f" ({mode})"
        entrants.append(Entrant(run, ordered[0].retraining or ordered[0], len(ordered), colour(index), name))
    labels = []
    for entrant in entrants:
        namesakes = [other for other in entrants if other.label == entrant.label]
        paths = differing_paths(namesakes)
        if len(namesakes) == 1:
            labels.append(entrant.label)
        elif 1 <= len(paths) <= 2:
            labels.append(f"{entrant.label} ({_describe(entrant, paths)})")
        else:
            labels.append(brief(entrant.run.path.resolve().name, 48))
    return [replace(entrant, label=label) for entrant, label in zip(entrants, _distinct(labels), strict=True)]


def by_env(entrants: Sequence[Entrant]) -> dict[str, list[Entrant]]:
    return {env: [e for e in entrants if e.env == env] for env in dict.fromkeys(e.env for e in entrants)}


def differing_paths(entrants: Sequence[Entrant]) -> list[str]:
    settings = [entrant.settings for entrant in entrants]
    paths = dict.fromkeys(path for setting in settings for path in setting)
    return [path for path in paths if any(s.get(path, ...) != settings[0].get(path, ...) for s in settings)]


def methods(entrants: Sequence[Entrant]) -> dict[str, list[Entrant]]:
    """Runs grouped to be aggregated over envs: by algorithm, and by any setting that varies within one env.

    So settings tuned for each env make one method, two learning rates tried on each make two, and runs that differ
    only under `meta`, as in their seed, are pooled.
    """
    varied: dict[str, dict[str, None]] = defaultdict(dict)
    for rivals in by_env(entrants).values():
        for algorithm in dict.fromkeys(entrant.algorithm for entrant in rivals):
            paths = differing_paths([entrant for entrant in rivals if entrant.algorithm == algorithm])
            varied[algorithm] |= dict.fromkeys(path for path in paths if not path.startswith("meta."))
    groups, labels = defaultdict(list), {}
    for entrant in entrants:
        paths, settings = list(varied[entrant.algorithm]), entrant.settings
        key = entrant.algorithm, repr([settings.get(path) for path in paths])
        groups[key].append(entrant)
        labels[key] = brief(entrant.algorithm) + (f" ({_describe(entrant, paths[:2])})" if paths else "")
    return dict(zip(_distinct(list(labels.values())), groups.values(), strict=True))


def normalised_scores(entrants: Sequence[Entrant]) -> dict[str, dict[str, list[float]]]:
    """Each method's session scores by env, where 0 is a random policy and 1 the best session on that env."""
    scored = [entrant for entrant in entrants if entrant.has_score]
    spans = {env: _span(rivals) for env, rivals in by_env(scored).items()}
    return {
        method: {
            env: [(score - spans[env][0]) / spans[env][1] for score in _pooled_scores(runs)]
            for env, runs in by_env(members).items()
        }
        for method, members in methods(scored).items()
    }


def _span(rivals: Sequence[Entrant]) -> tuple[float, float]:
    """The zero and the unit of an env's scale. If no session beat the random policy, the worst one is the zero."""
    scores = [score for entrant in rivals for score in entrant.trial.scores]
    known = [entrant.trial.random_return for entrant in rivals if entrant.trial.random_return is not None]
    random_return = float(np.mean(known)) if known else 0.0
    zero = random_return if random_return < max(scores) else min(scores)
    return zero, max(scores) - zero or 1.0


def _pooled_scores(runs: Sequence[Entrant]) -> list[float]:
    """A seed that several runs share counts once, as it is no new evidence."""
    scores: dict[object, float] = {}
    for trial in (entrant.trial for entrant in runs):
        for session in trial.sessions:
            if session.number in trial.seed_scores:
                seed = (trial.path, session.number) if session.seed is None else session.seed
                scores.setdefault(seed, trial.seed_scores[session.number])
    return list(scores.values())


def _describe(entrant: Entrant, paths: Sequence[str]) -> str:
    settings = entrant.settings
    return ", ".join(f"{brief(name, 24)}={brief(settings.get(path), 18)}" for path, name in short_paths(paths).items())


def _distinct(labels: Sequence[str]) -> list[str]:
    """Number every label if any two are the same."""
    if max(Counter(labels).values(), default=1) == 1:
        return list(labels)
    return [f"{index}: {label}" for index, label in enumerate(labels, start=1)]


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
