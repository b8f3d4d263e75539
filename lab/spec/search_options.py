"""The keys of `meta` that steer a search, and the outline of the `search` block."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lab.core.options import (
    Count,
    Fraction,
    NonNegative,
    Options,
    Positive,
    PositiveCount,
    Real,
    count_up_to,
    key_error,
    match_name,
    one_of,
)

MAX_TRIALS = 100_000
SMALLEST_SHARE = 0.001


class SearchResources(Options):
    """What each pack of trials reserves."""

    cpu: Positive | None = None
    """Cores, or a fraction of one. Null: the cores are shared out among the packs."""
    gpu: NonNegative | None = None
    """GPUs, or a fraction of one. Null: packs whose net may use a GPU are spread over all of them."""

    @model_validator(mode="after")
    def _can_be_reserved(self) -> Self:
        for key, amount in (("cpu", self.cpu), ("gpu", self.gpu)):
            if amount and (amount < SMALLEST_SHARE or (amount > 1 and amount % 1)):
                raise key_error(key, f"should be a whole number, or from {SMALLEST_SHARE} to 1 (it is {amount}).")
        return self


class ASHA(Options):
    """Stops weak trials early, by the mean over their sessions (Li et al. 2020)."""

    name: Literal["asha"] = "asha"
    grace_period: PositiveCount | None = None
    """Frames that every trial gets. Null: a tenth of a session's frames."""
    reduction_factor: Annotated[Real, Field(ge=1.1)] = 3
    """One in this many trials goes on at each rung, and each rung is this many times further than the last."""


class PBT(Options):
    """Population-based training (Jaderberg et al. 2017)."""

    name: Literal["pbt"] = "pbt"
    interval: PositiveCount | None = None
    """Frames between the rounds in which weak trials take after strong ones. Null: a tenth of a session's frames."""
    quantile: Annotated[Real, Field(gt=0, le=0.5)] = 0.25
    """The share of the trials that count as weak, and as strong."""
    perturbation: Annotated[Real, Field(gt=0, le=1)] = 0.1
    """How far a value moves up or down, as a share of its range on its own scale."""
    resample_probability: Fraction = 0.25
    """The chance that a value is drawn afresh instead."""

    def every(self, frames: int) -> int:
        return self.interval or max(1, frames // 10)


SCHEDULERS = (ASHA, PBT)


def search_leaves(block: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted path with its suffix, and its arguments."""
    for key, value in block.items():
        nests = isinstance(value, dict) and "__" not in str(key)
        yield from search_leaves(value, f"{prefix}{key}.") if nests else [(f"{prefix}{key}", value)]


def sampler_class(name: Any) -> Any:
    """One of Optuna's, with or without `Sampler` at the end of its name."""
    from optuna import samplers

    known = [one.removesuffix("Sampler") for one in samplers.__all__ if re.fullmatch("(?!Base).+Sampler", one)]
    return getattr(samplers, match_name(re.sub("(?i)sampler$", "", str(name)), known) + "Sampler")


def _sampler(value: Any) -> Any:
    if value not in ("random", "tpe"):
        if isinstance(value, dict) and "name" not in value:
            raise key_error("name", 'is required, as in {"name": "tpe", "multivariate": true}.')
        sampler_class(value["name"] if isinstance(value, dict) else value)
    return value


class SearchOptions(Options):
    max_trial: Annotated[int, *count_up_to(MAX_TRIALS)] = 1
    """Draws from the search space, for each point of its grid."""
    search_sampler: Annotated[str | dict[str, Any], BeforeValidator(_sampler)] = "random"
    """random, tpe, any other sampler of Optuna's, or a block with its `name` and arguments."""
    search_scheduler: Annotated[Options, *one_of(*SCHEDULERS)] | None = None
    """`{}` stops weak trials early, and `{"name": "pbt"}` turns on population-based training."""
    search_pack: Literal["auto"] | PositiveCount = "auto"
    """The most trials that train as one batch. 1 trains each alone."""
    search_resources: SearchResources = SearchResources()
    """What each pack of trials reserves."""
    search_time_budget: Positive | None = None
    """Seconds after which running trials stop and no more are drawn. Re-training comes on top."""
    search_retrain: Count = 3
    """How many of the best trials have a run-off on fresh seeds. Its winner is scored on others. 0 turns that off."""
    search_keep: Count = 3
    """How many of the best trials keep their checkpoints. Every trial keeps its policies."""
