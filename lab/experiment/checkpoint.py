"""Checkpoint files: written whole or not at all, verified on reading, and never unpickled."""

import contextlib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lab.errors import describe
from lab.storage import FORMAT_VERSION, replacing, require_format

KEPT = 2


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    with replacing(path, sync=True) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # how torch's writer reports a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None


def load_tensors(path: Path) -> dict[str, Any]:
    """Runs no code: the file is read as tensors and plain values."""
    with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
    return _read(path)


class Checkpoints:
    """One group's checkpoints: the newest, and the one before in case that is damaged."""

    def __init__(self, trial_folder: Path, group: int) -> None:
        self.folder, self.prefix = trial_folder / "checkpoint", f"g{group}-"

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob(f"{self.prefix}*.pt"), reverse=True)

    def save(self, frame: int, state: dict[str, Any]) -> None:
        for leftover in self.folder.glob(f".{self.prefix}*.partial"):
            leftover.unlink()
        save_tensors(self.folder / f"{self.prefix}{frame:015d}.pt", state)
        for old in [*self.paths()[KEPT:], *self.folder.glob(f"{self.prefix}*.damaged")]:
            old.unlink()

    def load(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """The newest sound checkpoint. A damaged one is set aside, so that it never displaces a sound one."""
        for path in self.paths():
            try:
                state = load_tensors(path)
            except Exception as error:
                fallback = "the one before" if len(self.paths()) > 1 else "the first frame"
                warn(f"The checkpoint {path} is damaged ({describe(error)}). Going back to {fallback}.")
                path.replace(path.with_suffix(".damaged"))
                continue
            require_format(state, path)
            return state
        return None


def require_known_format(trial_folder: Path) -> None:
    """Damage is left for `load` to deal with."""
    for path in trial_folder.glob("checkpoint/g*.pt"):
        state = None
        with contextlib.suppress(Exception):
            state = _read(path)
        if state and isinstance(state.get("format_version"), int):
            require_format(state, path)


def checkpoint_frames(trial_folder: Path) -> list[int]:
    return [int(path.stem.partition("-")[2]) for path in trial_folder.glob("checkpoint/g*-*[0-9].pt")]


def _read(path: Path) -> dict[str, Any]:
    return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
