"""Times several training runs in alternating slices, so that a machine whose speed drifts slows them all alike."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

SLICE_SECONDS = 0.25


class Contender:
    """A run in its own process group, pinned to its cores. It is stopped except during its turns."""

    def __init__(self, library: str, spec: dict[str, Any], cores: int, folder: Path, python: Path | None) -> None:
        """`python` is that of a peer with an environment of its own. Every run starts with an empty cache."""
        script = [str(python), str(Path(__file__).with_name(f"peer_{library}.py"))]
        program = script if python else [sys.executable, "-m", "benchmarks.speed_run", library]
        self.command = [*program, json.dumps(spec), str(folder)]
        self.cores, self.cache, self.log = cores, folder / "cache", folder / "marks"
        self.sessions = spec["meta"]["max_session"]
        self.turns: list[tuple[float, float]] = []
        self.peak_bytes = 0
        folder.mkdir(parents=True)
        self.log.touch()

    def start(self) -> None:
        cores = sorted(os.sched_getaffinity(0))[-self.cores :]
        settings = {"OMP_NUM_THREADS": str(self.cores), "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        self.began = time.time()
        self.process = psutil.Popen(
            self.command,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | settings | {"XDG_CACHE_HOME": str(self.cache)},
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            start_new_session=True,
        )

    def finish(self) -> float:
        """The seconds from its start to its exit."""
        self.start()
        if self.process.wait():
            self._require_alive()
        return round(time.time() - self.began, 1)

    def warm_up(self) -> None:
        """Starts the run, and lets it go until every session has made its first updates."""
        self.start()
        while len(self._marks()) < self.sessions:
            self._require_alive()
            time.sleep(0.05)
        self._signal(signal.SIGSTOP)
        self.turns.append((self.began, time.time()))

    def take_turn(self) -> None:
        self._require_alive()
        began = time.time()
        self._signal(signal.SIGCONT)
        time.sleep(SLICE_SECONDS)
        self._signal(signal.SIGSTOP)
        self.turns.append((began, time.time()))
        if len(self.turns) % 8 == 2:
            # Forked workers share most of their parent's pages, so only their own are added.
            own = sum(child.memory_full_info().uss for child in self.process.children(recursive=True))
            self.peak_bytes = max(self.peak_bytes, self.process.memory_info().rss + own)

    @property
    def timed_seconds(self) -> float:
        """The least running time, over its sessions, between a first and a last mark."""
        return min(marks[-1][0] - marks[0][0] for marks in self._marks().values())

    def result(self) -> dict[str, float]:
        spans = [(marks[0], marks[-1]) for marks in self._marks().values()]
        return {
            "fps": round(sum((last[1] - first[1]) / (last[0] - first[0]) for first, last in spans), 1),
            "first_frame_seconds": round(json.loads(self.log.read_text().partition("\n")[0])[3] - self.began, 1),
            "warm_seconds": round(self.turns[0][1] - self.began, 1),
            "peak_mb": round(self.peak_bytes / 1e6),
        }

    def end(self) -> None:
        with contextlib.suppress(AttributeError, ProcessLookupError):
            self._signal(signal.SIGKILL)
            self.process.wait()

    def _marks(self) -> dict[int, list[tuple[float, int]]]:
        """For each session, how long the run had been running at each mark, and the frame."""
        marks: dict[int, list[tuple[float, int]]] = {}
        for session, frame, moment, _ in map(json.loads, self.log.read_text().split("\n")[:-1]):
            running = sum(min(moment, end) - start for start, end in self.turns if start < moment)
            marks.setdefault(session, []).append((running, frame))
        return marks

    def _signal(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def _require_alive(self) -> None:
        if self.process.poll() is not None:
            raise SystemExit(f"This failed: {subprocess.list2cmdline(self.command)}")


def race(contenders: dict[str, Contender], seconds: float) -> dict[str, dict[str, float]]:
    """All take turns until each has been timed for `seconds`."""
    try:
        for contender in contenders.values():
            contender.warm_up()
        while min(contender.timed_seconds for contender in contenders.values()) < seconds:
            for contender in contenders.values():
                contender.take_turn()
        return {label: contender.result() for label, contender in contenders.items()}
    finally:
        for contender in contenders.values():
            contender.end()
