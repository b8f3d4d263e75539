"""Short labels that keep whatever tells them apart."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lab.results.settings import differing, frozen
from lab.results.wording import brief, exact, short_paths

CONTEXT = 6


def shortened(texts: Sequence[str], limit: int) -> list[str]:
    """Long ones lose what all have in common first, and go past the limit rather than become alike."""
    whole = [brief(text, len(text)) for text in texts]
    different = list(dict.fromkeys(whole))
    if len(different) > 1 and max(map(len, whole)) > limit:
        head = _common_start(different)
        tail = _common_start([text[head:][::-1] for text in different])
        whole = [
            brief(t[:head], 2 * CONTEXT) + t[head : len(t) - tail] + brief(t[len(t) - tail :], 2 * CONTEXT)
            for t in whole
        ]
    while len(set(short := [brief(text, limit) for text in whole])) < len(set(whole)):
        limit += CONTEXT
    return short


def by_prominence(settings: Sequence[Mapping[str, Any]], paths: Sequence[str]) -> list[str]:
    """Keys that all have come first, and among them the names of components."""
    return sorted(
        paths, key=lambda path: (not all(path in own for own in settings), not path.endswith((".name", ".type")))
    )


def traits(settings: Sequence[Mapping[str, Any]], paths: Sequence[str] | None = None) -> list[str]:
    """For each, its values of the `paths` in which they differ: of all, or of as few as tell them apart."""
    candidates = by_prominence(settings, [path for path in differing(settings) if paths is None or path in paths])
    chosen: list[str] = []
    for path in candidates:
        if len(candidates) <= 2 or _kinds(settings, [*chosen, path]) > _kinds(settings, chosen):
            chosen.append(path)
    columns = [
        [text if path == "agent.algorithm.name" else f"{name}={text}" for text in _values(settings, path)]
        for path, name in short_paths(chosen).items()
    ]
    return [", ".join(column[index] for column in columns) for index in range(len(settings))]


def _kinds(settings: Sequence[Mapping[str, Any]], paths: Sequence[str]) -> int:
    return len({frozen([own.get(path, ...) for path in paths]) for own in settings})


def _values(settings: Sequence[Mapping[str, Any]], path: str) -> list[str]:
    values = [own.get(path, "unset") for own in settings]
    for digits in range(4, 18):
        texts = [f"{value:.{digits}g}" if isinstance(value, float) else exact(value) for value in values]
        if len(set(texts)) >= len(set(map(frozen, values))):
            break
    return shortened(texts, 18)


def _common_start(texts: Sequence[str]) -> int:
    alike = [len(set(characters)) == 1 for characters in zip(*texts, strict=False)]
    return [*alike, False].index(False)


def wrapped(text: str, width: int) -> str:
    """In lines: between words, or else within a name such as LunarLanderContinuous-v3."""
    lines = [""]
    for phrase in re.findall(r"\s*(?:\S+ = )?\S+", text):
        words = re.findall(r"\s*[^\sa-z]*[a-z]*(?:-v\d+|[-/:_.])?", phrase) if len(phrase.strip()) > width else [phrase]
        for piece in (word[at : at + width + 2] for word in words for at in range(0, len(word), width + 2)):
            if len(lines[-1]) + len(piece) > width and lines[-1]:
                lines.append(piece.lstrip())
            else:
                lines[-1] += piece
    return "\n".join(lines)
