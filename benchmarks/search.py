"""Wall time of a 16-trial, 4-session PPO search, beside the same 64 runs in Stable-Baselines3."""

import argparse
import copy
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.peers import build_peer

RATES = [1e-4, 3e-4, 1e-3, 3e-3]
GAMMAS = [0.9, 0.97, 0.99, 0.995]
SESSIONS = 4
FRAMES = 100_000


def workload() -> dict[str, Any]:
    spec: dict[str, Any] = json.loads((Path(__file__).parent / "workloads.json").read_text())["ppo_cartpole"]
    spec["env"]["max_frame"] = FRAMES
    return spec


def train_peer(rate: float, gamma: float, seed: int) -> None:
    import torch

    torch.set_num_threads(1)
    spec = workload()
    spec["agent"]["net"]["optim_spec"]["lr"] = rate
    spec["agent"]["algorithm"]["gamma"] = gamma
    build_peer("sb3", spec, seed).learn(FRAMES)


def run_sb3() -> None:
    # One long-lived process a core, so that SB3 pays for its imports once.
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(train_peer, itertools.product(RATES, GAMMAS, range(SESSIONS)), chunksize=1)
        pool.close()
        pool.join()


def run_lab() -> None:
    spec = copy.deepcopy(workload())
    spec["meta"] |= {"max_session": SESSIONS, "max_trial": 1, "search_retrain": 0}
    spec["search"] = {
        "agent.net.optim_spec.lr__grid_search": RATES,
        "agent.algorithm.gamma__grid_search": GAMMAS,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "search.json"
        path.write_text(json.dumps({"ppo_search": spec}))
        subprocess.run([sys.executable, "-m", "lab", str(path), "search", "--data-dir", folder], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["lab", "sb3"], help="time one side")
    only = parser.parse_args().only
    seconds = {}
    for name, run in {"lab": run_lab, "sb3": run_sb3}.items():
        if only in (None, name):
            start = time.perf_counter()
            run()
            seconds[name] = time.perf_counter() - start
            print(f"{name}: {seconds[name]:.0f} s", flush=True)
    if only is None:
        print(f"lab / sb3: {seconds['lab'] / seconds['sb3']:.3f} (target: at most 0.25)")


if __name__ == "__main__":
    main()
