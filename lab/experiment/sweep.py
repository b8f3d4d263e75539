"""The drawn trials of a search: drawn, packed and trained, with pruning or as a population.

It begins from whatever the run folder holds, and decides the same way again, so a resume takes the same path. No
verdict depends on which worker was quicker: each waits for a fixed set of results, and holds no worker meanwhile.
"""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pydash

from lab.core.errors import SpecError
from lab.experiment.dispatcher import Condition, Dispatcher, PackHandle, Routine
from lab.experiment.trial import Trial
from lab.results.ranking import standings_by_task
from lab.results.tasks import task_key
from lab.results.trial import TrialResult
from lab.search.placement import form_packs
from lab.search.sampling import Sampler
from lab.search.schedulers import Pruner, parents, perturbed
from lab.spec.meta_options import ASHA, MAX_TRIALS, PBT
from lab.spec.search_space import SearchSpace
from lab.spec.spec import Spec
from lab.store.checkpoints import checkpoint_frames
from lab.store.trial_record import is_settled, recipe
from lab.train.checkpointing import take_over
from lab.train.plan import evenly
from lab.train.resuming import differences

_DRAWN_AT_ONCE = 1024
_ROUNDS = 4
"""A sampler that learns gets at least this many rounds of packs."""


class Sweep:
    def __init__(
        self,
        spec: Spec,
        space: SearchSpace,
        dispatcher: Dispatcher,
        numbers: Sequence[int],
        labels: dict[str, Any],
        competing: int,
    ) -> None:
        """`numbers` has the trial of each draw. `competing` counts all the trials that share the machines."""
        self.spec, self.space, self.dispatcher, self.numbers, self.labels = spec, space, dispatcher, numbers, labels
        self.meta, self.path, self.competing = spec.meta, dispatcher.folder.path, competing
        self.scheduler, self.sampler = spec.meta.search_scheduler, Sampler(space, spec)
        self.pruner = Pruner(spec, self.scheduler, self._most_frames()) if isinstance(self.scheduler, ASHA) else None
        self.placement = dispatcher.placement.like(spec)
        self.results: dict[int, TrialResult] = {}
        """Of the trials that will not run again."""
        self.pack_count, self.judged = 0, Counter[int]()  # how many packs there are, and have been judged at each rung

    def run(self) -> Routine:
        if isinstance(self.scheduler, PBT):
            yield from self._evolve(self._draw(range(len(self.numbers)), self.competing), self.scheduler)
            return
        slots = max(1, self.placement.slots * len(self.numbers) // self.competing)
        size, lag = self._wave(slots)
        waves: list[tuple[range, Condition]] = []
        for start in range(0, len(self.numbers), size):
            if len(waves) >= lag:
                yield waves[-lag][1]
                for draw in waves[-lag][0] if self.sampler.learns and not self.dispatcher.out_of_time else ():
                    self.sampler.tell(draw, TrialResult(self.path, self.numbers[draw]))
            if self.dispatcher.out_of_time:
                break
            draws = range(start, min(start + size, len(self.numbers)))
            at_once = len(draws) * (slots if self.sampler.learns else 1)
            packs = self._draw(draws, self.competing if size >= len(self.numbers) else at_once)
            routines = (self._train(pack, place) for place, pack in enumerate(packs, self.pack_count))
            waves.append((draws, self.dispatcher.spawn(routines)))
            self.pack_count += len(packs)
        yield from (ended for _, ended in waves)

    def _wave(self, slots: int) -> tuple[int, int]:
        """How many trials are drawn together, and how many such waves may be under way."""
        if not self.sampler.learns:
            return _DRAWN_AT_ONCE, 2
        size = self.placement.pack_size
        if self.meta.search_pack == "auto":
            size = max(1, min(size, len(self.numbers) // (_ROUNDS * slots)))
        # Single trials that are pruned end at very different times, and the others should not wait for the longest.
        return size, slots * (3 if self.pruner and size == 1 and slots > 1 else 1)

    def _draw(self, draws: range, competing: int) -> list[PackHandle]:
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
                self.dispatcher.refuse(number, str(error), labels[number])
                self.results[number] = TrialResult(self.path, number)
        formed = form_packs(self.dispatcher.folder, self.dispatcher.placement, labels, specs, competing)
        busy = [count for pack in formed if (count := sum(number in specs for number in pack))] or [1]
        others = math.ceil((self.competing - len(draws)) / max(busy))
        reservation = self.placement.reserve(len(busy) + others, max(busy))
        self.dispatcher.board.total += len(specs)
        packs = [
            PackHandle(
                {k: specs[k] for k in pack if k in specs}, {k: labels[k] for k in pack}, reservation, budgeted=True
            )
            for pack in formed
        ]
        for pack in packs if 0 < reservation.gpu < 1 and self.placement.asked.gpu is None else ():
            if pack.specs:  # its sizes may be larger than those that the search was planned for
                own = self.dispatcher.placement.like(next(iter(pack.specs.values())))
                pack.reservation = reservation.with_gpu(own.reserve(MAX_TRIALS, len(pack.specs)).gpu)
        return packs

    def _train(self, pack: PackHandle, place: int) -> Routine:
        """A pack from its first frame to its last. At each rung, packs are judged in the order of their `place`."""
        for rung in self.pruner.rungs if self.pruner else ():
            standings: dict[int, float] = {}
            yield from self._reach(pack, rung, standings)
            yield lambda rung=rung: self.judged[rung] == place  # type: ignore[misc]
            if self.pruner and not self.dispatcher.out_of_time:
                task = task_key(TrialResult(self.path, min(pack.labels)).spec)
                self._prune(pack, rung, self.pruner.judge(rung, task, standings))
            self.judged[rung] += 1
        yield from self._finish(pack)

    def _prune(self, pack: PackHandle, rung: int, weak: list[int]) -> None:
        for number, spec in pack.specs.items():
            if rung <= max(checkpoint_frames(self.path / f"t{number}"), default=0) < rung + spec.step_frames:
                self.dispatcher.open(pack)
                if number in weak or pack.trials[number].record.failures:
                    pack.trials[number].stop("pruned")

    def _reach(self, pack: PackHandle, frame: int, standings: dict[int, float]) -> Routine:
        """Trains it up to `frame`, unless it has been there, and adds how its trials then stood to `standings`."""
        key, records = str(frame), {number: TrialResult(self.path, number).record for number in pack.labels}
        going_on = [record for number, record in records.items() if number in pack.specs and not is_settled(record)]
        if any(key not in record.get("standings", {}) for record in going_on):
            yield from self.dispatcher.advance(pack, frame)
            for trial in pack.open:
                trial.record_standing(frame)
                records[trial.number] = trial.record.data
        found = {number: record.get("standings", {}).get(key) for number, record in records.items()}
        standings |= {number: value for number, value in found.items() if value is not None}

    def _finish(self, pack: PackHandle) -> Routine:
        yield from self.dispatcher.advance(pack)
        for result in (TrialResult(self.path, number) for number in pack.trials):
            if is_settled(result.record) or result.status == "failed":
                self.results[result.number] = result
        if pack.trials:  # re-training may yet reorder the leaders
            discard_checkpoints(list(self.results.values()), max(self.meta.search_keep, self.meta.search_retrain))

    def _evolve(self, packs: list[PackHandle], options: PBT) -> Routine:
        interval, sessions = options.every(self.spec.session_frames), range(self.meta.max_session)
        for pack in packs:  # checkpoints are handed on group by group
            pack.groups = evenly(sessions, min(len(sessions), max(1, int(pack.reservation.cpu))))
            self.dispatcher.open(pack)
        trials = {number: trial for pack in packs for number, trial in pack.trials.items()}
        for frame in range(interval, self.spec.session_frames - self.spec.step_frames + 1, interval):
            standings: dict[int, float] = {}
            yield self.dispatcher.spawn(self._reach(pack, frame, standings) for pack in packs)
            if self.dispatcher.out_of_time:
                break
            for weak, strong in parents(standings, options, self.meta.seed, frame).items():
                if weak in trials and all(at["frame"] < frame for at in trials[weak].record.data.get("lineage", ())):
                    self._take_after(trials[weak], TrialResult(self.path, strong), frame, options)
        yield self.dispatcher.spawn(map(self._finish, packs))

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
        weak.take_after(self.space.applied(self.spec, recipe(labels)), labels, frame, strong.number)

    def _most_frames(self) -> int:
        budgets = [value for one in self.space.dimensions if one.path == "env.max_frame" for value in one.examples()]
        specs = (self.space.applied(self.spec, {"env.max_frame": frames}) for frames in budgets)
        return max((spec.session_frames for spec in specs), default=self.spec.session_frames)


def discard_checkpoints(trials: list[TrialResult], keep: int) -> None:
    kept = {trial.number for ranked in standings_by_task(trials).values() for trial in ranked[:keep] if trial.scored}
    for trial in trials:
        if trial.number not in kept and is_settled(trial.record) and trial.status != "failed":
            shutil.rmtree(trial.path / "checkpoint", ignore_errors=True)
