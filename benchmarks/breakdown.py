"""Where the time of a speed workload goes, on one thread. It regenerates the profile table."""

import argparse
import copy
import ctypes
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.pages import fill_section, markdown_table
from benchmarks.speed import TARGETS, WORKLOADS
from lab.compile import toolchain
from lab.core.processes import keep_freed_memory
from lab.env.array import find_array_env
from lab.env.make import make_env
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup
from lab.train.rounds import RoundRunner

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


def operations_per_frame(name: str) -> float:
    """Those of products and convolutions, in learning."""
    group = learning_group(name, 1, False)
    with FlopCounterMode(display=False) as acting:
        group.agent.act(group.envs.obs, group.envs.first)
    with FlopCounterMode(display=False) as counter:
        for _ in range(steps := max(group.agent.algorithm.horizon, 4)):
            group.step()
    return (counter.get_total_flops() / steps - acting.get_total_flops()) / group.spec.step_frames


def bare_seconds(group: SessionGroup, steps: int = 500) -> float:
    """Of one `unwrapped.step`, with its share of the resets. An array env has no such limit."""
    if find_array_env(group.spec.env):
        return 0
    with closing(make_env(group.spec.env)) as made:
        env, actions = made.unwrapped, [made.action_space.sample() for _ in range(steps)]
        actions = [action if np.ndim(action) else int(action) for action in actions]
        env.reset(seed=0)
        began = time.thread_time()
        for action in actions:
            if env.step(action)[2]:
                env.reset()
        return (time.thread_time() - began) / steps * group.spec.env.frame_skip


def seconds_per_frame(group: SessionGroup, run: Callable[[int], object], steps: int) -> float:
    before, began = group.frame, time.thread_time()
    while left := steps - (group.frame - before) // group.spec.step_frames:
        run(left)
    return (time.thread_time() - began) / (group.frame - before) / len(group.sessions)


def profile(name: str, sessions: int, seconds: float, least_seconds_per_frame: float) -> list[str]:
    """A second group only collects, and learning is the difference. They take turns with the bare env."""
    group, twin = (learning_group(name, sessions, True) for _ in range(2))
    collector, group.due = RoundRunner(twin.agent, twin._collect, twin.envs.most_steps, learns=False), math.inf

    def train(steps: int) -> None:
        group.step(group.frame + steps * group.spec.step_frames)

    def collect(steps: int) -> None:
        collector.run(twin.envs.prepare(steps))
        twin.envs.collect()

    steps, turns, began = max(group.agent.algorithm.horizon, 512 if "dqn" in name else 32), [], time.monotonic()
    while len(turns) < 5 or time.monotonic() - began < seconds:
        turns.append(
            (seconds_per_frame(group, train, steps), seconds_per_frame(twin, collect, steps), bare_seconds(group))
        )
    whole, collecting, bare = np.median(turns[2:], 0)
    learning = whole - collecting
    times = [f"{part * 1e6:,.1f}" if part else "" for part in (whole, collecting, learning, bare)]
    over = f"{whole / (bare + learning):.2f}" if bare else ""
    return [f"`{name}`", str(sessions), *times, over, f"{least_seconds_per_frame / learning:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="the least time that each row covers")
    parser.add_argument("names", nargs="*", help="only these workloads, and then the page stays as it is")
    (seconds, names), limit, rows = vars(parser.parse_args()).values(), arithmetic_limit(), []
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    with torch.no_grad(), threadpool_limits(1):
        for name in names or TARGETS:
            counts, least = TARGETS[name], operations_per_frame(name) / limit
            rows += [profile(name, count, seconds, least) for count in sorted({min(counts), max(counts)})]
    header = ["Workload", "Sessions", "µs a frame", "Collecting", "Learning", "Bare env", "Over bare env and learning"]
    header += [f"Learning, of {limit / 1e9:.0f} GFLOP/s"]
    print(table := markdown_table(header, rows))
    if not names:
        fill_section("profile", table)


if __name__ == "__main__":
    main()
