"""Runs set against each other: their tasks and variants, the scores, and all that a reader must be told."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from pydash import group_by

from lab.results.findings import Finding, findings_of
from lab.results.ranking import ended, importance
from lab.results.run import RESULT_TYPES, RunResult, results
from lab.results.scales import References, reference_of, scale_of
from lab.results.settings import differing_files
from lab.results.significance import Contrast, Significance
from lab.results.statistics import AGGREGATES, Estimate
from lab.results.tasks import ENV_RETURN_NOTE, by_task, unclear_files
from lab.results.trial import TrialResult, searched_paths
from lab.results.variants import RunEntry, Variant, entries_of, variants_of
from lab.results.verdicts import rule_estimates, verdicts
from lab.results.wording import brief, counted, distinct, shortened
from lab.store.records import is_run

NAME_LENGTH, MOST_VERDICTS = 48, 8
SAME_BUDGET = 0.95
"""Budgets within this ratio count as one."""


class Outcome(NamedTuple):
    """Of one variant on one task."""

    score: Estimate = Estimate()
    seeds: int = 0
    contrast: Contrast = Contrast()
    remark: str = ""
    """Why it has no score, or why that is not on an equal footing with the others. Every table shows it."""


class ComparisonResult:
    """Reads all that a comparison needs, so that a damaged run is refused before anything is written."""

    def __init__(
        self,
        folders: Sequence[Path],
        references: References | None = None,
        opened: RunResult | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """A folder is a run's, or a trial's within one. A lone run that is `opened` already is not read again."""
        self.notes: dict[str, list[str]] = {}
        """Each sentence for the reader, with the runs or tasks of which it is true."""
        self.sources = [list(entries_of(opened))] if opened else self._read(folders)
        self.entries = [entry for entries in self.sources for entry in entries]
        for entry, name in zip(self.entries, shortened([e.name for e in self.entries], NAME_LENGTH), strict=True):
            entry.name = name
        self.tasks = self._assign_tasks()
        self.variants = variants_of(self.entries, labels or {})
        self._label_entries()
        scored = {task: [entry for entry in peers if entry.has_score] for task, peers in self.tasks.items()}
        self.scales = {task: scale_of(task, peers, references or {}) for task, peers in scored.items() if peers}
        for peers in self.tasks.values():
            _add_remarks(peers)
        self._note_tasks_and_pooling()
        self._note_entries()

    @cached_property
    def tests(self) -> dict[str, Significance]:
        """For each task, over the variants that may win. Both the marks and the verdicts come from these."""
        found = {}
        for task in self.tasks:
            trials = [one.trials.get(task) for one in self.variants]
            some_keep = any(trial and trial.scored and not trial.excess for trial in trials)
            found[task] = Significance(
                [{task: one.merits} if one and not (some_keep and one.excess) else {} for one in trials]
            )
        return found

    @cached_property
    def outcomes(self) -> dict[str, list[Outcome]]:
        """For each task, in the order of the variants."""
        return {
            task: [_outcome(variant, task, test.against_best[variant.number]) for variant in self.variants]
            for task, test in self.tests.items()
        }

    @cached_property
    def normalised(self) -> dict[Variant, dict[str, np.ndarray]]:
        """Scores by task, for the variants that have some on every task: aggregates over unlike tasks say nothing."""
        tasks = [task for task, outcomes in self.outcomes.items() if any(outcome.seeds for outcome in outcomes)]
        return {
            variant: {task: self.scales[task].normalised(np.array(variant.trials[task].scores)) for task in tasks}
            for variant in self.variants
            if tasks and all(self.outcomes[task][variant.number].seeds for task in tasks)
        }

    @cached_property
    def aggregates(self) -> dict[Variant, dict[str, Estimate]]:
        strata = {variant: list(self.normalised.get(variant, {}).values()) for variant in self.variants}
        return {variant: {name: over(own) for name, over in AGGREGATES.items()} for variant, own in strata.items()}

    def summary_rows(self) -> tuple[list[dict[str, Any]], list[str]]:
        """A row for each variant on each task, in the order of the runs, and the leading columns."""
        rows = {}
        for variant in self.variants:
            for task, (first, *others) in variant.by_task.items():
                trial, label = variant.trials[task], variant.label if others or len(self.tasks) == 1 else first.label
                row = {"run": label, "path": str(first.run.path), "env": trial.env, "trial": trial.number}
                row |= {"status": trial.status, **results(trial), "task": task, "scored_by": trial.scored_by}
                rows[first] = row | {"variant": variant.label, "runs": 1 + len(others), "remark": variant.remark(task)}
        columns = ["run", "path", "env", "trial", "status"] + [k for k in RESULT_TYPES if "retrain_score" not in k]
        columns += ["task", "scored_by", "variant", "runs", "remark"]
        return [rows[entry] for entry in self.entries if entry in rows], columns

    @cached_property
    def sensitivities(self) -> list[tuple[Variant, list[float], dict[str, Any]]]:
        """For each search behind a variant, its trials' scores, and what the median one loses against the best."""
        found = []
        for task, scale in self.scales.items():
            for variant in self.variants:
                trials = ended([one for entry in variant.by_task.get(task, ()) for one in entry.candidates])
                scores = sorted(trial.score.value for trial in trials if trial.scored)
                if not scores or len(trials) < 2:
                    continue
                sign, middle = trials[0].sign, median_low(one.merit if one.scored else -math.inf for one in trials)
                worst, best = [scores[0], scores[-1]][::sign]
                median = sign * middle if math.isfinite(middle) else math.nan
                shares = importance(trials, searched_paths(trials))
                row = {"variant": variant.label, "env": task, "trials": len(trials)}
                row |= {"failed": len(trials) - len(scores), "best": best, "median": median, "worst": worst}
                row["sensitivity"] = scale.normalised(best) - scale.normalised(median)
                row["most_important"] = next((path for path, share in shares.items() if share), "")
                found.append((variant, scores, row | {"chosen": variant.trials[task].searched}))
        return found

    @cached_property
    def findings(self) -> tuple[list[Finding], dict[int, str]]:
        """Those of each variant on each task, which are numbered here, and what each number stands for."""
        found, names = [], dict[int, str]()
        for task in self.tasks:
            trials = []
            for variant in (variant for variant in self.variants if task in variant.trials):
                trials.append(variant.trials[task].viewed(number=len(names)))
                names[len(names)] = variant.label + f" on {task}" * (len(self.tasks) > 1)
            found += findings_of(trials, reference_of(trials[0]))
        return found, names

    @cached_property
    def chosen(self) -> dict[str, TrialResult]:
        """The trials whose policies were tested and traced, by name. A search's is not the one that is scored."""
        named = [
            (
                variant.label + f" on {task}" * (len(self.tasks) > 1),
                next(
                    (one for one in entry.candidates if one.retraining and one.retraining.path == entry.trial.path),
                    entry.trial,
                ),
            )
            for variant in self.variants
            for task, entries in variant.by_task.items()
            for entry in entries
        ]
        return dict(zip(distinct([name for name, _ in named]), (trial for _, trial in named), strict=True))

    @cached_property
    def rules(self) -> dict[str, dict[str, Estimate]]:
        """By task, the score of each of the user's rules."""
        return {task: rule_estimates(entry.trial for entry in entries) for task, entries in self.tasks.items()}

    def verdicts(self) -> list[str]:
        return [
            f"{name}: {text}" for name, trial in list(self.chosen.items())[:MOST_VERDICTS] for text in verdicts(trial)
        ]

    def shared_frames(self, task: str) -> int | None:
        """The frames that all runs on a task reached, if some went on for noticeably longer."""
        frames = [entry.trial.frames for entry in self.tasks[task] if entry.trial.frames and not entry.trial.offline]
        return min(frames) if frames and min(frames) < SAME_BUDGET * max(frames) else None

    def _read(self, folders: Sequence[Path]) -> list[list[RunEntry]]:
        sources: dict[Path, list[RunEntry]] = {}
        for folder in folders:
            if is_comparison(folder):
                self._note("Left out, being earlier comparisons", [str(folder)])
            elif (whole := folder.resolve()) in sources:
                self._note("Given more than once, and counted once", [str(folder)])
            else:
                is_trial = re.fullmatch(r"t\d+", whole.name) and (whole / "trial.json").is_file()
                run = RunResult(whole.parent if is_trial else folder)
                sources[whole] = list(entries_of(run, int(whole.name[1:]) if is_trial else None))
        return list(sources.values())

    def _assign_tasks(self) -> dict[str, list[RunEntry]]:
        """A study has checked its own, and has labels for them. Where wrappers differ, scores are from beneath them."""
        owners = {entry.trial: entry for entry in self.entries}
        is_study = len(self.sources) == 1 and all(entry.study_env for entry in self.entries)
        tasks = group_by(list(owners), lambda trial: owners[trial].study_env) if is_study else by_task(list(owners))
        for task, trials in tasks.items():
            unwrapped = any(trial.wrappers != trials[0].wrappers for trial in trials)
            for entry in map(owners.__getitem__, trials):
                entry.task, entry.trial = brief(task, len(task)), entry.trial.viewed(unwrapped=unwrapped)
                if entry.study_env:  # its tuning is shown on the task's scale
                    entry.candidates = [trial.viewed(unwrapped=unwrapped) for trial in entry.candidates]
        return group_by(self.entries, lambda entry: entry.task)

    def _label_entries(self) -> None:
        """Namesakes go by their variants' labels, or else by their folders' names."""
        variants = {entry: variant.label for variant in self.variants for entry in variant.entries}
        for namesakes in group_by(self.entries, lambda entry: (entry.name, entry.study_env)).values():
            name, env = namesakes[0].name, namesakes[0].study_env
            name = variants[namesakes[0]] if env and len(self.sources) == 1 else name
            labels = [name] if len(namesakes) == 1 else [variants[entry] for entry in namesakes]
            if len(set(labels)) < len(labels):
                folders = shortened([entry.run.path.resolve().name for entry in namesakes], NAME_LENGTH)
                labels = [f"{name} in {folder}" if env else folder for folder in folders]
            for entry, label in zip(namesakes, distinct(labels), strict=True):
                entry.label = label + f" on {env}" * bool(env)

    def _note(self, sentence: str, names: Sequence[str]) -> None:
        if names:
            self.notes.setdefault(sentence, []).extend(names)

    def _note_tasks_and_pooling(self) -> None:
        note, variants, tasks = self._note, self.variants, self.tasks
        if len(tasks) > 1 and len(self.sources) > 1:
            note("The runs played different tasks, and scores are set against each other only within one", [*tasks])
        for peers in group_by(self.entries, lambda entry: entry.trial.env).values():
            if any(entry.trial.wrappers != peers[0].trial.wrappers for entry in peers):
                note(
                    "The return beneath their wrappers was not logged, so other wrappers count as another task",
                    [entry.label for entry in peers if not entry.trial.knows_env_return],
                )
        for task, peers in tasks.items():
            trials = [entry.trial for entry in peers]
            if any(trial.scored_by == "env_return" and trial.unwrapped for trial in trials):
                note(f"{ENV_RETURN_NOTE} This applies to", [task])
            unclear, differs = unclear_files(trials), f"The runs on {brief(task, 80)} differ in their code"
            others = [name for name in differing_files([trial.identity for trial in trials]) if name not in unclear]
            note(f"{differs}, so they are different variants. Files", others)
            note(f"{differs}, and the env may have changed too. Files", unclear)
            if self.shared_frames(task):
                note("Runs differ in length, so the report adds the return at a frame that all reached. On", [task])
        pooled = [variant for variant in variants if len({entry.run for entry in variant.entries}) > 1]
        note("Pooled as one variant", [f"{one.label} = {' + '.join(e.label for e in one.entries)}" for one in pooled])
        note(
            "Duplicate seeds, with the same scores as an earlier run's, count once",
            [f"{entry.label} ({counted(n, 'seed')})" for one in variants for entry, n in one.repeated.items() if n],
        )
        note(
            "The same settings, code and seeds as an earlier run but other scores, so kept apart",
            [entry.label for variant in variants if variant.disputed for entry in variant.entries],
        )
        note(
            "No reference scores, so aggregates are scaled by the best session and move when a run is added. "
            'Set meta.reference_scores, as in {"ENV": [low, high]}, for',
            [task for task, scale in self.scales.items() if not scale.fixed and len(tasks) > 1],
        )

    def _note_entries(self) -> None:
        def note(sentence: str, detail: Callable[[RunEntry], object]) -> None:
            found = ((entry.label, detail(entry)) for entry in self.entries)
            self._note(sentence, [label if text is True else f"{label} ({text})" for label, text in found if text])

        note("Without a score, so left out of verdicts and aggregates", lambda e: not (e.has_score or e.failures))
        note("With failed sessions, so without a score, since the survivors' would flatter it", lambda e: e.failures)
        note("Did not finish, so the score is the latest there is", lambda e: e.unfinished)
        note("Resumed with changed code, so the results mix its versions", lambda e: ", ".join(e.run.changed_files))
        note("Not on an equal footing with the others on the task, so marked with †", lambda e: ", ".join(e.remarks))


def is_comparison(folder: Path) -> bool:
    """`data/*` takes in earlier comparisons too."""
    return folder.name.startswith("compare_") and folder.is_dir() and not is_run(folder)


def _outcome(variant: Variant, task: str, contrast: Contrast) -> Outcome:
    if not (trial := variant.trials.get(task)):
        return Outcome(remark="not run")
    if not math.isnan(trial.score.value):
        return Outcome(trial.score, len(trial.scores), contrast, variant.remark(task))
    failed, total = trial.failed_sessions, len(trial.sessions)
    some = f"{failed} of {total} seeds " * (0 < failed < total)
    return Outcome(remark=f"{some}failed" if trial.status == "failed" else "no score")


def _add_remarks(peers: Sequence[RunEntry]) -> None:
    """Gives each entry on a task those of its conditions that not all share, and whatever else bears on its score."""
    shared = set.intersection(*(set(entry.conditions) for entry in peers))
    kinds = group_by(peers, lambda entry: entry.trial.offline)  # samples are no frames
    least = {offline: min(entry.budget for entry in own) for offline, own in kinds.items()}
    unclear = unclear_files([entry.trial for entry in peers])
    for entry in peers:
        smallest = least[entry.trial.offline]
        remarks = {
            f"{entry.budget:,} frames against {smallest:,}": SAME_BUDGET * entry.budget > smallest,
            **{condition: condition not in shared for condition in entry.conditions},
            "the env's code may differ": unclear,
            "chosen on these seeds, so likely too high": entry.flattered,
            "mixed versions of its code": entry.run.changed_files,
            "unfinished": entry.unfinished,
            "over a limit": entry.trial.excess,
        }
        entry.remarks = [remark for remark, applies in remarks.items() if applies]
