"""What can be done to a run folder from outside: see how far it is, stop it, and free its room."""

import contextlib
import json
import os
import shutil
import time
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from lab.core.errors import SpecError
from lab.store.files import numbered_folders, write_atomic
from lab.store.records import is_finished, read_record, read_run_record

STOP, PROGRESS = ".stop", ".progress"
"""They are files because, unlike signals, those work on any system, and between machines that share the folder."""
written_here: ContextVar[Path | None] = ContextVar("run", default=None)
"""The run whose lock this thread holds."""


class Pace(NamedTuple):
    share: float
    """Of its work that is done."""
    seconds_left: float | None = None

    def write(self, run: Path) -> None:
        with contextlib.suppress(OSError):  # what fails to save results reports a full disk
            write_atomic(run / PROGRESS, json.dumps(self))

    @classmethod
    def read(cls, run: Path) -> "Pace | None":
        with contextlib.suppress(OSError, ValueError, TypeError):
            share, left = json.loads((run / PROGRESS).read_bytes())
            return cls(float(share), left and float(left))
        return None


def locked(run: Path) -> contextlib.AbstractContextManager[object]:
    """Takes its lock at once, and frees it on exit."""
    try:
        return FileLock(run / ".lock", timeout=2).acquire()
    except Timeout:
        raise SpecError(f"{run}: another process is writing this run. Stop it, or wait for it to end.") from None


def is_live(run: Path) -> bool:
    """Whether a process holds it."""
    if not (lock := run / ".lock").exists():
        return False
    try:
        with FileLock(lock, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, TimeoutError)


def stop(run: Path) -> bool:
    """Waits until the run has checkpointed and ended. Says whether it was live."""
    if read_run_record(run)["mode"] == "dev" and is_live(run):
        raise SpecError(f"{run}: is a dev run, which stop does not reach. Press Ctrl-C where it runs.")
    if (here := written_here.get()) and run.samefile(here):  # as from its callback, where it cannot be waited for
        (run / STOP).touch()
        return True
    was_live = False
    while is_live(run):
        was_live = True
        (run / STOP).touch()
        time.sleep(0.2)
    if was_live:
        (run / STOP).unlink(missing_ok=True)
    return was_live


def needless(run: Path) -> list[Path]:
    """What only a resume could use. Raises SpecError unless the run is finished."""
    record, trials = read_run_record(run), numbered_folders(run, "t").values()
    status, records = "running" if is_live(run) else record["status"], (read_record(t / "trial.json") for t in trials)
    if not (status == "done" or (status == "stopped" and all(is_finished(x.get("status"), x) for x in records))):
        now = "interrupted" if status == "running" and not is_live(run) else status
        raise SpecError(
            f"{run}: is unfinished ({now}), so it keeps its checkpoints. Let it finish, or delete it whole."
        )
    return [trial / "checkpoint" for trial in trials if (trial / "checkpoint").is_dir()]


def remove(run: Path, folders: list[Path]) -> None:
    with locked(run):
        for folder in folders:
            shutil.rmtree(folder)


def size_of(folder: str | Path) -> int:
    total = 0
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            inner = entry.is_dir(follow_symlinks=False)
            total += size_of(entry.path) if inner else entry.stat(follow_symlinks=False).st_size
    return total
