"""One training run that notes its progress in a file. `benchmarks.contenders` starts, times and ends it."""

import importlib
import itertools
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

STRETCH = 200
"""No run may reach its last frame while it is being timed, unless its `meta.finish` is set."""
MARK_SECONDS = 0.1
Mark = Callable[[int, int, float], None]
"""Takes a session, its frame, and the time of the run's first frame."""


def round_frames(spec: dict[str, Any]) -> int:
    """Marks fall on whole rounds, so that every stretch holds its true share of updates."""
    horizon = spec["agent"]["algorithm"].get("time_horizon")
    return int(horizon * spec["env"]["num_envs"] if horizon else 20)


def warm_frames(spec: dict[str, Any]) -> int:
    """By here every library has made its first updates, and compiled whatever it compiles."""
    start = spec["agent"]["algorithm"].get("training_start_step")
    return start + round_frames(spec) if start else round_frames(spec)


def run_lab(spec: dict[str, Any], folder: Path, mark: Mark) -> None:
    """Through `lab.run`, with its worker processes, CSV files and everything else that a user's run has."""
    import lab
    from lab.experiment import progress

    if not spec["meta"].get("finish"):  # its clock would count the turns in which this run is stopped
        progress.REPORT_SECONDS = math.inf
    rounds = round_frames(spec)
    spec["meta"]["log_frequency"] = rounds * max(1, spec["env"]["max_frame"] // 100 // rounds)
    spec["env"]["max_frame"] *= 1 if spec["meta"].pop("finish", False) else STRETCH

    def hear(report: lab.Report) -> None:
        mark(report.session, report.frame, time.time() - report.values["wall_t"])  # which counts from the first frame

    lab.run(spec, "train", folder, callback=hear)


def run_peer(peer: str, spec: dict[str, Any], mark: Mark) -> None:
    from benchmarks.peers import build_peer

    model, rounds = build_peer(peer, spec, seed=0), round_frames(spec)
    first_frame_at = time.time()

    def on_step(*_: Any) -> bool:
        # A peer calls this before it learns from the step, so a round's update lies behind the following step.
        if (frame := model.num_timesteps - spec["env"]["num_envs"]) % rounds == 0:
            mark(0, frame, first_frame_at)
        return True

    model.learn(spec["env"]["max_frame"] * (1 if spec["meta"].get("finish") else STRETCH), callback=on_step)


def run_bare(spec: dict[str, Any], mark: Mark) -> None:
    """Only `unwrapped.step` and the resets, with actions drawn beforehand. No learner on this env can be faster."""
    import gymnasium as gym

    name = spec["env"]["name"]
    if "MinAtar" in name:
        importlib.import_module("minatar.gym").register_envs()
    repeats = range(4 if "NoFrameskip" in name else 1)  # of the emulator, in one frame
    made = gym.make(f"ale_py:{name}" if "NoFrameskip" in name else name)
    env, limit = made.unwrapped, made.spec.max_episode_steps or sys.maxsize
    env.action_space.seed(0)
    actions = itertools.cycle([env.action_space.sample() for _ in range(4099)])
    frame, first_frame_at = 0, time.time()
    marked_at = first_frame_at
    for episode in itertools.count():
        env.reset(seed=None if episode else 0)
        for action in itertools.islice(actions, limit):
            frame += 1
            for _ in repeats:
                ended = env.step(action)[2]
            if ended:
                break
        if (now := time.time()) - marked_at > MARK_SECONDS:
            marked_at = now
            mark(0, frame, first_frame_at)


def main() -> None:
    library, spec, folder = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
    with (folder / "marks").open("a", buffering=1) as log:

        def mark(session: int, frame: int, first_frame_at: float) -> None:
            if frame >= warm_frames(spec):
                log.write(json.dumps([session, frame, time.time(), first_frame_at]) + "\n")

        if library == "lab":
            run_lab(spec, folder, mark)
        elif library == "bare":
            run_bare(spec, mark)
        else:
            run_peer(library, spec, mark)


if __name__ == "__main__":
    main()
