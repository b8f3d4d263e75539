"""The one definition of a variant, and the entries of a comparison that are pooled into one.

A variant is a study's label or else an algorithm, with its code, and with its values of whatever setting differs
between that algorithm's runs on one task. So settings tuned for each task make one variant, and two learning rates
tried on each make two. On one task, a variant's entries differ in their seeds alone.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydash import get, group_by, omit

from lab.core.errors import SpecError, suggest
from lab.results.ranking import is_flattered
from lab.results.run import RunResult
from lab.results.settings import differing, differing_files, flatten, hashable, traits
from lab.results.trial import TrialResult
from lab.results.wording import brief, distinct

# These leave what a seed learns as it is. Any other key is a setting of the variant.
BOOKKEEPING = (
    *("meta.seed", "meta.max_session", "meta.log_frequency", "meta.eval.", "meta.checkpoint_frequency", "meta.imports"),
    *("meta.trackers", "meta.compile", "meta.cores", "meta.random_baseline", "meta.max_trial", "meta.search_"),
    *("meta.tags", "meta.notes", "meta.reference_scores", "env.log_info"),
    *("meta.test", "meta.baselines", "meta.traces"),
)
UNNAMED = "run"
"""The name of a spec that was given none."""
HEAD_STARTS = {"agent.demos": "demonstrations", "meta.init_from": "pre-trained start"}
# With the values that mean what a spec of release 1.0 does without them.
ADDED_KEYS: dict[str, Any] = {
    **{"meta.overlap": False, "meta.value_schedule": [], "meta.score.name": "return", "meta.score.mode": "max"},
    **{"env.self_play.copies": 5, "env.self_play.interval": None, "env.self_play.random_share": 0.2},
    **{"agent.memory.burn_in": 8, "agent.memory.bptt_steps": 8, "agent.net.clip_together": False},
    **{f"agent.algorithm.{key}": None for key in ("target_kl", "clip_vloss_eps", "critic_subset", "reset_frequency")},
    **{"agent.algorithm.use_sde": False, "agent.algorithm.sde_sample_freq": 16, "agent.algorithm.demo_share": 0.5},
    **{"agent.algorithm.num_critics": 2, "agent.algorithm.policy_q": "min", "agent.algorithm.critic_dropout": 0.0},
}


@dataclass(eq=False)
class RunEntry:
    """The trial that stands for a run on one task. The comparison fills in its task, its label and its remarks."""

    run: RunResult
    trial: TrialResult
    name: str
    candidates: Sequence[TrialResult] = ()
    """The trials of the search that it was picked from."""
    study_env: str = ""
    """In a study, the label of its env. Its name is then the label of its variant."""
    task: str = ""
    label: str = ""
    remarks: list[str] = field(default_factory=list)
    """Why its score is not on an equal footing with the others on its task."""

    def __post_init__(self) -> None:
        trial = self.trial = self.trial.viewed(unwrapped=False)
        trial.identity = self.run.identity
        self.has_score = not math.isnan(trial.score.value)
        self.failures = f"{trial.failed_sessions} of {len(trial.sessions)}" if trial.failed_sessions else ""
        self.flattered = self.has_score and self.candidates and not self.study_env and is_flattered(self.candidates)
        going_on = self.run.status in ("running", "interrupted") and not self.study_env
        self.unfinished = going_on or not (trial.finished or self.failures)
        self.workers = len(trial.sessions) if trial.shared_model else 0
        spent = trial.frames * (self.workers or 1)
        self.budget = spent if trial.status == "done" else int(get(trial.spec, "env.max_frame", 0))
        ends = [end for end in trial.record.get("ends", ()) if end < trial.frames]
        self.earlier_budgets: list[int] = trial.record.get("earlier_budgets") or ends

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its spec by dotted path, and what shaped its learning that the spec does not show."""
        found = flatten(omit(self.trial.spec, "name", "search", "study"))
        found.pop("meta.defaults", None)  # they have all been filled in
        unseen: dict[str, Any] = {"earlier_budgets": self.earlier_budgets, "workers": self.workers}
        unseen |= {f"{path}_hash": self.run.identity.data.get(found.get(path, ""), "")[:8] for path in HEAD_STARTS}
        settings = {path: value for path, value in found.items() if value != ADDED_KEYS.get(path, ...)}
        return settings | {key: value for key, value in unseen.items() if value}

    @cached_property
    def conditions(self) -> list[str]:
        """What it had besides its learner and its frames. Scores are on one footing only where these are the same."""
        found = [f"budget changed from {frames:,} frames" for frames in self.earlier_budgets]
        for path in filter(self.settings.get, HEAD_STARTS):
            source = f"{brief(self.settings[path], 32)} {self.settings.get(f'{path}_hash', '')}"
            found.append(f"{HEAD_STARTS[path]} {source.strip()}")
        if self.trial.unwrapped and self.trial.wrappers:
            found.append(f"wrapped in {brief(', '.join(self.trial.wrapper_names))}")
        if len(self.candidates) > 1:
            found.append(f"best of {len(self.candidates)} trials")
        return found + ["scored by training return"] * (self.has_score and not self.trial.evaluated)

    @cached_property
    def learning(self) -> dict[str, Any]:
        return {path: value for path, value in self.settings.items() if not path.startswith(BOOKKEEPING)}

    @cached_property
    def recipe(self) -> object:
        """What the entries that are pooled on one task have in common."""
        trial = self.trial  # one that failed before its first evaluation still belongs with its other seeds
        evaluates = get(trial.spec, "meta.eval.episodes") != 0 and (trial.evaluated or trial.status == "failed")
        return self.name, self.learning, evaluates

    @cached_property
    def scores(self) -> dict[Hashable, float]:
        """By task and seed."""
        seeds = {s.number: (self.trial.path, s.number) if s.seed is None else s.seed for s in self.trial.sessions}
        return {(self.task, seeds[session]): score for session, score in self.trial.seed_scores.items()}


def entries_of(run: RunResult, number: int | None = None) -> Iterator[RunEntry]:
    """One for trial `number`, or else for each cell of a study, or for the best trial on each of the run's tasks."""
    if number is not None:
        yield RunEntry(run, TrialResult(run.path, number), f"{run.name} t{number}")
    elif "cells" in run.record:
        begun = {trial.number: trial for trial in run.trials}
        for cell in run.record["cells"]:
            trial, *tuning = (begun.get(k) or TrialResult(run.path, k) for k in (cell["trial"], *cell["tuning"]))
            yield RunEntry(run, trial, cell["variant"], tuning, cell["env"])
    else:
        for ordered in run.tasks.values() or [[TrialResult(run.path, 0)]]:
            best, mode = ordered[0], run.record["mode"]
            kind = f" ({mode}, trial {best.number})" if len(run.tasks) > 1 else f" ({mode})"
            yield RunEntry(run, best.retraining or best, run.name + kind * (mode in ("dev", "search")), ordered)


@dataclass(eq=False)
class Variant:
    disputed: bool = False
    """Whether it is apart only because its seeds gave other scores than in an earlier run."""
    label: str = ""
    number: int = 0
    entries: list[RunEntry] = field(default_factory=list)
    by_task: dict[str, list[RunEntry]] = field(default_factory=dict)
    scores: dict[Hashable, float] = field(default_factory=dict)
    repeated: dict[RunEntry, int] = field(default_factory=dict)
    """How many of an entry's seeds it had already."""

    @cached_property
    def trials(self) -> dict[str, TrialResult]:
        """By task, with the sessions of all its entries there."""
        return {task: own[0].trial.pooled([entry.trial for entry in own]) for task, own in self.by_task.items()}

    def remark(self, *tasks: str) -> str:
        """Its entries' remarks on these tasks, or on all."""
        entries = [entry for task in tasks or self.by_task for entry in self.by_task.get(task, ())]
        return ", ".join(dict.fromkeys(remark for entry in entries for remark in entry.remarks))


def variants_of(entries: Sequence[RunEntry], labels: Mapping[str, str]) -> list[Variant]:
    """Each with a label of its own. Those that `labels` renames come first, and the rest by their first entries."""
    variants: list[Variant] = []
    for family in group_by(entries, lambda e: (e.name, "") if e.study_env else ("", e.trial.algorithm)).values():
        paths, files = [] if family[0].study_env else _varied_paths(family), _varied_files(family)
        keys = {e: (hashable([e.learning.get(path) for path in paths]), e.trial.identity.hashes(files)) for e in family}
        variants += [variant for alike in group_by(family, keys.get).values() for variant in _pooled(alike)]
    places = {entry: place for place, entry in enumerate(entries)}
    variants.sort(key=lambda variant: places[variant.entries[0]])
    for variant in variants:
        names = {entry.name for entry in variant.entries}
        variant.label = names.pop() if len(names) == 1 else brief(variant.entries[0].trial.algorithm)
    for namesakes in group_by(variants, lambda variant: variant.label).values():
        if len(namesakes) > 1:
            _tell_apart(namesakes)
    for number, label in enumerate(distinct([variant.label for variant in variants])):
        variants[number].label = label
    known, order = [variant.label for variant in variants], {label: place for place, label in enumerate(labels)}
    for label in (label for label in labels if label not in known):
        raise SpecError(f"--label: there is no variant {label!r}. {suggest(label, known)}")
    variants.sort(key=lambda variant: order.get(variant.label, len(order)))
    for number, variant in enumerate(variants):
        variant.number, variant.label = number, labels.get(variant.label, variant.label)
    if len({variant.label for variant in variants}) < len(variants):
        raise SpecError("--label: two variants would have one name. Give each its own.")
    return variants


def _pooled(entries: Sequence[RunEntry]) -> list[Variant]:
    """One seed with two scores shows a difference that nothing recorded, so such entries stay apart."""
    pools: list[Variant] = []
    for entry in entries:
        alike = [one for one in pools if one.by_task.get(entry.task, [entry])[0].recipe == entry.recipe]
        alike.sort(key=lambda one: one.entries[0].name != entry.name)
        agreeing = (one for one in alike if all(one.scores.get(seed, x) == x for seed, x in entry.scores.items()))
        if not (pool := next(agreeing, None)):
            pools.append(pool := Variant(disputed=bool(alike)))
        pool.repeated[entry] = len(entry.scores.keys() & pool.scores.keys())
        pool.scores |= entry.scores
        pool.entries.append(entry)
        pool.by_task.setdefault(entry.task, []).append(entry)
    return pools


def _tell_apart(namesakes: Sequence[Variant]) -> None:
    """Adds to each label what the variant differs in, on a task that they share if there is one."""
    entries = [entry for variant in namesakes for entry in variant.entries]
    task = min(set.intersection(*(set(variant.by_task) for variant in namesakes)), default="")
    samples = [variant.by_task.get(task, variant.entries)[0] for variant in namesakes]
    paths = {"agent.algorithm.name", *_varied_paths(entries)}
    settings = [{path: value for path, value in entry.learning.items() if path in paths} for entry in samples]
    if len(set(texts := traits(settings))) < len(texts):  # hashes of code are the last resort
        texts = traits(settings, [entry.trial.identity for entry in samples], _varied_files(entries))
    if namesakes[0].label == UNNAMED and all(texts) and len(set(texts)) == len(texts):
        for variant, text in zip(namesakes, texts, strict=True):
            variant.label = text
        return
    several_names, counts, seen = len({entry.name for entry in entries}) > 1, Counter(texts), Counter[str]()
    for variant, text in zip(namesakes, texts, strict=True):
        if several_names and counts[text] > 1:
            text = ", ".join(filter(None, [text, variant.entries[0].name]))
        seen[text] += 1
        variant.label += f" ({text})" * bool(text) + f", repeat {seen[text]}" * (seen[text] > 1)


def _varied_paths(entries: Sequence[RunEntry]) -> list[str]:
    tasks = group_by(entries, lambda entry: entry.task).values()
    return list(dict.fromkeys(path for peers in tasks for path in differing([entry.learning for entry in peers])))


def _varied_files(entries: Sequence[RunEntry]) -> list[str]:
    """The files that differ, but for the envs'. One with no role that only some tasks have is taken for their env."""
    identities, tasks = [entry.trial.identity for entry in entries], group_by(entries, lambda entry: entry.task)
    within = {name for peers in tasks.values() for name in differing_files([entry.trial.identity for entry in peers])}

    def counts(name: str) -> bool:
        edited = len({one.files[name] for one in identities if name in one.files and name not in one.env}) > 1
        return edited or name in within or any(name in one.agent for one in identities)

    return list(filter(counts, differing_files(identities)))
