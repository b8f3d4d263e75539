"""Runs pooled into methods: the variants of a comparison, each with one label and one colour."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pydash import get, group_by

from lab.report.chart import colour
from lab.results.code import changed_files
from lab.results.entrants import Entrant, described, rivals_by_task
from lab.results.settings import differing, frozen
from lab.results.trial import TrialResult
from lab.results.wording import brief, distinct

# The keys of `meta` that leave what a seed learns as it is. Any other is a setting of the method.
BOOKKEEPING = (
    *("seed", "max_session", "log_frequency", "eval.", "checkpoint_frequency", "imports", "trackers", "compile"),
    *("cores", "random_baseline", "max_trial", "search_", "tags", "notes", "reference_scores", "defaults"),
)


@dataclass(eq=False)
class Method:
    label: str = ""
    colour: str = ""
    runs: list[Entrant] = field(default_factory=list)
    repeated: dict[str, int] = field(default_factory=dict)  # how many sessions of a run it already had, by label
    disputes: bool = False  # whether it is apart only because its seeds gave other scores than in an earlier run
    outlines: dict[str, object] = field(default_factory=dict)  # by task, what its runs there have in common
    scores: dict[tuple[str, Hashable], float] = field(default_factory=dict)  # by task and seed

    @cached_property
    def trials(self) -> dict[str, TrialResult]:
        """By task, with the sessions of all its runs there. Read it once they have all been added."""
        tasks = rivals_by_task(self.runs).items()
        return {task: first.trial.pooled([run.trial for run in others]) for task, (first, *others) in tasks}

    def is_like(self, entrant: Entrant) -> bool:
        """Whether it differs from the runs on its task in its seeds alone."""
        return entrant.task not in self.outlines or self.outlines[entrant.task] == _outline(entrant)

    def agrees_with(self, entrant: Entrant) -> bool:
        return all(self.scores.get(seed, score) == score for seed, score in _by_seed(entrant).items())

    def add(self, entrant: Entrant) -> None:
        if shared := sum(seed in self.scores for seed in _by_seed(entrant)):
            self.repeated[entrant.label] = shared
        self.scores |= _by_seed(entrant)
        self.outlines[entrant.task] = _outline(entrant)
        self.runs.append(entrant)


def methods(entrants: Sequence[Entrant]) -> list[Method]:
    """A study's variants. Other runs by algorithm, by the agent's code, and by any setting that varies within a task.

    So settings tuned for each task make one method, and two learning rates tried on each make two.
    """
    found: list[Method] = []
    for (variant, _), runs in group_by(entrants, lambda e: (e.variant, "" if e.variant else e.algorithm)).items():
        paths, files = [] if variant else _varied_paths(runs), _varied_files(runs)
        keys = {
            run: (frozen([_learning_settings(run).get(path) for path in paths]), _digests(run, files)) for run in runs
        }
        for alike in group_by(runs, keys.__getitem__).values():
            found += _pooled(alike)
    places = {entrant: place for place, entrant in enumerate(entrants)}
    found.sort(key=lambda method: places[method.runs[0]])
    for method in found:
        method.label = (
            method.runs[0].name if len({run.name for run in method.runs}) == 1 else brief(method.runs[0].algorithm)
        )
    for namesakes in group_by(found, lambda method: method.label).values():
        _tell_apart(namesakes)
    for index, (method, label) in enumerate(zip(found, distinct([method.label for method in found]), strict=True)):
        method.label, method.colour = label, colour(index)
    return found


def _pooled(runs: Sequence[Entrant]) -> list[Method]:
    """One seed with two scores shows a difference that nothing recorded, so such runs stay apart."""
    pools: list[Method] = []
    for run in runs:
        alike = sorted((pool for pool in pools if pool.is_like(run)), key=lambda pool: pool.runs[0].name != run.name)
        if not (pool := next((pool for pool in alike if pool.agrees_with(run)), None)):
            pools.append(pool := Method(disputes=bool(alike)))
        pool.add(run)
    return pools


def _tell_apart(namesakes: Sequence[Method]) -> None:
    if len(namesakes) < 2:
        return
    runs = [run for method in namesakes for run in method.runs]
    common = set.intersection(*(set(method.trials) for method in namesakes))
    samples = [
        next((run for run in method.runs if run.task == min(common, default="")), method.runs[0])
        for method in namesakes
    ]
    own = described(samples, ["agent.algorithm.name", *_varied_paths(runs)], _varied_files(runs))
    for index, (method, traits) in enumerate(zip(namesakes, own, strict=True)):
        if own.count(traits) > 1 and len({run.name for run in runs}) > 1:
            traits = ", ".join(filter(None, [traits, method.runs[0].name]))
        repeat = (
            f", repeat {own[: index + 1].count(own[index])}"
            if own[index] in own[:index] and traits == own[index]
            else ""
        )
        method.label += f" ({traits})" * bool(traits) + repeat


def _outline(entrant: Entrant) -> object:
    trial = entrant.trial  # one that failed before its first evaluation still belongs with its other seeds
    evaluates = get(trial.spec, "meta.eval.episodes") != 0 and (trial.evaluated or trial.status == "failed")
    return entrant.name, _learning_settings(entrant), evaluates


def _by_seed(entrant: Entrant) -> dict[tuple[str, Hashable], float]:
    trial = entrant.trial
    seeds = {s.number: (trial.path, s.number) if s.seed is None else s.seed for s in trial.sessions}
    return {(entrant.task, seeds[session]): score for session, score in trial.seed_scores.items()}


def _learning_settings(run: Entrant) -> dict[str, object]:
    idle = ("env.log_info", *(f"meta.{key}" for key in BOOKKEEPING))
    settings = {path: value for path, value in run.settings.items() if not path.startswith(idle)}
    return settings | {"meta.max_session": len(run.trial.sessions) if run.trial.shared_model else None}


def _varied_paths(runs: Sequence[Entrant]) -> list[str]:
    tasks = rivals_by_task(runs).values()
    return list(dict.fromkeys(path for rivals in tasks for path in differing(list(map(_learning_settings, rivals)))))


def _varied_files(runs: Sequence[Entrant]) -> list[str]:
    """The agent's files that differ. One of unknown role that only some tasks have is taken for their env."""
    codes = [run.code for run in runs]
    agent, env = (set().union(*(getattr(code, role) for code in codes)) for role in ("agent", "env"))
    within = {name for rivals in rivals_by_task(runs).values() for name in changed_files([e.code for e in rivals])}

    def counts(name: str) -> bool:
        edited = len({code.files[name] for code in codes if name in code.files}) > 1
        return name in agent or (name not in env and (edited or name in within))

    return list(filter(counts, changed_files(codes)))


def _digests(run: Entrant, files: Sequence[str]) -> frozenset[str]:
    return frozenset(digest for name, digest in run.code.files.items() if name in files)
