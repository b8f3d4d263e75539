"""The `meta` block, with the keys that steer a search, and the `study` block."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lab.core.errors import suggest
from lab.core.options import (
    Count,
    Fraction,
    NonNegative,
    Options,
    Positive,
    PositiveCount,
    Real,
    count_up_to,
    idle_if,
    key_error,
    match_name,
    one_of,
)

_MAX_SESSIONS, _MAX_EPISODES, MAX_TRIALS = 1024, 1_000_000, 100_000
_SMALLEST_SHARE = 0.001
_EVAL_ENV_KEYS = ("name", "kwargs", "wrappers", "max_t", "frame_skip", "curriculum")
_DEPTHS = {"agent": 3, "env": 2, "meta": 2}
"""A block that is written nested changes its keys one by one, down to this depth."""


def _tags(value: Any) -> Any:
    return [str(tag) if type(tag) in (int, float) else tag for tag in (value if isinstance(value, list) else [value])]


def _rising(scores: tuple[float, float]) -> tuple[float, float]:
    if scores[0] >= scores[1]:
        raise ValueError("should be [low, high], with the lower number first, also where low scores are good")
    return scores


class OtherEnvOptions(Options):
    env: dict[str, Any] = {}
    """Keys of `env` that differ here: name, kwargs (key by key), wrappers, max_t, frame_skip, curriculum."""

    @model_validator(mode="after")
    def _leaves_the_agent_as_it_is(self) -> Self:
        for key in self.env.keys() - set(_EVAL_ENV_KEYS):
            raise key_error(f"env.{key}", f"cannot differ in evaluation. {suggest(key, _EVAL_ENV_KEYS)}")
        return self


class FinalTestOptions(OtherEnvOptions):
    """A test that is played once, after the best policies and the winning trial have been chosen."""

    episodes: Annotated[int, *count_up_to(_MAX_EPISODES)] = 100
    """Episodes for each session."""


class EvalOptions(OtherEnvOptions):
    """Greedy evaluation, on envs of its own."""

    frequency: PositiveCount = 10_000
    """Frames between evaluations; there is always one at the end. By default a tenth of the run."""
    episodes: Annotated[Count, Field(le=_MAX_EPISODES)] = 10
    """Episodes for each session. 0 turns evaluation off, but for a last one where training returns would mislead."""
    final_episodes: Annotated[int, *count_up_to(_MAX_EPISODES)] | None = None
    """Episodes in the last evaluation, which gives the score. Null: `episodes`."""
    num_envs: Annotated[int, *count_up_to(4096)] = 10
    """The most envs that a session plays at once. Each plays a fixed share of the episodes."""
    max_t: PositiveCount | None = None
    """Cut an evaluation episode at this many steps. Null: only an episode that never seems to end is cut."""
    video: bool = False
    """Record an episode of each session at each evaluation."""

    def idle_keys(self) -> dict[str, str]:
        return idle_if(not self.episodes, "episodes is 0", "frequency", "final_episodes", "num_envs", "video")


class ScoreOptions(Options):
    """What picks the best policy and the best trial. A bare name will do."""

    name: str = "return"
    """A column of eval.csv: return, length, env_return, or `info.<key>`."""
    mode: Literal["max", "min"] = "max"
    """Whether the highest or the lowest is best."""

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1


class ValueChange(Options):
    """Values that hold from a frame on."""

    frame: PositiveCount
    """The frame."""
    values: dict[str, Any]
    """By dotted path. Only keys that can differ within a pack."""


class RunOptions(Options):
    max_session: Annotated[int, *count_up_to(_MAX_SESSIONS)] = 4
    """Sessions (seeds) in a trial."""
    seed: Count = 0
    """Every session's seed derives from this."""
    defaults: Annotated[Literal["1.1", "1.2"], BeforeValidator(str)] = "1.2"
    """The release whose defaults fill in the keys that are left out. A stored run keeps those that it began with."""
    log_frequency: PositiveCount = 1000
    """Frames between rows of train.csv. By default a hundredth of the run, with more rows early in a long one."""
    eval: EvalOptions = EvalOptions()
    """Greedy evaluation."""
    score: Annotated[ScoreOptions, BeforeValidator(lambda x: {"name": x} if isinstance(x, str) else x)] = ScoreOptions()
    """The column that picks the best policy, prunes trials and names the winner."""
    test: FinalTestOptions | None = None
    """A last evaluation, by which nothing is chosen."""
    baselines: dict[Annotated[str, Field(pattern=r"^\S(.*\S)?$")], str] = {}
    """Your own rules, by label: `module:name` or `file.py:name`. Each plays the episodes that the sessions play."""
    traces: bool | Literal["auto"] = "auto"
    """After training, record what the best policy does, for the report. auto: with baselines, a test or constraints."""
    checkpoint_frequency: PositiveCount | None = None
    """Frames between checkpoints. Null: about once a minute, or less often if that would cost over 3% of the time."""
    stop_at_return: Real | None = None
    """End a session once its last 100 training episodes, and then 100 greedy ones, reach this mean return."""
    random_baseline: bool = True
    """After training, score a random policy for the graphs and metrics, in at most a tenth of the trial's frames."""
    init_from: str | None = None
    """A run folder or a policy file whose weights and normaliser the sessions start from."""
    value_schedule: list[ValueChange] = []
    """Changes of the spec's values during the run. Population-based training writes its winner's here."""
    imports: list[str] = []
    """Modules, or `.py` files relative to the spec, to import first. `module:function` also calls the function."""
    trackers: list[Any] = []
    """Where to send live metrics: tracker names, or blocks with a `name` and that tracker's options."""
    compile: bool | Literal["auto"] = "auto"
    """Compile acting, updates and array envs. auto does from 1,000 frames on, and says nothing if a net cannot be."""
    overlap: bool = False
    """Collect the next round while learning from the last, on a second core. The policy that acts is a round old."""
    cores: PositiveCount | None = None
    """The most cores that the run uses, with all its trials. Null: all that the process may."""
    distributed: Literal[False, "shared", "synced"] = False
    """Make the sessions lock-free workers of one model, which share `env.max_frame` between them."""


class SearchResources(Options):
    """What each pack of trials reserves."""

    cpu: Positive | None = None
    """Cores, or a fraction of one. Null: the cores are shared out among the packs."""
    gpu: NonNegative | None = None
    """GPUs, or a fraction of one. Null: packs whose net may use a GPU are spread over all of them."""

    @model_validator(mode="after")
    def _can_be_reserved(self) -> Self:
        for key, amount in (("cpu", self.cpu), ("gpu", self.gpu)):
            if amount and (amount < _SMALLEST_SHARE or (amount > 1 and amount % 1)):
                raise key_error(key, f"should be a whole number, or from {_SMALLEST_SHARE} to 1 (it is {amount}).")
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


class LabelOptions(Options):
    tags: Annotated[list[str], BeforeValidator(_tags, list[str] | str)] = []
    """Your own labels, which `runs` shows and filters by."""
    notes: Annotated[str, Field(coerce_numbers_to_str=True)] = ""
    """Your own remarks, which head the report."""
    reference_scores: dict[str, Annotated[tuple[Real, Real], AfterValidator(_rising)]] = {}
    """For aggregates over envs: the scores that count as 0 and as 1, by an env's name or its label in a study."""


class MetaOptions(LabelOptions, SearchOptions, RunOptions):
    pass


def _labelled(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(label, str) for label in value):
        value = dict.fromkeys(value)
    if not isinstance(value, dict):
        return value
    for label, overrides in value.items():
        if not label.strip() or not label.isprintable():
            raise ValueError(f"a label should be some text on one line (it is {label!r:.40})")
        if not isinstance(overrides, dict | None):
            raise key_error(label, 'should be a block of overrides, such as {"agent.algorithm.gamma": 0.9}, or {}.')
    return {
        label: dict(pair for item in (own or {}).items() for pair in _dotted(*item)) for label, own in value.items()
    }


def _dotted(path: str, value: Any, nested: bool = False) -> Iterator[tuple[str, Any]]:
    depth = _DEPTHS.get(path.partition(".")[0], 0) + path.startswith("meta.eval")
    if isinstance(value, dict) and (nested or "." not in path) and path.count(".") + 1 < depth:
        for key, inner in value.items():
            yield from _dotted(f"{path}.{key}", inner, True)
    else:
        yield path, value


Labelled = Annotated[dict[str, dict[str, Any]], BeforeValidator(_labelled, dict[str, dict[str, Any]] | list[str])]


class StudyOptions(Options):
    """What the study mode trains: every variant on every env."""

    variants: Labelled = {}
    """Each label's overrides, by dotted path. `search` gives it a search block of its own."""
    envs: Labelled = {}
    """The same for each env. Its label is its `env.name`, unless its overrides set one."""
    tuning: Literal["each_env", "once"] = "each_env"
    """With a search block: choose a variant's values for each env, or once for all, by their mean rank."""
    tuning_sessions: Annotated[int, *count_up_to(_MAX_SESSIONS)] | None = None
    """Sessions in each trial of the tuning. Null: `meta.max_session`, as it was when the study began."""
