"""The keys of `meta` that steer a search."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from lab.options import Count, NonNegative, Options, Positive, PositiveCount, Real, count_up_to, key_error

MAX_TRIALS = 100_000
SMALLEST_SHARE = 0.001


class SearchResources(Options):
    """What each trial reserves."""

    cpu: Positive | None = None
    """Cores, or a fraction of one. Null: the cores are shared out among the trials."""
    gpu: NonNegative | None = None
    """GPUs, or a fraction of one. Null: trials whose net may use a GPU are spread over all of them."""

    @model_validator(mode="after")
    def _can_be_reserved(self) -> Self:
        for key, amount in (("cpu", self.cpu), ("gpu", self.gpu)):
            if amount and (amount < SMALLEST_SHARE or (amount > 1 and amount % 1)):
                raise key_error(key, f"should be a whole number, or from {SMALLEST_SHARE} to 1 (it is {amount}).")
        return self


class SearchScheduler(Options):
    """Early stopping by ASHA, on the mean over a trial's sessions."""

    grace_period: PositiveCount | None = None
    """Frames that every trial gets. Null: a tenth of a session's frames."""
    reduction_factor: Annotated[Real, Field(ge=1.1)] = 3
    """One in this many trials goes on at each rung, and each rung is this many times further than the last."""


class SearchOptions(Options):
    max_trial: Annotated[int, *count_up_to(MAX_TRIALS)] = 1
    """Draws from the search space, for each point of its grid."""
    search_sampler: Literal["random", "tpe"] = "random"
    """How values are drawn: independently, or by Optuna's TPE from the scores so far."""
    search_scheduler: SearchScheduler | None = None
    """Stop weak trials early. `{}` turns this on with its defaults."""
    search_resources: SearchResources = SearchResources()
    """What each trial reserves."""
    search_time_budget: Positive | None = None
    """Seconds after which running trials stop and no more are drawn. Re-training comes on top."""
    search_retrain: Count = 3
    """How many of the best trials are trained again on fresh seeds. 0 turns that off."""
    search_keep: Count = 3
    """How many of the best trials keep their checkpoints. Every trial keeps its policies."""
