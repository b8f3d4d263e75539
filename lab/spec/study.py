"""The `study` block: variants by envs, each pair of which is a cell with a spec of its own."""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydash

from lab.core.errors import SpecError, blaming, suggest, warn
from lab.spec.load import spec_from_dict
from lab.spec.messages import validate
from lab.spec.meta_options import MAX_TRIALS, PBT, LabelOptions, SearchOptions, StudyOptions
from lab.spec.search_space import SearchSpace, parse_search
from lab.spec.spec import Spec

_MAX_CELLS = 2000
_COMMON = (*SearchOptions.model_fields, "seed", "max_session", "imports", "defaults", *LabelOptions.model_fields)


@dataclass(frozen=True)
class Cell:
    variant: str
    env: str
    spec: Spec
    space: SearchSpace | None
    """What is tuned, if anything."""


def study_options(spec: Spec) -> StudyOptions:
    with blaming(spec.source):
        if not spec.study:
            raise SpecError(
                'study: there is nothing to study. Add a block such as "study": {"variants": {"usual": {}, '
                '"short-sighted": {"agent.algorithm.gamma": 0.9}}, "envs": {"CartPole-v1": {}}}.'
            )
        return validate(StudyOptions, spec.study, "study")


def study_cells(spec: Spec, derived: Sequence[str] | None = None) -> list[Cell]:
    """Env by env. Raises SpecError unless each has a valid spec, and all are given the same chance."""
    derived = spec.derived_paths if derived is None else derived
    options, base = study_options(spec), spec.without(["study", *derived])
    variants, envs = options.variants or {spec.algorithm.name: {}}, options.envs or {spec.env.name: {}}
    with blaming(spec.source):
        if (count := len(variants) * len(envs)) > _MAX_CELLS:
            raise SpecError(f"study: has {count:,} cells, and the limit is {_MAX_CELLS:,}. Split it.")
        for kind, labelled in (("variants", variants), ("envs", envs)):
            for label, overrides in labelled.items():
                _check_paths(f"study.{kind}.{label}", overrides)
        for label in spec.meta.reference_scores:
            if label not in (names := [*envs, *(str(own.get("env.name", name)) for name, own in envs.items())]):
                raise SpecError(f"meta.reference_scores.{label}: is no env of the study. {suggest(label, names)}")
        cells = []
        for (env, of_env), (variant, of_variant) in itertools.product(envs.items(), variants.items()):
            # A whole block comes before the keys in it, whichever of the two sets them.
            values = dict(sorted(({"env.name": env} | of_env | of_variant).items(), key=lambda x: x[0].count(".")))
            with warnings.catch_warnings():  # a variant may well switch off what the others use
                warnings.filterwarnings("ignore", f".*: (?!{'|'.join(map(re.escape, values))})\\S+: has no effect,")
                own = spec_from_dict(base, values, source=f"{spec.source}: study ({variant} on {env})")
            cells.append(Cell(variant, env, own, parse_search(own) if own.search else None))
        _check_fairness(spec, options, cells)
    return cells


def _check_paths(where: str, overrides: Mapping[str, Any]) -> None:
    for path in overrides:
        block, _, key = path.partition(".")
        if block not in ("agent", "env", "meta", "search") or (not key and block != "search"):
            raise SpecError(f"{where}: {path!r} should be search, or a dotted path into agent, env or meta.")
        if block == "meta" and key.partition(".")[0] in _COMMON:
            raise SpecError(f"{where}: {path} is the same for the whole study. Set it in meta.")


def _check_fairness(spec: Spec, options: StudyOptions, cells: Sequence[Cell]) -> None:
    tuned = [cell for cell in cells if cell.space]
    if not tuned:
        for key in options.model_fields_set & {"tuning", "tuning_sessions"}:
            warn(spec.source, f"study.{key}: has no effect, since there is no search.")
        return
    if spec.meta.search_time_budget:
        raise SpecError("meta.search_time_budget: would give a study's variants unequal tuning. Use meta.max_trial.")
    if sum(cell.space.trials for cell in tuned if cell.space) > MAX_TRIALS:
        raise SpecError(f"meta.max_trial: the study would have over {MAX_TRIALS:,} trials. Lower it.")
    for on_env in pydash.group_by(tuned, lambda cell: cell.env).values():
        if len(budgets := {cell.space.trials: cell.variant for cell in on_env if cell.space}) > 1:
            counts = " and ".join(f"{variant} {count}" for count, variant in budgets.items())
            raise SpecError(
                f"search: the variants would get unequal numbers of trials ({counts}). Give their grids the same "
                "size, or use __choice in place of __grid_search."
            )
    if options.tuning == "once":
        if spec.meta.search_sampler != "random" or isinstance(spec.meta.search_scheduler, PBT):
            raise SpecError(
                'study.tuning: "once" tries the same draws on every env, so it needs the random sampler, and no pbt.'
            )
        for own in pydash.group_by(cells, lambda cell: cell.variant).values():
            if any(cell.spec.search != own[0].spec.search for cell in own):
                raise SpecError(
                    'study.tuning: "once" needs one search block for all envs. Remove those under study.envs.'
                )
