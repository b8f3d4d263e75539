"""The user's own metrics: values from `info`, summed up over each episode."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pydash import get

from lab.core.state import Stateful
from lab.env.boundary import EnvFault
from lab.env.options import EnvOptions
from lab.spaces.spaces import Columns, Spaces

UNASKED = {"is_success": "last"}
_COMBINED: Any = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "last": lambda _, x: x}
STEPS = " steps"
"""After a key whose value is the mean of several steps: how many."""


def _logged_keys(options: EnvOptions, form: str) -> dict[str, str]:
    return UNASKED | ({"win": "last", "loss": "last"} if form == "turn_based" else {}) | options.log_info


def value_in(info: Mapping[str, Any], key: str) -> Any:
    """A key with dots may be a path."""
    return info[key] if key in info else get(info, key) if "." in key else None


def costs_in(info: Mapping[str, Any], keys: Iterable[str]) -> np.ndarray:
    """One that the step does not mention is 0."""
    return np.array([np.asarray(value_in(info, key) or 0, float).item() for key in keys])


def expose_nans(costs: Any) -> None:
    """In place, for an env that logs all its copies at once. As infinity, a NaN is a fault and not an absent value."""
    costs[...] = np.where(np.isnan(costs), np.inf, costs)


def givers(info: Mapping[str, Any], key: str) -> Any:
    """Which envs of a vector env gave this key. Gymnasium fills in zeros for the others."""
    return info.get(f"_{key}", True) if key in info else get(info, "._".join(key.rsplit(".", 1)), True)


def numbers_in(
    info: Mapping[str, Any], key: str, options: EnvOptions, count: int = 1, strict: bool = True
) -> np.ndarray | None:
    """With NaN for the envs of a vector env that gave none. Raises EnvFault if a key of the spec's holds no numbers."""
    if (value := value_in(info, key)) is None:
        return None
    try:
        if not isinstance(value, str | bytes):
            numbers = np.asarray(value, float).reshape(count)
            given = givers(info, key)
            if strict and key in options.constraints and not np.isfinite(numbers).all(where=given):
                raise EnvFault("info", f"info[{key!r}] is {value!r:.40}, and a cost with a limit has to be finite.")
            return numbers if given is True else np.where(given, numbers, math.nan)
    except (TypeError, ValueError):
        pass
    if strict and key in options.log_info:
        raise EnvFault("info", f"info[{key!r}] is {value!r:.40}, and env.log_info needs one number.")
    return None


def keys_to_read(options: EnvOptions, form: str) -> list[str]:
    keys = _logged_keys(options, form)
    skips = options.frame_skip > 1 or bool(options.wrappers)
    return [*keys, *(key + STEPS for key, how in keys.items() if how == "mean" and skips)]


def logged_part(info: Mapping[str, Any], options: EnvOptions, strict: bool = True) -> dict[str, Any]:
    """Python's own numbers and flags, which stay as they are when the env uses its `info` again.

    Unless it is `strict`, any other value is left out, since a wrapper may yet make a number of it. So is a NaN,
    except as a cost with a limit, where it has to show as a fault.
    """
    given = (key for key in UNASKED | options.log_info if numbers_in(info, key, options, strict=strict) is not None)
    values = {key: np.asarray(value_in(info, key)).item() for key in given}
    return {key: value for key, value in values.items() if key in options.constraints or not math.isnan(value)}


def folded(parts: Sequence[Mapping[str, Any]], options: EnvOptions) -> dict[str, Any]:
    """The `logged_part` of several steps as that of one."""
    result: dict[str, Any] = {}
    for key, how in (UNASKED | options.log_info).items():
        if given := [part[key] for part in parts if key in part]:
            result[key] = sum(given) if how in ("sum", "mean") else functools.reduce(_COMBINED[how], given)
            result |= {key: result[key] / len(given), key + STEPS: len(given)} if how == "mean" else {}
    return result


class InfoLog(Stateful):
    """Sums up each seat's values over its episode. An env's result is the mean over its seats."""

    stored = "totals counts"

    def __init__(self, options: EnvOptions, spaces: Spaces, envs: int) -> None:
        self.keys = _logged_keys(options, spaces.form)
        self.totals, self.counts = np.zeros((2, envs, spaces.agents, len(self.keys)))
        # To say nothing of a cost or of a success is to say 0. Until a success has been seen, there may be no such key.
        self.always = [how == "sum" or key in spaces.flags for key, how in self.keys.items()]
        self.zero_if_absent = np.logical_or(self.always, [key in UNASKED for key in self.keys])
        self.averaged = np.array([how == "mean" for how in self.keys.values()])

    def add(self, values: Columns) -> None:
        for column, (key, how) in enumerate(self.keys.items()):
            if key in values:
                total, count = self.totals[..., column], self.counts[..., column]
                steps = np.fmax(values[key + STEPS], 1).reshape(total.shape) if key + STEPS in values else 1
                given = ~np.isnan(new := values[key].reshape(total.shape) * steps)
                total[...] = np.where(given, np.where(count, _COMBINED[how](total, new), new), total)
                count += given * steps

    def so_far(self, column: int) -> np.ndarray:
        """The sum of each seat's present episode."""
        return np.where(self.counts[..., column] > 0, self.totals[..., column], 0.0).reshape(-1)

    def summaries(
        self, totals: np.ndarray, counts: np.ndarray, places: tuple[np.ndarray, ...]
    ) -> list[dict[str, float]]:
        """The columns of the episodes that have ended at these `places` of a log."""
        if not (np.count_nonzero(counts) or any(self.always)):
            return [{} for _ in range(len(places[0]))]
        totals, counts = totals[places], counts[places]
        given = counts > 0
        values = np.where(given, totals / np.where(given & self.averaged, counts, 1), 0)
        means = values.sum(1) / np.where(self.zero_if_absent, given.shape[1], given.sum(1).clip(1))
        return [
            {
                f"info.{key}": mean
                for key, mean, known in zip(self.keys, *own, strict=True)
                if known and math.isfinite(mean)
            }
            for own in zip(means.tolist(), np.logical_or(given.any(1), self.always).tolist(), strict=True)
        ]
