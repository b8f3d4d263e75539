"""A fault costs one session, or nothing, and is always reported."""

import errno
import json
import multiprocessing

import psutil
import pytest
import torch
from resume_kit import (
    checkpoints,
    cue,
    cues,  # noqa: F401
    give,
    no_report,  # noqa: F401
    results,
    small_spec,
    sound,  # noqa: F401
    statuses,
    stop_at,
    troubled_spec,
)
from troubled_env import limit_file_size

import lab
from lab.train import plan

pytestmark = pytest.mark.slow

# ruff: noqa: F811 (fixtures)

RAISED = "raised ValueError: the pole fell off (troubled_env.py, line "
IN_ENV = "inside this session's troubled_env:Troubled"
FAULTS = {
    "step raises": (cue("raise_error", 45), 90, 1, "step", f"Troubled, env 1: step {RAISED}"),
    "first reset raises": (cue("raise_error", 1, call="reset"), 0, 1, "reset", f"env 1: reset {RAISED}"),
    "later reset raises": (cue("raise_error", 3, call="reset"), None, 1, "reset", f"env 1: reset {RAISED}"),
    "NaN observation": (cue("nan_observation", 45), 90, 1, "observation", "observation is not finite"),
    "NaN from reset": (cue("nan_observation", 3, call="reset"), None, 1, "observation", "is not finite"),
    "NaN reward": (cue("nan_reward", 120, env=0), 240, 0, "reward", "env 0: the reward is not finite"),
    "evaluation raises": (cue("raise_error", 2, evaluation_at=100), 100, 1, "step", "evaluation env 1: step raised"),
    "evaluation reset": (cue("raise_error", 1, call="reset", evaluation_at=200), 200, 1, "reset", "evaluation env 1"),
    "last evaluation NaN": (cue("nan_reward", 2, evaluation_at=240), 240, 1, "reward", "evaluation env 1: the reward"),
    "loss diverges": (cue("huge_reward", 5), None, None, "q_loss", "training diverged: q_loss is"),
    "process exits": (cue("exit_process", 45), 88, None, "process", f"exited with status 9 {IN_ENV}"),
    "exit at the start": (cue("exit_process", 1, call="reset"), 0, None, "process", f"status 9 {IN_ENV}"),
    "exit in evaluation": (cue("exit_process", 2, evaluation_at=100), 100, None, "process", f"status 9 {IN_ENV}"),
    "sys.exit": (cue("call_exit", 45), 90, 1, "step", "step raised SystemExit: 3 (troubled_env.py"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_one_session_and_changes_nothing_for_the_others(fault, tmp_path, cues, sound, capsys):
    trouble, frame, env, field, message = FAULTS[fault]
    give(cues, trouble)
    heard = []
    run = lab.run(troubled_spec(cues), data_dir=tmp_path, callback=heard.append)

    (error,) = json.loads((run.path / "run.json").read_text("utf-8"))["errors"]
    assert (error["trial"], error["session"], error["env"], error["field"]) == (0, 1, env, field)
    assert error["frame"] == frame if frame is not None else 0 < error["frame"] < 240
    assert message in error["message"]
    assert f"session 1 failed at frame {error['frame']}: {error['message']}" in capsys.readouterr().err
    assert (run.status, statuses(run.path)) == ("failed", ["done", "failed", "done"])
    assert run.summary.failed_sessions.tolist() == [1]
    assert results(run.path, [0, 2]) == results(sound, [0, 2])
    assert len(heard) == len(run.train) + len(run.eval)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("do", ["raise_error", "exit_process"])
def test_a_failed_session_keeps_its_cause_and_its_rows_across_a_resume(do, tmp_path, cues, sound, capsys):
    give(cues, cue(do, 45))
    before = lab.run(troubled_spec(cues), data_dir=tmp_path, callback=stop_at(160))
    failed = results(before.path, [1])
    give(cues)
    after = lab.resume(before.path)
    assert (after.errors, statuses(after.path)) == (before.errors, ["done", "failed", "done"])
    assert results(after.path, [1]) == failed and "lost rows" not in capsys.readouterr().err
    assert results(after.path, [0, 2]) == results(sound, [0, 2])


def test_a_kill_inside_an_env_is_no_verdict_on_its_session(tmp_path, cues, sound, capsys):
    give(cues, cue("be_killed_once", 45))
    run = lab.run(troubled_spec(cues), data_dir=tmp_path)
    assert (run.status, run.errors) == ("done", []) and results(run.path) == results(sound)
    said = capsys.readouterr().err
    assert "killed by SIGKILL at frame 88, and goes on" in said and "lost" not in said


def test_a_failure_just_before_an_interruption_keeps_its_cause(tmp_path, cues):
    give(cues, cue("interrupt", 45), cue("raise_error", 45))
    with pytest.raises(KeyboardInterrupt) as interruption:
        lab.run(troubled_spec(cues), data_dir=tmp_path)
    assert statuses(interruption.value.path) == ["interrupted", "failed", "interrupted"]
    assert [error["field"] for error in lab.load_run(interruption.value.path).errors] == ["step"]


def test_when_every_session_failed_a_resume_tries_them_again(tmp_path, cues, sound):
    give(cues, *(cue("raise_error", 45, session=session) for session in range(3)))
    run = lab.run(troubled_spec(cues), data_dir=tmp_path)
    assert statuses(run.path) == ["failed"] * 3
    give(cues)
    assert not lab.resume(run.path).errors
    assert results(run.path) == results(sound)


def test_a_worker_that_is_killed_in_every_checkpoint_costs_its_own_sessions_until_a_resume(tmp_path, cues, monkeypatch):
    monkeypatch.setattr(plan, "SPLIT_FRAMES", 0)
    monkeypatch.setattr(plan.resources, "usable_cores", lambda: 2)
    spec = troubled_spec(cues, {"meta.cores": 2})
    sound = lab.run(spec, data_dir=tmp_path).path
    give(cues, cue("die_in_next_write", 29))
    run = lab.run(spec, data_dir=tmp_path)
    assert statuses(run.path) == ["done", "failed", "failed"]
    assert {(error["frame"], error["message"]) for error in run.errors} == {
        (60, "the worker process was killed by SIGKILL")
    }
    assert results(run.path, [0]) == results(sound, [0])
    give(cues)
    assert lab.resume(run.path).status == "done"
    assert results(run.path) == results(sound)
    assert not list(run.path.rglob("*.partial"))


def test_an_exit_in_an_env_helper_process_is_pinned_on_its_session(tmp_path, cues, sound, monkeypatch):
    monkeypatch.setattr(plan.resources, "usable_cores", lambda: 2)
    monkeypatch.setattr("lab.env.parallel.WORTHWHILE_SECONDS", 0)
    give(cues, cue("exit_process", 45, session=2))
    run = lab.run(troubled_spec(cues, {"meta.cores": 2}), data_dir=tmp_path)
    assert statuses(run.path) == ["done", "done", "failed"]
    assert results(run.path, [0, 1]) == results(sound, [0, 1])


def test_a_full_disk_keeps_the_earlier_checkpoint_and_policies(tmp_path, cues, sound, capsys):
    give(cues, cue("fill_disk", 70))
    run = lab.run(troubled_spec(cues), data_dir=tmp_path)
    for text in ("The checkpoint at frame 180 could not be written", "The policies at frame 240 could not be written"):
        assert any(error["message"].startswith(text) for error in run.errors)
    assert f"Errno {errno.EFBIG}" in capsys.readouterr().err
    assert [torch.load(path)["group"]["agent"]["algorithm"]["frame"] for path in checkpoints(run.path)] == [60, 120]
    assert torch.load(run.path / "t0" / "s0" / "last.pt")["frame"] == 120
    give(cues)
    assert not lab.resume(run.path).errors
    assert results(run.path) == results(sound)


def test_a_disk_that_gets_room_again_costs_nothing(tmp_path, cues, sound):
    give(cues, cue("fill_disk", 20), cue("free_disk", 100))
    run = lab.run(troubled_spec(cues), data_dir=tmp_path)
    assert (run.status, bool(run.errors)) == ("done", True)
    assert results(run.path) == results(sound)


@pytest.fixture
def full_between():
    """A callback that fills the disk, for the process that writes the rows, from one frame to another."""
    yield lambda start, end: lambda report: limit_file_size(700 if start <= report.frame < end else None)
    limit_file_size(None)


def test_rows_wait_in_memory_while_the_disk_is_full(tmp_path, cues, sound, full_between, capsys):
    run = lab.run(troubled_spec(cues), data_dir=tmp_path, callback=full_between(80, 200))
    assert "They wait in memory" in run.errors[0]["message"]
    assert "Traceback" not in capsys.readouterr().err
    assert results(run.path) == results(sound)


def test_no_checkpoint_counts_on_rows_that_were_never_written(tmp_path, cues, sound, full_between, capsys):
    with pytest.raises(lab.RunError, match=r"writing failed.*resume the run"):
        lab.run(troubled_spec(cues), data_dir=tmp_path / "full", callback=full_between(80, 1000))
    limit_file_size(None)
    (path,) = (tmp_path / "full").iterdir()
    assert checkpoints(path)[-1].name < "g0-000000000000180.pt"
    assert results(lab.resume(path).path) == results(sound)


def test_a_disk_too_full_to_start_on_is_refused_and_left_clean(tmp_path, full_between, capsys):
    limit_file_size(700)
    with pytest.raises(lab.SpecError, match="cannot hold a run"):
        lab.run(small_spec(), data_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_memory_stays_flat_once_the_replay_is_full(tmp_path):
    changes = {"env.num_envs": 50, "env.max_frame": 120_000, "agent.memory.max_size": 5_000, "meta.max_session": 1}
    changes |= {"agent.algorithm.training_iter": 1, "agent.algorithm.training_frequency": 500}
    changes |= {"meta.log_frequency": 10_000, "meta.eval.frequency": 10_000, "meta.checkpoint_frequency": 10_000}
    used = {}

    def measure(report):
        (worker,) = multiprocessing.active_children()
        used[report.frame] = psutil.Process(worker.pid).memory_info().rss + psutil.Process().memory_info().rss

    run = lab.run(small_spec("DQN", None, changes), data_dir=tmp_path, callback=measure)
    assert used[120_000] - used[20_000] < 20e6
    assert len(checkpoints(run.path)) == 2
