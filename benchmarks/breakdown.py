"""Where the time of a speed workload goes, on one thread. It regenerates the profile table."""

import argparse
import copy
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from benchmarks.pages import fill_section, markdown_table
from benchmarks.speed import WORKLOADS
from lab.env.inspection import spaces_of
from lab.net import dense
from lab.processes import keep_freed_memory
from lab.spec.resolve import resolve
from lab.train.group import SessionGroup

PARTS = ("Envs", "Acting", "Updates", "The rest")


def profile(name: str, sessions: int, seconds: float) -> list[str]:
    raw = copy.deepcopy(WORKLOADS[name])
    raw["meta"]["max_session"] = sessions
    spec = resolve(raw)
    group = SessionGroup(spec, spaces_of(spec), range(sessions))
    group.start()
    algorithm, spent = group.agent.algorithm, Counter[str]()
    while not algorithm.opt_steps[0]:
        group.step()

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter_ns()
            result = function(*arguments)
            spent[part] += time.perf_counter_ns() - began
            return result

        return call

    places = [(group.envs, "step"), (group.agent, "act"), (algorithm, "optimize")]
    for part, (owner, method) in zip(PARTS, places, strict=False):
        setattr(owner, method, timed(getattr(owner, method), part))
    product, dense._product = dense._product, timed(dense._product, "products")
    updates, began = algorithm.opt_steps[0], time.perf_counter_ns()
    while (total := time.perf_counter_ns() - began) < seconds * 1e9:
        for _ in range(max(algorithm.horizon, 4)):
            group.step()
    dense._product = product
    spent["The rest"] = total - sum(spent[part] for part in PARTS)
    each = spent["Updates"] / (algorithm.opt_steps[0] - updates) / 1e6
    shares = [f"{spent[part] / total:.0%}" for part in (*PARTS, "products")]
    return [f"`{name}`", str(sessions), *shares, f"{each:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="the least time that each row covers")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    with torch.no_grad(), threadpool_limits(1):
        cases = [(name, count) for name in WORKLOADS for count in ([1] if name == "ppo_pong" else [1, 16])]
        rows = [profile(name, count, seconds) for name, count in cases]
    header = ["Workload", "Sessions", *PARTS, "Dense products, within those", "An update, ms"]
    print(table := markdown_table(header, rows))
    fill_section("profile", table)


if __name__ == "__main__":
    main()
