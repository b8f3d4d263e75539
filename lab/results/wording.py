"""Numbers, spec values and paths as short text for people to read."""

import json
import math
from collections.abc import Sequence
from typing import Any

from lab.results.statistics import Estimate
from lab.results.trial import TrialResult


def number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def interval(estimate: Estimate) -> str:
    return "n/a" if math.isnan(estimate.low) else f"[{number(estimate.low)}, {number(estimate.high)}]"


def with_interval(estimate: Estimate) -> str:
    if math.isnan(estimate.value):
        return "n/a"
    return f"{number(estimate.value)} {'[n/a]' if math.isnan(estimate.low) else interval(estimate)}"


def duration(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:.3g} {unit}"


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit that suits a span of time, and its size in seconds."""
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 180 else ("s", 1)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def mixed_code(files: Sequence[str]) -> str:
    return f"This run was resumed with changed code, so its results mix versions of {brief(', '.join(files), 200)}."


def session_count(trial: TrialResult) -> str:
    return f"{len(trial.sessions)}" + (f" ({trial.failed_sessions} failed)" if trial.failed_sessions else "")


def distinct(labels: Sequence[str]) -> list[str]:
    """Number every label if any two are the same."""
    if len(set(labels)) == len(labels):
        return list(labels)
    return [f"{index}: {label}" for index, label in enumerate(labels, start=1)]


def exact(value: Any) -> str:
    """A spec value in full."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def brief(value: Any, limit: int = 40) -> str:
    """A spec value on one short line, with no control characters. A long one keeps both its ends."""
    text = number(value) if isinstance(value, float) else exact(value)
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[limit // 2 + 1 - limit :]}"


def short_paths(paths: Sequence[str]) -> dict[str, str]:
    """For each dotted path, its shortest ending that says what it is and is no other path's."""
    vague = {"name", "type", "start_val", "end_val", "start_step", "end_step"}

    def shorten(path: str) -> str:
        keys = path.split(".")
        for start in reversed(range(len(keys))):
            ending = ".".join(keys[start:])
            shared = any(other != path and f".{other}".endswith(f".{ending}") for other in paths)
            if not (shared or ending in vague or ending.isdigit()):
                return ending
        return path

    return {path: shorten(path) for path in paths}
