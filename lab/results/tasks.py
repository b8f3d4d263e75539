"""Which trials played the same task, and so have returns that can be set against each other."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from pydash import get

from lab.results.labels import traits
from lab.results.settings import flatten, frozen
from lab.results.trial import TrialResult
from lab.results.wording import brief

# What decides the return that a behaviour earns, with the defaults. The other keys of `env` are the learner's.
TASK_KEYS: dict[str, Any] = {
    "env.name": None,
    "env.kwargs": {},
    "env.max_t": None,
    "env.frame_skip": 1,
    "env.from_pixels": False,
    "env.curriculum": {},
    "meta.eval.max_t": None,
    "meta.eval.env": {},
    "meta.score": {"name": "return", "mode": "max"},
}
ENDLESS_CUT = 30_000
ENV_RETURN_NOTE = (
    "The wrappers differ, so scores and curves are of env_return, the return of the env beneath the wrappers. "
    "A wrapper that ends episodes early or changes the dynamics still affects it."
)


def task_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """What makes the task that a spec is scored on. Wrappers do not, as long as the return beneath them is known."""
    settings = {path: get(spec, path, default) for path, default in TASK_KEYS.items()}
    settings["env.curriculum"] = {name: _final(course) for name, course in settings["env.curriculum"].items()}
    changes = dict(settings.pop("meta.eval.env") if get(spec, "meta.eval.episodes") else {})
    if changes.get("name", settings["env.name"]) == settings["env.name"]:
        changes["kwargs"] = {**settings["env.kwargs"], **changes.get("kwargs", {})}
    settings |= {f"env.{key}" if key != "wrappers" else "meta.eval.env.wrappers": x for key, x in changes.items()}
    limit, cut = settings["env.max_t"], settings["meta.eval.max_t"]
    if cut and (limit <= cut if limit else cut == ENDLESS_CUT):
        settings["meta.eval.max_t"] = None  # it cuts no episode, or only what would be cut anyway
    return flatten(settings)


def _final(course: Any) -> Any:
    moves = isinstance(course, dict) and course.get("name") != "no_decay" and course.get("end_val") is not None
    return course["end_val"] if moves else get(course, "start_val", course)


def scoring_notes(trial: TrialResult) -> list[str]:
    """What its scores are, where they are not the return on the env that it trained on."""
    notes, changes = [], flatten(get(trial.spec, "meta.eval.env") or {})
    if get(trial.spec, "meta.score", TASK_KEYS["meta.score"]) != TASK_KEYS["meta.score"]:
        notes.append(f"The score is {trial.scored_by}, and the {'highest' if trial.sign > 0 else 'lowest'} is best.")
    changes |= (
        {}
        if any(key.startswith("curriculum") for key in changes)
        else {name: _final(course) for name, course in (get(trial.spec, "env.curriculum") or {}).items()}
    )
    if changes and trial.evaluated:
        own = ", ".join(f"{key}={brief(value)}" for key, value in changes.items())
        notes.append(f"Scores and evaluation curves are from the evaluation env ({own}). Training curves are not.")
    return notes


def task_key(spec: Mapping[str, Any]) -> Hashable:
    return frozen(task_settings(spec))


def sets_task(path: str) -> bool:
    """Whether searching this dotted path can change the task."""
    if path.startswith("env.curriculum.") and path.endswith(("_step", "start_val")):
        return False  # only the way there
    return any(f"{path}.".startswith(f"{key}.") or key.startswith(f"{path}.") for key in TASK_KEYS)


def by_task(trials: Sequence[TrialResult]) -> dict[str, list[TrialResult]]:
    """The trials of each task in the order given, under the env's name and what sets the task apart on that env."""
    keys = [(task_key(trial.spec), frozen(trial.wrappers)) for trial in trials]
    wrapped = {key for key, trial in zip(keys, trials, strict=True) if not trial.knows_env_return}
    groups: dict[Hashable, tuple[dict[str, Any], list[TrialResult]]] = {}
    for key, trial in zip(keys, trials, strict=True):
        apart = key in wrapped and trial.scored_by == "return"
        settings = task_settings(trial.spec) | (_wrapper_settings(trial) if apart else {"env.wrappers": []})
        groups.setdefault(key if apart else key[:1], (settings, []))[1].append(trial)

    namesakes: dict[str, list[dict[str, Any]]] = {}
    for settings, _ in groups.values():
        namesakes.setdefault(str(settings["env.name"]), []).append(settings)
    described = {env: iter(traits(group)) for env, group in namesakes.items()}
    tasks: dict[str, list[TrialResult]] = {}
    for settings, members in groups.values():
        env = str(settings["env.name"])
        label = f"{env} ({own})" if (own := next(described[env])) else env
        tasks[f"{label} #{len(tasks) + 1}" if label in tasks else label] = members
    return tasks


def wrapper_names(trial: TrialResult) -> list[str]:
    return [str(get(wrapper, "name", wrapper)) for wrapper in trial.wrappers]


def _wrapper_settings(trial: TrialResult) -> dict[str, Any]:
    arguments = {str(index): get(wrapper, "kwargs", {}) for index, wrapper in enumerate(trial.wrappers)}
    return {"env.wrappers": wrapper_names(trial)} | flatten(arguments, "env.wrappers.")
