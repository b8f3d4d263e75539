"""trial.json: how a trial is run, and how far each of its sessions has come."""

import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lab.core.secrecy import scrubbed
from lab.spec.spec import Spec
from lab.store.records import FORMAT_VERSION, read_record, write_json

log = logging.getLogger("lab")
Status = Literal["running", "done", "stopped", "failed", "interrupted"]
LOST_WORKER, DIED = "ray_worker", "process"
"""The `field` of errors that may say nothing about the trial's values, so that a resume tries it again."""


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
    trial: int = 0


def is_settled(record: dict[str, Any]) -> bool:
    """Whether a resume leaves the trial as it is."""
    if record.get("status") == "failed":
        return not has_died(record) and all(error.get("field") != LOST_WORKER for error in record["errors"])
    return record.get("status") in ("done", "stopped") and record.get("stop_reason") != "time_budget"


def has_died(record: dict[str, Any]) -> bool:
    """Whether all its sessions failed, and only because their processes died."""
    statuses = {session["status"] for session in record.get("sessions", ())}
    return statuses == {"failed"} and {error.get("field") for error in record["errors"]} == {DIED}


def recipe(labels: dict[str, Any]) -> dict[str, Any]:
    """What to set in the search's spec to get that of the trial with this record."""
    first, *changes = labels.get("schedule") or [{"values": labels["searched"]}]
    return dict(first["values"], **({"meta.value_schedule": changes} if changes else {}))


class TrialRecord:
    def __init__(self, folder: Path, trial: int, spec: Spec | None, labels: dict[str, Any]) -> None:
        """A folder that has a record keeps its sessions' progress. Values that make no spec have no sessions."""
        self.path, self.spec = folder / "trial.json", spec.to_dict() if spec else labels
        self.failures: list[SessionState] = []
        fresh = {"format_version": FORMAT_VERSION, "trial": trial, "searched": {}, "retrain_of": None, "pack": [trial]}
        fresh |= {"shared_model": bool(spec and spec.meta.distributed), "random_return": None}
        self.data: dict[str, Any] = fresh | read_record(self.path) | labels
        self.data |= {"format_version": FORMAT_VERSION, "status": "running", "stop_reason": None, "errors": []}
        before = read_record(folder / "spec.json").get("env", {}).get("max_frame")
        if spec and before not in (None, spec.env.max_frame):  # its schedules bend here, so it is no fresh run
            earlier: Any = self.data.get("earlier_budgets", ())
            self.data["earlier_budgets"] = [*earlier, before]
        sessions: Any = self.data.setdefault("sessions", [])
        done_at = (session["frame"] for session in sessions if session["status"] == "done")
        ends: Any = self.data.get("ends", ())  # the frames at which it ended before it was made longer
        self.data["ends"] = sorted({*ends, *done_at})
        grows = bool(spec and 0 < len(sessions) < spec.meta.max_session)
        for session in sessions:
            if not (spec and grows and session["status"] == "done" and session["frame"] >= spec.session_frames):
                session["status"] = "running"  # each group says otherwise once it has read its checkpoint
        for number in range(len(sessions), spec.meta.max_session) if spec else ():
            seed = spec and spec.session_seed(number)
            sessions.append({"session": number, "seed": seed, "status": "running", "frame": 0, "best_return": None})

    @property
    def done(self) -> set[int]:
        return {session["session"] for session in self.data["sessions"] if session["status"] == "done"}

    def reopen(self, session: int) -> None:
        if self.data["sessions"][session]["status"] != "failed":
            self.data["sessions"][session]["status"] = "running"

    @property
    def unfinished(self) -> bool:
        return any(session["status"] in ("running", "interrupted") for session in self.data["sessions"])

    def update(self, state: SessionState) -> None:
        session = self.data["sessions"][state.session]
        if session["status"] in ("running", "interrupted"):
            session |= {"status": state.status, "frame": state.frame}
            if state.best_return is not None:
                session["best_return"] = state.best_return
            if state.failure:
                self.failures.append(state)
                self.add_error(state.failure, state.session, state.frame)

    def add_error(self, failure: Failure, session: int | None = None, frame: int | None = None) -> None:
        trial, failure = self.data["trial"], failure._replace(message=scrubbed(failure.message, self.spec))
        self.data["errors"].append({"trial": trial, "session": session, "frame": frame, **failure._asdict()})
        where = f"Trial {trial}" if session is None else f"Trial {trial}, session {session} failed at frame {frame}"
        log.error("%s: %s", where, failure.message)

    def fail(self, failure: Failure) -> None:
        """The whole trial, where no session of its could say so itself."""
        for session in self.data["sessions"]:
            if session["status"] in ("running", "interrupted"):
                session["status"] = "failed"
        self.add_error(failure)
        self.data["status"] = "failed"

    def close(self, stop_reason: str | None, interrupted: bool) -> None:
        for session in self.data["sessions"]:
            if session["status"] == "running":  # its group's turn never came
                session["status"] = "stopped" if stop_reason and not interrupted else "interrupted"
        statuses = {self.data["status"], *(session["status"] for session in self.data["sessions"])}
        status = next(status for status in ("interrupted", "failed", "stopped", "done") if status in statuses)
        self.data |= {
            "status": status,
            "stop_reason": (stop_reason or "stop_at_return") if status == "stopped" else None,
        }

    def write(self) -> None:
        write_json(self.path, self.data)
