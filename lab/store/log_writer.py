"""Writes train.csv and eval.csv as training goes. A rewrite keeps each row's text as it is."""

import csv
import io
import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from lab.store.files import replacing
from lab.store.logs import COLUMNS, Report, read_lines, read_log

Row = dict[str, str]


class Table:
    """Rows that cannot be written, as on a full disk, wait in `waiting` for the next `write`."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.path, self.fixed = folder / f"{kind}.csv", COLUMNS[kind]
        self.waiting: list[Row] = []
        self.keys = array("q")  # the session and the frame of each row in the file
        if self.path.exists():
            self._read_keys()
        self._arrange(set())

    def add(self, report: Report) -> None:
        cells = {name: _cell(value) for name, value in report.values.items()}
        self.waiting.append({"session": str(report.session), "frame": str(report.frame)} | cells)

    def write(self, sync: bool = False) -> None:
        if new := {name for row in self.waiting for name in row}.difference(self.columns):  # such as the first losses
            self._arrange(new)
        if self.waiting or sync:
            with self.path.open("ab", buffering=0) as file:
                size, text = file.tell(), b"".join(_line(self.columns, row) + b"\n" for row in self.waiting)
                try:
                    while text:
                        text = text[file.write(text) :]
                    if sync:
                        os.fsync(file.fileno())
                except OSError:
                    file.truncate(size)
                    raise
            self.keys.extend(int(row[name]) for row in self.waiting for name in ("session", "frame"))
        self.waiting = []

    def keep_until(self, frames: Mapping[int, int]) -> None:
        """Drops the rows that these sessions wrote after their checkpoint."""
        self.waiting = [row for row in self.waiting if int(row["frame"]) <= frames.get(int(row["session"]), np.inf)]
        session, frame = self._keys()
        limits = np.full(max([session.max(initial=0), *frames]) + 1, np.inf)
        limits[list(frames)] = list(frames.values())
        self._keep(np.flatnonzero(frame <= limits[session]))

    def lacks(self, frames: Mapping[int, int]) -> list[int]:
        """The sessions whose rows end before these frames."""
        session, frame = self._keys()
        written = {int(row["session"]) for row in self.waiting}
        return [n for n, last in frames.items() if n not in written and frame[session == n].max(initial=0) < last]

    def sort(self) -> None:
        """Groups write at their own pace. Sorted, the file is the same however they interleaved."""
        self.write()
        self._keep(np.lexsort(self._keys()[::-1]))

    def _keys(self) -> np.ndarray:
        return np.array(self.keys).reshape(-1, 2).T

    def _read_keys(self) -> None:
        self.keys = array("q", read_log(self.path)[["session", "frame"]].to_numpy(np.int64).tobytes())

    def _keep(self, order: np.ndarray) -> None:
        if not np.array_equal(order, np.arange(len(self.keys) // 2)):
            columns, lines = read_lines(self.path)
            if 2 * len(lines) != len(self.keys):
                raise OSError(f"another program changed {self.path}")
            self._replace(columns, (lines[index] for index in order.tolist()))
            self.keys = array("q", self._keys().T[order].tobytes())

    def _arrange(self, new: set[str]) -> None:
        """Writes the file in its usual form, with these further columns."""
        before, lines = read_lines(self.path)
        others = new.union(before).difference(self.fixed)
        columns = [*self.fixed, *sorted(others, key=lambda name: (not name.endswith("loss"), name))]
        places = [before.index(name) if name in before else -1 for name in columns]
        rows = ([*line.split(b","), b""] for line in lines)
        moved = (b",".join([cells[place] for place in places]) for cells in rows)
        self._replace(columns, lines if columns == before else moved)

    def _replace(self, columns: Sequence[str], lines: Iterable[bytes]) -> None:
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(columns)
        with replacing(self.path, sync=True) as file:
            file.write(header.getvalue().encode(errors="backslashreplace"))
            file.writelines(line + b"\n" for line in lines)
        self.columns = columns


def _line(columns: Sequence[str], row: Row) -> bytes:
    return ",".join([row.get(name, "") for name in columns]).encode()


def _cell(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"
