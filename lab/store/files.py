"""Files and folders: named safely, and never seen half written."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO

from lab.core.errors import SpecError

PATIENCE_SECONDS = 5.0 if os.name == "nt" else 0.0
_LONG_PATH = 160
"""Windows stops at 260 characters, and a run needs up to 100 beneath its folder."""
_VERBATIM = "\\\\?\\"


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. With `sync`, it survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        _move(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if sync and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _move(source: Path, target: Path) -> None:
    """Windows refuses while any program has either file open, as a virus scanner or a reader has for a moment."""
    until = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < until:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.02)
    source.replace(target)


def reachable(path: str | os.PathLike[str]) -> Path:
    """A path that the user gave, with `~` filled in.

    On Windows, a long one gets the prefix without which the files beneath it could not be opened.
    """
    folder = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.name != "nt" or len(text := os.path.abspath(folder)) < _LONG_PATH or text.startswith(_VERBATIM):  # noqa: PTH100
        return folder
    return Path(_VERBATIM + (f"UNC{text[1:]}" if text.startswith("\\\\") else text))


def write_atomic(path: Path, data: bytes | str, *, sync: bool = False) -> None:
    with replacing(path, sync=sync) as file:
        file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)


def numbered_folders(folder: Path, prefix: str) -> dict[int, Path]:
    """Those such as t0 or s12, in order. A copy such as `t0 (1)` is none of them."""
    names = (re.fullmatch(rf"{prefix}(0|[1-9][0-9]*)", path.name) for path in folder.iterdir() if path.is_dir())
    return {number: folder / f"{prefix}{number}" for number in sorted(int(name[1]) for name in names if name)}


def folder_stem(name: str) -> str:
    """A spec's name as part of a file name, which cannot lead anywhere else."""
    return re.sub(r"[^\w.-]+", "_", name).strip("._-").encode()[:120].decode(errors="ignore") or "run"


def new_folder(data_dir: Path, name: str) -> Path:
    """`<name>_<timestamp>`, with a number added if another run took that in the same second."""
    stem = f"{folder_stem(name)}_{datetime.now():%Y_%m_%d_%H%M%S}"
    try:
        reachable(data_dir).mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := reachable(data_dir / (stem if attempt == 1 else f"{stem}_{attempt}"))).mkdir()
                return path.absolute()
    except OSError as error:
        raise SpecError(
            f"{data_dir}: cannot hold a run folder ({error.strerror}). Choose another --data-dir."
        ) from None
    raise AssertionError


def given_folder(path: Path) -> Path:
    """For a run: new, empty, or holding only what one that was killed as it began has left."""
    try:
        (folder := reachable(path)).mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in folder.iterdir() if entry.suffix != ".partial"}
    except OSError as error:
        raise SpecError(f"{path}: cannot be a run folder ({error.strerror}). Choose another --run-dir.") from None
    if names and not {".lock"} <= names <= {".lock", "spec.json", "imports"}:
        raise SpecError(f"{path}: holds other files, and no run. Give --run-dir a new or empty folder.")
    return folder.absolute()
