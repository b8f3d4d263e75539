"""The runs of a comparison: the trial that stands for each, its task, and a label that tells it from the others."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from pydash import get, group_by, omit

from lab.report.run import Run
from lab.results.code import Code, changed_files, env_changes, read_code
from lab.results.labels import shortened, traits
from lab.results.ranking import standings_by_task
from lab.results.settings import differing, flatten
from lab.results.tasks import by_task, wrapper_names
from lab.results.trial import TrialResult, read_trials
from lab.results.wording import brief, distinct
from lab.store.records import read_record

Source = Run | tuple[Run, int]
"""A whole run, or one trial of it."""
NAME_LENGTH = 48
ADDED_KEYS: dict[str, Any] = {
    **{"meta.overlap": False, "meta.value_schedule": [], "meta.score.name": "return", "meta.score.mode": "max"},
    **{"env.self_play.copies": 5, "env.self_play.interval": None, "env.self_play.random_share": 0.2},
    **{"agent.memory.burn_in": 8, "agent.memory.bptt_steps": 8, "agent.net.clip_together": False},
    **{f"agent.algorithm.{key}": None for key in ("target_kl", "clip_vloss_eps", "critic_subset", "reset_frequency")},
    **{"agent.algorithm.use_sde": False, "agent.algorithm.sde_sample_freq": 16, "agent.algorithm.demo_share": 0.5},
    **{"agent.algorithm.num_critics": 2, "agent.algorithm.policy_q": "min", "agent.algorithm.critic_dropout": 0.0},
}
"""With the values that mean what a spec of release 1.0 does without them."""


@dataclass(frozen=True, eq=False)
class Entrant:
    run: Run
    record: dict[str, Any]  # run.json
    code: Code
    trial: TrialResult
    name: str
    rivals: Sequence[TrialResult] = ()  # the trials of the search that it was picked from
    variant: str = ""  # in a study
    env_label: str = ""
    label: str = ""
    task: str = ""

    @property
    def env(self) -> str:
        return str(get(self.trial.spec, "env.name"))

    @property
    def algorithm(self) -> str:
        return str(get(self.trial.spec, "agent.algorithm.name"))

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The trial's spec by dotted path, without its name and search space."""
        found = flatten(omit(self.trial.spec, "name", "search", "study"))
        found.pop("meta.defaults", None)  # they have all been filled in
        return {path: value for path, value in found.items() if path not in ADDED_KEYS or value != ADDED_KEYS[path]}

    @property
    def has_score(self) -> bool:
        return not math.isnan(self.trial.score.value)


def enter(sources: Sequence[Source]) -> list[Entrant]:
    """An entrant for each run or trial, for each task of a search, and for each cell of a study."""
    entrants = [entrant for source in sources for entrant in _representatives(source)]
    names = shortened([entrant.name for entrant in entrants], NAME_LENGTH)
    entrants = [replace(entrant, name=name) for entrant, name in zip(entrants, names, strict=True)]
    labels: dict[Entrant, str] = {}
    for namesakes in group_by(entrants, lambda entrant: (entrant.name, entrant.env_label)).values():
        labels |= _labels(namesakes)
    placed: dict[Entrant, Entrant] = {}
    one_study = len(sources) == 1 and all(entrant.variant for entrant in entrants)
    for task, rivals in (group_by(entrants, lambda e: e.env_label) if one_study else _tasks(entrants)).items():
        unwrap = any(rival.trial.wrappers != rivals[0].trial.wrappers for rival in rivals)
        for e in rivals:
            trial, *tuning = (one.viewed(unwrapped=unwrap) for one in (e.trial, *e.rivals))
            placed[e] = replace(e, task=brief(task, len(task)), trial=trial, rivals=tuning)
    return [
        replace(placed[e], label=label)
        for e, label in zip(entrants, distinct([labels[e] for e in entrants]), strict=True)
    ]


def rivals_by_task(entrants: Iterable[Entrant]) -> dict[str, list[Entrant]]:
    return group_by(entrants, lambda entrant: entrant.task)


def _representatives(source: Source) -> Iterable[Entrant]:
    run, number = source if isinstance(source, tuple) else (source, None)
    record = read_record(run.path / "run.json")
    entrant, name = partial(Entrant, run, record, read_code(run.path, record)), str(run.spec.get("name", run.path.name))
    if number is not None:
        yield entrant(TrialResult(run.path, number).viewed(unwrapped=False), f"{name} t{number}")
    elif "cells" in record:
        for cell in record["cells"]:
            trial, *tuning = (TrialResult(run.path, number) for number in (cell["trial"], *cell["tuning"]))
            yield entrant(trial.viewed(unwrapped=False), cell["variant"], tuning, cell["variant"], cell["env"])
    else:
        tasks = list(standings_by_task(read_trials(run.path)).values()) or [[TrialResult(run.path, 0)]]
        for rivals in tasks:
            best, mode = rivals[0], record.get("mode")
            kind = f" ({mode}, trial {best.number})" if len(tasks) > 1 else f" ({mode})"
            yield entrant(
                (best.retraining or best).viewed(unwrapped=False), name + kind * (mode in ("dev", "search")), rivals
            )


def _labels(namesakes: Sequence[Entrant]) -> dict[Entrant, str]:
    """Namesakes add the files and settings that tell them apart, or else use their folders' names."""
    name = namesakes[0].name + f" on {namesakes[0].env_label}" * bool(namesakes[0].env_label)
    if len(namesakes) == 1:
        return {namesakes[0]: name}
    paths = [path for path in differing([e.settings for e in namesakes]) if path != "meta.imports"]
    labels = [f"{name} ({own})" for own in described(namesakes, paths, changed_files([e.code for e in namesakes]))]
    if len(set(labels)) < len(labels):
        folders = shortened([e.run.path.resolve().name for e in namesakes], NAME_LENGTH)
        labels = [f"{name} in {folder}" if namesakes[0].variant else folder for folder in folders]
    return dict(zip(namesakes, labels, strict=True))


def described(entrants: Sequence[Entrant], paths: Sequence[str], files: Sequence[str]) -> list[str]:
    """Each by those of these files and settings that tell it from the others."""
    code = traits([{file.replace(".", "\0"): e.code.files.get(file, "absent")[:6] for file in files} for e in entrants])
    settings = traits([entrant.settings for entrant in entrants], paths)
    return [
        ", ".join(filter(None, [own.replace("\0", ".").replace("=", " "), rest]))
        for own, rest in zip(code, settings, strict=True)
    ]


def _tasks(entrants: Sequence[Entrant]) -> dict[str, list[Entrant]]:
    """The tasks that the specs tell apart, split again where the env's code differs."""
    owners = {entrant.trial: entrant for entrant in entrants}
    tasks: dict[str, list[Entrant]] = {}
    for label, trials in by_task(list(owners)).items():
        versions: list[list[Entrant]] = []
        kinds: dict[Entrant, dict[Hashable, Entrant]] = {}  # in each version, one run with each code
        files: set[str] = set()
        for entrant in map(owners.__getitem__, trials):
            kind = (*entrant.code.files.items(), *entrant.code.env, *wrapper_names(entrant.trial))
            for version in versions:
                changes = {name for other in kinds[version[0]].values() for name in _env_changes(entrant, other)}
                if not changes:
                    version.append(entrant)
                    kinds[version[0]][kind] = entrant
                    break
                files |= changes
            else:
                versions.append([entrant])
                kinds[entrant] = {kind: entrant}
        names = [f"{label} ({v[0].code.describe(sorted(files)[:2])})" if files else label for v in versions]
        tasks |= dict(zip(distinct(names), versions, strict=True))
    return tasks


def _env_changes(first: Entrant, second: Entrant) -> list[str]:
    if not (first.code.env or second.code.env) or first.code == second.code:
        return []
    return env_changes(first.code, second.code, same_wrappers=wrapper_names(first.trial) == wrapper_names(second.trial))
