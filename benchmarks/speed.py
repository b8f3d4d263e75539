"""Frames per second beside other libraries, which regenerates the speed tables. Linux only."""

import argparse
import copy
import importlib.util
import itertools
import json
import math
import tempfile
from pathlib import Path

import pydash

from benchmarks.contenders import Contender, race
from benchmarks.pages import RESULTS, fill_section, markdown_table

WORKLOADS = json.loads((Path(__file__).parent / "workloads.json").read_text())
TARGETS = {
    "ppo_cartpole": {1: 35, 4: 45, 16: 55},
    "ppo_pendulum_gym": {1: 0, 4: 0, 16: 0},
    "dqn_cartpole": {1: 40, 4: 55, 16: 60},
    "sac_pendulum_small": {1: 19, 4: 22, 16: 22},
    "sac_pendulum_wide": {1: 3.9, 4: 4.2, 16: 0},
    "ppo_halfcheetah": {1: 0, 4: 0, 16: 0},
    "ppo_minatar": {4: 3.5},
    "ppo_pong": {1: 1.6},
}
"""Times SB3's frames per second, by the number of sessions. 0 is no such target."""
AHEAD_OF = {
    "ppo_cartpole": ("rejax", 1),
    "ppo_pendulum_gym": ("RLtools", 4),
    "dqn_cartpole": ("rejax", 1),
    "sac_pendulum_small": ("RLtools", 1),
    "ppo_halfcheetah": ("RLtools", 4),
}
"""The peer to beat as well, and from how many sessions."""
RESIDUAL = {"agent.net.type": "ResidualMLP", "meta.imports": [str(Path(__file__).with_name("residual_net.py"))]}
NORMALISERS = ("env.normalize_obs", "env.normalize_reward")
"""The peers run without, so they are off unless a variant turns them on."""
VARIANTS = {
    "residual": ("A user's residual net", RESIDUAL, 1.2),
    "normalised": ("The default normalisers", dict.fromkeys(NORMALISERS, "auto"), 1.05),
}
"""What each changes in a workload, and the most time that it may take, as a multiple of the workload's."""
WITH_VARIANTS = ("ppo_cartpole", "dqn_cartpole")
LAB_CHANGES = {"lab": {}, "gym": {"env.array_env": False}, "plain": {"meta.compile": False}}
LAB_CHANGES |= {who: changes for who, (_, changes, _) in VARIANTS.items()}
WITH_ARRAY_ENV = ("ppo_cartpole", "dqn_cartpole", "sac_pendulum_small", "sac_pendulum_wide")
RUNS = {
    "sbx": (*WITH_ARRAY_ENV, "ppo_pendulum_gym", "ppo_halfcheetah"),
    "rejax": WITH_ARRAY_ENV,
    "rltools": ("ppo_pendulum_gym", "sac_pendulum_small", "sac_pendulum_wide", "ppo_halfcheetah"),
}
"""The workloads that each peer can run."""
STORE = RESULTS / "speed.json"
Result = dict[str, float]


def labels_for(name: str, peers: list[str]) -> list[str]:
    """Each is `<who>/<sessions>`. Those of `LAB_CHANGES` are the lab, and `bare` is Gymnasium's env with no learner."""
    counts, usual = list(TARGETS[name]), min(4, max(TARGETS[name]))
    labels = ["sb3/1", "bare/1", *(f"lab/{count}" for count in counts), f"plain/{usual}"]
    labels += [f"gym/{count}" for count in counts if name in WITH_ARRAY_ENV[:3]]
    labels += [f"{who}/{count}" for who in VARIANTS for count in counts if name in WITH_VARIANTS]
    for peer in (peer for peer in peers if name in RUNS[peer]):
        labels += [f"{peer}/{count}" for count in (counts if peer == "rejax" else [1])]
    return labels


def contender(name: str, label: str, folder: Path, environments: Path | None, **meta: object) -> Contender:
    spec, (who, _, count) = copy.deepcopy(WORKLOADS[name]), label.partition("/")
    spec["meta"] |= {"max_session": int(count), **meta}
    for path, value in (dict.fromkeys(NORMALISERS, False) | LAB_CHANGES.get(who, {})).items():
        pydash.set_(spec, path, value)
    python = environments / who / "bin" / "python" if environments and who in ("rejax", "rltools") else None
    return Contender("lab" if who in LAB_CHANGES else who, spec, 1, folder / label, python)


def target_text(name: str) -> str:
    figures = " / ".join(f"{target:g}" for target in TARGETS[name].values() if target)
    peer, least = AHEAD_OF.get(name, ("", 1))
    return ", ".join(filter(None, [figures, peer and f"ahead of {peer}" + f" from {least} sessions" * (least > 1)]))


def meets_target(name: str, count: int, found: dict[str, Result]) -> bool:
    """Not if it has no target, or the peer that it has to beat has not run."""
    bars = [target * found["sb3/1"]["fps"]] if (target := TARGETS[name].get(count)) else []
    peer, least = AHEAD_OF.get(name, ("", math.inf))
    if count >= least:
        bars.append(found.get(f"{peer.lower()}/{count if peer == 'rejax' else 1}", {}).get("fps", math.inf))
    return found[f"lab/{count}"]["fps"] >= max(bars, default=math.inf)


def variants_table(results: dict[str, dict[str, Result]]) -> str:
    rows = []
    for (who, (title, _, target)), name in itertools.product(VARIANTS.items(), WITH_VARIANTS):
        found, cells = results.get(name, {}), []
        for count in TARGETS[name]:
            ours, changed = (found.get(f"{one}/{count}", {}).get("fps") for one in ("lab", who))
            ratio = ours and changed and ours / changed
            cells.append("" if not ratio else f"**{ratio:.2f}**" if ratio <= target else f"{ratio:.2f}")
        rows.append([title, f"`{name}`", *cells, f"{target:g}"])
    return markdown_table(["With", "Workload", "1 session", "4", "16", "Target"], rows)


def write_tables(results: dict[str, dict[str, Result]]) -> None:
    def cells(name: str, who: str, field: str = "fps", counts: list[int] | None = None) -> str:
        found, texts = results[name], []
        for count in counts or dict.fromkeys([1, *TARGETS[name]]):
            if (value := found.get(f"{who}/{count}", {}).get(field)) is None:
                continue
            ratio = value / found["sb3/1"]["fps"]
            met = who == "lab" and meets_target(name, count, found)
            texts.append(f"{value:,g}" if field != "fps" else f"**{ratio:.1f}**" if met else f"{ratio:.1f}")
        return " / ".join(texts)

    speeds, costs = [], []
    for name in (name for name in TARGETS if name in results):
        targets, usual = target_text(name), [min(4, max(TARGETS[name]))]
        others = [cells(name, who) for who in ("gym", "plain", "rejax", "rltools", "sbx", "bare")]
        speeds.append([f"`{name}`", f"{results[name]['sb3/1']['fps']:,.0f}", cells(name, "lab"), targets, *others])
        sides = (("lab", usual), ("sb3", [1]), ("rejax", usual), ("rltools", [1]))
        times = " / ".join(cells(name, who, "warm_seconds", counts) or "-" for who, counts in sides)
        costs.append([f"`{name}`", times, f"{cells(name, 'lab', 'peak_mb')}; {cells(name, 'sb3', 'peak_mb')}"])
    header = [
        "Workload",
        "SB3, frames/s",
        "Ours",
        "Target",
        "On Gymnasium's env",
        "Not compiled",
        "rejax",
        "RLtools",
        "SBX",
        "The env alone",
    ]
    fill_section("speed", markdown_table(header, speeds))
    fill_section("variants", variants_table(results))
    header = ["Workload", "Full speed, s", "Peak MB: ours; SB3"]
    fill_section("costs", markdown_table(header, costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--only", nargs="+", metavar="LABEL", help="such as lab/4 or rejax/1; sb3/1 always runs")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="holds the environments `rejax` and `rltools`")
    parser.add_argument("--seconds", type=float, default=4, help="the least time that each figure covers")
    parser.add_argument("--finish", action="store_true", help="print the times of whole runs, and no rates")
    parser.add_argument("--save", action="store_true", help="replace these workloads' rows in docs/benchmarks.md")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("stable_baselines3"):
        parser.error('the peers are missing. Install them with: pip install ".[bench,mujoco,atari]"')
    peers = ["sbx"] * bool(importlib.util.find_spec("sbx")) + ["rejax", "rltools"] * bool(arguments.peers)
    for name in arguments.workloads or WORKLOADS:
        results = json.loads(STORE.read_text()) if STORE.exists() else {}
        labels = [one for one in labels_for(name, peers) if one in ("sb3/1", *(arguments.only or [one]))]
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.finish:
                for label in {"sb3/1", f"lab/{min(4, max(TARGETS[name]))}", "rejax/4", "rltools/1"}.intersection(
                    labels
                ):
                    seconds = contender(name, label, Path(scratch), arguments.peers, finish=True).finish()
                    print(name, label, seconds, "s", flush=True)
            else:
                runs = {label: contender(name, label, Path(scratch), arguments.peers) for label in labels}
                found = results[name] = race(runs, arguments.seconds)
                ratios = {label: round(each["fps"] / found["sb3/1"]["fps"], 1) for label, each in found.items()}
                print(name, f"times SB3's {found['sb3/1']['fps']:,.0f} frames/s:", ratios, flush=True)
        if arguments.save:
            STORE.write_text(json.dumps(results, indent=1) + "\n")
            write_tables(results)


if __name__ == "__main__":
    main()
