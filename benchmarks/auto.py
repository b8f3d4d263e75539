"""Trains a spec that names only its env and its budget, and Stable-Baselines3's defaults for the same CPU time."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock

import lab
from benchmarks.pages import RESULTS, fill_section, markdown_table

REPORTING_SEED, EPISODES = 1000, 100
STORE = RESULTS / "auto.json"
INVENTORY = str(Path(__file__).parent.parent / "examples" / "inventory.py")


class InItems(gym.ObservationWrapper[Any, Any, Any]):
    """The inventory example counts goods as shares of its capacity. This counts them one by one."""

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation * np.array([60, 60, 60, 60, 1, 1], np.float32)


class Task(NamedTuple):
    env: str
    frames: int
    target: float | None
    wrappers: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    held_out: bool = False
    """Whether no tuning has used it."""
    seed: int = REPORTING_SEED
    """Another, if the recipe was changed after a result on the first had been seen."""


TASKS = {
    "CartPole": Task("CartPole-v1", 20_000, 495, seed=2000),
    "Acrobot": Task("Acrobot-v1", 40_000, -77, seed=2000),
    "MountainCar": Task("MountainCar-v0", 50_000, -103, seed=2000),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", 20_000, 94.5, seed=2000),
    "Pendulum": Task("Pendulum-v1", 8_000, -160, seed=2000),
    "FrozenLake": Task("FrozenLake-v1", 50_000, 0.7, seed=2000),
    "Taxi": Task("Taxi-v4", 70_000, 7.7, held_out=True, seed=2000),
    "LunarLander": Task("LunarLander-v3", 150_000, 265, seed=2000),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", 150_000, 270, held_out=True),
    "BipedalWalker": Task("BipedalWalker-v3", 250_000, 300),
    "DoorKey": Task(
        "MiniGrid-DoorKey-5x5-v0", 100_000, 0.95, ("minigrid.wrappers:ImgObsWrapper",), ("minigrid",), seed=2000
    ),
    "Catch": Task("lab.env.catch:Catch", 60_000, 0.95, seed=2000),
    "Breakout": Task("MinAtar/Breakout-v1", 1_000_000, 20, imports=("minatar.gym:register_envs",)),
    "Inventory": Task("Inventory", 60_000, None, ("benchmarks.auto:InItems",), (INVENTORY,), seed=2000),
    "HalfCheetah": Task("HalfCheetah-v5", 300_000, 8600),
    "Hopper": Task("Hopper-v5", 300_000, 3400),
    "Walker2d": Task("Walker2d-v5", 300_000, 3600, held_out=True),
    "Ant": Task("Ant-v5", 300_000, 3000),
}


def bare_spec(task: Task) -> dict[str, Any]:
    """`meta` says only how it is measured."""
    episodes = EPISODES // (2 if task.frames > 100_000 else 1)
    meta = {"seed": task.seed, "cores": 1, "eval": {"episodes": 1, "final_episodes": episodes}}
    env = {"name": task.env, "max_frame": task.frames, "wrappers": list(task.wrappers)}
    return {"env": env, "meta": meta | {"imports": list(task.imports), "random_baseline": False}}


def trained(spec: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        before = sum(os.times()[:4])
        returns = lab.run(spec, "train", scratch).eval.pivot(index="session", columns="frame", values="return")
        seconds = (sum(os.times()[:4]) - before) / len(returns)
    cpu = torch.backends.cpu.get_cpu_capability()
    return {"returns": returns.iloc[:, -1].round(3).tolist(), "seconds": round(seconds, 1), "cpu": cpu}


def ours(task: Task) -> dict[str, Any]:
    result = trained(bare_spec(task))
    if task.target is None:  # the example's own spec, on the same episodes
        tuned = lab.load_spec(Path(INVENTORY).with_suffix(".json"))
        meta = bare_spec(task)["meta"]
        result["target"] = round(float(np.mean(trained(tuned | {"meta": meta})["returns"])), 1)
    return result


def theirs(task: Task, seconds: float, family: str) -> dict[str, Any]:
    """One seed of PPO, or else of DQN or SAC. None takes the inventory's Dict of actions."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.callbacks import ConvertCallback
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    from lab.env.make import make_env
    from lab.spec.load import spec_from_dict

    torch.set_num_threads(1)
    spec, scores = spec_from_dict(bare_spec(task) | {"agent": {"algorithm": "Random"}}), {}
    actions = make_env(spec.env).action_space
    for name in (
        ()
        if isinstance(actions, gym.spaces.Dict)
        else ["PPO" if family == "ppo" else "SAC" if actions.shape else "DQN"]
    ):
        # Its CnnPolicy needs larger images than any here. Its schedules go by the share of the time that has passed.
        model = getattr(sb3, name)("MlpPolicy", make_env(spec.env), seed=REPORTING_SEED, device="cpu")
        began = time.process_time()

        def keep_time(*_: Any, model: Any = model, began: float = began) -> bool:
            share = (time.process_time() - began) / seconds
            model._total_timesteps = model.num_timesteps / max(share, 1e-9)
            return share < 1

        model.learn(10**9, ConvertCallback(keep_time))
        env = Monitor(gym.wrappers.TimeLimit(make_env(spec.env), 10_000))
        env.reset(seed=REPORTING_SEED + 1)
        scores[name] = round(
            float(np.mean(evaluate_policy(model, env, EPISODES // 2, return_episode_rewards=True)[0])), 3
        )
    return scores


def write_table(results: dict[str, Any]) -> None:
    from lab.results.statistics import mean_interval

    rows = []
    for name, task in ((name, task) for name, task in TASKS.items() if name in results):
        result = results[name]
        (score, low, high), target = mean_interval(result["returns"]), result.get("target", task.target)
        digits = 2 if abs(score) < 10 else 1 if abs(score) < 200 else 0
        cells = [f"{name}{' †' * task.held_out}", f"{task.frames // 1000:,}k"]
        cells += [f"**{score:.{digits}f}** [{low:.{digits}f}, {high:.{digits}f}]", f"{target:g}"]
        cells[-1] += " **missed**" * (round(score, digits) < target)
        peers = ", ".join(f"{peer} {value:.{digits}f}" for peer, value in result.get("sb3", {}).items())
        cost = f"{1000 * result['seconds'] / task.frames:.2f}{' ‡' * (result.get('cpu') == 'AVX2')}"
        rows.append([*cells, cost, peers])
    fill_section("auto", markdown_table(["Task", "Frames", "Greedy score", "Target", "CPU ms a frame", "SB3"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--sb3", choices=("ppo", "off-policy"), help="train the peer, for the time that ours has taken")
    parser.add_argument("--slower", type=float, default=1, help="how many times slower this CPU is than that of ours")
    arguments = parser.parse_args()

    def stored() -> dict[str, Any]:
        return dict(json.loads(STORE.read_text())) if STORE.exists() else {}

    for name in arguments.tasks or TASKS:
        task = TASKS[name]
        if arguments.sb3:
            result = theirs(task, stored()[name]["seconds"] * arguments.slower, arguments.sb3)
        else:
            result = ours(task)
        print(name, result, flush=True)
        with FileLock(Path(tempfile.gettempdir()) / "lockstep-auto.lock"):  # one command can run on each core
            if arguments.sb3:
                result = (earlier := stored()[name]) | {"sb3": earlier.get("sb3", {}) | result}
            lines = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in sorted((stored() | {name: result}).items()))
            STORE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
            write_table(stored())


if __name__ == "__main__":
    main()
