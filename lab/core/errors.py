"""The errors that the lab raises on purpose."""

import difflib
import os
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class SpecError(Exception):
    """A spec or a request cannot be run as written. Raised before anything is written."""


class RunError(Exception):
    """Work that had started could not be finished."""


class Untraceable(Exception):
    """Why a function cannot be compiled. It never reaches the caller, since the function then runs as it is."""


class SpecWarning(UserWarning):
    """A spec runs, but part of it is ignored or read differently from how it is written."""


class Interrupted(KeyboardInterrupt):
    """The run was interrupted, and can be resumed from `path`."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"resume {path} to go on")
        self.path = path


def warn(source: str, text: str) -> None:
    """A `SpecWarning` about the spec that came from `source`."""
    warnings.warn(f"{source}: {text}", SpecWarning, stacklevel=2)


def suggest(word: object, known: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown name: the nearest known one, or else `otherwise` or the choices."""
    by_case = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(str(word).lower()[:100], by_case, n=1):
        return f"Did you mean {by_case[close[0]]!r}?"
    if otherwise or not by_case:
        return otherwise or "Remove it."
    names = sorted(by_case.values())
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else '.'}"


def describe(error: BaseException) -> str:
    """Someone else's exception on one line, which any file or terminal can take."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    return text.encode(errors="backslashreplace").decode()[:500]


def describe_with_place(error: BaseException) -> str:
    """Also names the last line of the user's own code that it passed through, or else the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    place = ([frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))] or frames)[-1]
    silent = "" if str(error).strip() or not frames[-1].line else f" at `{frames[-1].line[:200]}`"
    return f"{describe(error)}{silent} ({Path(place.filename).name}, line {place.lineno})"


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Puts the spec's file in front of the messages of spec errors raised inside."""
    try:
        yield
    except SpecError as error:
        raise error if str(error).startswith(source) else SpecError(f"{source}: {error}") from None
