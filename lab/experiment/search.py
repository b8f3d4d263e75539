"""A search from start to end: draw and train trials, hold a run-off of the best, and score the winner afresh.

It begins from whatever trials the run folder holds, so a new search and a resumed one take the same path.
The way to a worker is `Sweep`, `Dispatcher`, Tune (`search/tuner.py`), `RemoteJob`, `Pack` and `Worker`. The worker's
events come back the same way, to a `Trial`.
"""

import itertools
import logging
from typing import Any

import pydash

from lab.experiment.dispatcher import Dispatcher, Routine
from lab.experiment.sweep import Sweep, discard_checkpoints
from lab.ops.streams import derive_seed
from lab.results.ranking import is_flattered, no_single_winner, standings, standings_by_task
from lab.results.tasks import sets_task
from lab.results.trial import TrialResult, read_trials
from lab.spec.load import with_values
from lab.spec.resolve import resolve
from lab.spec.search_space import SearchSpace
from lab.spec.spec import Spec
from lab.store.branching import budgets_of, rewind
from lab.store.checkpoints import checkpoint_frames
from lab.store.records import read_record, write_json
from lab.store.trial_record import has_died, is_settled, recipe
from lab.train.resuming import CHANGEABLE

log = logging.getLogger("lab")
FRESH_SEEDS, _FINAL_SEEDS, _LATER_SEEDS = range(2**32, 2**32 + 3)
"""For the run-off, the winner and best_spec.json. No session has these numbers, so their seeds are new."""


def worth_retraining(trials: list[TrialResult], count: int) -> list[TrialResult]:
    """The best of each task. A trial alone on its task owes nothing to selection, unless it is to be best_spec.json."""
    return [
        trial
        for first in standings(trials)[:1]
        for ranked in standings_by_task(trials).values()
        for trial in ranked[:count]
        if trial.scored and trial.finished and (len(ranked) > 1 or trial is first)
    ]


class Search:
    def __init__(self, spec: Spec, space: SearchSpace, dispatcher: Dispatcher) -> None:
        self.spec, self.space, self.dispatcher = spec, space, dispatcher
        self.meta, self.path = spec.meta, dispatcher.folder.path
        # Draws that a resume adds are numbered after the re-trainings that there are by then.
        taken = {trial.number for trial in read_trials(self.path) if trial.retrain_of is not None}
        self.numbers = list(itertools.islice((k for k in itertools.count() if k not in taken), space.trials))
        dispatcher.board.expected = space.trials + min(space.trials, self.meta.search_retrain + 1) * bool(
            self.meta.search_retrain
        )
        self.sweep = Sweep(spec, space, dispatcher, self.numbers, {}, space.trials)

    def run(self) -> str:
        if paths := [one.path for one in self.space.dimensions if sets_task(one.path)]:
            log.warning(
                "Searching %s changes the task. Trials are ranked, pruned and learned from only within their own.",
                ", ".join(paths),
            )
        self.dispatcher.run(self._routine())
        if self.dispatcher.interrupt.is_set():
            return "interrupted"
        trials = read_trials(self.path)
        ranked = [trial for trial in standings(trials) if trial.scored]
        if ranked:
            best = read_record(ranked[0].path / "spec.json")
            best["meta"]["seed"] = derive_seed(self.meta.seed, _LATER_SEEDS)
            write_json(self.path / "best_spec.json", best)
        if caveat := no_single_winner(trials):
            log.warning("%s", caveat)
        discard_checkpoints(trials, self.meta.search_keep)
        if trials and all(trial.status == "failed" for trial in trials):
            log.error("All %d trials failed, so there is no winner.", len(trials))
            return "failed"
        settled = {trial.number for trial in trials if is_settled(trial.record) or has_died(trial.record)}
        return "done" if settled >= {*self.numbers, *(trial.number for trial in trials)} else "stopped"

    def _routine(self) -> Routine:
        yield from self._grow()
        yield from self.sweep.run()
        results = self.sweep.results
        if len(results) < self.space.trials and self.dispatcher.out_of_time:
            log.info("The time budget ended the search after %d of %d trials.", len(results), self.space.trials)
        # Read on its own, a trial has the score of its draw, even if a resume finds it trained again.
        drawn = [TrialResult(self.path, trial.number) for trial in read_trials(self.path) if is_settled(trial.record)]
        yield from self._retrain(worth_retraining(drawn, self.meta.search_retrain), final=False)
        # The best score of a run-off is as lucky as the best of any other draw.
        tasks = standings_by_task(read_trials(self.path)).values()
        yield from self._retrain([own[0] for own in tasks if own[0].runoff and is_flattered(own)], final=True)

    def _grow(self) -> Routine:
        """Takes the trials that reached a smaller budget on to the present one. Each keeps the settings that it had."""
        budget = self.spec.env.max_frame
        drawn = [
            one for one in read_trials(self.path) if one.retrain_of is None and "env.max_frame" not in one.searched
        ]
        going_on = [one for one in drawn if one.status == "done" or not is_settled(one.record)]
        if not any(
            one.budget < budget or (one.status != "done" and one.record.get("earlier_budgets")) for one in going_on
        ):
            return
        behind = [one for one in going_on if one.status == "done" and one.budget < budget]
        if unready := [one for one in behind if not checkpoint_frames(one.path)]:
            log.info("%d trial(s) kept no checkpoint, and first train up to their old budget again.", len(unready))
        for trial in unready:
            rewind(trial.path)
        # One that has not begun at the present budget is the sweep's.
        paths = {
            one.number: one.path
            for one in going_on
            if (one.path / "spec.json").is_file() and budgets_of(one.path) != [budget]
        }
        for step in sorted({budget, *(frames for path in paths.values() for frames in budgets_of(path))}):
            now = (TrialResult(self.path, number) for number in paths)
            due = [
                one
                for one in now
                if (one.budget < step and one.status == "done") or (one.budget == step and not is_settled(one.record))
            ]
            self.dispatcher.board.settled -= sum(one.status == "done" for one in due) + len(unready)
            specs, unready = {one.number: self._own_spec(one.number, {"env.max_frame": step}) for one in due}, []
            yield from self.dispatcher.train(specs, {number: {} for number in specs})

    def _own_spec(self, number: int, changes: dict[str, int]) -> Spec:
        """No default is worked out again. What a resume may change is as it is now, unless it was searched."""
        saved, now = read_record(self.path / f"t{number}" / "spec.json"), self.spec.to_dict()
        searched = [one.path for one in self.space.dimensions]
        for key in (key for key in CHANGEABLE if key != "env.max_frame" and pydash.has(now, key)):
            if not any(f"{path}.".startswith(f"{key}.") or key.startswith(f"{path}.") for path in searched):
                pydash.set_(saved, key, pydash.get(now, key))
        return with_values(resolve(saved, source=self.spec.source), changes)

    def _retrain(self, leaders: list[TrialResult], final: bool) -> Routine:
        """They all get the same fresh seeds, so that their scores can be compared."""
        trials = read_trials(self.path)
        begun = {one.retrain_of: one for one in trials if one.retrains and one.is_final == final}
        unused = itertools.count(max([*self.numbers, *(trial.number for trial in trials)]) + 1)
        originals: dict[int, Any] = {one.number: one.retrain_of for one in begun.values() if not is_settled(one.record)}
        originals |= {next(unused): leader.number for leader in leaders if leader.number not in begun}
        labels = {
            number: pydash.pick(TrialResult(self.path, original).record, "searched", "schedule")
            | {"retrain_of": original, "final": final}
            for number, original in originals.items()
        }
        seed = {"meta.seed": derive_seed(self.meta.seed, _FINAL_SEEDS if final else FRESH_SEEDS)}
        grown = {trial.number for trial in trials if trial.record.get("earlier_budgets")}
        specs = {
            number: self._own_spec(original, seed)
            if original in grown
            else self.space.applied(self.spec, recipe(labels[number]) | seed)
            for number, original in originals.items()
        }
        yield from self.dispatcher.train(specs, labels)
