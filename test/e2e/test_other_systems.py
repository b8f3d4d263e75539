"""What Windows and macOS do differently: workers are spawned, and the package ziglang builds the kernels."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from resume_kit import ROOT, cue, give, results, small_spec, statuses, trial_record, troubled_spec
from resume_kit import no_report as no_report

import lab
from lab.compile import toolchain
from lab.core.processes import press_ctrl_c
from lab.store import files

pytestmark = [pytest.mark.slow, pytest.mark.everywhere]


@pytest.fixture(scope="module")
def shared_cues(tmp_path_factory):
    return tmp_path_factory.mktemp("cues") / ".cues.json"


@pytest.fixture(scope="module")
def unbroken(shared_cues, tmp_path_factory):
    """In this system's usual way."""
    return results(lab.run(troubled_spec(shared_cues), data_dir=tmp_path_factory.mktemp("unbroken")).path)


@pytest.fixture
def spawning(unbroken, shared_cues, monkeypatch):
    monkeypatch.setattr("lab.core.processes.process_context", lambda: torch.multiprocessing.get_context("spawn"))
    shared_cues.unlink(missing_ok=True)


def test_a_spawned_worker_that_is_killed_goes_on_exactly(spawning, unbroken, shared_cues, tmp_path, capsys):
    give(shared_cues, cue("be_killed_once", 45))
    run = lab.run(troubled_spec(shared_cues), data_dir=tmp_path)
    assert "goes on from its checkpoint" in capsys.readouterr().err and results(run.path) == unbroken


def test_ctrl_c_checkpoints_a_spawned_worker(spawning, unbroken, shared_cues, tmp_path):
    pressed = []

    def press_once(report):
        if report.frame >= 80 and not pressed:
            pressed.append(press_ctrl_c())

    with pytest.raises(lab.Interrupted) as interrupt:
        lab.run(troubled_spec(shared_cues), data_dir=tmp_path, callback=press_once)
    assert statuses(interrupt.value.path) == ["interrupted"] * 3
    assert results(lab.resume(interrupt.value.path).path) == unbroken


def test_a_spawned_worker_ends_with_its_parent_and_frees_the_folder(shared_cues, tmp_path):
    give(shared_cues, cue("pause", 45))
    script = "import lab, lab.core.processes as p, torch\n"
    script += "p.process_context = lambda: torch.multiprocessing.get_context('spawn')\n"
    script += f"lab.run({troubled_spec(shared_cues)!r}, run_dir={str(tmp_path / 'run')!r})"
    parent = subprocess.Popen([sys.executable, "-c", script], cwd=ROOT)
    while not shared_cues.with_name("paused").exists():
        assert parent.poll() is None
        time.sleep(0.05)
    assert lab.list_runs(tmp_path)["status"].tolist() == ["running"]
    children = psutil.Process(parent.pid).children(recursive=True)
    parent.kill()
    parent.wait()
    _, left = psutil.wait_procs(children, 5)
    assert children and [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    assert [lab.list_runs(tmp_path)["status"][0] for _ in range(2)] == ["interrupted"] * 2
    shared_cues.with_name("paused").unlink()


def test_spawned_workers_share_one_model(spawning, tmp_path):
    spec = small_spec("A3C", changes={"agent.algorithm.training_frequency": 8, "meta.compile": False})
    run = lab.run(spec, data_dir=tmp_path)
    assert run.status == "done" and run.train["opt_step"].max() > 0


def test_a_run_in_a_very_long_path_resumes_and_plays(tmp_path):
    folder = tmp_path.joinpath(*["a folder with a long name, é"] * 9)
    lab.run(small_spec(), run_dir=folder)
    assert lab.resume(folder, {"env.max_frame": 300}).train["frame"].max() == 300
    assert lab.load_policy(folder).act([0, 0, 0, 0]) in (0, 1)


def test_a_file_that_a_reader_holds_is_replaced_once_it_is_free(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 3, Path.replace

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(files, "PATIENCE_SECONDS", 60)
    monkeypatch.setattr(Path, "replace", as_on_windows)
    files.write_atomic(tmp_path / "run.json", "new")
    assert [(path.name, path.read_text("utf-8")) for path in tmp_path.iterdir()] == [
        ("run.json", "new")
    ] and not refusals


def test_a_machine_without_a_compiler_trains_on_native_kernels(tmp_path, monkeypatch):
    spec = small_spec("PPO")
    eager = lab.run(spec | {"meta": spec["meta"] | {"compile": False}}, data_dir=tmp_path).train
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", os.devnull)
    run = lab.run(spec, data_dir=tmp_path)
    assert "ziglang" in trial_record(run.path)["kernels"]
    assert run.train["value_loss"].tolist() == pytest.approx(eager["value_loss"].tolist(), rel=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("target", "magic"), [("aarch64-macos", b"\xcf\xfa\xed\xfe"), ("x86_64-windows-gnu -c", b"\x64\x86")]
)
def test_the_kernels_build_for_other_systems(target, magic, tmp_path):
    """For Windows they are not linked, since the first time that takes minutes."""
    built = toolchain._build([*toolchain.ZIG_CXX, *toolchain.FLAGS, "-target", *target.split()], tmp_path / "kernels")
    assert built.read_bytes().startswith(magic)
