"""Real commands, really killed. An env pauses at a known step, so that each signal lands at a known point."""

import contextlib
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from resume_kit import (
    ENV_FILE,
    ROOT,
    checkpoints,
    cue,
    cues,  # noqa: F401
    give,
    no_report,  # noqa: F401
    results,
    statuses,
    troubled_spec,
)

import lab
from lab.cli import main
from lab.experiment import progress
from lab.experiment.trial import Trial
from lab.spec.load import spec_from_dict
from lab.train import console

pytestmark = [pytest.mark.slow, pytest.mark.posix]
COMPILED = {"meta.compile": True}

# ruff: noqa: F811 (fixtures)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    """Runs in `folder`, where the spec, an uninstalled env and the cues that it reads by a relative path lie."""

    def __init__(self, folder, *words, stderr=None):
        self.folder, self.children = folder, []
        (folder / "paused").unlink(missing_ok=True)
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, ROOT / "run_lab.py", *words],
                cwd=folder,
                env=os.environ | {"TERM": "xterm", "DISPLAY": "", "WAYLAND_DISPLAY": ""},
                stdout=out,
                stderr=stderr or err,
                start_new_session=True,
            )

    @property
    def err(self):
        return (self.folder / "err").read_text("utf-8")

    @property
    def out(self):
        return (self.folder / "out").read_text("utf-8")

    @property
    def run(self):
        (path,) = (self.folder / "data").iterdir()
        return path

    def wait_until_paused(self):
        wait_for(lambda: (self.folder / "paused").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.err
        self.children = psutil.Process(self.process.pid).children(recursive=True)
        assert self.children

    def ask_to_stop(self, send, number):
        send(self.process.pid, number)
        wait_for(lambda: "Stopping after a checkpoint" in self.err)

    def go_on(self):
        (self.folder / "paused").unlink()

    def status(self):
        status = self.process.wait(120)
        wait_for(lambda: all(map(has_ended, self.children)), 15)
        return status


@pytest.fixture
def sound(tmp_path, cues):
    return lab.run(troubled_spec(cues, COMPILED), data_dir=tmp_path / "sound").path


@pytest.fixture
def start(tmp_path):
    spec, started = troubled_spec(".cues.json", COMPILED), []
    del spec["name"], spec["meta"]["imports"]
    shutil.copy(ENV_FILE, tmp_path)
    (tmp_path / "spec.json").write_text(json.dumps({"small": spec}))

    def start(*words, **streams):
        started.append(Command(tmp_path, *words, **streams))
        return started[-1]

    yield start
    for command in started:
        if command.process.poll() is None:
            os.killpg(command.process.pid, signal.SIGKILL)
            command.process.wait()


def test_a_run_killed_at_three_points_ends_as_an_unbroken_one(sound, start, cues):
    give(cues, cue("pause", 25))
    command = start("spec.json", "train")
    command.wait_until_paused()
    os.killpg(command.process.pid, signal.SIGKILL)
    assert command.status() == -signal.SIGKILL
    run = command.run
    assert not (run / "t0" / "checkpoint").exists()
    assert lab.load_run(run).train.frame.tolist() == [40] * 3

    give(cues, cue("pause_in_next_write", 45))
    command = start(run, "resume")
    command.wait_until_paused()
    with pytest.raises(lab.SpecError, match="another process is writing"):
        lab.resume(run)
    command.process.kill()
    assert command.status() == -signal.SIGKILL
    assert [path.suffix for path in checkpoints(run)] == [".partial", ".pt"]

    give(cues, cue("hold_the_gil", 60))
    command = start(run, "resume")
    command.wait_until_paused()
    command.process.kill()
    assert command.status() == -signal.SIGKILL

    give(cues, cue("chatter", 30))
    command = start(run, "resume")
    assert command.status() == 0
    assert command.out.splitlines()[-1] == str(run)
    assert "chatter" in command.err
    assert "chatter" not in command.out
    assert "\x1b" not in command.err
    assert results(run) == results(sound)
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize(("send", "number"), [("killpg", signal.SIGINT), ("kill", signal.SIGTERM)])
def test_a_signal_checkpoints_first_and_exits_130(sound, start, cues, tmp_path, monkeypatch, send, number):
    give(cues, cue("pause", 35))
    command = start("spec.json", "train")
    command.wait_until_paused()
    command.ask_to_stop(getattr(os, send), number)
    command.go_on()
    assert command.status() == 130
    run = lab.load_run(command.out.splitlines()[-1])
    assert (run.status, statuses(run.path)) == ("interrupted", ["interrupted"] * 3)
    assert "g0-000000000000070.pt" <= checkpoints(run.path)[-1].name <= "g0-000000000000082.pt"
    assert "Traceback" not in command.err

    give(cues)
    (tmp_path / ENV_FILE.name).unlink()  # the run has its own copy
    monkeypatch.chdir(tmp_path)
    assert main([str(run.path), "resume"]) == 0
    assert results(run.path) == results(sound)


def test_a_second_ctrl_c_ends_a_hung_env_at_once(start, cues):
    give(cues, cue("pause", 35))
    command = start("spec.json", "train")
    command.wait_until_paused()
    command.ask_to_stop(os.killpg, signal.SIGINT)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.status() == 130
    assert lab.load_run(command.out.splitlines()[-1]).status == "interrupted"
    assert "Traceback" not in command.err


def test_a_failed_session_shows_above_the_progress_bar_and_in_every_summary(start, cues):
    give(cues, cue("exit_process", 35), cue("pause", 100, session=0))
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    command, shown = start("spec.json", "train", stderr=terminal), bytearray()
    os.close(terminal)
    os.set_blocking(screen, False)

    def shows(text):
        with contextlib.suppress(OSError):
            shown.extend(os.read(screen, 2**16))
        return text.encode() in shown

    wait_for(lambda: shows("frames/s") and (cues.parent / "paused").exists())
    command.wait_until_paused()
    command.go_on()
    wait_for(lambda: shows("\x1b[?25h"))  # the cursor is back
    assert command.status() == 1
    os.close(screen)
    assert b"session 1 failed at frame 68" in shown
    assert "1 of 3 sessions failed" in command.out
    assert command.out.splitlines()[-1] == str(command.run)
    assert next(csv.DictReader((command.run / "summary.csv").read_text("utf-8").splitlines()))["failed_sessions"] == "1"
    assert "exited with status 9" in (command.run / "report.html").read_text("utf-8")


def test_dev_runs_an_env_beside_the_spec_and_bad_usage_exits_2(start, cues, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lab.cli.training.has_display", lambda: False)
    give(cues, cue("chatter", 5, session=0))
    assert main(["spec.json", "dev"]) == 0
    out, err = capfd.readouterr()
    assert "chatter" in err
    assert main([out.splitlines()[-1], "resume", "-s", "env.max_frame=300"]) == 0
    assert main([out.splitlines()[-1], "resume", "-s", "meta.seed=3"]) == 2
    assert "meta.seed: cannot change" in capfd.readouterr().err


def test_without_a_terminal_progress_is_plain_lines(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    lines = []
    raw = {"name": "[b]name", "agent": {"algorithm": "DQN"}, "env": {"name": "CartPole-v1", "max_frame": 1000}}
    trial = Trial(tmp_path, 0, spec_from_dict(raw), threading.Event())
    with console.logging_to_stderr(), progress.showing_progress(trial, [100, 400]):
        trial.hear([lab.Report(0, 0, 100, "train", {"return": 12.5})])
        wait_for(lambda: lines.append(capsys.readouterr().err) or "12.5" in "".join(lines))
    assert "[b]name: 25%  return 12.5  0 frames/s" in "".join(lines)
    assert "\x1b" not in "".join(lines)
