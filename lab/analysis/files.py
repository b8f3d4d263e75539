"""Reading a run folder's files, which may be missing or half written while the run is in progress."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lab.errors import SpecError
from lab.storage import read_json, require_format


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON file's object, which is empty until the file is written."""
    return read_json(path) if path.is_file() else {}


def read_record(path: Path) -> dict[str, Any]:
    """Like `read_optional`, for a file that carries a format version."""
    record = read_optional(path)
    if record:
        require_format(record, path)
    return record


def read_table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """The complete lines of a CSV of numbers that has at least these columns."""
    try:
        data = path.read_bytes() if path.is_file() else b""
        complete = data[: data.rfind(b"\n") + 1]
        table = pd.read_csv(io.BytesIO(complete or ",".join(columns).encode()))
    except (OSError, ValueError) as error:
        raise _damaged(path, str(error).strip()) from None
    if missing := [name for name in columns if name not in table]:
        raise _damaged(path, f"it has no column {missing[0]!r}")
    if table.empty:
        return table.astype(float)
    if text := [name for name, dtype in table.dtypes.items() if dtype.kind not in "iufb"]:
        raise _damaged(path, f"column {text[0]!r} holds something other than numbers")
    return table


def _damaged(path: Path, reason: str) -> SpecError:
    return SpecError(f"Cannot read {path}: {reason}. Restore the file from a copy, or run the spec again.")
