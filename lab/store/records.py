"""The JSON files of a run folder, and the format version that they and every other stored file carry."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError
from lab.store.files import write_atomic

FORMAT_VERSION = 3
_SHAPES: dict[str, Any] = {
    "run.json": {"name": str, "mode": str, "status": str, "errors": [{"message": str}]},
    "trial.json": {"trial": int, "status": str, "sessions": [{"session": int, "status": str, "frame": int}]},
    "spec.json": {"name": str, "agent": {"algorithm": {"name": str}}, "env": {"name": str}, "meta": dict},
}


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n", sync=True)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"{path}: cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise SpecError(f"{path}: should hold a JSON object.")
    return value


def read_record(path: Path) -> dict[str, Any]:
    """The content of run.json, trial.json or spec.json, which is empty until the file is written."""
    if not path.is_file():
        return {}
    record = read_json(path)
    if path.name != "spec.json":
        require_format(record, path)
    if problem := _misshapen(record, _SHAPES[path.name], ""):
        raise SpecError(f"{path}: {problem}. Restore the file from a copy.")
    return record


def is_run(path: Path) -> bool:
    return os.path.isfile(path / "run.json")  # noqa: PTH113 (never raises)


def read_run_record(path: Path) -> dict[str, Any]:
    if not is_run(path):
        reason = "it has no run.json" if path.exists() else "it was not found"
        raise SpecError(f"{path}: is not a run folder, since {reason}. Give one such as data/<name>_<timestamp>.")
    return read_record(path / "run.json")


def _misshapen(value: Any, shape: Any, key: str) -> str | None:
    if isinstance(shape, dict) and isinstance(value, dict):
        parts = [(value.get(name), inner, f"{key}.{name}".lstrip(".")) for name, inner in shape.items()]
    elif isinstance(shape, list) and isinstance(value, list):
        parts = [(item, shape[0], f"{key}[{index}]") for index, item in enumerate(value)]
    else:
        fits = not isinstance(shape, dict | list) and isinstance(value, shape)
        return None if fits else f"{key} is {'missing' if value is None else 'not of its usual type'}"
    return next(filter(None, itertools.starmap(_misshapen, parts)), None)


def is_finished(status: str | None, trial: dict[str, Any]) -> bool:
    """Whether a trial or a session with this status would not go on at a resume."""
    return status == "done" or (status == "stopped" and trial.get("stop_reason") not in ("callback", "time_budget"))


def require_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise SpecError(f"{path}: has no format_version, so Lockstep Lab did not write it.")
    if version > FORMAT_VERSION:
        raise SpecError(
            f"{path}: is in format {version}, but this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade Lockstep Lab to open it."
        )


def write_spec(folder: Path, spec: dict[str, Any]) -> None:
    write_json(folder / "spec.json", spec)
