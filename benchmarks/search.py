"""Searches from the command line: beside Stable-Baselines3, at 32 and 256 trials, and as a population."""

import argparse
import contextlib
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

import psutil

import lab
from benchmarks.peers import build_peer

RATES = [1e-4, 3e-4, 1e-3, 3e-3]
GAMMAS = [0.9, 0.97, 0.99, 0.995]
SESSIONS = 4
FRAMES = 100_000
SCALE_FRAMES = 10_240
LUNAR_FRAMES = 100_000
LR, GAMMA = "agent.net.optim_spec.lr", "agent.algorithm.gamma"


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


def run_sb3(seeds: int) -> None:
    # One long-lived process a core, so that SB3 pays for its imports once.
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(train_peer, itertools.product(RATES, GAMMAS, range(seeds)), chunksize=1)
        pool.close()
        pool.join()


def search(spec: dict[str, Any], folder: Path, watch_memory: bool = False) -> tuple[float, float, "lab.Run"]:
    """The seconds that the command takes, the most gigabytes that all its processes hold, and its run."""
    (path := folder / "search.json").write_text(json.dumps({"search": spec}))
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "lab", str(path), "search", "--data-dir", str(folder / "data")]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while watch_memory and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(True))))
            time.sleep(2)
        assert process.wait() == 0
    return time.perf_counter() - start, peak / 1e9, lab.load_run(max((folder / "data").iterdir()))


def beside_sb3(folder: Path, only: str | None, seeds: int) -> None:
    spec = workload() | {"search": {f"{LR}__grid_search": RATES, f"{GAMMA}__grid_search": GAMMAS}}
    spec["meta"] |= {"max_session": SESSIONS, "search_retrain": 0}
    if only != "sb3":
        ours = search(spec, folder)[0]
        print(f"lab: {ours:.0f} s", flush=True)
    if only != "lab":
        start = time.perf_counter()
        run_sb3(seeds)
        theirs = (time.perf_counter() - start) * SESSIONS / seeds
        print(
            f"sb3: {theirs:.0f} s" + (f", scaled up from {seeds} of its {SESSIONS} seeds" if seeds < SESSIONS else "")
        )
    if not only:
        print(f"lab / sb3: {ours / theirs:.3f} (target: at most 0.08)")


def at_scale(folder: Path) -> None:
    spec = workload() | {"search": {f"{LR}__loguniform": [1e-4, 3e-3], f"{GAMMA}__uniform": [0.9, 0.995]}}
    spec["env"]["max_frame"] = SCALE_FRAMES
    for trials in (32, 256):
        spec["meta"] |= {"max_session": SESSIONS, "max_trial": trials, "search_retrain": 0}
        seconds, gigabytes, _ = search(spec, folder, watch_memory=True)
        print(f"{trials} trials: {seconds:.0f} s, {seconds / trials:.2f} s each, {gigabytes:.2f} GB", flush=True)


def as_population(folder: Path) -> None:
    """Both start from the same 12 draws, and both winners are trained again on the same fresh seeds."""
    algorithm = {"name": "PPO", "time_horizon": 256, "minibatch_size": 256, "training_epoch": 4}
    spec: dict[str, Any] = {
        "agent": {"algorithm": algorithm},
        "env": {"name": "LunarLander-v3", "num_envs": 4, "max_frame": LUNAR_FRAMES, "normalize_obs": True},
        "search": {
            f"{LR}__loguniform": [1e-4, 1e-2],
            f"{GAMMA}__uniform": [0.95, 0.999],
            "agent.algorithm.lam__uniform": [0.8, 0.99],
            "agent.algorithm.entropy_coef_spec.start_val__loguniform": [1e-4, 3e-2],
        },
    }
    meta = {"max_trial": 12, "max_session": 2, "search_retrain": 2, "eval": {"episodes": 20, "frequency": LUNAR_FRAMES}}
    for name, scheduler in {"random": None, "pbt": {"name": "pbt", "interval": LUNAR_FRAMES // 5}}.items():
        seconds, _, run = search(spec | {"meta": meta | {"search_scheduler": scheduler}}, folder)
        drawn = run.summary[run.summary.retrain_of.isna()].score
        best = lab.load_spec(run.path / "best_spec.json", overrides={"meta.seed": 1000, "meta.max_session": 8})
        fresh = lab.run(best, data_dir=folder / "fresh").summary.iloc[0]
        print(
            f"{name}: {seconds:.0f} s; trials' scores: best {drawn.max():.0f}, median {drawn.median():.0f}; "
            f"best_spec.json on 8 new seeds: {fresh.score:.0f} [{fresh.score_low:.0f}, {fresh.score_high:.0f}]",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["sb3", "scale", "pbt"], default="sb3")
    parser.add_argument("--only", choices=["lab", "sb3"], help="time one side of sb3")
    parser.add_argument("--sb3-seeds", type=int, default=SESSIONS, help="run fewer in SB3, and scale its time up")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if arguments.part == "sb3":
            beside_sb3(folder, arguments.only, arguments.sb3_seeds)
        else:
            (at_scale if arguments.part == "scale" else as_population)(folder)


if __name__ == "__main__":
    main()
