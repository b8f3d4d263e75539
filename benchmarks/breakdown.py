"""Where the time of a speed workload goes, on one thread. It regenerates the profile table."""

import argparse
import copy
import ctypes
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.pages import fill_section, markdown_table
from benchmarks.speed import TARGETS, WORKLOADS
from lab.compile import toolchain
from lab.core.processes import keep_freed_memory
from lab.env.inspection import spaces_of
from lab.spec.resolve import resolve
from lab.train.group import SessionGroup

PARTS = ("Envs", "Acting", "Sampling", "Learning", "The rest")
LIMIT = """
#include "vectors.h"
#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define BEGIN(i) Floats sum##i = all(i);
#define STEP(i) sum##i = sum##i * factor + one;
#define ADD(i) + sum##i
extern "C" float spin(int count, float scale) {
  const Floats factor = all(scale), one = all(2 * scale);
  EACH(BEGIN)
  while (count--) { EACH(STEP) }
  return total(one EACH(ADD));
}
extern "C" int operations() { return 12 * 2 * LANES; }
"""


def arithmetic_limit() -> float:
    """The operations a second of a loop that multiplies and adds in registers, at its best."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*toolchain.FLAGS, "-march=native", f"-I{toolchain.SOURCES[0].parent}", "-o", f"{scratch}/limit.so"]
        subprocess.run(["g++", "-xc++", "-", *flags], input=LIMIT, text=True, check=True)
        library = ctypes.CDLL(f"{scratch}/limit.so")
    rates = []
    for _ in range(20):
        began = time.thread_time()
        library.spin(5_000_000, ctypes.c_float(0.5))
        rates.append(5_000_000 * library.operations() / (time.thread_time() - began))
    return max(rates)


def learning_group(name: str, sessions: int, compiled: bool) -> SessionGroup:
    spec = resolve(copy.deepcopy(WORKLOADS[name]))
    group = SessionGroup(spec, spaces_of(spec), range(sessions), compiled=compiled)
    group.start()
    while not group.agent.algorithm.opt_steps[0]:
        group.step()
    return group


def one_round(group: SessionGroup) -> None:
    for _ in range(max(group.agent.algorithm.horizon, 4)):
        group.step()


def operations_per_frame(name: str) -> float:
    """Those of products and convolutions."""
    before = (group := learning_group(name, 1, False)).frame
    with FlopCounterMode(display=False) as counter:
        one_round(group)
    return counter.get_total_flops() / (group.frame - before)


def profile(name: str, sessions: int, seconds: float, least_seconds_per_frame: float) -> list[str]:
    group, spent = learning_group(name, sessions, True), Counter[str]()
    algorithm = group.agent.algorithm

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            spent[part] += time.perf_counter() - began
            return result

        return call

    places = [(group.envs, "step"), (group.agent, "act"), (algorithm.memory, "sample"), (algorithm, "train")]
    for part, (owner, method) in zip(PARTS, places, strict=False):
        setattr(owner, method, timed(getattr(owner, method), part))
    before, began = group.frame, time.perf_counter()
    while (total := time.perf_counter() - began) < seconds:
        one_round(group)
    spent["The rest"], each = total - spent.total(), total / (group.frame - before) / sessions
    shares = [f"{spent[part] / total:.0%}" for part in PARTS]
    return [f"`{name}`", str(sessions), f"{each * 1e6:,.1f}", *shares, f"{least_seconds_per_frame / each:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="the least time that each row covers")
    seconds, limit, rows = parser.parse_args().seconds, arithmetic_limit(), []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    with torch.no_grad(), threadpool_limits(1):
        for name, counts in TARGETS.items():
            least = operations_per_frame(name) / limit
            rows += [profile(name, count, seconds, least) for count in sorted({min(counts), max(counts)})]
    header = ["Workload", "Sessions", "µs a frame", *PARTS, f"Of the limit, {limit / 1e9:.0f} GFLOP/s"]
    print(table := markdown_table(header, rows))
    fill_section("profile", table)


if __name__ == "__main__":
    main()
