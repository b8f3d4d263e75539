"""The lab inside other people's programs: their processes, threads, debuggers and signals."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from resume_kit import ROOT, no_report, results, small_spec, statuses  # noqa: F401

import lab
import lab.experiment.job

pytestmark = pytest.mark.slow

QUIRKY = {"meta.imports": [str(ROOT / "test/kits/quirky_envs.py")]}
PRELUDE = """
import json, multiprocessing, sys
import lab, lab.report.report
lab.report.report.write_report = lambda path: None
spec, folder = json.loads(sys.argv[1]), sys.argv[2]
def train(_=None):
    return lab.run(spec, data_dir=folder).status
"""


def script(code, spec, folder):
    (folder / "script.py").write_text(PRELUDE + code)
    words = [sys.executable, folder / "script.py", json.dumps(spec), folder]
    result = subprocess.run(words, capture_output=True, text=True, timeout=240, env=os.environ | {"PYTHONPATH": ROOT})
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_it_trains_in_a_forked_child_and_in_a_pool(tmp_path):
    code = """
import torch
torch.set_num_threads(2)
torch.ones(2000, 2000).tanh().sum()  # starts OpenMP's pool, which a forked child cannot use
print(train(), flush=True)
child = multiprocessing.get_context("fork").Process(target=lambda: print(train()))
child.start()
child.join()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map(train, [0]))
"""
    spec = small_spec("PPO", None, {"agent.net.hid_layers": [256, 256], "env.max_frame": 64})
    assert script(code, spec, tmp_path) == ["done"] * 3


def test_an_env_may_start_processes_and_leave_threads_running(tmp_path):
    spec = small_spec("PPO", "quirky_envs:Busy", QUIRKY | {"env.max_frame": 64})
    code = "import lab.train.resources\nlab.train.resources.usable_cores = lambda: 2\nprint(train())"
    assert script(code, spec, tmp_path) == ["done"]
    (run,) = tmp_path.glob("small_*")
    assert json.loads((run / "t0/trial.json").read_text("utf-8"))["env_processes"] == 2
    subprocess.run([sys.executable, ROOT / "run_lab.py", run, "eval"], check=True, timeout=240, capture_output=True)


def test_ids_that_the_script_registered_reach_spawned_workers(tmp_path):
    code = """
import gymnasium, lab.core.processes
from gymnasium.envs.classic_control import CartPoleEnv
class Mine(CartPoleEnv):
    pass
if __name__ == "__main__":
    gymnasium.register("Theirs-v0", "gymnasium_elsewhere:CartPoleEnv")
    gymnasium.register("Mine-v0", "__main__:Mine")
    lab.core.processes.process_context = lambda: multiprocessing.get_context("spawn")
    for spec["env"]["name"] in ("Theirs-v0", "Mine-v0"):
        print(train())
"""
    (tmp_path / "gymnasium_elsewhere.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv")
    assert script(code, small_spec("PPO", None, {"meta.max_session": 1}), tmp_path) == ["done"] * 2


def test_a_breakpoint_in_dev_gives_a_prompt(tmp_path):
    source = (ROOT / "examples/soft_q.py").read_text("utf-8")
    stop = "        if self.opt_steps[0] == 2:\n            breakpoint()\n        with torch.no_grad():"
    (tmp_path / "soft_q.py").write_text(source.replace("        with torch.no_grad():", stop))
    (tmp_path / "spec.json").write_text(json.dumps(small_spec("DQN")))
    words = ["spec.json", "dev", "-s", "agent.algorithm.name=SoftQ", "-s", 'meta.imports=["soft_q.py"]']
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([sys.executable, ROOT / "run_lab.py", *words], cwd=tmp_path, **streams) as process:
        os.close(theirs)
        screen = b""
        while b"(Pdb)" not in screen:
            screen += os.read(ours, 4096)
        os.write(ours, b"p batch.obs.shape\ncontinue\n")
        while b"small_2" not in screen:
            screen += os.read(ours, 4096)
        assert process.wait(240) == 0
    os.close(ours)
    assert b"torch.Size([1, 8, 4])" in screen


def stuck_spec(file, at, changes=None):
    changes = {"env.kwargs": {"file": str(file), "at": at}, "env.max_t": 50, "meta.eval.max_t": 9} | (changes or {})
    return small_spec("DQN", "quirky_envs:Stuck", QUIRKY | {"meta.checkpoint_frequency": 40} | changes)


@pytest.mark.parametrize("mode", ["train", "dev"])
def test_a_step_that_hangs_is_named_and_does_not_outlast_sigterm(mode, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setattr("lab.experiment.job.STOP_SECONDS", 0.3)
    monkeypatch.setattr("lab.core.processes.STALL_SECONDS", 0.3)
    warn, spec = lab.experiment.job.log.warning, stuck_spec(file := tmp_path / "hang", 30)

    def terminate_once_named(text, *values):
        warn(text, *values)
        if "made no step" in text and file.read_text("utf-8"):
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(lab.experiment.job.log, "warning", terminate_once_named)
    file.touch()
    with pytest.raises(lab.Interrupted) as interruption:
        lab.run(spec, mode, tmp_path)
    said = capsys.readouterr().err
    assert "session 0: quirky_envs:Stuck has made no step for 0.3 seconds" in said and "did not stop within" in said
    assert set(statuses(interruption.value.path)) == {"interrupted"}
    monkeypatch.undo()
    file.unlink()
    assert results(lab.resume(interruption.value.path).path) == results(lab.run(spec, mode, tmp_path).path)


@pytest.mark.parametrize("frequency", [100, 1000])
def test_ctrl_c_abandons_an_evaluation_and_a_resume_plays_it(frequency, tmp_path, capsys):
    changes = {"env.max_t": None, "meta.eval.max_t": 400, "meta.eval.frequency": frequency}
    spec, done = stuck_spec(file := tmp_path / "hang", 200, changes), threading.Event()

    def interrupt_the_evaluation():
        while not (done.wait(0.02) or file.read_text("utf-8")):
            pass
        os.kill(os.getpid(), signal.SIGINT)
        done.wait(0.5)
        file.rename(tmp_path / "released")

    file.touch()
    (thread := threading.Thread(target=interrupt_the_evaluation)).start()
    with pytest.raises(lab.Interrupted) as interruption:
        lab.run(spec, data_dir=tmp_path)
    done.set()
    thread.join()
    assert lab.load_run(interruption.value.path).eval.empty and "did not stop" not in capsys.readouterr().err
    file.unlink(missing_ok=True)
    assert results(lab.resume(interruption.value.path).path) == results(lab.run(spec, data_dir=tmp_path).path)
