"""Files and folders: named safely, never seen half written, and checked for their format version."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from lab.errors import SpecError

FORMAT_VERSION = 2
TRAIN_COLUMNS = ("session", "frame", "opt_step", "wall_t", "episodes", "return", "length")
EVAL_COLUMNS = ("session", "frame", "return", "length")
_SHAPES: dict[str, Any] = {
    "run.json": {"name": str, "mode": str, "status": str, "errors": [{"message": str}]},
    "trial.json": {"trial": int, "status": str, "sessions": [{"session": int, "status": str, "frame": int}]},
    "spec.json": {"name": str, "agent": {"algorithm": {"name": str}}, "env": {"name": str}, "meta": dict},
}


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = False) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. With `sync`, it survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if sync and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomic(path: Path, data: bytes | str, *, sync: bool = False) -> None:
    with replacing(path, sync=sync) as file:
        file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)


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


def numbered_folders(folder: Path, prefix: str) -> dict[int, Path]:
    """Those such as t0 or s12, in order. A copy such as `t0 (1)` is none of them."""
    names = (re.fullmatch(rf"{prefix}(0|[1-9][0-9]*)", path.name) for path in folder.iterdir() if path.is_dir())
    return {number: folder / f"{prefix}{number}" for number in sorted(int(name[1]) for name in names if name)}


def require_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise SpecError(f"{path}: has no format_version, so Lockstep Lab did not write it.")
    if version > FORMAT_VERSION:
        raise SpecError(
            f"{path}: is in format {version}, but this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade Lockstep Lab to open it."
        )


def folder_stem(name: str) -> str:
    """A spec's name as part of a file name, which cannot lead anywhere else."""
    return re.sub(r"[^\w.-]+", "_", name).strip("._-").encode()[:120].decode(errors="ignore") or "run"


def new_folder(data_dir: Path, name: str) -> Path:
    """`<name>_<timestamp>`, with a number added if another run took that in the same second."""
    stem = f"{folder_stem(name)}_{datetime.now():%Y_%m_%d_%H%M%S}"
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (path := data_dir / (stem if attempt == 1 else f"{stem}_{attempt}")).mkdir()
                return path.absolute()
    except OSError as error:
        raise SpecError(
            f"{data_dir}: cannot hold a run folder ({error.strerror}). Choose another --data-dir."
        ) from None
    raise AssertionError
