"""The files in examples/, used as a user would."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, hasty, start, weights
from policy_kit import command
from resume_kit import stop_at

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
    source = "".join(path.read_text("utf-8") for path in EXAMPLES.glob("*.py"))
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


def test_a_critic_that_sees_the_weather_teaches_the_actor_sooner(tmp_path):
    eight = {"meta.max_session": 8, "meta.cores": 1}
    seeing, blind = (
        lab.run(lab.load_spec(EXAMPLES / "privileged_critic.json", name, eight), data_dir=tmp_path)
        for name in ("privileged_critic", "blind_critic")
    )
    assert seeing.summary.score[0] < 0.11 < blind.summary.score[0]
    assert seeing.train.value_loss.min() < 0.2 * blind.train.value_loss.min()
    steer = lab.load_policy(seeing.path).act({"policy": np.float32([[-0.5], [0.5]])})
    assert steer[0] > 0.5 > -0.5 > steer[1]


def test_the_latent_loss_falls_and_the_variant_compiles_resumes_and_exports(tmp_path, capsys):
    assert len((EXAMPLES / "latent_sac.py").read_text("utf-8").splitlines()) <= 40
    brief = {"env.max_frame": 600, "agent.algorithm.training_start_step": 100, "meta.log_frequency": 50}
    brief |= {"meta.max_session": 2, "meta.compile": True, "meta.eval.frequency": 600}
    spec = lab.load_spec(EXAMPLES / "variants.json", "latent_sac", brief)
    whole, stopped = (
        lab.run(spec, data_dir=tmp_path / "a"),
        lab.run(spec, data_dir=tmp_path / "b", callback=stop_at(300)),
    )
    assert "eagerly" not in (whole.path / "run.log").read_text("utf-8")
    assert stopped.train.frame.max() < 600
    assert lab.resume(stopped.path).train.drop(columns="wall_t").equals(whole.train.drop(columns="wall_t"))
    loss = whole.train.groupby("frame").latent_loss.mean().dropna()
    assert loss.iloc[-1] < 0.2 * loss.iloc[0]
    observations, file = np.float32([[1, 0, 0], [0, 1, 2]]), command(capsys, whole.path, "export")[1][-1]
    assert_close(
        torch.export.load(file).module()(torch.from_numpy(observations)), lab.load_policy(whole.path).act(observations)
    )


def test_the_latent_variant_passes_the_checks_and_compiles_to_what_it_does_eagerly():
    lab.load_spec(EXAMPLES / "variants.json", "latent_sac")
    lab.testing.check_probes("LatentSAC")
    lab.testing.check_isolation("LatentSAC")
    eager, compiled, plain = (start(hasty(name), "Pendulum-v1") for name in ("LatentSAC", "LatentSAC", "SAC"))
    compiled.agent.compile()
    assert_close(weights(advance(compiled, 16)), weights(advance(eager, 16)), 2e-4)
    assert compiled.agent.updater.compiler.programs and not compiled.agent.updater.uncompiled
    ours, theirs = (group.agent.algorithm.actor.stack.params for group in (eager, advance(plain, 16)))
    assert not torch.allclose(ours, theirs, atol=1e-4)


NOTEBOOK = """
import json, pathlib, sys
import torch.multiprocessing
import lab, lab.core.processes

examples = pathlib.Path("examples")
for cell in ("corridor", "step_cost", "residual_net", "recent_replay", "soft_q", "soft_q"):  # one is run again
    exec((examples / f"{cell}.py").read_text("utf-8"))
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
    assert re.fullmatch(r"__main__ done \[\] \d+\.\d+ [01]", forked)
    assert spawned == forked
