"""Two real Ray nodes on loopback: a head with 2 CPUs and 2 declared GPUs, and a node with 1 CPU that gets killed."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray_guard import guarded
from search_bench import dial_spec, record, rows

import lab

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    token = secrets.token_hex(32)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, str(Path(__file__).parents[1] / "kits/two_nodes.py"), scratch]
        environment = os.environ | {"RAY_AUTH_TOKEN": token, "PYTHONPATH": str(Path(lab.__file__).parents[1])}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, cwd=scratch, **pipes) as process:

            def kill_second():
                print(file=process.stdin, flush=True)
                assert process.stdout.readline() == "killed\n"

            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield SimpleNamespace(address=address, token=token, kill_second=kill_second)
            process.stdin.close()
            process.wait()


@pytest.fixture
def run_there(nodes, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", nodes.token)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delitem(sys.modules, "dial_parts", raising=False)

    def run(mode="search", overrides=None, address=nodes.address, **options):
        spec = lab.load_spec(tmp_path / "spec.json", overrides=overrides)
        return lab.run(spec, mode, tmp_path / "data", ray_address=address, **options)

    with guarded():
        yield run


def test_what_cannot_run_there_is_refused_before_anything_is_written(run_there, tmp_path, monkeypatch):
    dial_spec(tmp_path, {"env.kwargs.level__choice": [1]})
    with pytest.raises(lab.SpecError, match=r"asks for 3 CPU.* 2 nodes has is 2\."):
        run_there(overrides={"meta.search_resources.cpu": 3})
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(lab.SpecError, match="cannot join a Ray cluster"):
            run_there(address=f"127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(lab.SpecError, match="HOST:PORT"):
        run_there(address="ray://127.0.0.1:10001")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with pytest.raises(lab.SpecError, match="needs its token"):
        run_there()
    assert not (tmp_path / "data").exists()


def test_train_uses_every_node_and_a_callbacks_error_leaves_it_resumable(nodes, run_there, tmp_path):
    dial_spec(tmp_path, frames=100, kwargs={"level": 7}, max_session=3)
    wide = {"agent.net.hid_layers": [256, 256], "agent.net.gpu": False}

    def fail(report):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        run_there("train", wide, callback=fail)
    (path,) = tmp_path.glob("data/*")
    assert record(path, 0)["status"] == "interrupted"
    run = lab.resume(path, ray_address=nodes.address)
    assert run.status == "done" and list(run.summary["score"]) == pytest.approx([7])
    assert record(path, 0)["groups"] == [[0], [1], [2]] and run.train.groupby("session").size().tolist() == [10] * 3
    assert lab.load_policy(path).act([0.0]) in (0, 1)


def test_a_killed_nodes_trial_goes_on_from_its_checkpoint_with_the_shipped_files(nodes, run_there, tmp_path):
    block = {"env.kwargs.level__grid_search": [1, 2, 3]}
    dial_spec(tmp_path, block, frames=200, kwargs={"slow_from": 1}, max_session=1, checkpoint_frequency=10)
    (tmp_path / "notes" / "slow").touch()
    before = {}

    def kill_once_all_have_a_checkpoint(report):
        (path,) = tmp_path.glob("data/*")
        if not before and all(len(rows(path, k)) >= 3 and any(path.glob(f"t{k}/checkpoint/g*")) for k in range(3)):
            before.update({k: rows(path, k)[:1] for k in range(3)})
            nodes.kill_second()
            (tmp_path / "scale.txt").unlink()  # from here on, a worker is like one on another machine
            (tmp_path / "notes" / "slow").unlink()

    run = run_there(overrides={"agent.net.gpu": False}, callback=kill_once_all_have_a_checkpoint)
    assert (run.status, run.errors) == ("done", [])
    assert "lost their Ray worker" in (run.path / "run.log").read_text("utf-8")
    assert list(run.summary["score"]) == pytest.approx([1, 2, 3])
    for k in range(3):
        assert rows(run.path, k)[:1] == before[k]
        assert [int(row[1]) for row in rows(run.path, k)] == list(range(10, 201, 10))
        assert (run.path / f"t{k}" / "s0" / "last.pt").exists()
    assert str(tmp_path / "dial_env.py") in (run.path / "best_spec.json").read_text("utf-8")


def test_trials_are_spread_over_the_gpus_and_a_search_in_which_all_fail_says_so(run_there, tmp_path):
    dial_spec(tmp_path, {"env.kwargs.level__grid_search": [1, 2]}, frames=10**9, max_session=1, compile=False, gpu=True)
    started = set()

    def break_both_once_both_run(report):
        started.add(report.trial)
        if len(started) == 2:
            (tmp_path / "notes" / "break").touch()

    run = run_there(callback=break_both_once_both_run)
    assert {record(run.path, k)["visible_devices"] for k in range(2)} == {"0", "1"}
    assert run.status == "failed" and not (run.path / "best_spec.json").exists()
    assert "All 2 trials failed" in (run.path / "run.log").read_text("utf-8")


def test_the_time_budget_ends_a_search_on_the_callers_own_connection(nodes, run_there, tmp_path):
    meta = {"search_time_budget": 1, "search_retrain": 3, "search_resources": {"cpu": 2}}
    meta |= {"log_frequency": 10**8, "eval": {"episodes": 1, "frequency": 10**8}}  # it does not wait for a report
    dial_spec(tmp_path, {"env.kwargs.level__grid_search": [4, 5]}, frames=10**9, max_session=1, **meta)
    script = (
        f"import ray_guard, ray, lab\nwith ray_guard.guarded(): ray.init({nodes.address!r}); "
        "print(lab.run(lab.load_spec('spec.json'), 'search').path, ray.is_initialized())"
    )
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    path, still_connected = said.stdout.split()[-2:]
    assert still_connected == "True" and "Started a local Ray" not in Path(path, "run.log").read_text("utf-8")
    run = lab.load_run(path)
    assert run.status == "stopped" and list(run.summary["stop_reason"]) == ["time_budget"]
    assert list(run.summary["score"]) == pytest.approx([4]) and (run.path / "best_spec.json").exists()
