"""Frames per second beside Stable-Baselines3 and SBX, which regenerates the speed tables. Linux only."""

import argparse
import copy
import importlib.util
import json
import tempfile
from pathlib import Path

from benchmarks.contenders import Contender, race
from benchmarks.pages import RESULTS, fill_section, markdown_table

WORKLOADS = json.loads((Path(__file__).parent / "workloads.json").read_text())
TARGETS = {
    "ppo_cartpole": {1: 3, 4: 10, 16: 15},
    "dqn_cartpole": {1: 3, 4: 8, 16: 16},
    "sac_pendulum_small": {1: 4.5, 4: 8, 16: 12},
    "sac_pendulum_wide": {1: 2, 4: 2, 16: 2},
    "ppo_halfcheetah": {1: 2.5, 4: 6, 16: 8},
    "ppo_pong": {1: 1.3},
}
"""Times SB3's frames per second, by the number of sessions."""
STORE = RESULTS / "speed.json"
Result = dict[str, float]


def run_workload(
    name: str, sessions: list[int], modes: list[str], peers: list[str], seconds: float
) -> dict[str, Result]:
    """Keys are a peer's name, or `<mode>/<sessions>`. `two_cores` is eager, and `cached` is compiled a second time."""
    if name == "ppo_pong":
        labels = ["sb3", "eager/1", *(["sb3/two_cores", "two_cores/1"] if "two_cores" in modes else [])]
    else:
        labels = [
            *peers,
            *(f"{mode}/{count}" for mode in modes for count in ([4] if mode == "two_cores" else sessions)),
        ]
        labels += ["cached/4"] if "compiled/4" in labels else []
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {}
        for label in labels:
            spec, (mode, _, count) = copy.deepcopy(WORKLOADS[name]), label.partition("/")
            if mode not in peers:
                spec["meta"] |= {"max_session": int(count), "compile": mode in ("compiled", "cached")}
            library, cores = mode if mode in peers else "lab", 2 if "two_cores" in label else 1
            contenders[label] = Contender(library, spec, cores, Path(scratch, label), Path(scratch, "cache"))
        return race(contenders, seconds)


def write_tables(results: dict[str, dict[str, Result]]) -> None:
    def ratios(name: str, mode: str) -> str:
        found, cells = results[name], []
        for count, target in TARGETS[name].items():
            ratio = found.get(f"{mode}/{count}", {}).get("fps", 0) / found["sb3"]["fps"]
            cells.append("-" if not ratio else f"**{ratio:.1f}**" if ratio >= target else f"{ratio:.1f}")
        return " / ".join(cells)

    def cell(name: str, label: str, field: str, over: str | None = None) -> str:
        found = results[name]
        if label not in found or (over and over not in found):
            return "-"
        return f"{found[label][field] / found[over][field]:.2f}" if over else f"{found[label][field]:,g}"

    speeds, costs = [], []
    for name in (name for name in TARGETS if name in results):
        count, targets = 1 if name == "ppo_pong" else 4, " / ".join(f"{target:g}" for target in TARGETS[name].values())
        peers = [cell(name, "sb3", "fps"), cell(name, "sbx", "fps", "sb3")]
        second_core = cell(name, f"two_cores/{count}", "fps", f"eager/{count}")
        speeds.append([f"`{name}`", *peers, ratios(name, "eager"), ratios(name, "compiled"), targets, second_core])
        costs.append(
            [
                f"`{name}`",
                " / ".join(cell(name, label, "first_frame_seconds") for label in (f"eager/{count}", "sb3")),
                " / ".join(
                    cell(name, label, "warm_seconds")
                    for label in (f"eager/{count}", "compiled/4", "cached/4", "sb3", "sbx")
                ),
                " / ".join(cell(name, label, "peak_mb") for label in ("eager/1", "eager/4", "eager/16", "sb3")),
            ]
        )
    header = ["Workload", "SB3, frames/s", "SBX ÷ SB3", "Eager ÷ SB3", "Compiled ÷ SB3", "Target", "Two cores ÷ one"]
    fill_section("speed", markdown_table(header, speeds))
    header = [
        "Workload",
        "First frame, s: ours / SB3",
        "Full speed, s: eager / compiling / cached / SB3 / SBX",
        "Peak MB: 1 / 4 / 16 sessions / SB3",
    ]
    fill_section("costs", markdown_table(header, costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--sessions", nargs="+", type=int, default=[1, 4, 16])
    modes = ["eager", "compiled", "two_cores"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--no-sbx", action="store_true")
    parser.add_argument("--seconds", type=float, default=4, help="the least time that each figure covers")
    parser.add_argument("--save", action="store_true", help="replace these workloads' rows in docs/benchmarks.md")
    arguments = parser.parse_args()
    peers = ["sb3"] if arguments.no_sbx else ["sb3", "sbx"]
    if not all(importlib.util.find_spec({"sb3": "stable_baselines3"}.get(peer, peer)) for peer in peers):
        parser.error('the peers are missing. Install them with: pip install ".[bench,mujoco,atari]"')
    for name in arguments.workloads or WORKLOADS:
        found = run_workload(name, arguments.sessions, arguments.modes, peers, arguments.seconds)
        print(
            name,
            "times SB3:",
            {label: round(each["fps"] / found["sb3"]["fps"], 2) for label, each in found.items()},
            flush=True,
        )
        if arguments.save:
            results = (json.loads(STORE.read_text()) if STORE.exists() else {}) | {name: found}
            STORE.write_text(json.dumps(results, indent=1) + "\n")
            write_tables(results)


if __name__ == "__main__":
    main()
