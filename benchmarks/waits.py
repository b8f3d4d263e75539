"""How long each mode and Python function takes, as a multiple of `python -c "import torch, gymnasium"`."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.pages import fill_section, markdown_table

UNIT = ["-c", "import torch, gymnasium"]
COMMON = {
    "agent": {"algorithm": "PPO"},
    "search": {"agent.net.optim_spec.lr__loguniform": [1e-4, 1e-2]},
    "study": {"variants": {"PPO": {}, "short-sighted": {"agent.algorithm.gamma": 0.9}}},
}
SIZES: dict[str, dict[str, Any]] = {
    "small": {"env": {"name": "Acrobot-v1", "max_frame": 4096}, "meta": {"max_session": 4, "max_trial": 3}},
    "large": {
        "env": {"name": "CartPole-v1", "max_frame": 4096},
        "meta": {"max_session": 64, "max_trial": 64, "log_frequency": 16},
    },
}
SEARCH_SESSIONS = 4
RUNS = {"small": (2, 2), "large": (200, 16)}
"""How many runs there are to list, and to compare."""
AGAIN = "; import time; began = time.perf_counter(); {0}; print(time.perf_counter() - began)"
SEARCH = "lab.run(lab.load_spec('{search_spec}'), 'search', 'data')"
CASES = {
    "--help": "--help",
    "list": "list",
    "doctor": "doctor",
    "runs": "runs --data-dir {runs}",
    "check": "{spec} check",
    "dev": "{spec} dev",
    "train": "{spec} train",
    "resume": "{copy} resume -s env.max_frame=5120",
    "report": "{search} report",
    "compare": "{compared} compare",
    "eval": "{run} eval",
    "enjoy": "{run} enjoy --format gif",
    "record": "{run} record --format npz",
    "export": "{run} export",
    "search": "{search_spec} search",
    "search without re-training": "{search_spec} search -s meta.search_retrain=0",
    "study": "{study_spec} study",
    "lab.load_spec": "lab.load_spec('{spec}')",
    "lab.run": "lab.run(lab.load_spec('{spec}'))",
    "lab.resume": "lab.resume('{copy}', {{'env.max_frame': 5120}})",
    "lab.load_run": "run = lab.load_run('{search}'); run.summary, run.train, run.eval",
    "lab.list_runs": "lab.list_runs('{runs}')",
    "lab.compare": "lab.compare('{compared}'.split())",
    "lab.load_policy": "lab.load_policy('{run}')",
    "lab.run for a search": SEARCH,
    "lab.run for a second search": SEARCH + AGAIN.format(SEARCH),
}
"""The words of a command, or a script. One that prints its own seconds is taken at its word."""
TARGETS = {"runs": 0.4, "check": 1.3, "eval": 1.0, "compare": 1.2, "train": 1.8, "search": 4.5}
TARGETS["lab.run for a second search"] = 1.5
"""For the small inputs."""


def python(*words: str) -> tuple[float, str]:
    """Its seconds, and the last line that it printed."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"This failed: python {subprocess.list2cmdline(words)}\n{done.stderr}")
    return time.perf_counter() - began, done.stdout.strip().rpartition("\n")[2]


class Inputs:
    """The files that the cases name, in the working directory. Each is made when it is first needed."""

    def __init__(self, size: str) -> None:
        self.size, self.made = size, cache(lambda name: str(getattr(self, name)()))

    def __getitem__(self, name: str) -> str:
        return self.copy() if name == "copy" else self.made(name)

    def spec(self, *blocks: str, **meta: int) -> Path:
        spec = {key: COMMON[key] for key in ("agent", *blocks)} | SIZES[self.size]
        path = Path("_".join([self.size, *blocks]) + ".json")
        path.write_text(json.dumps({self.size: spec | {"meta": spec["meta"] | meta}}))
        return path

    def search_spec(self) -> Path:
        return self.spec("search", max_session=SEARCH_SESSIONS)

    def study_spec(self) -> Path:
        return self.spec("study")

    def run(self) -> str:
        return python("-m", "lab", self["spec"], "train")[1]

    def search(self) -> str:
        return python("-m", "lab", self["search_spec"], "search")[1]

    def copy(self) -> str:
        return str(shutil.copytree(self["run"], Path(tempfile.mkdtemp(dir=".")) / "run"))

    def runs(self) -> Path:
        for number in range(RUNS[self.size][0]):
            shutil.copytree(self["run"], Path(self.size, f"run{number}"), copy_function=os.link)
        return Path(self.size)

    def compared(self) -> str:
        """Each has a learning rate of its own, and so is a variant."""
        rates = (f"agent.net.optim_spec.lr={1e-4 * (1 + number):g}" for number in range(RUNS[self.size][1]))
        sessions = ["-s", "meta.max_session=8"] * (self.size == "large")
        return " ".join(python("-m", "lab", self["spec"], "train", "-s", rate, *sessions)[1] for rate in rates)


def seconds_of(name: str, inputs: Inputs) -> float:
    text = CASES[name].format_map(inputs)
    words = ["-c", f"import lab; {text}"] if name.startswith("lab.") else ["-m", "lab", *text.split()]
    seconds, printed = python(*words)
    return float(printed) if "print(" in text else seconds


def measure(name: str, inputs: Inputs, repeats: int) -> tuple[float, float]:
    """The medians of its multiple and of the unit's seconds. The two take turns, since a machine's speed drifts."""
    pairs = [(seconds_of(name, inputs), python(*UNIT)[0]) for _ in range(repeats)]
    return median(own / unit for own, unit in pairs), median(unit for _, unit in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--repeats", type=int, default=3, help="on the small inputs; the large ones run once")
    parser.add_argument("--save", action="store_true", help="replace the table in docs/benchmarks.md")
    arguments, rows, units = parser.parse_args(), [], []
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        inputs = {size: Inputs(size) for size in arguments.sizes}
        Inputs("small")["run"]  # it fills the caches of kernels and fonts
        for name in arguments.cases or CASES:
            cells = dict.fromkeys(SIZES, "")
            for size in (size for size in inputs if size == "small" or "{" in CASES[name]):
                multiple, unit = measure(name, inputs[size], arguments.repeats if size == "small" else 1)
                met = size == "small" and round(multiple, 1) <= TARGETS.get(name, -1)
                cells[size], units = f"**{multiple:.1f}**" if met else f"{multiple:.1f}", [*units, unit]
            code, _, rest = name.partition(" ")
            rows.append([f"`{code}` {rest}".strip(), cells["small"], str(TARGETS.get(name, "")), cells["large"]])
            print(*rows[-1], sep="\t", flush=True)
    print(table := markdown_table([f"Times {median(units):.2f} s", "Small", "Target", "Large"], rows))
    if arguments.save:
        fill_section("waits", table)


if __name__ == "__main__":
    main()
