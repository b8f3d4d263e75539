"""What runs were made from (settings by dotted path, code and data), how they differ, and labels that say so."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from pydash import get

from lab.results.wording import brief, exact, short_paths, shortened

ENDLESS = 30_000
"""Where evaluation cuts the episodes of an env that never ends one, unless told otherwise."""
Settings = Mapping[str, Any]


class Identity(NamedTuple):
    files: Mapping[str, str] = {}
    """The hash of each file of code. One that is neither the agent's nor the env's has no recorded role."""
    agent: frozenset[str] = frozenset()
    env: frozenset[str] = frozenset()
    data: Mapping[str, str] = {}
    """The hash of the demonstrations and of the starting weights, by the path that the spec gives."""

    def hashes(self, names: Sequence[str]) -> frozenset[str]:
        """Of those of these files that it has, so that a file may be renamed and stay the same."""
        return frozenset(digest for name, digest in self.files.items() if name in names)


def score_sign(spec: Settings) -> int:
    """Times this, a higher score is better."""
    return -1 if get(spec, "meta.score.mode") == "min" else 1


def flatten(tree: Settings, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def hashable(value: Any) -> Hashable:
    """A JSON value as a key, which ignores the order of a block and takes 1 for 1.0."""
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def differing(settings: Sequence[Settings]) -> list[str]:
    """The paths at which they differ. Those that all have come first, and among them the names of components."""
    paths = dict.fromkeys(path for own in settings for path in own)
    return sorted(
        (path for path in paths if any(own.get(path, ...) != settings[0].get(path, ...) for own in settings)),
        key=lambda path: (not all(path in own for own in settings), not path.endswith((".name", ".type"))),
    )


def differing_files(identities: Sequence[Identity]) -> list[str]:
    """The files whose content is not in every one of these, under whatever name."""
    common = set.intersection(*(set(one.files.values()) for one in identities))
    return sorted({name for one in identities for name, digest in one.files.items() if digest not in common})


def traits(settings: Sequence[Settings], identities: Sequence[Identity] = (), files: Sequence[str] = ()) -> list[str]:
    """A label for each, from those of `files` and of its settings that tell it from the others."""
    hashes = [{name: one.files.get(name, "absent")[:6] for name in files} for one in identities]
    columns = [[f"{brief(name, 24)} {own[name]}" for own in hashes] for name in _telling(hashes)]
    for path, name in short_paths(_telling(settings)).items():
        prefix = "" if path == "agent.algorithm.name" else f"{name}="
        columns.append([prefix + text for text in _texts(settings, path)])
    return [", ".join(column[index] for column in columns) for index in range(len(settings))]


def _telling(settings: Sequence[Settings]) -> list[str]:
    """Up to two paths that differ, or else as few as tell them apart."""

    def kinds(paths: Sequence[str]) -> int:
        return len({hashable([own.get(path, ...) for path in paths]) for own in settings})

    chosen: list[str] = []
    for path in (candidates := differing(settings)):
        if len(candidates) <= 2 or kinds([*chosen, path]) > kinds(chosen):
            chosen.append(path)
    return chosen


def _texts(settings: Sequence[Settings], path: str) -> list[str]:
    """With as many digits as keep different numbers different."""
    values = [own.get(path, "unset") for own in settings]
    for digits in range(4, 18):
        texts = [f"{value:.{digits}g}" if isinstance(value, float) else exact(value) for value in values]
        if len(set(texts)) >= len(set(map(hashable, values))):
            break
    return shortened(texts, 18)
