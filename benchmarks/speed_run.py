"""One timed training run, in a process of its own. `benchmarks.speed` starts it, and reads its last line."""

import json
import sys
import tempfile
import time
from typing import Any

Mark = tuple[float, int]
"""The time, and the frames of one session by then."""


def round_frames(spec: dict[str, Any]) -> int:
    """Marks fall on whole rounds, so that every stretch holds its true share of updates."""
    horizon = spec["agent"]["algorithm"].get("time_horizon")
    return int(horizon * spec["env"]["num_envs"] if horizon else 20)


def warm_frames(spec: dict[str, Any]) -> int:
    """By here every library has made its first updates, and compiled whatever it compiles."""
    start = spec["agent"]["algorithm"].get("training_start_step")
    return start + round_frames(spec) if start else round_frames(spec)


class Stopwatch:
    def __init__(self, spec: dict[str, Any], seconds: float) -> None:
        self.warm, self.seconds = warm_frames(spec), seconds
        self.marks: dict[int, list[Mark]] = {}

    def mark(self, session: int, frame: int) -> bool:
        """Says whether to go on: until every session has been timed for long enough."""
        marks = self.marks.setdefault(session, [])
        if frame >= self.warm:
            marks.append((time.time(), frame))
        return not all(len(marks) > 1 and marks[-1][0] - marks[0][0] >= self.seconds for marks in self.marks.values())

    def result(self) -> dict[str, float]:
        spans = [(marks[0], marks[-1]) for marks in self.marks.values()]
        return {
            "fps": sum((last[1] - first[1]) / (last[0] - first[0]) for first, last in spans),
            "warm_at": max(first[0] for first, _ in spans),
        }


def time_lab(spec: dict[str, Any], seconds: float) -> dict[str, float]:
    """Through `lab.run`, with its worker processes, CSV files and everything else that a user's run has."""
    import lab

    watch, rounds = Stopwatch(spec, seconds), round_frames(spec)
    spec["meta"]["log_frequency"] = rounds * max(1, spec["env"]["max_frame"] // 100 // rounds)
    with tempfile.TemporaryDirectory() as folder:
        run = lab.run(spec, "train", folder, callback=lambda report: watch.mark(report.session, report.frame))
        assert not run.errors, run.errors
        # wall_t counts from the first frame.
        first_row = run.train[run.train["frame"] == watch.marks[0][0][1]].iloc[0]
        return watch.result() | {"first_frame_at": watch.marks[0][0][0] - first_row["wall_t"]}


def time_peer(peer: str, spec: dict[str, Any], seconds: float) -> dict[str, float]:
    from benchmarks.peers import build_peer

    model, watch, rounds = build_peer(peer, spec, seed=0), Stopwatch(spec, seconds), round_frames(spec)
    first_frame_at = time.time()

    def on_step(*_: Any) -> bool:
        # A peer calls this before it learns from the step, so a round's update lies behind the following step.
        frame = model.num_timesteps - spec["env"]["num_envs"]
        return watch.mark(0, frame) if frame % rounds == 0 else True

    model.learn(spec["env"]["max_frame"], callback=on_step)
    return watch.result() | {"first_frame_at": first_frame_at}


if __name__ == "__main__":
    library, workload, limit = sys.argv[1], json.loads(sys.argv[2]), float(sys.argv[3])
    print(json.dumps(time_lab(workload, limit) if library == "lab" else time_peer(library, workload, limit)))
