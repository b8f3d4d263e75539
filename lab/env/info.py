"""The user's own metrics: values from `info`, summed up over each episode."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydash import get

from lab.env.boundary import EnvFault
from lab.spec.env_options import EnvOptions
from lab.state import Stateful

UNASKED = {"is_success": "last"}
_COMBINED: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "last": lambda _, new: new,
}
Values = dict[str, np.ndarray]
"""By key, a number for each copy: NaN where it gave none."""


def logged_keys(options: EnvOptions, form: str) -> dict[str, str]:
    return UNASKED | ({"win": "last", "loss": "last"} if form == "duel" else {}) | options.log_info


def numbers_in(info: Mapping[str, Any], key: str, options: EnvOptions, count: int = 1) -> np.ndarray | None:
    """A key with dots may be a path. Raises EnvFault if one that the spec names holds anything else."""
    if (value := info[key] if key in info else get(info, key) if "." in key else None) is None:
        return None
    try:
        if not isinstance(value, str | bytes):
            return np.asarray(value, float).reshape(count)
    except (TypeError, ValueError):
        pass
    if key in options.log_info:
        raise EnvFault("info", f"info[{key!r}] is {value!r:.40}, and env.log_info needs one number.")
    return None


class InfoLog(Stateful):
    stored = "totals counts"

    def __init__(self, keys: Mapping[str, str], copies: int) -> None:
        self.keys, self.columns = keys, {key: column for column, key in enumerate(keys)}
        self.totals, self.counts = np.zeros((2, copies, len(keys)))

    def add(self, values: Values) -> None:
        for key, new in values.items():
            total, count = self.totals[:, self.columns[key]], self.counts[:, self.columns[key]]
            np.copyto(
                total, np.where(count, _COMBINED[self.keys[key]](total, new), new), where=(given := ~np.isnan(new))
            )
            count += given

    def take(self, copy: int) -> dict[str, float]:
        """The columns of an episode that has ended."""
        if not any(counts := self.counts[copy].tolist()):
            return {}
        self.counts[copy] = 0
        parts = zip(self.keys.items(), self.totals[copy].tolist(), counts, strict=True)
        found = {f"info.{key}": total / (count if how == "mean" else 1) for (key, how), total, count in parts if count}
        return {name: value for name, value in found.items() if math.isfinite(value)}
