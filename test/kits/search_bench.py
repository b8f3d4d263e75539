"""A user's folder with an env whose score is set by its arguments, and ways to watch a search of it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

EPISODE = 10
PATIENCE = 600
ENV = """
import os, time
from pathlib import Path
import gymnasium as gym
import numpy as np
from dial_parts import EPISODE

SCALE = float(Path("scale.txt").read_text("utf-8"))


class Dial(gym.Env):
    '''An episode's return is `level`. With `slow_from` or more, it crawls for as long as <notes>/slow exists.'''

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, notes, level=0, slow_from=None):
        if level == "unbuildable":
            raise ValueError("no such level")
        self.notes, self.level, self.slow_from, self.steps = Path(notes), level, slow_from, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps == 25:
            (self.notes / f"{self.level}-under-{os.getppid()}").touch()
            if self.level == "exit":
                os._exit(9)
            if self.level == "raise":
                raise RuntimeError("the dial broke")
        if self.t == 1 and (self.notes / "break").exists():
            raise RuntimeError("told to break")
        if self.slow_from is not None and self.level >= self.slow_from and self.steps > 25:
            time.sleep(0.5 if (self.notes / "slow").exists() else 0)
        reward = float(self.level) if self.level not in ("exit", "raise") else 0.0
        return np.zeros(1, np.float32), reward * SCALE, self.t == EPISODE, False, {}
"""


def dial_spec(folder, search=None, *, frames=42, kwargs=None, gpu="auto", **meta):
    """Writes the user's files and spec.json into `folder`, which has to be the working directory of a run."""
    (folder / "notes").mkdir(exist_ok=True)
    (folder / "dial_env.py").write_text(ENV)
    (folder / "dial_parts.py").write_text(f"EPISODE = {EPISODE}\n")
    (folder / "scale.txt").write_text(str(1 / EPISODE))
    spec = {
        "agent": {
            "algorithm": {"name": "PPO", "time_horizon": 32, "minibatch_size": 32, "training_epoch": 1},
            "net": {"hid_layers": [4], "gpu": gpu},
        },
        "env": {
            "name": "dial_env:Dial",
            "max_frame": frames,
            "kwargs": {"notes": str(folder / "notes"), **(kwargs or {})},
        },
        "meta": {"max_session": 2, "log_frequency": 10, "eval": {"episodes": 1, "frequency": 20}, "search_retrain": 0}
        | {"compile": True, **meta},
        **({"search": search} if search else {}),
    }
    (folder / "spec.json").write_text(json.dumps({"dial": spec}))
    return spec


def start_cli(folder, *arguments, **variables):
    (home := folder / "home").mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        return subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("ray_guard.py")), *map(str, arguments)],
            cwd=folder,
            env=environment | {"HOME": str(home), **variables},
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )


def wait_for(condition, process=None, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.1)


def descendants(process):
    try:
        return set(psutil.Process(process.pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def survivors(processes, seconds=15):
    """Those still running after `seconds`."""

    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def record(run_path, trial):
    path = run_path / f"t{trial}" / "trial.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def rows(run_path, trial):
    """The whole lines of train.csv. Their `wall_t` tells rows that were kept from rows that were made again."""
    path = run_path / f"t{trial}" / "train.csv"
    lines = path.read_text("utf-8").split("\n")[1:-1] if path.exists() else []
    return [tuple(line.split(",")[:4]) for line in lines]
