"""The one definition of a task. Only trials that played the same one have scores that can be set against each other.

A task is the settings that decide what return a behaviour earns, together with the code of the env.
"""

import re
from collections.abc import Hashable, Sequence
from typing import Any

from pydash import get, group_by

from lab.results.settings import ENDLESS, Settings, differing_files, flatten, hashable, traits
from lab.results.trial import TrialResult
from lab.results.wording import brief, distinct

# With their defaults. The other keys of `env` are the learner's.
TASK_KEYS: dict[str, Any] = {
    "env.name": None,
    "env.kwargs": {},
    "env.max_t": None,
    "env.frame_skip": 1,
    "env.from_pixels": False,
    "env.curriculum": {},
    "env.constraints": {},
    "meta.eval.max_t": None,
    "meta.eval.env": {},
    "meta.score": {"name": "return", "mode": "max"},
}
ENV_RETURN_NOTE = (
    "The wrappers differ, so scores and curves are of env_return, the return of the env beneath the wrappers. "
    "A wrapper that ends episodes early or changes the dynamics still affects it."
)


def task_settings(spec: Settings) -> dict[str, Any]:
    """Of the env that a spec is scored on. Of its wrappers only a time limit counts: scores are taken beneath them."""
    settings = {path: get(spec, path, default) for path, default in TASK_KEYS.items()}
    settings["env.curriculum"] = _final_values(spec)
    changes = dict(settings.pop("meta.eval.env") if get(spec, "meta.eval.episodes") else {})
    if changes.get("name", settings["env.name"]) == settings["env.name"]:
        changes["kwargs"] = {**settings["env.kwargs"], **changes.get("kwargs", {})}
    settings |= {f"env.{key}" if key != "wrappers" else "meta.eval.env.wrappers": x for key, x in changes.items()}
    for wrapper in changes.get("wrappers", get(spec, "env.wrappers")) or ():
        if re.search(r"\bTimeLimit$", str(get(wrapper, "name"))):
            settings["env.wrappers.TimeLimit"] = get(wrapper, "kwargs.max_episode_steps")
    limit, cut = settings["env.max_t"], settings["meta.eval.max_t"]
    if cut and (limit <= cut if limit else cut == ENDLESS):
        settings["meta.eval.max_t"] = None  # it cuts no episode, or only what would be cut anyway
    return flatten(settings)


def task_key(spec: Settings) -> Hashable:
    return hashable(task_settings(spec))


def sets_task(path: str) -> bool:
    """Whether searching this dotted path can change the task."""
    if path.startswith("env.curriculum.") and path.endswith(("_step", "start_val")):
        return False  # only the way there
    is_limit = path.startswith("env.wrappers") and path.endswith("max_episode_steps")
    return is_limit or any(f"{path}.".startswith(f"{key}.") or key.startswith(f"{path}.") for key in TASK_KEYS)


def by_task(trials: Sequence[TrialResult]) -> dict[str, list[TrialResult]]:
    """The trials of each task in the order given, under the env's name and what sets the task apart on that env."""
    found: dict[Hashable, tuple[Settings, list[TrialResult]]] = {}
    env_files: dict[str, list[str]] = {}
    for key, alike in group_by(trials, lambda trial: task_key(trial.spec)).items():
        unlogged = [trial.wrappers for trial in alike if not trial.knows_env_return]
        shared, files = task_settings(alike[0].spec), _env_files(alike)
        env_files.setdefault(alike[0].env, []).extend(files)
        for trial in alike:  # with no score from beneath its wrappers, they are part of its task
            apart = trial.wrappers in unlogged and trial.scored_by == "return"
            own = _wrapper_settings(trial.wrappers if apart else [])
            found.setdefault((key, hashable(own), trial.identity.hashes(files)), (shared | own, []))[1].append(trial)
    labels: dict[TrialResult, str] = {}
    for env, namesakes in group_by(list(found.values()), lambda task: str(task[0]["env.name"])).items():
        firsts = [members[0] for _, members in namesakes]
        files = sorted({name for first in firsts for name in env_files[first.env]})
        texts = traits([settings for settings, _ in namesakes], [first.identity for first in firsts], files)
        labels |= dict(zip(firsts, distinct([f"{env} ({text})" if text else env for text in texts]), strict=True))
    return {labels[members[0]]: members for _, members in found.values()}


def unclear_files(trials: Sequence[TrialResult]) -> list[str]:
    """On one task, the files that differ and may define the env, since they define the agent too or have no role."""
    agent = {name for trial in trials for name in trial.identity.agent}
    env = {name for trial in trials for name in trial.identity.env}
    return [name for name in differing_files([trial.identity for trial in trials]) if (name in agent) == (name in env)]


def scoring_notes(trial: TrialResult) -> list[str]:
    """What its scores are, where they are not the return on the env that it trained on."""
    notes, changes = [], flatten(get(trial.spec, "meta.eval.env") or {})
    if get(trial.spec, "meta.score", TASK_KEYS["meta.score"]) != TASK_KEYS["meta.score"]:
        notes.append(f"The score is {trial.scored_by}, and the {'highest' if trial.sign > 0 else 'lowest'} is best.")
    if not any(key.startswith("curriculum") for key in changes):
        changes |= _final_values(trial.spec)
    if changes and trial.evaluated:
        own = ", ".join(f"{key}={brief(value)}" for key, value in changes.items())
        notes.append(f"Scores and evaluation curves are from the evaluation env ({own}). Training curves are not.")
    return notes


def _final_values(spec: Settings) -> dict[str, Any]:
    """Where each value of the curriculum ends."""

    def final(course: Any) -> Any:
        moves = isinstance(course, dict) and course.get("name") != "no_decay" and course.get("end_val") is not None
        return course["end_val"] if moves else get(course, "start_val", course)

    return {name: final(course) for name, course in (get(spec, "env.curriculum") or {}).items()}


def _wrapper_settings(wrappers: Sequence[Any]) -> dict[str, Any]:
    arguments = {str(index): get(wrapper, "kwargs", {}) for index, wrapper in enumerate(wrappers)}
    return {"env.wrappers": [get(one, "name", one) for one in wrappers]} | flatten(arguments, "env.wrappers.")


def _env_files(trials: Sequence[TrialResult]) -> list[str]:
    """The differing files that define only the env. One that comes and goes with a wrapper is the wrapper's."""

    def is_a_wrappers(name: str) -> bool:
        having = {trial.wrapper_names for trial in trials if name in trial.identity.files}
        lacking = {trial.wrapper_names for trial in trials if name not in trial.identity.files}
        return bool(lacking) and all(having) and not having & lacking

    only_env = {name for trial in trials for name in trial.identity.env - trial.identity.agent}
    files = differing_files([trial.identity for trial in trials])
    return [name for name in files if name in only_env and not is_a_wrappers(name)]
