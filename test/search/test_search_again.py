"""A script's searches share one Ray for as long as a new one would do no differently, and it ends with the script."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from ray_guard import guarded
from search_bench import descendants, survivors

import lab

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it forks, and sets its cores")]

ENV = """
import os
from pathlib import Path
import gymnasium as gym
import numpy as np
import installed

OWN, OUTSIDE, VARIABLE = 1, int(Path(os.environ["OUTSIDE"]).read_text("utf-8")), int(os.environ["THOUSANDS"])


class Told(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,), np.float32), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"worker": os.getppid() % 2**20, "cores": len(os.sched_getaffinity(0))}
        reward = OWN + 10 * OUTSIDE + 100 * installed.VALUE + 1000 * VARIABLE
        return np.zeros(1, np.float32), float(reward), True, False, info
"""
SCRIPT = """
import json, os, sys, time
from pathlib import Path
import psutil
import lab
from ray_guard import guarded

SPEC = {
    "agent": {"algorithm": {"name": "PPO", "time_horizon": 8, "training_epoch": 1}, "net": {"hid_layers": [4]}},
    "env": {"name": "told:Told", "max_frame": 16, "log_info": {"worker": "last", "cores": "last"}},
    "meta": {"max_session": 1, "max_trial": 1, "eval": {"episodes": 1}, "search_retrain": 0, "imports": ["told.py"]},
    "search": {"agent.algorithm.gamma__uniform": [0.5, 0.9]},
}


def edit(path, old, new):
    Path(path).write_text(Path(path).read_text("utf-8").replace(old, new))


def search(**meta):
    run = lab.run(SPEC | {"meta": SPEC["meta"] | meta}, "search")
    last = run.eval.iloc[-1]
    return {"score": run.summary.score[0], "worker": last["info.worker"], "cores": last["info.cores"]}


with guarded():
    for line in sys.stdin:
        print(json.dumps(eval(line), default=float), flush=True)
"""


@pytest.fixture
def script(tmp_path):
    """Gives the process, and a function that has it work out an expression."""
    (packages := tmp_path / "venv" / "site-packages").mkdir(parents=True)
    (packages / "installed.py").write_text("VALUE = 1")
    (outside := tmp_path / "outside").write_text("1")
    (folder := tmp_path / "user").mkdir()
    (folder / "told.py").write_text(ENV)
    (folder / "script.py").write_text(SCRIPT)
    paths = os.pathsep.join(map(str, (Path(lab.__file__).parents[1], Path(__file__).parents[1] / "kits", packages)))
    variables = {"PYTHONPATH": paths, "OUTSIDE": str(outside), "THOUSANDS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def ask(expression):
        print(expression, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        environment = os.environ | variables | {"TMPDIR": scratch}
        with subprocess.Popen([sys.executable, "script.py"], cwd=folder, env=environment, **pipes) as process:
            process.rays_folders = lambda: list(Path(scratch).glob("lab-*"))
            try:
                yield process, ask
            finally:
                process.kill()


def rays(process):
    return [child for child in descendants(process) if child.name() == "raylet"]


def test_a_later_search_has_the_same_workers_unless_something_that_they_hold_has_changed(script):
    process, ask = script
    first, (ray,) = ask("search()"), rays(process)
    assert first["score"] == 1111
    ask("edit(os.environ['OUTSIDE'], '1', '2')")  # data that the env's file reads as it is imported
    assert ask("search(search_resources={'cpu': 1})") == first | {"score": 1121}
    assert rays(process) == [ray]
    changes = {
        "edit('told.py', '= 1,', '= 2,')": 1122,
        "edit('../venv/site-packages/installed.py', '1', '2')": 1222,
        "os.environ.update(THOUSANDS='2')": 2222,
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])": 2222,
    }
    for change, score in list(changes.items())[: 3 + (first["cores"] > 1)]:
        earlier = descendants(process)
        ask(change)
        assert (last := ask("search()"))["score"] == score
        assert not survivors(earlier) and len(rays(process)) == len(process.rays_folders()) == 1
    assert last["cores"] == 1
    left = descendants(process)
    process.stdin.close()
    assert process.wait(60) == 0
    assert not survivors(left) and not process.rays_folders()


def test_a_ray_that_has_died_is_replaced_and_ray_ends_with_a_killed_script_but_not_with_its_forks(script):
    process, ask = script
    ask("search()")
    (ray,) = rays(process)
    ray.kill()
    assert not survivors([ray]) and ask("search()")["score"] == 1111
    (ray,) = rays(process)
    assert ask("os.waitpid(os.fork() or sys.exit(), 0)[1]") == 0
    assert ask("search()")["score"] == 1111 and rays(process) == [ray]
    left = descendants(process)
    fork = psutil.Process(ask("os.fork() or time.sleep(600)"))
    try:
        process.send_signal(signal.SIGKILL)
        assert not survivors(left) and not process.rays_folders()
    finally:
        fork.kill()


@pytest.mark.parametrize("meta", [{"max_trial": -1}, {"search_resources": {"cpu": 10_000}}])
def test_a_search_that_is_refused_leaves_nothing_running(meta, tmp_path):
    before = descendants(psutil.Process())
    spec = {"agent": {"algorithm": "PPO"}, "env": {"name": "CartPole-v1", "max_frame": 4096}, "meta": meta}
    with pytest.raises(lab.SpecError, match=next(iter(meta))), guarded():
        lab.run(spec | {"search": {"agent.algorithm.gamma__uniform": [0.5, 0.9]}}, "search", tmp_path)
    assert descendants(psutil.Process()) <= before and not list(tmp_path.iterdir())
