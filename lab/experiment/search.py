"""A search from start to end: draw and train trials, train the best again, name the winner.

It begins from whatever trials the run folder holds, so a new search and a resumed one take the same path.
"""

import itertools
import logging
import shutil
from collections.abc import Hashable
from typing import Any

from lab.analysis.ranking import no_single_winner, standings, standings_by_task
from lab.analysis.tasks import sets_task, task_key
from lab.analysis.trial import TrialResult, read_trials, varies_wrappers
from lab.ops.streams import derive_seed
from lab.search.batch import Assignment, Batch, Driver
from lab.search.dispatch import run_batch
from lab.search.pruning import Pruner
from lab.search.sampling import random_start, random_values, tpe_values
from lab.spec.load import with_values
from lab.spec.search_space import SearchSpace
from lab.spec.spec import Spec
from lab.store.logs import Report
from lab.store.records import write_json
from lab.store.trial_record import is_settled

log = logging.getLogger("lab")
FRESH_SEEDS = 2**32
"""No session has this number, so the seed derived from it belongs to none of the search."""


def train(driver: Driver) -> str:
    ended: list[int] = []
    run_batch(driver, Batch(driver.spec.name, [0], lambda number: Assignment({}, {}), ended.append))
    return TrialResult(driver.folder.path, 0).status if ended else "interrupted"


def worth_retraining(trials: list[TrialResult], count: int) -> list[TrialResult]:
    """The best of each task. A trial with no rival owes nothing to selection, unless it is to be best_spec.json."""
    return [
        trial
        for first in standings(trials)[:1]
        for rivals in standings_by_task(trials).values()
        for trial in rivals[:count]
        if trial.scored and trial.finished and (len(rivals) > 1 or trial is first)
    ]


class Search:
    def __init__(self, space: SearchSpace, driver: Driver) -> None:
        self.space, self.driver, self.meta, self.path = space, driver, driver.spec.meta, driver.folder.path
        self.results = {
            number: TrialResult(self.path, number)
            for number in (trial.number for trial in read_trials(self.path) if is_settled(trial.record))
            if number < space.trials
        }
        """The drawn trials that will not run again."""
        self.cut_short: set[int] = set()
        self.unwrapped = varies_wrappers(one.path for one in space.dimensions)
        self.tasks: dict[int, Hashable] = {}
        self.concurrent = driver.placement.reserve(space.trials).concurrent
        scheduler = self.meta.search_scheduler
        self.pruner = Pruner(driver.spec, scheduler, self._most_frames()) if scheduler else None

    def run(self) -> str:
        if paths := [one.path for one in self.space.dimensions if sets_task(one.path)]:
            log.warning(
                "Searching %s changes the task. Trials are ranked, pruned and learned from only within their own.",
                ", ".join(paths),
            )
        self._explore()
        complete = len(self.results) == self.space.trials
        if not complete and self.meta.search_time_budget and not self.driver.interrupt.is_set():
            log.info("The time budget ended the search after %d of %d trials.", len(self.results), self.space.trials)
        self._retrain()
        if self.driver.interrupt.is_set():
            return "interrupted"
        trials = read_trials(self.path)
        ranked = [trial for trial in standings(trials) if trial.scored]
        if ranked:
            write_json(self.path / "best_spec.json", ranked[0].spec)
        if caveat := no_single_winner(trials):
            log.warning("%s", caveat)
        self._discard_checkpoints(trials, self.meta.search_keep)
        if trials and all(trial.status == "failed" for trial in trials):
            log.error("All %d trials failed, so there is no winner.", len(trials))
            return "failed"
        # A search that is `done` cannot be resumed.
        return "done" if complete and all(is_settled(trial.record) for trial in trials) else "stopped"

    def _explore(self) -> None:
        if self.pruner:
            for trial in read_trials(self.path):
                if trial.retrain_of is None:
                    self.pruner.recall(trial)
        batch = Batch(
            self.driver.spec.name + (f", after {len(self.results)} earlier trial(s)" if self.results else ""),
            [number for number in range(self.space.trials) if number not in self.results],
            self._draw,
            self._ended,
            self._prunes,
            awaited=frozenset([self.pruner.kind] if self.pruner else []),
            seconds=self.meta.search_time_budget,
        )
        run_batch(self.driver, batch)

    def _draw(self, number: int) -> Assignment | None:
        values = TrialResult(self.path, number).searched or self._new_values(number)
        return Assignment(values, {"searched": values}) if values else None

    def _new_values(self, number: int) -> dict[str, Any] | None:
        if self.meta.search_sampler == "random" or number < max(random_start(self.space), self.concurrent):
            return random_values(self.space, self.meta.seed, number)
        # Which results are in depends on timing. Using a fixed set makes the search repeatable, unless ASHA,
        # which depends on timing anyway, is on.
        known = sorted(self.results if self.pruner else set(range(number - self.concurrent + 1)) - self.cut_short)
        if any(earlier not in self.results for earlier in known):
            return None
        return tpe_values(self.space, self.meta.seed, number, [self.results[earlier] for earlier in known])

    def _prunes(self, spec: Spec, report: Report) -> bool:
        column = "env_return" if self.unwrapped and spec.env.wrappers else "return"
        if not self.pruner or report.kind != self.pruner.kind or column not in report.values:
            return False
        if report.trial not in self.tasks:
            self.tasks[report.trial] = task_key(spec.to_dict())
        value, task = report.values[column], self.tasks[report.trial]
        return self.pruner.hear(report.trial, spec.meta.max_session, report.session, report.frame, value, task)

    def _ended(self, number: int) -> None:
        trial = TrialResult(self.path, number)
        if self.pruner:
            self.pruner.forget(number)
        if is_settled(trial.record) or trial.status == "failed":
            self.results[number] = trial
            # Re-training may yet reorder the leaders.
            self._discard_checkpoints(list(self.results.values()), max(self.meta.search_keep, self.meta.search_retrain))
        else:
            self.cut_short.add(number)

    def _retrain(self) -> None:
        """Every leader gets the same fresh seeds, so that their scores can be compared."""
        leaders = worth_retraining([self.results[number] for number in sorted(self.results)], self.meta.search_retrain)
        begun = {trial.retrain_of: trial for trial in read_trials(self.path) if trial.retrain_of is not None}
        unused = itertools.count(max([self.space.trials, *(trial.number + 1 for trial in begun.values())]))
        originals = {trial.number: original for original, trial in begun.items() if not is_settled(trial.record)}
        originals |= {next(unused): leader.number for leader in leaders if leader.number not in begun}

        def assign(number: int) -> Assignment:
            searched = TrialResult(self.path, originals[number]).searched
            seed = derive_seed(self.meta.seed, FRESH_SEEDS)
            return Assignment(searched | {"meta.seed": seed}, {"searched": searched, "retrain_of": originals[number]})

        run_batch(self.driver, Batch(f"{self.driver.spec.name}, the best on fresh seeds", list(originals), assign))

    def _discard_checkpoints(self, trials: list[TrialResult], keep: int) -> None:
        kept = {
            trial.number for rivals in standings_by_task(trials).values() for trial in rivals[:keep] if trial.scored
        }
        for trial in trials:
            if trial.number not in kept and is_settled(trial.record):
                shutil.rmtree(trial.path / "checkpoint", ignore_errors=True)

    def _most_frames(self) -> int:
        spec = self.driver.spec
        budgets = [value for one in self.space.dimensions if one.path == "env.max_frame" for value in one.examples()]
        return max(
            with_values(spec, {"env.max_frame": frames}).session_frames for frames in budgets or [spec.env.max_frame]
        )
