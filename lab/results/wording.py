"""Numbers, spec values, paths and labels as short text for people to read."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from typing import Any

CONTEXT = 12
"""How many characters a shortened label keeps of what it has in common with the others."""


def number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def rough(value: float) -> str:
    return number(float(f"{value:.3g}"))


def supported(value: float, margin: float) -> str:
    """Down to the second digit of the margin."""
    if not (math.isfinite(value) and margin > abs(value) * 1e-6 and 1e-8 < margin < 1e12):
        return number(value)
    decimals = 1 - math.floor(math.log10(margin))
    return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"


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


def exact(value: Any) -> str:
    """A spec value in full."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def brief(value: Any, limit: int = 40) -> str:
    """A spec value on one short line, with no control characters. A long one keeps both its ends."""
    text = number(value) if isinstance(value, float) else exact(value)
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[limit // 2 + 1 - limit :]}"


def distinct(labels: Sequence[str]) -> list[str]:
    """Numbers every label if any two are the same."""
    if len(set(labels)) == len(labels):
        return list(labels)
    return [f"{index}: {label}" for index, label in enumerate(labels, start=1)]


def shortened(texts: Sequence[str], limit: int) -> list[str]:
    """Long ones lose what all have in common first, and go past the limit rather than become alike."""
    whole = [brief(text, len(text)) for text in texts]
    if len(set(whole)) > 1 and max(map(len, whole)) > limit:
        head = _common_start(whole)
        tail = _common_start([text[len(head) :][::-1] for text in whole])[::-1]
        whole = [brief(head, CONTEXT) + text[len(head) :].removesuffix(tail) + brief(tail, CONTEXT) for text in whole]
    while len(set(short := [brief(text, limit) for text in whole])) < len(set(whole)):
        limit += CONTEXT // 2
    return short


def _common_start(texts: Sequence[str]) -> str:
    return "".join(own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, zip(*texts, strict=False)))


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


def wrapped(text: str, width: int) -> list[str]:
    """In lines that break between words, or else within a name such as LunarLanderContinuous-v3."""
    lines = [""]
    for phrase in re.findall(r"\s*(?:\S+ = )?\S+", text):
        words = re.findall(r"\s*[^\sa-z]*[a-z]*(?:-v\d+|[-/:_.])?", phrase) if len(phrase.strip()) > width else [phrase]
        for piece in (word[at : at + width + 2] for word in words for at in range(0, len(word), width + 2)):
            if len(lines[-1]) + len(piece) > width and lines[-1]:
                lines.append(piece.lstrip())
            else:
                lines[-1] += piece
    return lines
