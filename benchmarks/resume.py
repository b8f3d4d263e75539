"""Kills real runs 50 times at random moments, resumes them, and compares the results with unbroken runs'."""

import argparse
import contextlib
import csv
import importlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pydash
import torch

from lab.cli import main as run_lab

KILLS_PER_RUN = 5
NORMALISED = {"env.normalize_obs": True, "env.normalize_reward": True}
REPLAY = {"agent.algorithm.training_start_step": 100, "agent.memory.batch_size": 16, "agent.memory.max_size": 400}
SPARSE = REPLAY | {"agent.algorithm.training_frequency": 8, "agent.algorithm.training_iter": 1}
ROLLOUT = {"agent.algorithm.time_horizon": 64, "agent.algorithm.training_epoch": 2}
PIXELS = {"agent.net.type": "ConvNet", "env.image_downsize": [42, 42], "env.num_envs": 1, "env.max_t": 200}
RUNS: list[tuple[str, str, int, dict[str, Any]]] = [
    ("Reinforce", "CartPole-v1", 3000, {}),
    ("SARSA", "Taxi-v4", 3000, {}),
    ("A2C", "CartPole-v1", 2000, {"agent.net.type": "RecurrentNet"}),
    ("ACER", "Acrobot-v1", 2000, {}),
    ("PPOSIL", "LunarLander-v3", 2000, ROLLOUT),
    ("PPO", "BipedalWalker-v3", 1200, ROLLOUT | NORMALISED),
    ("SAC", "Hopper-v5", 800, SPARSE),
    ("TD3", "HalfCheetah-v5", 1000, SPARSE | NORMALISED),
    ("CrossQ", "Pendulum-v1", 800, SPARSE),
    ("DQN", "ALE/Breakout-v5", 600, SPARSE | PIXELS | {"agent.memory.name": "PrioritizedReplay"}),
]
WAYS = {
    "SIGKILL of the parent": (os.kill, signal.SIGKILL),
    "SIGKILL of the group": (os.killpg, signal.SIGKILL),
    "SIGKILL during a write": (os.killpg, signal.SIGKILL),
    "SIGTERM": (os.kill, signal.SIGTERM),
    "SIGINT": (os.killpg, signal.SIGINT),
}
PRELOADED = ("lab.cli.training", "lab.report.report", "torch.fx.experimental.symbolic_shapes")
"""Each command is a fork of this process, so that it does not spend its time importing these."""


def make_spec(algorithm: str, env: str, frames: int, changes: dict[str, Any]) -> dict[str, Any]:
    meta = {"max_session": 2, "log_frequency": frames // 50, "checkpoint_frequency": frames // 13}
    spec = {
        "agent": {"algorithm": {"name": algorithm}},
        "env": {"name": env, "num_envs": 2, "max_frame": frames, "max_t": 60},
        "meta": meta | {"cores": 1, "eval": {"frequency": frames // 3, "episodes": 1, "max_t": 40}},
    }
    for path, value in changes.items():
        pydash.set_(spec, path, value)
    return spec


def command(folder: Path, words: list[str]) -> None:
    os.setpgid(0, 0)
    os.chdir(folder)
    with (folder / "output").open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.exit(run_lab(words))


def start(folder: Path, data_dir: str) -> Any:
    """Trains, or resumes if there is a run already."""
    runs = [str(path) for path in (folder / data_dir).glob("*")]
    words = [*runs, "resume"] if runs else ["spec.json", "train", "--data-dir", data_dir]
    process = multiprocessing.get_context("fork").Process(target=command, args=(folder, words))
    process.start()
    return process


def logged_frame(data_dir: Path) -> int:
    for path in data_dir.glob("*/t0/train.csv"):
        return max((int(line.split(",")[1]) for line in path.read_text().split("\n")[1:-1]), default=0)
    return 0


def kill_after(process: Any, data_dir: Path, frame: int, way: str, delay: float) -> bool:
    """Waits for a new row at or past `frame`, so that training is under way. Says whether the kill cut it short."""
    frame = max(frame, logged_frame(data_dir) + 1)
    while process.is_alive() and logged_frame(data_dir) < frame:
        time.sleep(0.005)
    if way.endswith("write"):
        while process.is_alive() and not any(data_dir.glob("*/t0/checkpoint/.*.partial")):
            time.sleep(0.0005)
    else:
        time.sleep(delay)
    send, number = WAYS[way]
    with contextlib.suppress(ProcessLookupError):
        if process.is_alive():
            send(process.pid, number)
    process.join()
    sessions = json.loads(next(data_dir.glob("*/t0/trial.json")).read_text())["sessions"]
    return process.exitcode in (130, -signal.SIGKILL) and all(session["status"] != "done" for session in sessions)


def results(data_dir: Path) -> list[Any]:
    """The rows without their clock, and the bytes of every policy's tensors."""
    (trial,) = data_dir.glob("*/t0")
    found: list[Any] = []
    for name in ("train.csv", "eval.csv"):
        found += [row | {"wall_t": ""} for row in csv.DictReader((trial / name).read_text().splitlines())]
    for path in sorted(trial.glob("s*/*.pt")):
        policy = torch.load(path, weights_only=True)
        states = [state for net in policy["nets"] for state in net] + [policy["normalizer"]]
        found += [torch.as_tensor(values).numpy().tobytes() for state in states for values in state.values()]
    return found


def try_run(spec: dict[str, Any], folder: Path, chance: random.Random) -> tuple[list[str], bool]:
    """The kills that landed, and whether the run ended as an unbroken one does."""
    (folder / "spec.json").write_text(json.dumps({"run": spec}))
    frames = sorted(chance.randrange(1, int(spec["env"]["max_frame"] * 0.7)) for _ in range(KILLS_PER_RUN))
    landed = [
        way
        for frame, way in zip(frames, chance.sample(list(WAYS), KILLS_PER_RUN), strict=True)
        if kill_after(start(folder, "broken"), folder / "broken", frame, way, chance.uniform(0, 0.01))
    ]
    for data_dir in ("broken", "unbroken"):
        (process := start(folder, data_dir)).join()
        if process.exitcode:
            sys.exit((folder / "output").read_text())
    return landed, results(folder / "broken") == results(folder / "unbroken")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="chooses the frames and the kinds of kill")
    chance, kills, identical = random.Random(parser.parse_args().seed), Counter[str](), 0
    torch.set_num_threads(1)
    for module in PRELOADED:
        importlib.import_module(module)
    for algorithm, env, frames, changes in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            landed, same = try_run(make_spec(algorithm, env, frames, changes), Path(folder), chance)
        kills.update(landed)
        identical += same
        print(f"{algorithm:10} {env:18} {len(landed)} kills  {'identical' if same else 'DIFFERENT'}", flush=True)
    print(", ".join(f"{way}: {count}" for way, count in sorted(kills.items())))
    print(f"{kills.total()} kills; {identical} of {len(RUNS)} runs identical; {sum(os.times()[:4]):.0f} CPU-seconds")
    sys.exit(identical < len(RUNS))


if __name__ == "__main__":
    main()
