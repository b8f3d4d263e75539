"""trial.json: how a trial is run, and how far each of its sessions has come."""

import logging
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lab.spec.spec import Spec
from lab.store.records import FORMAT_VERSION, read_record, write_json

log = logging.getLogger("lab")
Status = Literal["running", "done", "stopped", "failed", "interrupted"]
LOST_WORKER = "ray_worker"
"""The `field` of an error that says nothing about the trial's values, so that a resume tries it again."""


class Failure(NamedTuple):
    message: str
    env: int | None = None
    field: str | None = None


class SessionState(NamedTuple):
    session: int
    status: Status
    frame: int
    best_return: float | None = None
    failure: Failure | None = None


def is_settled(record: dict[str, Any]) -> bool:
    """Whether a resume leaves the trial as it is."""
    if record.get("status") == "failed":
        return all(error.get("field") != LOST_WORKER for error in record["errors"])
    return record.get("status") in ("done", "stopped") and record.get("stop_reason") != "time_budget"


class TrialRecord:
    def __init__(self, folder: Path, spec: Spec, trial: int, plan: dict[str, Any], labels: dict[str, Any]) -> None:
        """A folder that has a record keeps its sessions' progress."""
        self.path = folder / "trial.json"
        self.failures: list[SessionState] = []
        self.data: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "trial": trial,
            "searched": {},
            "retrain_of": None,
            "shared_model": bool(spec.meta.distributed),
            "random_return": None,
            **plan,
            "sessions": [
                {
                    "session": number,
                    "seed": spec.session_seed(number),
                    "status": "running",
                    "frame": 0,
                    "best_return": None,
                }
                for number in range(spec.meta.max_session)
            ],
            **labels,
        }
        if (earlier := read_record(self.path)).get("sessions"):
            self.data |= earlier | plan | {"format_version": FORMAT_VERSION}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.data |= {"status": "running", "stop_reason": None, "errors": [], "visible_devices": visible}
        for session in self.data["sessions"]:
            session["status"] = "running"  # each group says otherwise once it has read its checkpoint

    def running(self, sessions: list[int]) -> list[int]:
        return [number for number in sessions if self.data["sessions"][number]["status"] == "running"]

    def update(self, state: SessionState) -> None:
        session = self.data["sessions"][state.session]
        if session["status"] == "running":
            session |= {"status": state.status, "frame": state.frame}
            if state.best_return is not None:
                session["best_return"] = state.best_return
            if state.failure:
                self.failures.append(state)
                self.add_error(state.failure, state.session, state.frame)

    def add_error(self, failure: Failure, session: int | None = None, frame: int | None = None) -> None:
        trial = self.data["trial"]
        self.data["errors"].append({"trial": trial, "session": session, "frame": frame, **failure._asdict()})
        where = f"Trial {trial}" if session is None else f"Trial {trial}, session {session} failed at frame {frame}"
        log.error("%s: %s", where, failure.message)

    def close(self, stop_reason: str | None, interrupted: bool) -> None:
        for session in self.data["sessions"]:
            if session["status"] == "running":  # its group's turn never came
                session["status"] = "stopped" if stop_reason and not interrupted else "interrupted"
        statuses = {session["status"] for session in self.data["sessions"]}
        status = next(status for status in ("interrupted", "failed", "stopped", "done") if status in statuses)
        self.data |= {
            "status": status,
            "stop_reason": (stop_reason or "stop_at_return") if status == "stopped" else None,
        }

    def write(self) -> None:
        write_json(self.path, self.data)


def open_record(folder: Path, number: int, labels: dict[str, Any]) -> None:
    """Keeps a search's values from the moment that they are drawn."""
    fresh = {"format_version": FORMAT_VERSION, "trial": number, "searched": {}, "retrain_of": None, "sessions": []}
    running: dict[str, Any] = {"status": "running", "stop_reason": None, "errors": []}
    write_json(folder / "trial.json", fresh | read_record(folder / "trial.json") | labels | running)


def record_failure(folder: Path, message: str, field: str | None = None) -> None:
    """For a trial whose worker could not say so itself."""
    record = _closed(folder, "failed")
    error = {"trial": record["trial"], "session": None, "frame": None, "message": message, "env": None, "field": field}
    write_json(folder / "trial.json", record | {"errors": [*record["errors"], error]})
    log.error("Trial %d: %s", record["trial"], message)


def record_interruption(folder: Path) -> None:
    write_json(folder / "trial.json", _closed(folder, "interrupted"))


def _closed(folder: Path, status: str) -> dict[str, Any]:
    record = read_record(folder / "trial.json")
    sessions = [
        session | {"status": status} if session["status"] in ("running", "interrupted") else session
        for session in record["sessions"]
    ]
    return record | {"status": status, "stop_reason": None, "sessions": sessions}
