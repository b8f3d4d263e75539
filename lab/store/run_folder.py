"""The run folder: its name, its lock, run.json and run.log."""

import contextlib
import logging
import shutil
import subprocess
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError
from lab.core.snapshot import current
from lab.spec.spec import Spec
from lab.store.files import numbered_folders
from lab.store.housekeeping import STOP, locked, written_here
from lab.store.records import FORMAT_VERSION, read_record, read_run_record, write_json, write_spec
from lab.store.user_code import keep_code
from lab.store.versions import versions

log = logging.getLogger("lab")


def saved_spec(path: Path) -> dict[str, Any]:
    if not (spec := read_record(path / "spec.json")):
        raise SpecError(f"{path}: is not a whole run folder, since it has no spec.json. Restore it from a copy.")
    return spec


def trial_records(run: Path) -> dict[Path, dict[str, Any]]:
    """By folder, in order. One is empty if its trial has yet to write it."""
    return {folder: read_record(folder / "trial.json") for folder in numbered_folders(run, "t").values()}


def write_labels(run: Path, labels: dict[str, Any]) -> None:
    """Sets these keys of `meta` in the run's spec and in each trial's."""
    for folder in (run, *numbered_folders(run, "t").values()):
        if spec := read_record(folder / "spec.json"):
            write_spec(folder, spec | {"meta": spec["meta"] | labels})


class _LogFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by whatever fails to save, and needs no traceback for each line of the log."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.record = path.absolute(), read_run_record(path)

    @classmethod
    def create(cls, spec: Spec, mode: str, path: Path, **entries: Any) -> "RunFolder":
        """In an empty folder. It keeps the current snapshot of the user's code."""
        record = {
            "format_version": FORMAT_VERSION,
            "name": spec.name,
            "mode": mode,
            "status": "running",
            "created": datetime.now().astimezone().isoformat(),
            "seeds": {},
            "versions": versions(spec.to_dict(), mode),
            "git_commit": _git_commit(),
            "errors": [],
            **entries,
        }
        try:
            with locked(path):
                if not (path / "run.json").exists():  # another job that was given this folder may have been quicker
                    write_spec(path, spec.to_dict())
                    keep_code(path, current(), record)
                    write_json(path / "run.json", record)
        except OSError as error:
            shutil.rmtree(path, ignore_errors=True)
            raise SpecError(
                f"{path.parent}: cannot hold a run ({error.strerror}). Choose another --data-dir."
            ) from None
        return cls(path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Holds the folder against other processes, and copies the log into it. Any exit frees the lock."""
        lock = locked(self.path)
        handler = _LogFile(self.path / "run.log", encoding="utf-8", errors="backslashreplace", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        here = written_here.set(self.path.absolute())
        try:
            self.record = read_run_record(self.path)  # the last holder may have only just ended
            for leftover in (*self.path.rglob(".*.partial"), self.path / STOP):
                leftover.unlink(missing_ok=True)
            yield
        finally:
            written_here.reset(here)
            log.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()
            lock.__exit__(None, None, None)

    def update(self, status: str) -> None:
        """Rewrites run.json, with the seeds and errors that the trials have recorded."""
        trials = list(filter(None, trial_records(self.path).values()))
        seeds = {f"t{trial['trial']}": [session["seed"] for session in trial["sessions"]] for trial in trials}
        self.note(status=status, seeds=seeds, errors=[error for trial in trials for error in trial["errors"]])

    def note(self, **entries: Any) -> None:
        self.record |= {"format_version": FORMAT_VERSION, **entries}
        write_json(self.path / "run.json", self.record)


def _git_commit() -> str | None:
    """Of the working directory, which is where the user's own code and specs are."""
    try:
        answer = subprocess.check_output(["git", "rev-parse", "HEAD"], stderr=subprocess.DEVNULL, timeout=5)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.decode(errors="replace").strip()
