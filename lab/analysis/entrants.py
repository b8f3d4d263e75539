"""The runs of a comparison: the trial that stands for each, its task, and a label that tells it from the others."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from pydash import get

from lab.analysis.chart import colour
from lab.analysis.code import Code, changed_files, env_changes, read_code
from lab.analysis.ranking import standings_by_task
from lab.analysis.run import Run
from lab.analysis.settings import describe, differing, flatten
from lab.analysis.tasks import by_task, wrapper_names
from lab.analysis.trial import TrialResult, read_trials
from lab.analysis.wording import brief, distinct
from lab.store.records import read_record

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Entrant:
    run: Run
    record: dict[str, Any]  # run.json
    code: Code
    trial: TrialResult
    picked_from: int  # how many trials it is the best of
    label: str
    task: str = ""
    colour: str = ""

    @property
    def env(self) -> str:
        return str(get(self.trial.spec, "env.name"))

    @property
    def algorithm(self) -> str:
        return str(get(self.trial.spec, "agent.algorithm.name"))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The trial's spec by dotted path, without its name and search space."""
        return flatten({key: value for key, value in self.trial.spec.items() if key not in ("name", "search")})

    @property
    def has_score(self) -> bool:
        return not math.isnan(self.trial.score.value)


def enter(runs: Sequence[Run]) -> list[Entrant]:
    """An entrant for each run, or for each task of a search."""
    entrants = [entrant for run in runs for entrant in _representatives(run)]
    labels: dict[Entrant, str] = {}
    for namesakes in grouped(entrants, lambda entrant: entrant.label).values():
        labels |= _labels(namesakes)
    placed: dict[Entrant, Entrant] = {}
    for task, rivals in _tasks(entrants).items():
        unwrap = any(rival.trial.wrappers != rivals[0].trial.wrappers for rival in rivals)
        placed |= {e: replace(e, task=task, trial=e.trial.viewed(unwrapped=unwrap)) for e in rivals}
    return [
        replace(placed[entrant], label=label, colour=colour(index))
        for index, (entrant, label) in enumerate(zip(entrants, distinct([labels[e] for e in entrants]), strict=True))
    ]


def grouped(entrants: Iterable[Entrant], key: Callable[[Entrant], Key]) -> dict[Key, list[Entrant]]:
    groups = defaultdict(list)
    for entrant in entrants:
        groups[key(entrant)].append(entrant)
    return dict(groups)


def rivals_by_task(entrants: Iterable[Entrant]) -> dict[str, list[Entrant]]:
    return grouped(entrants, lambda entrant: entrant.task)


def _representatives(run: Run) -> Iterable[Entrant]:
    record = read_record(run.path / "run.json")
    code = read_code(run.path, record)
    tasks = list(standings_by_task(read_trials(run.path)).values()) or [[TrialResult(run.path, 0)]]
    for best, *others in tasks:
        name = brief(run.spec.get("name", run.path.name))
        if (mode := record.get("mode")) in ("dev", "search"):
            name += f" ({mode}, trial {best.number})" if len(tasks) > 1 else f" ({mode})"
        yield Entrant(run, record, code, (best.retraining or best).viewed(unwrapped=False), 1 + len(others), name)


def _labels(namesakes: Sequence[Entrant]) -> dict[Entrant, str]:
    """Namesakes add the files and settings they differ in, if few, or use their folders' names."""
    if len(namesakes) == 1:
        return {namesakes[0]: namesakes[0].label}
    files = changed_files([entrant.code for entrant in namesakes])
    paths = [path for path in differing([e.settings for e in namesakes]) if path != "meta.imports"]
    labels = {
        e: f"{e.label} ({', '.join(filter(None, [e.code.describe(files), describe(e.settings, paths[:2])]))})"
        for e in namesakes
    }
    if len(files) + len(paths) <= 2 and len(set(labels.values())) == len(namesakes):
        return labels
    return {
        e: brief(e.run.path.resolve().name, 48) + (f" ({e.code.describe(files[:1])})" if files else "")
        for e in namesakes
    }


def _tasks(entrants: Sequence[Entrant]) -> dict[str, list[Entrant]]:
    """The tasks that the specs tell apart, split again where the env's code differs."""
    owners = {entrant.trial: entrant for entrant in entrants}
    tasks: dict[str, list[Entrant]] = {}
    for label, trials in by_task(list(owners)).items():
        versions: list[list[Entrant]] = []
        files: set[str] = set()
        for entrant in map(owners.__getitem__, trials):
            for version in versions:
                changes = {name for other in version for name in _env_changes(entrant, other)}
                if not changes:
                    version.append(entrant)
                    break
                files |= changes
            else:
                versions.append([entrant])
        names = [f"{label} ({v[0].code.describe(sorted(files)[:2])})" if files else label for v in versions]
        tasks |= dict(zip(distinct(names), versions, strict=True))
    return tasks


def _env_changes(first: Entrant, second: Entrant) -> list[str]:
    if not (first.code.env or second.code.env) or first.code == second.code:
        return []
    return env_changes(first.code, second.code, same_wrappers=wrapper_names(first.trial) == wrapper_names(second.trial))
