"""The files in examples/, used as a user would."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from group_kit import advance, start, weights

import lab
from lab.env.array import ArrayAdapter

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SPEC = EXAMPLES / "spec.json"
BRIEF = {"env.max_frame": 400, "meta.max_session": 1, "meta.log_frequency": 200, "meta.eval.frequency": 400}


def python(code, *arguments):
    result = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_the_examples_use_only_public_names():
    source = "".join(path.read_text() for path in EXAMPLES.glob("*.py"))
    assert set(re.findall(r"\blab\.(\w+)", source)) <= set(lab.__all__)
    assert "from lab" not in source


def test_the_example_parts_pass_the_probes_and_the_isolation_check():
    lab.load_spec(SPEC, "own_parts")
    agent = {"algorithm": "SoftQ", "memory": "RecentReplay", "net": "ResidualNet"}
    lab.testing.check_probes(agent)
    lab.testing.check_isolation(agent)


def test_the_example_array_env_gives_the_same_results_as_its_env():
    env = lab.load_spec(SPEC, "own_array_env", {"env.num_envs": 4})["env"]
    groups = [advance(start("A2C", env | {"array_env": array}), 100) for array in (True, False)]
    assert [isinstance(group.envs.pool.adapters[0], ArrayAdapter) for group in groups] == [True, False]
    assert groups[0].sessions[0].episodes > 4
    assert torch.equal(*map(weights, groups))


def test_own_parts_learn_in_workers_and_resume_and_play_in_a_new_process(tmp_path):
    def interrupt(report):
        if report.frame >= 1000:
            raise InterruptedError

    spec = lab.load_spec(SPEC, "own_parts", {"meta.max_session": 2, "meta.eval.frequency": 4000})
    whole = lab.run(spec, data_dir=tmp_path / "whole")
    assert whole.summary.score[0] > 0.75
    assert {"q_loss", "temperature"} <= set(whole.train)
    with pytest.raises((InterruptedError, lab.RunError)):
        lab.run(spec, data_dir=tmp_path / "broken", callback=interrupt)
    [broken] = (tmp_path / "broken").iterdir()
    assert 1000 <= lab.load_run(broken).train.frame.max() < 4000
    code = "import lab, sys; lab.resume(sys.argv[1]); print(lab.load_policy(sys.argv[1]).act([0.5]))"
    assert python(code, broken)[-1] == "1"
    assert lab.load_run(broken).train.drop(columns="wall_t").equals(whole.train.drop(columns="wall_t"))


def test_own_parts_can_be_searched_and_opening_the_results_runs_no_code(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "mine")
    overrides = BRIEF | {"meta.search_retrain": 0}
    spec = f"lab.load_spec(sys.argv[1], 'own_parts', {overrides})"
    code = f"import lab, sys; print(lab.run({spec}, 'search', sys.argv[2]).path)"
    path = python(code, folder / "spec.json", tmp_path / "data")[-1]
    for file in folder.glob("*.py"):
        file.write_text("raise SystemExit('this code was run')")
    run = lab.load_run(path)
    assert (run.status, run.summary.status.tolist()) == ("done", ["done", "done"])
    assert run.train.groupby("trial").q_loss.last().nunique() == 2


NOTEBOOK = """
import json, pathlib, sys
import torch.multiprocessing
import lab, lab.core.processes

examples = pathlib.Path("examples")
for cell in ("corridor", "step_cost", "residual_net", "recent_replay", "soft_q", "soft_q"):  # one is run again
    exec((examples / f"{cell}.py").read_text())
spec = json.loads(sys.argv[1])
for method in ("fork", "spawn"):
    lab.core.processes.process_context = lambda: torch.multiprocessing.get_context(method)
    run = lab.run(spec, data_dir=sys.argv[2])
    print(SoftQ.__module__, run.status, run.errors, run.train.q_loss.max(), lab.load_policy(run.path).act([0.5]))
"""


def test_classes_from_a_notebook_reach_forked_and_spawned_workers(tmp_path):
    spec = lab.load_spec(SPEC, "own_parts", BRIEF)
    spec["meta"]["imports"] = []
    forked, spawned = python(NOTEBOOK, json.dumps(spec), tmp_path)
    assert re.fullmatch(r"__main__ done \[\] 0\.\d+ [01]", forked)
    assert spawned == forked
