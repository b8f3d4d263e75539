"""Memory and CPU time per frame over a long run, and what checkpoints of a large pixel replay cost."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch

import lab
from lab.experiment.session import checkpoint_gap
from lab.spec.resolve import resolve
from lab.store.checkpoints import Checkpoints
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

FRAMES = 1_000_000
"""Ten times the default."""
TRANSITIONS = 100_000


@lab.register
class Static(gym.Env[np.ndarray, Any]):
    """Atari-sized screens of noise, in episodes of 1,000 steps."""

    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.screens, self.steps = self.np_random.integers(256, size=(8, 84, 84), dtype=np.uint8), 0
        return self.screens[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        return self.screens[self.steps % 8], 0.0, False, self.steps == 1000, {}


def long_run(folder: Path) -> None:
    """The replay is full, and learning has begun, well within the first tenth."""
    algorithm = {"name": "DQN", "training_frequency": 200, "training_iter": 1}
    spec = {
        "agent": {"algorithm": algorithm, "memory": {"max_size": 10_000}},
        "env": {"name": "CartPole-v1", "num_envs": 50, "max_frame": FRAMES},
        "meta": {"max_session": 1, "compile": False, "checkpoint_frequency": FRAMES // 20, "eval": {"episodes": 0}},
    }
    seconds, megabytes = {}, {}

    def measure(report: lab.Report) -> None:
        processes = [psutil.Process(), *(psutil.Process(child.pid) for child in multiprocessing.active_children())]
        seconds[report.frame] = sum(sum(process.cpu_times()[:2]) for process in processes)
        megabytes[report.frame] = sum(process.memory_info().rss for process in processes) / 1e6

    lab.run(spec, data_dir=folder, callback=measure)
    for label, end in (("first", FRAMES // 10), ("last", FRAMES)):
        start = end - FRAMES // 10 + FRAMES // 100  # from the tenth's first row, which leaves out the start-up
        cost = (seconds[end] - seconds[start]) / (end - start) * 1e6
        print(f"{label} tenth: {cost:.1f} CPU-µs a frame, {megabytes[end]:.1f} MB at its end", flush=True)


@torch.no_grad()
def pixel_checkpoints(folder: Path) -> None:
    """Fills the replay without learning, since what a checkpoint costs does not depend on that."""
    agent = {"algorithm": {"name": "DQN"}, "net": {"type": "ConvNet"}, "memory": {"max_size": TRANSITIONS}}
    spec = resolve({"agent": agent, "env": {"name": "Static", "num_envs": 16, "frame_op": "concat"}})
    group = SessionGroup(spec, spaces_of(spec), [0])
    group.start()
    for _ in range(TRANSITIONS // 16):
        group.agent.algorithm.memory.add(group.envs.step(np.zeros((1, 16), np.int64)))
    checkpoints = Checkpoints(folder, 0)
    for frame in range(3):
        began, cpu = time.monotonic(), time.process_time()
        checkpoints.save(frame, {"group": group.state_dict()})
        wall, cpu = time.monotonic() - began, time.process_time() - cpu
        gap = checkpoint_gap(wall)
        print(
            f"checkpoint of {checkpoints.paths()[0].stat().st_size / 1e6:.0f} MB: {cpu:.2f} CPU-s, {wall:.2f} s; "
            f"the next is due after {gap:.0f} s: {wall / (wall + gap):.1%} of the time",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", help="a folder on the disk to measure (default: the system's temporary one)")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=parser.parse_args().dir) as folder:
        long_run(Path(folder))
        pixel_checkpoints(Path(folder))


if __name__ == "__main__":
    main()
