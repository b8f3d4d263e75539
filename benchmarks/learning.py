"""Trains the shipped specs on seeds that tuning never used, and regenerates the learning table and its graphs."""

import argparse
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

import lab
from benchmarks.pages import DOCS, RESULTS, fill_section, markdown_table
from lab.cli import main as run_command

REPORTING_SEED = 1000
"""Tuning uses `meta.seed` values below this."""
LATER_SEEDS = {
    "sarsa_cartpole": 3000,
    "pposil_cartpole": 2000,
    "crossq_cartpole": 4000,
    "ppo_catch": 2000,
    "a2c_cartpole": 2000,
    "sac_lunar_continuous": 2000,
    "ddqn_mountaincar": 2000,
    "crossq_pendulum": 2000,
    "ppo_cartpole": 2000,
    "sil_cartpole": 2000,
    "a3c_cartpole": 5000,
    "ppo_recurrent_pendulum": 2000,
    "ddqn_per_lunar": 2000,
    "td3bc_pendulum": 2000,
    **dict.fromkeys(("rainbow_lunar", "qrdqn_acrobot", "pqn_acrobot"), 6000),
    **dict.fromkeys(("tqc_lunar_continuous", "tqc_bipedal", "tqc_her_parking"), 6000),
}
"""A spec that was changed after its result on a seed was seen is reported on another."""
STORE = RESULTS / "learning.json"


class Row(NamedTuple):
    spec: str
    target: float | None
    slm_lab: str = ""
    """SLM Lab 5.3's docs/BENCHMARKS.md."""
    zoo: str = ""
    """RL Baselines3 Zoo's benchmark.md."""
    teacher: str = ""
    """The spec whose policy plays its demonstrations. A clone's target is 90% of that policy's score."""


ROWS = [
    Row("reinforce_cartpole", 475, "483"),
    Row("sarsa_cartpole", 475, "431"),
    Row("vanilla_dqn_cartpole", 475),
    Row("dqn_cartpole", 475, "240", "500"),
    Row("ddqn_cartpole", 475),
    Row("dueling_ddqn_per_cartpole", 475, "452"),
    Row("a2c_cartpole", 475, "497"),
    Row("a3c_cartpole", 475),
    Row("acer_cartpole", 475),
    Row("sil_cartpole", 475),
    Row("ppo_cartpole", 475, "499", "500"),
    Row("ppo_recurrent_cartpole", 475),
    Row("pposil_cartpole", 475),
    Row("sac_cartpole", 475, "406"),
    Row("crossq_cartpole", 475, "335"),
    Row("dqn_acrobot", -85, "-94", "-77"),
    Row("a2c_acrobot", -85, "-84"),
    Row("ppo_acrobot", -85, "-81", "-74"),
    Row("qrdqn_acrobot", -72, "", "-69"),
    Row("pqn_acrobot", -80),
    Row("ddqn_mountaincar", -115, "", "-101"),
    Row("sac_sde_mountaincar", 94, "", "94.7"),
    Row("sac_pendulum", -170, "-151", "-157"),
    Row("td3_pendulum", -170, "", "-152"),
    Row("ddpg_pendulum", -170, "", "-152"),
    Row("crossq_pendulum", -170, "-146"),
    Row("ppo_pendulum", -190, "-175", "-172"),
    Row("redq_pendulum", None),
    Row("droq_pendulum", None),
    Row("td3bc_pendulum", None, teacher="sac_pendulum"),
    Row("ppo_recurrent_pendulum", -218, "", "-218"),
    Row("ddqn_frozenlake", None),
    Row("ddqn_taxi", None),
    Row("ppo_catch", None),
    Row("pqn_minatar_breakout", 10),
    Row("tqc_her_parking", -7.5, "", "-6.8"),
    Row("ppo_simple_spread", None),
    Row("ppo_tictactoe", None),
    Row("ddqn_per_lunar", 250, "266", "154"),
    Row("rainbow_lunar", 250),
    Row("bc_lunar", None, teacher="ppo_lunar"),
    Row("ppo_lunar", 240, "183", "242"),
    Row("sac_lunar_continuous", 240, "125", "260"),
    Row("tqc_lunar_continuous", 278, "", "278"),
    Row("tqc_bipedal", 300, "", "330"),
    Row("ppo_hopper", 2400, "1654", "2410"),
    Row("ppo_halfcheetah", 4000, "6241", "5819"),
    Row("sac_halfcheetah_100k", 5000, "", "9535"),
]


def teach(teacher: str, seed: int, data_dir: str) -> tuple[str, float]:
    """50 episodes of one session's last policy, and their mean return."""
    spec = lab.load_spec(teacher, overrides={"meta.max_session": 1, "meta.cores": 1, "meta.seed": seed})
    path = lab.run(spec, "train", data_dir).path
    run_command([str(path), "record", "--episodes", "50", "--which", "last", "--format", "npz"])
    return str(path / "record/t0_s0_last.npz"), json.loads((path / "record/t0_s0_last.json").read_text())["mean"]


def train(row: Row, seed: int, data_dir: str) -> dict[str, Any]:
    demos, taught = teach(row.teacher, seed, data_dir) if row.teacher else (None, 0)
    spec = lab.load_spec(row.spec, overrides={"agent.demos": demos})
    slow = any(word in row.spec for word in ("lunar", "hopper", "halfcheetah", "bipedal", "parking"))
    episodes = max(spec["meta"]["eval"]["final_episodes"] or 0, 50 if slow else 100)
    spec["meta"] |= {"cores": 1, "eval": spec["meta"]["eval"] | {"final_episodes": episodes}}
    if "parking" in row.spec:
        spec["meta"]["imports"].append("benchmarks.quick_parking")
    # Hogwild's sessions are workers of one model, so its four seeds are four runs.
    seeds = [seed + 1000 * index for index in range(4 if spec["meta"]["distributed"] else 1)]
    before = os.times()
    runs = [lab.run(spec | {"meta": spec["meta"] | {"seed": each}}, "train", data_dir) for each in seeds]
    cpu = sum(os.times()[:4]) - sum(before[:4])
    curves = [run.eval.pivot(index="session", columns="frame", values="return") for run in runs]
    workers = spec["meta"]["max_session"] if len(runs) > 1 else 1
    returns = np.array([curve.mean() for curve in curves] if len(runs) > 1 else curves[0])
    return {
        "env": re.sub(r":(parallel_)?env$", "", spec["env"]["name"]).replace(".", ":").rpartition(":")[2]
        + ", no velocity" * (row.spec == "ppo_recurrent_pendulum"),
        "seed": seed,
        "frames": [int(frame) * workers for frame in curves[0].columns],
        "returns": returns.round(3).tolist(),
        **(
            {"teacher": round(taught, 1)}
            if demos
            else {"train_return": round(float(np.mean([run.summary["train_return"][0] for run in runs])), 3)}
        ),
        **({"losses": round(float(runs[0].summary["info.loss"][0]), 4)} if "info.loss" in runs[0].summary else {}),
        "cpu_seconds": round(cpu),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "findings": [kind for run in runs for kind in run.findings["kind"]],
    }


def write_table(results: dict[str, Any]) -> None:
    from lab.results.statistics import mean_interval

    lines = []
    for row in (row for row in ROWS if row.spec in results):
        result = results[row.spec]
        score, low, high = mean_interval([returns[-1] for returns in result["returns"]])
        digits = 2 if abs(score) < 20 else 1 if abs(score) < 100 else 0
        target = round(0.9 * result["teacher"]) if row.spec.startswith("bc_") else row.target
        verdict = "" if target is None else f"{target:g}" + ("" if score >= target else " **missed**")
        interval = f"**{score:.{digits}f}** [{low:.{digits}f}, {high:.{digits}f}]"
        closing = f"teacher: {result['teacher']:.0f}" if row.teacher else f"{result['train_return']:.{digits}f}"
        lines.append(
            [
                f"`{row.spec}`",
                f"{result['frames'][-1] / 1000:.0f}k",
                interval,
                verdict,
                closing,
                str(result["cpu_seconds"]) + " ‡" * (result.get("cpu") == "AVX2"),
                row.slm_lab,
                row.zoo,
            ]
        )
    header = ["Spec", "Frames", "Greedy score", "Target", "Closing training return", "CPU s", "SLM Lab", "Zoo"]
    fill_section("learning", markdown_table(header, lines))


def draw_graphs(results: dict[str, Any]) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    from lab.results.statistics import mean_interval

    names = [row.spec for row in ROWS if row.spec in results]
    envs = list(dict.fromkeys(results[name]["env"] for name in names))
    figure = Figure(figsize=(14, 3.3 * -(-len(envs) // 4)), layout="constrained")
    for place, env in enumerate(envs):
        axes = figure.add_subplot(
            -(-len(envs) // 4), 4, place + 1, title=env, xlabel="thousand frames", ylabel="greedy return"
        )
        for index, name in enumerate(name for name in names if results[name]["env"] == env):
            frames, colour = np.array(results[name]["frames"]) / 1000, colormaps["tab20"](2 * index % 20 + index // 10)
            mean, low, high = np.transpose([mean_interval(column) for column in np.transpose(results[name]["returns"])])
            algorithm = re.sub(r"_(\w+_spread|minatar_\w+|\w+_100k|lunar_continuous|[a-z]+)$", "", name)
            axes.plot(frames, mean, color=colour, label=algorithm)
            axes.fill_between(frames, low, high, color=colour, alpha=0.12, linewidth=0)
        if max(ends := [results[name]["frames"][-1] for name in names if results[name]["env"] == env]) > 10 * min(ends):
            axes.set_xscale("log")
        axes.spines[["top", "right"]].set_visible(False)
        if index > 7:  # too many entries to fit beside the curves
            axes.set_ylim(-520, 560)
            axes.set_yticks(range(0, 501, 100))
        axes.legend(fontsize=7, frameon=False, ncols=1 + (index > 7), loc="lower right")
    (DOCS / "images").mkdir(exist_ok=True)
    figure.savefig(DOCS / "images" / "learning.png", dpi=90)


def stored() -> dict[str, Any]:
    return dict(json.loads(STORE.read_text())) if STORE.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", help="train only these, and keep the other rows (default: all)")
    parser.add_argument("--data-dir", help="keep the run folders here")
    parser.add_argument("--redraw", action="store_true", help="train nothing")
    arguments = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    for name in [] if arguments.redraw else arguments.specs or [row.spec for row in ROWS]:
        with tempfile.TemporaryDirectory() as scratch:
            result = train(
                next(row for row in ROWS if row.spec == name),
                LATER_SEEDS.get(name, REPORTING_SEED),
                arguments.data_dir or scratch,
            )
        print(name, [returns[-1] for returns in result["returns"]], f"{result['cpu_seconds']} CPU s", flush=True)
        print("findings:", ", ".join(result["findings"]) or "none")
        with FileLock(Path(tempfile.gettempdir()) / "lockstep-learning.lock"):  # one command can run on each core
            lines = (
                f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted((stored() | {name: result}).items())
            )
            STORE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_table(stored())
    draw_graphs(stored())


if __name__ == "__main__":
    main()
