"""Checkpoint files: written whole or not at all, verified on reading, and never unpickled."""

import contextlib
import errno
import os
import re
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from lab.core.errors import describe
from lab.core.state import ARRAY
from lab.store.files import replacing
from lab.store.records import FORMAT_VERSION, require_format

_KEPT = 2
_MALFORMED = re.compile(r"PytorchStreamReader failed(?!.*(?:read|seek|open|allocation) failed)|inline_container")
"""How torch's reader refuses an archive, unless the disk or the memory let it down."""


class Damaged(Exception):
    """A file was read without trouble, and its bytes are not those that were written."""


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    with replacing(path, sync=True) as file:
        try:
            torch.save({"format_version": FORMAT_VERSION, **content}, file)
        except RuntimeError as error:  # how torch's writer reports a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None


def load_tensors(path: Path, device: str = "cpu") -> dict[str, Any]:
    """Runs no code: the file is read as tensors and plain values. What was on a GPU goes to `device`.

    Only `Damaged` is the file's own fault. Any other error, as of a disk or a GPU, says nothing about it.
    """
    _verify(path)
    try:
        return _read(path, device)
    except RuntimeError as error:
        if _MALFORMED.search(str(error)):  # in a header, which no checksum covers
            raise Damaged(describe(error)) from None
        raise


class Checkpoints:
    """One group's checkpoints: the newest, and the one before in case that is damaged."""

    def __init__(self, trial_folder: Path, group: int) -> None:
        self.folder, self.group, self.prefix = trial_folder / "checkpoint", group, f"g{group}-"

    def by_frame(self) -> dict[int, Path]:
        """Newest first."""
        files = sorted(_files(self.folder).items(), reverse=True)
        return {frame: path for (group, frame), path in files if group == self.group}

    def paths(self) -> list[Path]:
        return list(self.by_frame().values())

    def sound_frame(self) -> int | None:
        """That of the newest checkpoint that can be read. Changes nothing."""
        for frame, path in self.by_frame().items():
            with contextlib.suppress(Damaged):
                load_tensors(path)
                return frame
        return None

    def save(self, frame: int, state: dict[str, Any]) -> None:
        for leftover in self.folder.glob(f".{self.prefix}*.partial"):
            leftover.unlink()
        save_tensors(self.folder / f"{self.prefix}{frame:015d}.pt", state)
        for old in [*self.paths()[_KEPT:], *self.folder.glob(f"{self.prefix}*.damaged")]:
            old.unlink()

    def load(self, warn: Callable[[str], None], device: str = "cpu") -> dict[str, Any] | None:
        """The newest sound checkpoint. A damaged one is set aside, so that it never displaces a sound one."""
        for path in self.paths():
            try:
                state = load_tensors(path, device)
            except Damaged as error:
                fallback = "the one before" if len(self.paths()) > 1 else "the first frame"
                warn(f"The checkpoint {path} is damaged ({error}). Going back to {fallback}.")
                path.replace(path.with_suffix(".damaged"))
                continue
            require_format(state, path)
            return state
        return None


def rewind_to_common_frame(trials: Sequence[Checkpoints]) -> None:
    """A pack's checkpoints are written one after another, so a kill can leave some of its trials one ahead."""
    files = [one.by_frame() for one in trials]
    if common := set.intersection(*({*paths, *[0] * (len(paths) < _KEPT)} for paths in files)):
        for path in [path for paths in files for frame, path in paths.items() if frame > max(common)]:
            path.unlink()


def require_known_format(trial_folder: Path) -> None:
    """Damage is left for `load` to deal with."""
    for path in _files(trial_folder / "checkpoint").values():
        state = None
        with contextlib.suppress(Exception):
            state = _read(path)
        if state and isinstance(state.get("format_version"), int):
            require_format(state, path)


def checkpoint_frames(trial_folder: Path) -> list[int]:
    return [frame for _, frame in _files(trial_folder / "checkpoint")]


def latest_group(trial_folder: Path) -> int | None:
    """The one that wrote a checkpoint last."""
    files = _files(trial_folder / "checkpoint")
    return max(files, key=lambda key: files[key].stat().st_mtime_ns)[0] if files else None


def moved_to(state: Any, device: torch.device) -> Any:
    """With its tensors on `device`, and its arrays where they are."""
    if isinstance(state, dict):
        return state if ARRAY in state else {key: moved_to(item, device) for key, item in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(moved_to(item, device) for item in state)
    return state.to(device) if isinstance(state, torch.Tensor) else state


def _files(folder: Path) -> dict[tuple[int, int], Path]:
    """By group and frame. Any other file, such as a copy that a syncing program made, is left alone."""
    try:
        paths = list(folder.iterdir())  # glob would take a folder that cannot be read for an empty one
    except (FileNotFoundError, NotADirectoryError):
        return {}
    names = (re.fullmatch(r"g([0-9]+)-([0-9]{15})\.pt", path.name) for path in paths)
    return {(int(name[1]), int(name[2])): folder / name[0] for name in names if name}


def _verify(path: Path) -> None:
    """torch.load does not check the checksums."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # An entry whose flags call it a folder would give torch no bytes.
                folders = (entry.filename for entry in archive.infolist() if entry.external_attr & 0x10)
                failing = archive.testzip() or next(folders, None)
        except MemoryError:
            raise
        except Exception as error:
            # zipfile reports some failed reads as a bad file. A bad offset in the file makes a seek invalid.
            for cause in (error, error.__context__):
                if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                    raise cause from None
            raise Damaged(describe(error)) from None
    if failing:
        raise Damaged(f"{failing} fails its checksum")


def _read(path: Path, device: str = "cpu") -> dict[str, Any]:
    places = {f"cuda:{index}": device for index in range(64)}
    # Windows cannot remove a file that is mapped.
    return dict(torch.load(path, map_location=places, weights_only=True, mmap=os.name != "nt"))
