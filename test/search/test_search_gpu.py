"""Searches on real Ray, whose workers have pretend GPUs."""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from pretend_gpu import with_pretend_gpu
from ray_guard import guarded
from search_bench import dial_spec, record

import lab
from lab.core.errors import RunError
from lab.experiment import progress
from lab.search import ray_process

pytestmark = pytest.mark.slow
RATES = [1e-3, 3e-3]
PPO = {
    "agent": {"algorithm": {"name": "PPO", "time_horizon": 8, "training_epoch": 2}, "net": {"gpu": True}},
    "env": {"name": "CartPole-v1", "num_envs": 2, "max_frame": 48, "max_t": 5},
    "meta": {"max_session": 2, "compile": True, "eval": {"episodes": 1}, "random_baseline": False, "cores": 1},
}


@pytest.fixture(autouse=True)
def mishaps(tmp_path, monkeypatch):
    """Each file in this folder spoils one start of Ray."""
    (folder := tmp_path / "mishaps").mkdir()
    monkeypatch.setenv("RAY_MISHAPS", str(folder))
    monkeypatch.setenv("PRETEND_GPU_BYTES", "8e9")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    with guarded():
        yield folder


def weights(run, trial):
    nets = [net for session in range(2) for net in torch.load(run.path / f"t{trial}/s{session}/last.pt")["nets"]]
    return torch.cat([values.flatten() for net in nets for state in net for values in state.values()])


@with_pretend_gpu
def test_a_packed_search_on_the_gpu_matches_the_cpu_after_a_stuck_start_and_a_full_gpu(mishaps, tmp_path, monkeypatch):
    (mishaps / "first.hang").touch()
    monkeypatch.setattr(ray_process, "START_SECONDS", (0.5, 600))
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.2)
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.1)
    (crowd := tmp_path / "crowd").touch()
    monkeypatch.setenv("PRETEND_GPU_CROWD", str(crowd))
    meta = PPO["meta"] | {"search_pack": 2, "search_retrain": 0, "search_resources": {"gpu": 0.5}}
    search = {"search": {"agent.net.optim_spec.lr__grid_search": RATES}}
    run = lab.run(PPO | search | {"meta": meta}, "search", tmp_path)
    assert (run.status, run.errors) == ("done", [])
    log = (run.path / "run.log").read_text("utf-8")
    before, _, _ = log.partition("(no answer in 0.5 seconds), so it gets a second try")
    assert before != log and "starting Ray, 2 waiting" in before and "running" not in before and "eagerly" not in log
    assert "Trial(s) 0, 1 ran out of GPU memory, and go on with 100% of a GPU." in log
    for trial, rate in enumerate(RATES):
        assert [record(run.path, trial)[key] for key in ("device", "compiled", "pack")] == ["cuda", True, [0, 1]]
        agent = PPO["agent"] | {"net": {"gpu": False, "optim_spec": {"lr": rate}}}
        alone = lab.run(PPO | {"agent": agent, "meta": PPO["meta"] | {"compile": False}}, data_dir=tmp_path)
        torch.testing.assert_close(weights(run, trial), weights(alone, 0), atol=1e-4, rtol=0)


def test_a_ray_that_fails_to_start_twice_leaves_one_message(mishaps, tmp_path):
    for name in ("first", "second"):
        (mishaps / name).touch()
    with pytest.raises(RunError, match=r"Ray did not start in two tries \(its process has ended\)"):
        lab.run(
            PPO | {"agent": {"algorithm": "DQN"}, "search": {"env.max_t__choice": [5]}}, "search", tmp_path / "data"
        )
    assert not list(mishaps.iterdir())
    assert record(next(tmp_path.glob("data/*")), 0)["status"] == "interrupted"


@pytest.fixture
def growing_cluster(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    kits = Path(__file__).parents[1] / "kits"
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, str(kits / "growing_cluster.py"), scratch, "2"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (Path(lab.__file__).parents[1], kits)))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, cwd=scratch, **pipes) as process:
            yield process.stdout.readline().strip()


@pytest.mark.filterwarnings("error:.*agent.net.gpu")
def test_a_cluster_grows_from_a_bare_head_and_is_planned_by_its_workers(growing_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(sys.modules, "dial_parts", raising=False)
    monkeypatch.setattr("lab.train.resources.usable_memory", lambda: 2000)  # the head's
    block = {"agent.algorithm.gamma__grid_search": [0.5, 0.9]}
    spec = dial_spec(tmp_path, block, frames=300, kwargs={"level": 3, "slow_from": 1}, gpu=True, max_session=1)
    (slow := tmp_path / "notes" / "slow").touch()
    heard, nodes, survey = set(), [], ray_process.RayProcess.nodes

    def hurry_once_both_run(report):
        heard.add(report.trial)
        if len(heard) == 2:
            slow.unlink(missing_ok=True)

    monkeypatch.setattr(ray_process.RayProcess, "nodes", lambda *given: nodes.extend(survey(*given)) or nodes)
    run = lab.run(spec, "search", "data", ray_address=growing_cluster, callback=hurry_once_both_run)
    assert (run.status, run.errors) == ("done", []) and list(run.summary["score"]) == pytest.approx([3, 3])
    assert sorted((node.cpus, node.gpus, node.gpu_memory) for node in nodes) == [(0, 0, None), (1, 1, 8e9)]
    assert [record(run.path, trial)["device"] for trial in range(2)] == ["cuda", "cuda"]
    assert len(list(tmp_path.glob("notes/3-under-*"))) >= 2 and len(set(run.train.groupby("trial").size())) == 1
    assert max(run.train.groupby("trial")["wall_t"].max()) < 130  # alone, a slow trial takes longer
