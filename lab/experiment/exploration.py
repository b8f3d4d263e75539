"""The drawn trials of a search: drawn, packed and trained, with pruning or as a population.

It begins from whatever the run folder holds, and decides the same way again, so a resume takes the same path. No
verdict depends on which worker was quicker: each waits for a fixed set of results, and holds no worker meanwhile.
"""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pydash

from lab.core.errors import SpecError
from lab.experiment.on_ray import OnRay, Roster
from lab.experiment.trial import Trial
from lab.results.ranking import standings_by_task
from lab.results.tasks import task_key
from lab.results.trial import TrialResult
from lab.search.dispatch import Routine, Running
from lab.search.population import parents, perturbed, take_over
from lab.search.pruning import Pruner
from lab.search.sampling import Sampler, quiet_optuna
from lab.spec.meta_options import ASHA, PBT
from lab.spec.search_space import SearchSpace
from lab.spec.spec import Spec
from lab.store.checkpoints import checkpoint_frames
from lab.store.trial_record import is_settled, recipe
from lab.train.plan import evenly
from lab.train.resuming import differences

DRAWN_AT_ONCE = 1024
ROUNDS = 4
"""A sampler that learns gets at least this many rounds of packs."""


@dataclass
class Queued:
    """A pack in the order of judging."""

    numbers: list[int]
    roster: Roster
    before: "Queued | None"
    rungs_judged: int = 0


class Exploration:
    def __init__(
        self, spec: Spec, space: SearchSpace, ray: OnRay, numbers: Sequence[int], labels: dict[str, Any], rivals: int
    ) -> None:
        """`numbers` has the trial of each draw. `rivals` counts all the trials that share the machines."""
        self.spec, self.space, self.ray, self.numbers, self.labels = spec, space, ray, numbers, labels
        self.meta, self.path, self.rivals = spec.meta, ray.folder.path, rivals
        self.scheduler, self.sampler = spec.meta.search_scheduler, Sampler(space, spec)
        self.pruner = Pruner(spec, self.scheduler, self._most_frames()) if isinstance(self.scheduler, ASHA) else None
        self.placement = ray.placement.like(spec)
        self.results: dict[int, TrialResult] = {}
        """Of the trials that will not run again."""
        self.last: Queued | None = None

    def run(self) -> Routine:
        if isinstance(self.scheduler, PBT):
            yield from self._evolve(self._draw(range(len(self.numbers)), self.rivals), self.scheduler)
            return
        slots = max(1, self.placement.slots * len(self.numbers) // self.rivals)
        size, lag = self._wave(slots)
        waves: list[tuple[range, list[Running]]] = []
        for start in range(0, len(self.numbers), size):
            if len(waves) >= lag:
                draws, lives = waves[-lag]
                yield partial(_all_done, lives)
                for draw in draws if self.sampler.learns and not self.ray.out_of_time else ():
                    self.sampler.tell(draw, TrialResult(self.path, self.numbers[draw]))
            draws = range(start, min(start + size, len(self.numbers)))
            if self.ray.out_of_time:
                break
            entries = self._draw(
                draws, self.rivals if size >= len(self.numbers) else len(draws) * (slots if self.sampler.learns else 1)
            )
            waves.append((draws, [self.ray.dispatcher.spawn(self._live(entry)) for entry in entries]))
        yield partial(_all_done, [life for _, lives in waves for life in lives])

    def _wave(self, slots: int) -> tuple[int, int]:
        """How many trials are drawn together, and how many such waves may be under way."""
        if not self.sampler.learns:
            return DRAWN_AT_ONCE, 2
        size = self.placement.pack_size
        if self.meta.search_pack == "auto":
            size = max(1, min(size, len(self.numbers) // (ROUNDS * slots)))
        # Single trials that are pruned end at very different times, and the others should not wait for the longest.
        return size, slots * (3 if self.pruner and size == 1 and slots > 1 else 1)

    def _draw(self, draws: range, rivals: int) -> list[Queued]:
        specs, labels = {}, {}
        for draw in draws:
            result = TrialResult(self.path, number := self.numbers[draw])
            labels[number] = self.labels | {"searched": self.sampler.ask(draw, result.record.get("searched"))}
            labels[number] |= pydash.pick(result.record, "schedule")
            if is_settled(result.record):
                self.results[number] = result
                continue
            try:
                specs[number] = self.space.applied(self.spec, recipe(labels[number]))
            except SpecError as error:
                self.ray.refuse(number, str(error), labels[number])
                self.results[number] = TrialResult(self.path, number)
        packs = self.ray.packer.packs(labels, specs, rivals)
        busy = [count for pack in packs if (count := sum(number in specs for number in pack))] or [1]
        others = math.ceil((self.rivals - len(draws)) / max(busy))
        reservation = self.placement.reserve(len(busy) + others, max(busy))
        self.ray.board.expect(len(specs))
        entries = []
        for pack in packs:
            roster = Roster({k: specs[k] for k in pack if k in specs}, labels, reservation, budgeted=True)
            entries.append(Queued(pack, roster, self.last))
            self.last = entries[-1]
        return entries

    def _live(self, entry: Queued) -> Routine:
        """A pack from its first frame to its last."""
        for index, rung in enumerate(self.pruner.rungs if self.pruner else ()):
            assert self.pruner
            standings: dict[int, float] = {}
            yield from self._reach(entry, rung, standings)
            yield lambda: not entry.before or entry.before.rungs_judged > entry.rungs_judged
            if not self.ray.out_of_time:
                self._prune(entry, rung, standings, self.pruner)
            entry.rungs_judged = index + 1
        yield from self._finish(entry)

    def _prune(self, entry: Queued, rung: int, standings: dict[int, float], pruner: Pruner) -> None:
        with quiet_optuna():
            weak = pruner.judge(rung, task_key(TrialResult(self.path, entry.numbers[0]).spec), standings)
        for number, spec in entry.roster.specs.items():
            here = rung <= max(checkpoint_frames(self.path / f"t{number}"), default=0) < rung + spec.step_frames
            if not here:
                continue
            self.ray.open(entry.roster)
            if number in weak or entry.roster.trials[number].record.failures:
                entry.roster.trials[number].stop("pruned")

    def _reach(self, entry: Queued, frame: int, standings: dict[int, float]) -> Routine:
        """Trains it up to `frame`, unless it has been there, and adds how its trials then stood to `standings`."""
        roster, key = entry.roster, str(frame)
        records = {number: TrialResult(self.path, number).record for number in entry.numbers}
        going_on = [record for number, record in records.items() if number in roster.specs and not is_settled(record)]
        if any(key not in record.get("standings", {}) for record in going_on):
            yield from self.ray.advance(roster, frame)
            for trial in roster.open:
                trial.record_standing(frame)
                records[trial.number] = trial.record.data
        found = {number: record.get("standings", {}).get(key) for number, record in records.items()}
        standings |= {number: value for number, value in found.items() if value is not None}

    def _finish(self, entry: Queued) -> Routine:
        yield from self.ray.advance(entry.roster)
        for result in (TrialResult(self.path, number) for number in entry.roster.trials):
            if is_settled(result.record) or result.status == "failed":
                self.results[result.number] = result
        if entry.roster.trials:  # re-training may yet reorder the leaders
            discard_checkpoints(list(self.results.values()), max(self.meta.search_keep, self.meta.search_retrain))

    def _evolve(self, entries: list[Queued], options: PBT) -> Routine:
        interval = options.every(self.spec.session_frames)
        sessions = range(self.meta.max_session)
        for roster in (entry.roster for entry in entries):  # checkpoints are handed on group by group
            roster.groups = evenly(sessions, min(len(sessions), max(1, int(roster.reservation.cpu))))
            self.ray.open(roster)
        trials = {number: trial for entry in entries for number, trial in entry.roster.trials.items()}
        for frame in range(interval, self.spec.session_frames - self.spec.step_frames + 1, interval):
            standings: dict[int, float] = {}
            yield from self.ray.dispatcher.together(self._reach(one, frame, standings) for one in entries)
            if self.ray.out_of_time:
                break
            for weak, strong in parents(standings, options, self.meta.seed, frame).items():
                if weak in trials and all(
                    past["frame"] < frame for past in trials[weak].record.data.get("lineage", ())
                ):
                    self._take_after(trials[weak], TrialResult(self.path, strong), frame, options)
        yield from self.ray.dispatcher.together(map(self._finish, entries))

    def _take_after(self, weak: Trial, strong: TrialResult, frame: int, options: PBT) -> None:
        """The record is written last, so that after a kill all of this is done again."""
        searched = strong.record["searched"]
        values = perturbed(self.space, searched, options, f"{self.meta.seed} {frame} {weak.number}")
        try:
            before, after = (self.space.applied(self.spec, one).to_dict() for one in (searched, values))
            changed = {path: pydash.get(after, path) for path in differences(before, after)}
        except SpecError:
            values, changed = searched, {}
        schedule = strong.record.get("schedule") or [{"frame": 0, "values": searched}]
        labels = {"searched": values, "schedule": [*schedule, {"frame": frame, "values": changed | values}]}
        take_over(weak.folder, strong.path, len(strong.record["groups"]))
        weak.use(self.space.applied(self.spec, recipe(labels)))
        step = {"frame": frame, "parent": strong.number, "before": weak.record.data["searched"], "values": values}
        weak.record.data |= labels | {"lineage": [*weak.record.data.get("lineage", ()), step]}
        weak.record.write()
        self.ray.board.describe(weak.number, labels)

    def _most_frames(self) -> int:
        budgets = [value for one in self.space.dimensions if one.path == "env.max_frame" for value in one.examples()]
        specs = (self.space.applied(self.spec, {"env.max_frame": frames}) for frames in budgets)
        return max((spec.session_frames for spec in specs), default=self.spec.session_frames)


def discard_checkpoints(trials: list[TrialResult], keep: int) -> None:
    kept = {trial.number for rivals in standings_by_task(trials).values() for trial in rivals[:keep] if trial.scored}
    for trial in trials:
        if trial.number not in kept and is_settled(trial.record) and trial.status != "failed":
            shutil.rmtree(trial.path / "checkpoint", ignore_errors=True)


def _all_done(routines: list[Running]) -> bool:
    return all(running.done for running in routines)
