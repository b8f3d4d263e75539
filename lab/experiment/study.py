"""A study from start to end: tune each cell if there is a search, then train all cells on the same seeds.

`run.json` says which trials belong to which cell, so a resume adds what is new and leaves the rest.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import pydash

from lab.core.errors import SpecError, blaming
from lab.experiment.dispatcher import Dispatcher, Routine
from lab.experiment.search import FRESH_SEEDS
from lab.experiment.sweep import Sweep, discard_checkpoints
from lab.ops.streams import derive_seed
from lab.results.ranking import standings
from lab.results.settings import differing
from lab.results.tasks import sets_task, task_settings
from lab.results.trial import TrialResult, read_trials
from lab.search.placement import env_key
from lab.search.sampling import Sampler
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec
from lab.spec.study import Cell, study_options
from lab.store.trial_record import has_died, is_settled, recipe
from lab.train.resuming import cell_goes_on


def check_cells(cells: Sequence[Cell], check: Callable[[Spec], Spaces]) -> dict[str, Spaces]:
    """Raises SpecError unless each can run, and the variants on an env play one task. Returns the envs' spaces."""
    spaces, firsts = {}, {cell.env: cell for cell in reversed(cells)}
    for cell in cells:
        with blaming(cell.spec.source):
            ours, theirs = (task_settings(one.spec.to_dict()) for one in (cell, firsts[cell.env]))
            searched = [one.path for one in cell.space.dimensions if sets_task(one.path)] if cell.space else []
            for path in (*differing([ours, theirs]), *searched):
                raise SpecError(
                    f"{path}: changes the task, so the scores could not be compared. Set it under study.envs."
                )
            if cell.space:
                Sampler(cell.space, cell.spec).check()
        spaces[env_key(cell.spec)] = check(cell.spec)
    return spaces


class Study:
    def __init__(self, spec: Spec, cells: Sequence[Cell], dispatcher: Dispatcher) -> None:
        self.spec, self.cells, self.dispatcher, self.path = spec, cells, dispatcher, dispatcher.folder.path
        self.options, record = study_options(spec), dispatcher.folder.record
        known = {(entry["variant"], entry["env"]): entry for entry in record.get("cells", [])}
        taken = [number for entry in known.values() for number in (entry["trial"], *entry["tuning"])]
        free = itertools.count(max(taken, default=-1) + 1)
        new = [(cell, next(free)) for cell in cells if (cell.variant, cell.env) not in known]
        for cell, number in new:
            tuning = list(itertools.islice(free, cell.space.trials if cell.space else 0))
            labels = {"variant": cell.variant, "env": cell.env, "search": cell.spec.search}
            known[cell.variant, cell.env] = labels | {"trial": number, "tuning": tuning}
        self.entries = [known[cell.variant, cell.env] for cell in cells]
        self.tuning_sessions = record.get("tuning_sessions") or self.options.tuning_sessions or spec.meta.max_session
        dispatcher.board.expected = sum(1 + len(entry["tuning"]) for entry in self.entries)
        dispatcher.folder.note(cells=self.entries, tuning_sessions=self.tuning_sessions)

    def run(self) -> str:
        self.dispatcher.run(self._routine())
        if self.dispatcher.interrupt.is_set():
            return "interrupted"
        for entry in self.entries:
            discard_checkpoints([TrialResult(self.path, k) for k in entry["tuning"]], self.spec.meta.search_keep)
        trials = read_trials(self.path)
        if all(TrialResult(self.path, entry["trial"]).status == "failed" for entry in self.entries):
            return "failed"
        return "done" if all(is_settled(trial.record) or has_died(trial.record) for trial in trials) else "stopped"

    def _routine(self) -> Routine:
        untuned = [
            (cell, entry)
            for cell, entry in zip(self.cells, self.entries, strict=True)
            if not all(is_settled(TrialResult(self.path, k).record) for k in entry["tuning"])
        ]
        in_all = sum(len(entry["tuning"]) for _, entry in untuned)
        yield self.dispatcher.spawn(self._tune(cell, entry, in_all) for cell, entry in untuned)
        specs, labels = {}, {}
        for cell, entry in zip(self.cells, self.entries, strict=True):
            number, own = entry["trial"], pydash.pick(entry, "variant", "env")
            if not cell_goes_on(record := TrialResult(self.path, number).record, cell.spec):
                continue
            if not cell.space:
                specs[number], labels[number] = cell.spec, own
            elif (chosen := record.get("retrain_of")) is None and (chosen := self._choice(entry)) is None:
                self.dispatcher.refuse(number, f"every trial that tuned {cell.variant} on {cell.env} failed", own)
            else:
                tuned = pydash.pick(TrialResult(self.path, chosen).record, "searched", "schedule")
                specs[number] = cell.space.applied(cell.spec, recipe(tuned))
                labels[number] = own | tuned | {"retrain_of": chosen}
        yield from self.dispatcher.train(specs, labels)

    def _tune(self, cell: Cell, entry: dict[str, Any], in_all: int) -> Routine:
        """On seeds that no cell is scored on, and that are the same for all."""
        assert cell.space
        seed = derive_seed(self.spec.meta.seed, FRESH_SEEDS)
        spec = cell.spec.adjusted({"meta.seed": seed, "meta.max_session": self.tuning_sessions})
        labels = pydash.pick(entry, "variant", "env") | {"tuning": True}
        return Sweep(spec, cell.space, self.dispatcher, entry["tuning"], labels, in_all).run()

    def _choice(self, entry: dict[str, Any]) -> int | None:
        """The trial whose values the cell is scored with. An env that is added later changes no earlier choice."""
        alike = [one for one in self.entries if one["variant"] == entry["variant"]]
        ranks: dict[int, list[int]] = defaultdict(list)
        scored = False
        for peer in alike if self.options.tuning == "once" else [entry]:
            if (chosen := TrialResult(self.path, peer["trial"]).retrain_of) is not None:
                return int(entry["tuning"][peer["tuning"].index(chosen)])
            ordered = standings([TrialResult(self.path, number) for number in peer["tuning"]])
            scored |= ordered[0].scored
            for place, trial in enumerate(ordered):
                ranks[peer["tuning"].index(trial.number)].append(place if trial.scored else len(ordered))
        return entry["tuning"][min(sorted(ranks), key=lambda draw: fmean(ranks[draw]))] if scored else None
