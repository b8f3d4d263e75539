"""What the driver itself writes into trial.json, for a trial whose worker could not."""

import logging
from pathlib import Path
from typing import Any

from lab.storage import FORMAT_VERSION, read_record, write_json

log = logging.getLogger("lab")


def open_record(folder: Path, number: int, labels: dict[str, Any]) -> None:
    """Keeps the drawn values from the moment that they are drawn."""
    fresh = {"format_version": FORMAT_VERSION, "trial": number, "searched": {}, "retrain_of": None, "sessions": []}
    running: dict[str, Any] = {"status": "running", "stop_reason": None, "errors": []}
    write_json(folder / "trial.json", fresh | read_record(folder / "trial.json") | labels | running)


def record_failure(folder: Path, message: str, field: str | None = None) -> None:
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
