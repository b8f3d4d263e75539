"""Runs pooled into methods, whose scores are normalised so that they can be aggregated over tasks."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from lab.analysis.code import changed_files
from lab.analysis.entrants import Entrant, grouped, rivals_by_task
from lab.analysis.settings import describe, differing, frozen
from lab.analysis.wording import brief, distinct

# The keys of `meta` that leave what a seed learns as it is. Any other is a setting of the method.
BOOKKEEPING = (
    *("seed", "max_session", "log_frequency", "eval.", "checkpoint_frequency", "imports", "trackers", "compile"),
    *("cores", "random_baseline", "max_trial", "search_"),
)


@dataclass
class Method:
    label: str
    runs: list[Entrant] = field(default_factory=list)
    scores: dict[str, dict[Hashable, float]] = field(default_factory=dict)  # by task and seed
    repeated: dict[str, int] = field(default_factory=dict)  # how many sessions of a run it already had, by label
    disputes: bool = False  # whether it is apart only because its seeds gave other scores than in an earlier run

    def agrees_with(self, entrant: Entrant) -> bool:
        known = self.scores.get(entrant.task, {})
        return all(known.get(seed, score) == score for seed, score in _by_seed(entrant).items())

    def add(self, entrant: Entrant) -> None:
        known, new = self.scores.setdefault(entrant.task, {}), _by_seed(entrant)
        if shared := len(known.keys() & new.keys()):
            self.repeated[entrant.label] = shared
        known |= new
        self.runs.append(entrant)


class Scale(NamedTuple):
    """The scores that are 0 and 1 on a task."""

    zero: float
    one: float
    origin: str  # of the zero

    def normalised(self, score: float) -> float:
        return (score - self.zero) / (self.one - self.zero or 1.0)


def methods(entrants: Sequence[Entrant]) -> list[Method]:
    """The runs with a score, grouped by algorithm, by the agent's code, and by any setting that varies within a task.

    So settings tuned for each task make one method, and two learning rates tried on each make two.
    """
    found: list[Method] = []
    for algorithm, runs in grouped((e for e in entrants if e.has_score), lambda e: e.algorithm).items():
        paths, files = _varied_paths(runs), _varied_files(runs)
        keys = {
            run: (frozen([_learning_settings(run).get(path) for path in paths]), _digests(run, files)) for run in runs
        }
        for alike in grouped(runs, keys.__getitem__).values():
            traits = ", ".join(
                filter(None, [alike[0].code.describe(files[:2]), describe(alike[0].settings, paths[:2])])
            )
            found += _pooled(brief(algorithm) + (f" ({traits})" if traits else ""), alike)
    for method, label in zip(found, distinct([method.label for method in found]), strict=True):
        method.label = label
    return found


def scales(entrants: Sequence[Entrant]) -> dict[str, Scale]:
    return {task: _scale(rivals) for task, rivals in rivals_by_task(e for e in entrants if e.has_score).items()}


def _scale(rivals: Sequence[Entrant]) -> Scale:
    scores = [score for entrant in rivals for score in entrant.trial.scores]
    known = [entrant.trial.random_return for entrant in rivals if entrant.trial.random_return is not None]
    if known and fmean(known) < max(scores):
        return Scale(fmean(known), max(scores), "a random policy")
    reason = "none beat a random policy" if known else "a random policy's return is unknown"
    return Scale(min(scores), max(scores), f"the worst session, as {reason}")


def _pooled(label: str, runs: Sequence[Entrant]) -> list[Method]:
    """One seed with two scores shows a difference that nothing recorded, so such runs stay apart."""
    pools = [Method(label)]
    for run in runs:
        if not any(pool.agrees_with(run) for pool in pools):
            pools.append(Method(f"{label}, repeat {len(pools) + 1}", disputes=True))
        next(pool for pool in pools if pool.agrees_with(run)).add(run)
    return pools


def _by_seed(entrant: Entrant) -> dict[Hashable, float]:
    trial = entrant.trial
    seeds = {s.number: (trial.path, s.number) if s.seed is None else s.seed for s in trial.sessions}
    return {seeds[session]: score for session, score in trial.seed_scores.items()}


def _learning_settings(run: Entrant) -> dict[str, object]:
    idle = tuple(f"meta.{key}" for key in BOOKKEEPING)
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
