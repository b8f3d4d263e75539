"""The errors that the lab raises on purpose."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class SpecError(Exception):
    """A spec or a request cannot be run as written. Raised before anything is written."""


class RunError(Exception):
    """Work that had started could not be finished."""


class SpecWarning(UserWarning):
    """A spec runs, but part of it is ignored or read differently from how it is written."""


class Interrupted(KeyboardInterrupt):
    """The run was interrupted, and can be resumed from `path`."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"resume {path} to go on")
        self.path = path


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or the choices."""
    by_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(str(word).lower()[:100], by_case, n=1):
        return f"Did you mean {by_case[close[0]]!r}?"
    if not by_case:
        return "Remove it."
    names = sorted(by_case.values())
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"


def describe(error: BaseException) -> str:
    """Someone else's exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]
