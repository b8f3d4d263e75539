"""Resuming a run folder: what may change, what is refused, and what survives damage."""

import json
import os
import shutil
from datetime import datetime

import pytest
import torch
from resume_kit import (
    ENV_FILE,
    checkpoints,
    contents,
    no_report,  # noqa: F401
    plain,
    results,
    small_spec,
    statuses,
    stop_at,
    trial_record,
)

import lab
from lab.store.run_folder import RunFolder
from lab.train import plan

pytestmark = pytest.mark.slow

SPEC = small_spec("DQN", None, {"meta.checkpoint_frequency": 50, "agent.algorithm.explore_var_spec.end_step": 200})


@pytest.fixture
def unbroken(tmp_path):
    return lab.run(SPEC, data_dir=tmp_path).path


@pytest.fixture
def stopped(tmp_path):
    """At frame 120, with a checkpoint from frame 100 as well."""
    return lab.run(SPEC, data_dir=tmp_path, callback=stop_at(120)).path


def edit(path, change):
    value = json.loads(path.read_text("utf-8"))
    change(value)
    path.write_text(json.dumps(value))


def test_a_stopped_run_goes_on_to_the_results_of_an_unbroken_one(stopped, unbroken):
    assert (trial_record(stopped)["status"], trial_record(stopped)["stop_reason"]) == ("stopped", "callback")
    assert lab.load_run(stopped).eval.frame.max() == 120
    assert lab.resume(stopped, callback=stop_at(160)).status == "stopped"
    heard = []
    run = lab.resume(stopped.rename(stopped.with_name("moved")), callback=heard.append)
    assert (run.status, trial_record(run.path)["stop_reason"]) == ("done", None)
    assert min(report.frame for report in heard) == 200
    assert results(run.path) == results(unbroken)
    assert run.train.groupby("session").wall_t.is_monotonic_increasing.all()


def test_an_extended_run_equals_one_that_was_longer_from_the_start(tmp_path, unbroken):
    short = lab.run(SPEC | {"env": SPEC["env"] | {"max_frame": 130}}, data_dir=tmp_path)
    longer = lab.resume(short.path, {"env.max_frame": 240})
    assert longer.spec["env"]["max_frame"] == 240
    assert results(longer.path, ended_at=130) == results(unbroken, ended_at=130)
    for session, rows in longer.eval.groupby("session"):
        assert list(rows.frame) == [100, 130, 200, 240]
        assert results(longer.path)[session, "best"][1] == rows["return"].max()


def test_a_finished_run_is_left_as_it_is(unbroken, capsys):
    before = contents(unbroken / "t0")
    assert lab.resume(unbroken).status == "done"
    assert "This run is done" in capsys.readouterr().err
    assert contents(unbroken / "t0") == before


def test_intervals_can_change(stopped):
    run = lab.resume(stopped, {"meta.log_frequency": 100, "meta.eval.frequency": 1000})
    assert run.train.query("session == 0").frame.tolist() == [40, 80, 120, 200, 240]
    assert run.eval.query("session == 0").frame.tolist() == [100, 240]


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("agent.algorithm.gamma", 0.5, "cannot change"),
        ("env.num_envs", 4, "cannot change"),
        ("meta.seed", 1, "cannot change"),
        ("meta.eval.episodes", 0, "evaluation cannot be turned on or off"),
        ("meta.max_session", 1, "can only grow"),
        ("env.max_frame", 100, "the run has already reached frame 120"),
    ],
)
def test_a_change_that_cannot_apply_is_refused_and_writes_nothing(stopped, path, value, reason):
    before = contents(stopped)
    with pytest.raises(lab.SpecError, match=rf"spec\.json: {path}: {reason}"):
        lab.resume(stopped, {path: value})
    assert contents(stopped) == before


def test_an_edit_of_the_saved_spec_follows_the_same_rules(unbroken):
    edit(unbroken / "spec.json", lambda spec: spec["env"].update(max_frame=280))
    assert lab.resume(unbroken).train.frame.max() == 280
    edit(unbroken / "spec.json", lambda spec: spec["agent"]["net"].update(hid_layers=[9]))
    with pytest.raises(lab.SpecError, match="hid_layers: cannot change"):
        lab.resume(unbroken)


def test_only_the_two_newest_checkpoints_are_kept(unbroken):
    assert [path.name for path in checkpoints(unbroken)] == ["g0-000000000000200.pt", "g0-000000000000240.pt"]


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    params = torch.load(path)["group"]["agent"]["nets"]["0_actor"]["stack"]["params"]
    data[data.index(params.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("damage", "count", "fallback"),
    [(flip_a_weight, 1, "the one before"), (cut_short, 1, "the one before"), (cut_short, 2, "the first frame")],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning(stopped, unbroken, capsys, damage, count, fallback):
    for path in checkpoints(stopped)[-count:]:
        damage(path)
    assert lab.resume(stopped).status == "done"
    assert f"Going back to {fallback}" in capsys.readouterr().err
    assert results(stopped) == results(unbroken)
    assert len(checkpoints(stopped)) == 2


def test_half_a_row_is_dropped(stopped, unbroken):
    with (stopped / "t0" / "train.csv").open("a") as file:
        file.write("0,16\0\0")
    assert results(lab.resume(stopped).path) == results(unbroken)


@pytest.mark.parametrize("file", ["run.json", "t0/trial.json", "t0/checkpoint/g0-000000000000120.pt"])
def test_a_newer_format_is_refused_before_any_work(stopped, file):
    if file.endswith(".pt"):
        torch.save(torch.load(stopped / file) | {"format_version": 99}, stopped / file)
    else:
        edit(stopped / file, lambda record: record.update(format_version=99))
    before = contents(stopped)
    with pytest.raises(lab.SpecError, match=f"{file}: is in format 99.*Upgrade"):
        lab.resume(stopped, {"env.max_frame": 500})
    assert contents(stopped) == before


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(lab.SpecError, match="is not a run folder"):
        lab.resume(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_run_has_one_writer_at_a_time(stopped):
    with RunFolder(stopped).writing(), pytest.raises(lab.SpecError, match="another process is writing"):
        lab.resume(stopped)
    assert lab.resume(stopped).status == "done"


def test_runs_started_in_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.setattr("lab.store.files.datetime", type("Clock", (), {"now": lambda: datetime(2026, 1, 2, 3, 4, 5)}))
    names = [lab.run(SPEC, data_dir=tmp_path, callback=stop_at(0)).path.name for _ in range(2)]
    assert names == ["small_2026_01_02_030405", "small_2026_01_02_030405_2"]


@pytest.mark.parametrize(("first", "then", "groups"), [(2, 1, [[0], [1]]), (1, 4, [[0, 1]])])
def test_the_grouping_outlasts_a_change_of_machine(tmp_path, monkeypatch, capsys, first, then, groups):
    monkeypatch.setattr(plan, "SPLIT_FRAMES", 0)
    monkeypatch.setattr(plan, "SPLIT_WORK", 0)
    monkeypatch.setattr(plan.resources, "usable_cores", lambda: first)
    unbroken, broken = (lab.run(SPEC, data_dir=tmp_path, callback=stop).path for stop in (None, stop_at(120)))
    monkeypatch.setattr(plan.resources, "usable_cores", lambda: then)
    capsys.readouterr()
    lab.resume(broken)
    assert f"in {len(groups)} process(es)" in capsys.readouterr().err
    assert trial_record(broken)["groups"] == groups
    assert results(broken) == results(unbroken)


def test_a_callback_that_raises_leaves_a_checkpoint(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        lab.run(SPEC, data_dir=tmp_path / "broken", callback=lambda report: 1 / (report.frame - 80) > -1)
    (broken,) = (tmp_path / "broken").iterdir()
    assert "ZeroDivisionError" in lab.load_run(broken).errors[0]["message"]
    assert checkpoints(broken)[-1].name >= "g0-000000000000080.pt"
    assert not lab.resume(broken).errors
    assert results(broken) == results(unbroken)


def test_an_env_that_does_not_repeat_is_named_and_the_run_finishes(tmp_path, capsys):
    spec = small_spec("DQN", "troubled_env:Unrepeatable", {"meta.imports": [str(ENV_FILE)]})
    assert lab.resume(lab.run(spec, data_dir=tmp_path, callback=stop_at(120)).path).status == "done"
    assert "troubled_env:Unrepeatable did not repeat its episode" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["shared", "synced"])
def test_workers_of_one_model_go_on_from_its_trained_weights(tmp_path, mode):
    changes = {"meta.distributed": mode, "env.max_frame": 1280, "agent.net.optim_spec": {"name": "SGD", "lr": 0.01}}
    changes |= {"agent.algorithm.training_frequency": 4, "meta.eval.episodes": 0, "meta.log_frequency": 8}
    spec = small_spec("A2C", None, changes)

    def weights(path):
        nets = torch.load(path / "t0" / "s0" / "last.pt")["nets"]
        return torch.cat([values.flatten() for (state,) in nets for values in state.values()])

    early = weights(lab.run(spec, data_dir=tmp_path, callback=stop_at(0)).path)
    path = lab.run(spec, data_dir=tmp_path).path
    trained = weights(path)
    assert lab.resume(path, {"env.max_frame": 1296}).train.frame.max() == 648
    assert plain(weights(path)) != plain(trained)
    assert (weights(path) - trained).norm() < (weights(path) - early).norm()


GOAL = {"env.max_t": 12, "env.num_envs": 4, "env.max_frame": 1600, "meta.log_frequency": 4, "meta.max_session": 3}
GOAL |= {"meta.stop_at_return": 5, "meta.eval.frequency": 1000, "meta.checkpoint_frequency": 400}


@pytest.fixture
def at_goal(tmp_path):
    return lab.run(small_spec("PPO", None, GOAL), data_dir=tmp_path)


def test_each_session_stops_when_its_last_hundred_episodes_reach_the_goal(at_goal):
    record = trial_record(at_goal.path)
    assert (at_goal.status, record["stop_reason"]) == ("stopped", "stop_at_return")
    for session in record["sessions"]:
        episodes = at_goal.train[at_goal.train.session == session["session"]].set_index("frame").episodes
        assert episodes.index[-1] == episodes[episodes >= 100].index[0] == session["frame"] < 1600
        assert at_goal.eval[at_goal.eval.session == session["session"]].frame.max() == session["frame"]
    assert len({session["frame"] for session in record["sessions"]}) > 1


def test_a_goal_out_of_reach_stops_nothing(tmp_path):
    run = lab.run(small_spec("PPO", None, GOAL | {"meta.stop_at_return": 12.5}), data_dir=tmp_path)
    assert statuses(run.path) == ["done"] * 3


@pytest.mark.parametrize("later", [0, 4])
def test_a_session_at_its_goal_stays_stopped_across_a_resume(tmp_path, at_goal, later):
    """With `later` 0, the checkpoint falls between reaching the goal and reporting it."""
    frame = min(session["frame"] for session in trial_record(at_goal.path)["sessions"]) + later
    spec, copy = small_spec("PPO", None, GOAL | {"meta.checkpoint_frequency": frame}), tmp_path / "copy"

    def copy_the_folder(report):
        if report.frame == frame and not copy.exists():
            shutil.copytree(next((tmp_path / "source").iterdir()), copy)

    lab.run(spec, data_dir=tmp_path / "source", callback=copy_the_folder)
    assert results(lab.resume(copy).path) == results(at_goal.path)
    assert trial_record(copy)["sessions"] == trial_record(at_goal.path)["sessions"]


def test_a_run_at_its_goal_is_not_trained_again_and_keeps_that_goal(at_goal):
    before, heard = results(at_goal.path), []
    assert lab.resume(at_goal.path, callback=heard.append).status == "stopped"
    assert (heard, results(at_goal.path)) == ([], before)
    with pytest.raises(lab.SpecError, match="stop_at_return: cannot change once a session has stopped"):
        lab.resume(at_goal.path, {"meta.stop_at_return": 100})


def test_labels_change_without_a_checkpoint_and_cores_change_at_a_resume(tmp_path, unbroken):
    stopped = lab.run(SPEC, data_dir=tmp_path, callback=stop_at(120))
    assert results(lab.resume(stopped.path, {"meta.cores": 1}).path) == results(unbroken)
    shutil.rmtree(stopped.path / "t0/checkpoint")
    assert lab.resume(stopped.path, {"meta.tags": ["kept"]}).spec["meta"]["tags"] == ["kept"]
    assert results(stopped.path) == results(unbroken)


@pytest.mark.slow
def test_a_program_that_has_gone_stale_is_undone_and_the_run_stays_eager(tmp_path, monkeypatch):
    @lab.register
    class Hidden(lab.DQN):
        """Its bonus lies where no guard can see it."""

        def observe(self, transition):
            os.environ["BONUS"] = "5" if self.frame > 130 else "0"
            return super().observe(transition)

        def q_target(self, batch):
            return super().q_target(batch) + float(os.environ["BONUS"])

    def run(compiled, frames=240):
        changes = {"meta.compile": compiled, "meta.checkpoint_frequency": 60, "meta.cores": 1, "env.max_frame": frames}
        changes |= {"agent.net.optim_spec": {"name": "SGD"}, "agent.algorithm.explore_var_spec": 1}
        return lab.run(small_spec("Hidden", changes=changes), data_dir=tmp_path)

    monkeypatch.setenv("BONUS", "0")
    compiled, eager = lab.resume(run(True, 200).path, {"env.max_frame": 240}), run(False)
    assert compiled.train.q_loss.tolist() == pytest.approx(eager.train.q_loss.tolist(), rel=1e-3, nan_ok=True)
    assert eager.train.q_loss.max() > 10
    builds = [json.loads((run.path / "t0" / "trial.json").read_text("utf-8"))["kernels"] for run in (compiled, eager)]
    assert "-fno-fast-math" in builds[0] and builds[1] is None
    (line,) = [line for line in (compiled.path / "run.log").read_text("utf-8").splitlines() if "meta.compile" in line]
    assert "Hidden.update no longer does what was compiled" in line and "goes back to frame 120" in line


def test_a_dev_run_takes_more_frames_and_more_sessions_at_once(tmp_path):
    run = lab.run(small_spec("Random", None, {"env.max_frame": 40}), "dev", tmp_path)
    lab.resume(run, {"env.max_frame": 60, "meta.max_session": 2})
    assert [(one["status"], one["frame"]) for one in trial_record(run.path)["sessions"]] == [("done", 60)] * 2


def test_a_test_that_was_removed_keeps_its_scores_only_until_the_policies_change(tmp_path):
    run = lab.run(small_spec("Random", None, {"env.max_frame": 40, "meta.test.episodes": 1}), data_dir=tmp_path)
    assert (lab.resume(run, {"meta.test": None}).path / "t0/test.csv").exists()
    assert not (lab.resume(run, {"env.max_frame": 60}).path / "t0/test.csv").exists()
    assert lab.resume(run, {"meta.test": {"episodes": 1}}).record["tests"] == 2
