"""The `search` block: which spec paths vary, and over what."""

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import pydash

from lab.core.errors import SpecError, blaming, suggest, warn
from lab.spec.load import with_values
from lab.spec.messages import as_json
from lab.spec.meta_options import MAX_TRIALS, PBT, SearchOptions
from lab.spec.packing import pack_key
from lab.spec.plain import search_leaves
from lab.spec.spec import AGENT_KEYS, Spec
from lab.spec.unused import Reasons, unused_in

_RANGES = ("uniform", "loguniform", "randint", "lograndint", "randn")
_SUFFIXES = ("grid_search", "choice", "normal", *_RANGES, *(f"q{name}" for name in _RANGES))
_FIXED = tuple(f"meta.{key}" for key in (*SearchOptions.model_fields, "imports", "trackers", "value_schedule"))
_SELECTORS = {path for part, key in AGENT_KEYS.items() for path in (f"agent.{part}", f"agent.{part}.{key}")}
_TAIL = 1e-9
_PARTNERS = 50
_USUAL_TRIALS = 12


@dataclass(frozen=True)
class Choices:
    path: str
    values: list[Any]
    grid: bool
    """Whether every value is tried, or one is drawn."""

    def at(self, quantile: float) -> Any:
        return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]

    def examples(self) -> list[Any]:
        return self.values


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`. With a step, its multiples among them."""

    path: str
    low: float
    high: float
    log: bool
    step: float | None

    def at(self, quantile: float) -> float:
        start, end = self._span()
        value = start + quantile * (end - start)
        value = math.exp(value) if self.log else value
        return min(max(_rounded(value, self.step), self.low), self.high)

    def quantile_of(self, value: float) -> float:
        start, end = self._span()
        return ((math.log(value) if self.log else value) - start) / (end - start)

    def examples(self) -> list[float]:
        # A draw from within, since both ends may be whole numbers where the rest are not.
        return [self.at(0.382), self.low, self.high if self.step else math.nextafter(self.high, self.low)]

    def _span(self) -> tuple[float, float]:
        margin = (self.step or 0) / 2  # so that the ends are as likely as their neighbours
        start, end = self.low - margin, self.high + margin
        return (math.log(start), math.log(end)) if self.log else (start, end)


@dataclass(frozen=True)
class NormalDraw:
    path: str
    distribution: NormalDist
    step: float | None

    def at(self, quantile: float) -> float:
        return _rounded(self.distribution.inv_cdf(min(max(quantile, _TAIL), 1 - _TAIL)), self.step)

    def quantile_of(self, value: float) -> float:
        return self.distribution.cdf(value)

    def examples(self) -> list[float]:
        """It has no ends to check, so a draw out of bounds fails its own trial."""
        return [self.at(0.5), self.at(0.4999)]


Dimension = Choices | Range | NormalDraw


@dataclass(frozen=True)
class SearchSpace:
    dimensions: list[Dimension]
    draws: int
    """For each point of the grid."""
    derived: Sequence[str] = ()
    """The keys whose defaults are worked out again for each trial."""

    def applied(self, spec: Spec, values: Mapping[str, Any]) -> Spec:
        """A trial's spec. An option that `values` reach into keeps the rest of its value."""
        touched = set(map(_option, values))
        # Swapping a component takes its defaults with it, and that needs them all in place.
        kept = ("agent.", "meta.distributed") if _SELECTORS & values.keys() else ()
        derived = [path for path in self.derived if _option(path) not in touched and not path.startswith(kept)]
        return with_values(replace(spec, search=None, study=None), values, derived)

    @property
    def grid(self) -> list[Choices]:
        return [dimension for dimension in self.dimensions if isinstance(dimension, Choices) and dimension.grid]

    @property
    def trials(self) -> int:
        return self.draws * math.prod(len(axis.values) for axis in self.grid)

    def grid_point(self, trial: int) -> dict[str, Any]:
        """The last axis varies fastest, and the whole grid is covered before any point comes again."""
        point = {}
        for axis in reversed(self.grid):
            trial, index = divmod(trial, len(axis.values))
            point[axis.path] = axis.values[index]
        return point


def with_usual_search(spec: Spec) -> Spec:
    """A spec without a search block gets its algorithm's, over the keys that it has and leaves at their defaults."""
    if spec.search:
        return spec
    filled, unused = spec.to_dict(), unused_in(spec.blocks())

    def is_open(path: str) -> bool:
        derived = any(_within(path, one) for one in spec.derived_paths)
        return derived and pydash.get(filled, path) is not None and path not in unused

    search = {leaf: x for leaf, x in spec.algorithm.cls.usual_search.items() if is_open(leaf.rpartition("__")[0])}
    counted = "max_trial" in spec.written["meta"] and not (spec.is_filled_in and spec.meta.max_trial == 1)
    return replace(spec, search=search).adjusted({} if counted else {"meta.max_trial": _USUAL_TRIALS})


def parse_search(spec: Spec, derived: Sequence[str] | None = None) -> SearchSpace:
    """Raises SpecError unless the block is well formed, and each choice and end of a range gives a valid spec."""
    with blaming(spec.source):
        derived = spec.derived_paths if derived is None else derived
        dimensions = _dimensions(spec)
        if "agent.algorithm.name" in derived and not any(one.path.startswith("env.") for one in dimensions):
            derived = [path for path in derived if not path.startswith("agent.")]  # Auto would choose the same again
        space = SearchSpace(dimensions, spec.meta.max_trial, derived)
        if space.trials > MAX_TRIALS:
            raise SpecError(
                f"search: the grid times meta.max_trial makes {space.trials:,} trials, and the limit is "
                f"{MAX_TRIALS:,}. Use fewer values, or __choice in place of __grid_search."
            )
        for other, path in itertools.combinations((one.path for one in space.dimensions), 2):
            if _within(path, other) or _within(other, path):
                raise SpecError(f"search.{path}: overlaps search.{other}, so one would overwrite the other. Keep one.")
        _check_values(spec, space)
        if isinstance(spec.meta.search_scheduler, PBT):
            _check_population(spec, space, spec.meta.search_scheduler)
        warn_of_unused_dimensions(spec, lambda trial: unused_in(trial.blocks()))
        return space


def _dimensions(spec: Spec) -> list[Dimension]:
    if spec.search and not isinstance(spec.search, dict):
        raise SpecError(f"search: should be a block of keys (it is {spec.search!r:.80}).")
    if dimensions := [_dimension(*leaf) for leaf in search_leaves(spec.search or {})]:
        return dimensions
    raise SpecError(
        'search: there is nothing to search. Add a block such as "search": '
        '{"agent.algorithm.gamma__uniform": [0.9, 0.999]}, and set meta.max_trial.'
    )


def _dimension(leaf: str, arguments: Any) -> Dimension:
    key = leaf.rpartition(".")[2]
    path, separator, suffix = leaf.rpartition("__")
    if not separator:
        meant = [f"{key.removesuffix(f'_{known}')}__{known}" for known in _SUFFIXES if key.endswith(f"_{known}")]
        fix = f"Did you mean {meant[0]!r}?" if meant else f"Write it as in {key}__choice: [...]."
        raise SpecError(f"search.{leaf}: needs two underscores and a suffix that says how to draw it. {fix}")
    with blaming(f"search.{leaf}"):
        if suffix not in _SUFFIXES:
            raise SpecError(f"unknown suffix {suffix!r}. {suggest(suffix, _SUFFIXES)}")
        block, _, key = path.partition(".")
        if block not in ("agent", "env", "meta") or not key:
            raise SpecError("should name a key inside agent, env or meta.")
        if any(_within(path, fixed) for fixed in _FIXED):
            raise SpecError("is the same for every trial of a search. Set it in meta.")
        if suffix not in ("choice", "grid_search"):
            return _numeric(path, suffix, arguments)
        if not isinstance(arguments, list) or not arguments:
            raise SpecError(f"should be a list of one or more values (it is {arguments!r:.80}).")
        return Choices(path, arguments, suffix == "grid_search")


def _numeric(path: str, suffix: str, arguments: Any) -> Range | NormalDraw:
    normal, whole, log = suffix.endswith(("randn", "normal")), suffix.endswith("int"), "log" in suffix
    names = [*(("mean", "std") if normal else ("low", "high")), *(["step"] if suffix.startswith("q") else [])]
    numbers = [_number(item) for item in arguments] if isinstance(arguments, list) else []
    if len(numbers) != len(names) or not all(math.isfinite(x) and (not whole or x == int(x)) for x in numbers):
        kind = "whole numbers" if whole else "numbers"
        raise SpecError(f"should be the {kind} [{', '.join(names)}] (it is {arguments!r:.80}).")
    first, second, step = numbers[0], numbers[1], numbers[2] if len(numbers) == 3 else None
    if step is not None and step <= 0:
        raise SpecError(f"its step should be above 0 (it is {step}).")
    if normal:
        if second <= 0:
            raise SpecError(f"its std should be above 0 (it is {second}).")
        return NormalDraw(path, NormalDist(first, second), step)
    if first >= second:
        raise SpecError(f"its low should be below its high (they are {first} and {second}).")
    if log and first <= 0:
        raise SpecError(f"its low should be above 0 on a log scale (it is {first}).")
    if not math.isfinite((float(second) - float(first)) / (step or 1)):
        raise SpecError("spans more than can be drawn from. Narrow it.")
    if step is None:
        return Range(path, first, second - 1, log, 1) if whole else Range(path, first, second, log, None)
    lowest, highest = math.ceil(round(first / step, 9)), math.floor(round(second / step, 9))
    lowest = max(lowest, 1) if log else lowest
    if lowest > highest:
        raise SpecError(f"no multiple of {step} lies between {first} and {second}. Choose a smaller step.")
    return Range(path, _rounded(lowest * step, step), _rounded(highest * step, step), log, step)


def _number(item: Any) -> float:
    """NaN for what is not a number. Text such as "1e-3" counts, as it does in any option."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = math.nan if isinstance(item, bool) else float(item)
        return int(number) if number.is_integer() else number
    return math.nan


def _rounded(value: float, step: float | None) -> float:
    if step is None:
        return value
    multiple = round(value / step) * step
    return multiple if isinstance(step, int) else float(f"{multiple:.12g}")  # 0.3, not 0.30000000000000004


def _option(path: str) -> str:
    """The key of a component, of `env` or of `meta` that the path lies in."""
    keys = path.replace("[", ".").split(".")
    return ".".join(keys[: 3 if keys[0] == "agent" or keys[1:2] == ["eval"] else 2])


def _within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))


def _check_values(spec: Spec, space: SearchSpace) -> None:
    """A value is refused only if no other searched value mends it, as an optimiser's name may for its options."""
    dimensions = space.dimensions
    typical = {dimension.path: dimension.examples()[0] for dimension in dimensions}
    partners = [{other.path: value} for other in dimensions for value in other.examples()][:_PARTNERS]
    for dimension in dimensions:
        for value in dimension.examples():
            own = {dimension.path: value}
            problem = _problem(spec, space, own)
            if problem and all(_problem(spec, space, others | own) for others in (typical, *partners)):
                text = f"{value:.12g}" if isinstance(value, float) else as_json(value)
                raise SpecError(f"search.{dimension.path}: cannot be {text}: {problem}")


def _check_population(spec: Spec, space: SearchSpace, options: PBT) -> None:
    meta, interval = spec.meta, options.every(spec.session_frames)
    for key in ("stop_at_return", "distributed", "value_schedule"):
        if getattr(meta, key) != type(meta).model_fields[key].default:
            raise SpecError(f"meta.{key}: does not go with pbt, whose trials hand their sessions on. Remove one.")
    if space.trials < 2:
        raise SpecError("meta.max_trial: is the size of pbt's population, so it should be 2 or more. Try 16.")
    shortest = max(spec.step_frames, min(meta.log_frequency, meta.eval.frequency if meta.eval.episodes else math.inf))
    if not shortest <= interval <= spec.session_frames - spec.step_frames:
        raise SpecError(
            f"meta.search_scheduler.interval: should be at least the {shortest:,} frames between logged returns, and "
            f"less than env.max_frame (it is {interval:,})."
        )
    typical = {one.path: one.examples()[0] for one in space.dimensions}
    for one in space.dimensions:
        tried = (typical | {one.path: value} for value in one.examples())
        keys = {pack_key(space.applied(spec, values)) for values in tried if not _problem(spec, space, values)}
        if len(keys) > 1 or one.path.startswith("meta."):
            raise SpecError(
                f"search.{one.path}: pbt changes values while a trial trains, which this key does not allow. Search "
                'keys that `list` marks with "Packs", or declare your own option as lab.PerRow[float].'
            )


def warn_of_unused_dimensions(spec: Spec, find: Callable[[Spec], Reasons]) -> None:
    """Of the searched paths in what `find` calls unused, with every dimension at its first or its last value."""
    with contextlib.suppress(SpecError):  # for parse_search to refuse
        dimensions, unused = _dimensions(spec), Reasons()
        for end in (0, -1):
            with contextlib.suppress(SpecError):
                unused |= find(with_values(spec, {one.path: one.examples()[end] for one in dimensions}))
        searched = {one.path: why for one in dimensions for path, why in unused.items() if _within(one.path, path)}
        for path, why in searched.items():
            warn(spec.source, f"search.{path}: has no effect where {why}.")


def _problem(spec: Spec, space: SearchSpace, values: dict[str, Any]) -> str | None:
    try:
        space.applied(spec, values)
    except SpecError as error:
        return str(error).removeprefix(f"{spec.source}: ")
    return None
