"""train.csv and eval.csv, appended as training goes."""

import csv
import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lab.experiment.events import Report
from lab.storage import EVAL_COLUMNS, TRAIN_COLUMNS, write_atomic

COLUMNS = {"train": TRAIN_COLUMNS, "eval": EVAL_COLUMNS}
Row = dict[str, str]


class Table:
    """Rows that cannot be written, as on a full disk, wait in `waiting` for the next `write`."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.path, self.fixed = folder / f"{kind}.csv", COLUMNS[kind]
        self.waiting: list[Row] = []
        self.size = self.path.stat().st_size if self.path.exists() else 0  # past it lies what a failed write left
        self._rewrite(self._read())

    def add(self, report: Report) -> None:
        cells = {name: _cell(value) for name, value in report.values.items()}
        self.waiting.append({"session": str(report.session), "frame": str(report.frame)} | cells)

    def write(self, sync: bool = False) -> None:
        if any(name not in self.columns for row in self.waiting for name in row):  # losses come with the first update
            self._rewrite(self._read() + self.waiting)
        elif self.waiting or sync:
            lines = _lines(self.columns, self.waiting)
            with self.path.open("r+b") as file:
                file.truncate(file.seek(self.size))
                file.write(lines)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            self.size += len(lines)
        self.waiting = []

    def keep_until(self, frames: Mapping[int, int]) -> None:
        """Drops the rows that these sessions wrote after their checkpoint."""
        rows = self._read() + self.waiting
        kept = [row for row in rows if int(row["frame"]) <= frames.get(int(row["session"]), math.inf)]
        if len(kept) < len(rows):
            self._rewrite(kept)

    def sort(self) -> None:
        """Groups write at their own pace. Sorted, the file is the same however they interleaved."""
        self._rewrite(sorted(self._read() + self.waiting, key=lambda row: (int(row["session"]), int(row["frame"]))))

    def _read(self) -> list[Row]:
        text = self.path.read_bytes()[: self.size].decode(errors="replace") if self.size else ""
        whole_lines = text[: text.rfind("\n") + 1].replace("\0", "")  # a kill can leave half a line
        return [
            {name: cell for name, cell in row.items() if name and cell}
            for row in csv.DictReader(io.StringIO(whole_lines))
            if all((row.get(name) or "").isdecimal() for name in ("session", "frame"))
        ]

    def _rewrite(self, rows: list[Row]) -> None:
        others = {name for row in rows for name in row}.difference(self.fixed)
        columns = [*self.fixed, *sorted(others, key=lambda name: (not name.endswith("loss"), name))]
        lines = _lines(columns, [{name: name for name in columns}, *rows])
        write_atomic(self.path, lines, sync=True)
        self.columns, self.size, self.waiting = columns, len(lines), []


def _lines(columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _cell(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
