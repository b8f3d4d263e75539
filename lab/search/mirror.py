"""A Ray worker's copy of some trials' checkpoints and policies, so that a cluster needs no shared storage."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

PIECE_BYTES = 16 * 2**20
OnCaller = Callable[..., Any]
"""Calls a function, with these arguments, on the machine that has the run folder."""


class Mirror:
    """Making one fetches what training goes on from. Wherever sending breaks off, the run folder can be resumed."""

    def __init__(self, on_caller: OnCaller, run: Path, copy: Path, trials: Iterable[int]) -> None:
        self.on_caller, self.run, self.copy = on_caller, run, copy
        shutil.rmtree(copy, ignore_errors=True)
        for name in on_caller(_needed, run, list(trials)):
            with contextlib.suppress(FileNotFoundError):  # another group's worker may be replacing its own
                offset, piece = 0, None
                while piece is None or len(piece) == PIECE_BYTES:
                    _write(copy / name, offset, piece := on_caller(_read, run / name, offset))
                    offset += PIECE_BYTES
        self.sent = self._versions()

    def send_changes(self) -> None:
        versions = self._versions()
        for name in sorted(name for name in versions if versions[name] != self.sent.get(name)):
            try:
                source = (self.copy / name).open("rb")
            except FileNotFoundError:  # a newer checkpoint has displaced it, so none may be removed yet
                return self.send_changes()
            with source:
                for offset in range(0, os.fstat(source.fileno()).st_size + 1, PIECE_BYTES):
                    self.on_caller(_write, self.run / name, offset, source.read(PIECE_BYTES))
            self.sent[name] = versions[name]
        for name in self.sent.keys() - versions.keys():
            self.on_caller(Path.unlink, self.run / name, True)
        self.sent = versions
        return None

    def _versions(self) -> dict[Path, tuple[int, ...]]:
        versions: dict[Path, tuple[int, ...]] = {}
        for path in self.copy.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.name.endswith(".partial"):
                    status = path.stat()
                    versions[path.relative_to(self.copy)] = status.st_ino, status.st_mtime_ns, status.st_size
        return versions


def _needed(run: Path, trials: list[int]) -> list[Path]:
    patterns = (f"t{trial}/{files}" for trial in trials for files in ("checkpoint/g*.pt", "s*/last.pt"))
    return [path.relative_to(run) for pattern in patterns for path in run.glob(pattern)]


def _read(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


def _write(path: Path, offset: int, piece: bytes) -> None:
    """The last piece is a short one. Only then does the file take its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(piece)
        file.flush()
        os.fsync(file.fileno())
    if len(piece) < PIECE_BYTES:
        partial.replace(path)
