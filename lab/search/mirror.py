"""A worker's copy of some trials' checkpoints and policies, kept in step with the run folder on the driver."""

import contextlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyarrow.fs import FileSelector

PIECE_BYTES = 16 * 2**20


class Mirror:
    """Making one fetches what training goes on from. Wherever sending breaks off, the run folder can be resumed."""

    def __init__(self, storage: Any, run: Path, copy: Path, trials: Sequence[int]) -> None:
        self.storage, self.run, self.copy = storage, run, copy
        shutil.rmtree(copy, ignore_errors=True)
        for trial in trials:
            for file in storage.get_file_info(FileSelector(str(run / f"t{trial}"), recursive=True)):
                if re.fullmatch(
                    r"t\d+/(checkpoint/g.*|s\d+/last)\.pt", name := Path(file.path).relative_to(run).as_posix()
                ):
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    # Another group's worker may be replacing its own.
                    with (
                        contextlib.suppress(FileNotFoundError),
                        storage.open_input_stream(file.path, None) as source,
                        (copy / name).open("wb") as target,
                    ):
                        shutil.copyfileobj(source, target, PIECE_BYTES)
        self.sent = self._versions()

    def send_changes(self) -> None:
        versions = self._versions()
        for name in sorted(name for name in versions if versions[name] != self.sent.get(name)):
            try:
                source = (self.copy / name).open("rb")
            except FileNotFoundError:  # a newer checkpoint has displaced it, so none may be removed yet
                return self.send_changes()
            with source, self.storage.open_output_stream(str(self.run / name), None) as target:
                shutil.copyfileobj(source, target, PIECE_BYTES)
            self.sent[name] = versions[name]
        for name in self.sent.keys() - versions.keys():
            with contextlib.suppress(FileNotFoundError):
                self.storage.delete_file(str(self.run / name))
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
