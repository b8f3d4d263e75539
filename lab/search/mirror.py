"""Keeps a copy of a trial's folder on another machine, through messages of bounded size."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PIECE_BYTES = 16 * 2**20


class Piece(NamedTuple):
    name: str
    """The file's path within the folder."""
    offset: int
    data: bytes | None
    """None: the file has been removed."""
    last: bool


class Mirror:
    """The sending side. Wherever the pieces break off, the copy is a folder that a trial can resume from."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sent: dict[str, tuple[int, ...]] = {}

    def take_as_sent(self) -> None:
        self.sent = self._versions()

    def changes(self) -> Iterator[Piece]:
        # A checkpoint counts on the rows before it, and a record on all the rest: open those first, and send them last.
        versions = self._versions()
        changed = [name for name in versions if versions[name] != self.sent.get(name) or name.endswith(".csv")]
        if versions == self.sent:
            return
        with contextlib.ExitStack() as stack:
            files = []
            for name in sorted(changed, key=lambda name: (name != "trial.json", not name.startswith("checkpoint/"))):
                with contextlib.suppress(FileNotFoundError):
                    files.append((name, stack.enter_context((self.folder / name).open("rb"))))
            for name, file in reversed(files):
                offset, last = 0, False
                while not last:
                    data = file.read(PIECE_BYTES)
                    last = len(data) < PIECE_BYTES
                    yield Piece(name, offset, data, last)
                    offset += len(data)
        yield from (Piece(name, 0, None, True) for name in self.sent if name not in versions)
        self.sent = versions

    def _versions(self) -> dict[str, tuple[int, ...]]:
        versions: dict[str, tuple[int, ...]] = {}
        for path in self.folder.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.name.endswith(".partial"):
                    status = path.stat()
                    versions[path.relative_to(self.folder).as_posix()] = (
                        status.st_ino,
                        status.st_mtime_ns,
                        status.st_size,
                    )
        return versions


def receive(folder: Path, piece: Piece) -> None:
    """A file takes its place only once it is whole."""
    path = folder / piece.name
    if piece.data is None:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("ab" if piece.offset else "wb") as file:
        file.write(piece.data)
        file.flush()
        os.fsync(file.fileno())
    if piece.last:
        partial.replace(path)
