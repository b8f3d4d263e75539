"""The one reader of train.csv and eval.csv. It reads a file as an editor or a spreadsheet saves it, or refuses it."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lab.core.errors import SpecError
from lab.store.records import is_finished, read_record

if TYPE_CHECKING:
    import pandas as pd

TRAIN_COLUMNS = ("session", "frame", "opt_step", "wall_t", "episodes", "return", "length")
EVAL_COLUMNS = ("session", "frame", "return", "length")
COLUMNS = {"train": TRAIN_COLUMNS, "eval": EVAL_COLUMNS}


@dataclass(frozen=True)
class Report:
    """One row of a session's train.csv or eval.csv."""

    trial: int
    session: int
    frame: int
    kind: Literal["train", "eval"]
    values: dict[str, float]
    """The other columns. One with nothing to say, such as `return` when no episode has ended, is absent."""


def read_lines(path: Path) -> tuple[list[str], list[bytes]]:
    """The columns, and a line for each row. Only what a kill left of a last line is passed over."""
    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8).rstrip(b"\0\x1a") if path.exists() else b""
    except OSError as error:
        raise _unreadable(path, str(error.strerror)) from None
    lines = [line for line in data.splitlines() if line.strip(b', \t"')]
    if lines and not data.endswith((b"\n", b"\r")) and _is_torn(path, lines):
        lines.pop()
    if not lines:
        if any(session["frame"] for session in read_record(path.with_name("trial.json")).get("sessions", ())):
            raise _unreadable(path, "it is missing or empty, though the trial has trained")
        return list(COLUMNS[path.stem]), []
    if b"\0" in lines[0]:
        raise _unreadable(path, "it is not UTF-8 text")
    columns = [name.strip() for name in next(csv.reader([lines[0].decode(errors="replace")]))]
    if missing := [name for name in COLUMNS[path.stem] if name not in columns]:
        raise _unreadable(path, f"it has no column {missing[0]!r}")
    if len(set(columns)) < len(columns) or "" in columns:
        raise _unreadable(path, "two columns have one name, or one has none")
    del lines[0]
    if odd := next((line for line in lines if line.count(b",") != len(columns) - 1), None):
        raise _unreadable(path, f"{_line(data, odd)} does not have {len(columns)} cells")
    return columns, lines


def read_log(path: Path) -> "pd.DataFrame":
    """A row for each of `read_lines`, all in numbers."""
    import pandas as pd

    columns, lines = read_lines(path)
    if not lines:
        return pd.DataFrame(columns=columns, dtype=float)
    try:
        table = pd.read_csv(io.BytesIO(b"\n".join(lines)), names=columns, skipinitialspace=True, low_memory=False)
    except ValueError as error:
        raise _unreadable(path, str(error).strip()) from None
    if len(table) != len(lines):
        raise _unreadable(path, "a quotation mark is never closed")
    for name in columns:
        values, whole = table[name], name in ("session", "frame")
        if values.dtype.kind not in "iuf" or (whole and values.dtype.kind == "f"):
            numbers = pd.to_numeric(values.astype(str), errors="coerce")
            wrong = (numbers % 1 != 0) if whole else numbers.isna() & values.notna()
            if wrong.any():
                where, kind = _line(path.read_bytes(), lines[wrong.argmax()]), "whole numbers" if whole else "numbers"
                raise _unreadable(path, f"column {name!r} holds something other than {kind}, in {where}")
            table[name] = numbers.astype(int) if whole else numbers
    return table


def read_results(path: Path) -> "pd.DataFrame":
    """test.csv or baselines.csv, which are written whole. One that is not there has no rows."""
    import pandas as pd

    if not path.is_file():
        return pd.DataFrame(columns=["session"])
    try:
        table = pd.read_csv(path, converters={"baseline": lambda text: re.sub(r"^'(?=[-=+@])", "", text)})
        return table.assign(
            **{name: pd.to_numeric(table[name]) for name in {"session", *table} - {"baseline", "stage"}}
        )
    except (OSError, ValueError, KeyError) as error:
        raise _unreadable(path, str(error).strip()) from None


def _is_torn(path: Path, lines: list[bytes]) -> bool:
    """A finished trial's file was written whole. A row that lacks only part of its last cell is written again."""
    short = len(lines) == 1 or lines[-1].count(b",") < lines[0].count(b",") or lines[-1].endswith((b"-", b"e", b"+"))
    trial = read_record(path.with_name("trial.json"))
    return short and not is_finished(trial.get("status"), trial)


def _line(data: bytes, line: bytes) -> str:
    return f"line {data.removeprefix(codecs.BOM_UTF8).rstrip(bytes([0, 26])).splitlines().index(line) + 1}"


def _unreadable(path: Path, reason: str) -> SpecError:
    return SpecError(
        f"Cannot read {path}: {reason}. Mend it, as numbers between commas in UTF-8, or restore it from a copy."
    )
