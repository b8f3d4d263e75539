"""A search from start to end: draw and train trials, train the best again, name the winner.

It begins from whatever trials the run folder holds, so a new search and a resumed one take the same path.
"""

import itertools
import logging

import pydash

from lab.analysis.ranking import no_single_winner, standings, standings_by_task
from lab.analysis.tasks import sets_task
from lab.analysis.trial import TrialResult, read_trials
from lab.experiment.exploration import Exploration, discard_checkpoints
from lab.experiment.on_ray import OnRay
from lab.ops.streams import derive_seed
from lab.search.dispatch import Routine
from lab.spec.search_space import SearchSpace
from lab.spec.spec import Spec
from lab.store.records import write_json
from lab.store.trial_record import is_settled, recipe

log = logging.getLogger("lab")
FRESH_SEEDS = 2**32
"""No session has this number, so the seed derived from it belongs to none of the search."""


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
    def __init__(self, spec: Spec, space: SearchSpace, ray: OnRay) -> None:
        self.spec, self.space, self.ray, self.meta, self.path = spec, space, ray, spec.meta, ray.folder.path
        # Draws that a resume adds are numbered after the re-trainings that there are by then.
        taken = {trial.number for trial in read_trials(self.path) if trial.retrain_of is not None}
        self.numbers = list(itertools.islice((k for k in itertools.count() if k not in taken), space.trials))
        self.exploration = Exploration(spec, space, ray, self.numbers, {}, space.trials)

    def run(self) -> str:
        if paths := [one.path for one in self.space.dimensions if sets_task(one.path)]:
            log.warning(
                "Searching %s changes the task. Trials are ranked, pruned and learned from only within their own.",
                ", ".join(paths),
            )
        self.ray.run(self._routine())
        if self.ray.dispatcher.interrupt.is_set():
            return "interrupted"
        trials = read_trials(self.path)
        ranked = [trial for trial in standings(trials) if trial.scored]
        if ranked:
            write_json(self.path / "best_spec.json", ranked[0].spec)
        if caveat := no_single_winner(trials):
            log.warning("%s", caveat)
        discard_checkpoints(trials, self.meta.search_keep)
        if trials and all(trial.status == "failed" for trial in trials):
            log.error("All %d trials failed, so there is no winner.", len(trials))
            return "failed"
        settled = {trial.number for trial in trials if is_settled(trial.record)}
        return "done" if settled >= {*self.numbers, *(trial.number for trial in trials)} else "stopped"

    def _routine(self) -> Routine:
        yield from self.exploration.run()
        results = self.exploration.results
        if len(results) < self.space.trials and self.ray.out_of_time:
            log.info("The time budget ended the search after %d of %d trials.", len(results), self.space.trials)
        yield from self._retrain()

    def _retrain(self) -> Routine:
        """Every leader gets the same fresh seeds, so that their scores can be compared."""
        trials = read_trials(self.path)
        drawn = [TrialResult(self.path, trial.number) for trial in trials if is_settled(trial.record)]
        begun = {trial.retrain_of: trial for trial in trials if trial.retrain_of is not None}
        unused = itertools.count(max([*self.numbers, *(trial.number for trial in trials)]) + 1)
        originals = {trial.number: original for original, trial in begun.items() if not is_settled(trial.record)}
        leaders = worth_retraining(drawn, self.meta.search_retrain)
        originals |= {next(unused): leader.number for leader in leaders if leader.number not in begun}
        labels = {
            number: pydash.pick(TrialResult(self.path, original).record, "searched", "schedule")
            | {"retrain_of": original}
            for number, original in originals.items()
        }
        seed = {"meta.seed": derive_seed(self.meta.seed, FRESH_SEEDS)}
        specs = {number: self.space.applied(self.spec, recipe(own) | seed) for number, own in labels.items()}
        yield from self.ray.train(specs, labels)
