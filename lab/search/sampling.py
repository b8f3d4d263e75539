"""Draws each trial's values. A draw depends only on the seed, its place among the draws and earlier results."""

import contextlib
import inspect
import json
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from lab.core.errors import SpecError, describe
from lab.ops.streams import derive_seed
from lab.results.tasks import sets_task
from lab.results.trial import TrialResult
from lab.spec.meta_options import sampler_class
from lab.spec.search_space import Choices, SearchSpace
from lab.spec.spec import Spec

_RANDOM_START = 10
"""TPE draws this many trials at random first, or a third of a smaller search."""


def random_values(space: SearchSpace, seed: int, draw: int) -> dict[str, Any]:
    """Each path has a stream of its own, so adding one leaves the draws of the others as they were."""
    point = space.grid_point(draw)
    return {
        dimension.path: point[dimension.path]
        if dimension.path in point
        else dimension.at(random.Random(f"{seed} {draw} {dimension.path}").random())
        for dimension in space.dimensions
    }


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Sampler:
    """Optuna sees each range as its quantiles from 0 to 1, so that every distribution is modelled on its own scale.

    It would learn to pick the easiest task. So the task is drawn at random, and each task has a study of its own.
    A resume asks and tells in the same order again, which brings any sampler back to where it was.
    """

    def __init__(self, space: SearchSpace, spec: Spec) -> None:
        self.space, self.seed, named = space, spec.meta.seed, spec.meta.search_sampler
        self.arguments = dict(named) if isinstance(named, dict) else {"name": named}
        self.cls = sampler_class(self.arguments.pop("name"))
        self.drawn = [one for one in space.dimensions if one not in space.grid and not sets_task(one.path)]
        self.learns = bool(self.drawn) and self.cls is not optuna.samplers.RandomSampler
        self.axes: dict[str, BaseDistribution] = {
            one.path: CategoricalDistribution(range(len(one.values)))
            if isinstance(one, Choices)
            else FloatDistribution(0, 1)
            for one in self.drawn
        }
        tpe = self.cls is optuna.samplers.TPESampler and "n_startup_trials" not in self.arguments
        self.arguments |= {"n_startup_trials": 2} if tpe else {}
        self.at_random = min(_RANDOM_START, max(2, space.trials // 3)) if tpe else 0
        self.studies: dict[str, optuna.Study] = {}
        self.asked: dict[int, optuna.Trial] = {}

    @_quiet_optuna()
    def check(self) -> None:
        """Some samplers find that they lack a package, or cannot handle the space, only after a few trials."""
        try:
            study = self._new_study()
            for value in range(3 * self.learns):
                study.tell(study.ask(self.axes), value)
        except Exception as error:
            raise SpecError(
                f"meta.search_sampler: Optuna's {self.cls.__name__} cannot be used so ({describe(error)})."
            ) from None

    @_quiet_optuna()
    def ask(self, draw: int, recorded: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Values that were `recorded` before a resume stand, whatever the sampler would draw now."""
        values = dict(recorded or random_values(self.space, self.seed, draw))
        if not self.learns:
            return values
        task = json.dumps({path: value for path, value in values.items() if sets_task(path)})
        study = self.studies[task] = self.studies.get(task) or self._new_study()
        if draw >= self.at_random and (len(study.get_trials(False)) or len(self.studies) == 1):
            self.asked[draw] = study.ask(self.axes)
            drawn = values | self._decoded(self.asked[draw].params)
            if not recorded or drawn == values:
                return drawn
            study.tell(self.asked[draw], state=TrialState.FAIL)
        study.enqueue_trial(self._encoded(values))
        self.asked[draw] = study.ask(self.axes)
        return values

    @_quiet_optuna()
    def tell(self, draw: int, result: TrialResult) -> None:
        """TPE puts pruned trials below finished ones, and last of all those without a value, as failed ones are."""
        trial = self.asked.pop(draw)
        with contextlib.suppress(RuntimeError):  # how a sampler says that it has tried everything
            if result.unwrapped and not result.knows_env_return:
                trial.study.tell(trial, state=TrialState.FAIL)
            elif result.scored and result.finished and not result.excess:
                tie_break = 1e-6 * result.mean_return if abs(result.mean_return) < 1e300 else 0
                trial.study.tell(trial, result.merit + tie_break)
            else:
                if result.scored:
                    trial.report(-result.excess or result.merit, result.frames)
                trial.study.tell(trial, state=TrialState.PRUNED)

    def _new_study(self) -> optuna.Study:
        seeded = "seed" in inspect.signature(self.cls).parameters
        seed = {"seed": derive_seed(self.seed, len(self.studies)) % 2**32} if seeded else {}
        return optuna.create_study(direction="maximize", sampler=self.cls(**seed | self.arguments))

    def _decoded(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {
            one.path: one.values[params[one.path]] if isinstance(one, Choices) else one.at(params[one.path])
            for one in self.drawn
        }

    def _encoded(self, values: Mapping[str, Any]) -> dict[str, float]:
        return {
            one.path: one.values.index(values[one.path])
            if isinstance(one, Choices)
            else min(max(one.quantile_of(values[one.path]), 0.0), 1.0)
            for one in self.drawn
        }
