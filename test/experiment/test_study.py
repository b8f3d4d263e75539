"""A study on a private Ray, and runs that grow or are given their folder."""

import copy
import json

import pandas as pd
import pytest
from search_bench import record

import lab
from lab.experiment import progress
from lab.report.report import write_report

pytestmark = pytest.mark.slow

LR = "agent.net.optim_spec.lr"
SMALL = {
    "agent": {"algorithm": {"name": "PPO", "time_horizon": 25, "training_epoch": 2}, "net": {"hid_layers": [8]}},
    "env": {"name": "CartPole-v1", "num_envs": 4, "max_frame": 400, "max_t": 40},
    "meta": {"max_session": 2, "log_frequency": 100, "eval": {"episodes": 2, "frequency": 400}},
}


@pytest.fixture(autouse=True)
def without_graphs(monkeypatch, shared_ray):
    monkeypatch.setattr("lab.report.report.write_graphs", lambda *_, **__: [])


def assert_alike(ours, theirs):
    ours, theirs = (
        table.drop(columns=["wall_t", "trial"]).dropna(axis=1, how="all").reset_index(drop=True)
        for table in (ours, theirs)
    )
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-5, check_dtype=False)


def test_a_study_tunes_fairly_outlasts_a_failed_cell_and_trains_only_what_is_added(tmp_path):
    exploding = {"search": None, "agent.net.optim_spec": {"name": "SGD", "lr": 1e30}, "agent.net.clip_grad_val": None}
    variants = {"usual": {}, "short": {"agent.algorithm.gamma": 0.5}, "broken": exploding}
    envs = {"CartPole-v1": {}, "brief": {"env.name": "CartPole-v1", "env.max_t": 15}}
    spec = copy.deepcopy(SMALL) | {"search": {f"{LR}__grid_search": [1e-5, 0.03]}}
    spec["study"] = {"variants": variants, "envs": envs, "tuning": "once", "tuning_sessions": 1}
    run = lab.run(spec, "study", run_dir=tmp_path / "study")
    final, tuning = (run.summary.query("stage == @stage") for stage in ("final", "tuning"))
    assert run.status == "done" and list(final.status) == ["done", "done", "failed"] * 2
    assert len(tuning) == 8 and set(tuning.sessions) == {1} and final.groupby("variant")[LR].nunique().max() == 1
    assert final[LR][0] == tuning.query("variant == 'usual'").groupby(LR).score.sum().idxmax()
    seeds = json.loads((run.path / "run.json").read_text("utf-8"))["seeds"]
    assert seeds["t0"] == seeds["t4"] and seeds["t6"] == seeds["t13"] and not set(seeds["t6"]) & set(seeds["t0"])
    assert record(run.path, 0)["pack"] == [0, 1] and "| broken | failed | failed |" in (
        run.path / "table.md"
    ).read_text("utf-8")
    with pytest.raises(lab.SpecError, match=r"name a trial with --trial: 0 \(usual on CartPole-v1\)"):
        lab.load_policy(run.path)
    for overrides, message in (
        ({"agent.algorithm.lam": 0.5}, "lam: cannot change"),
        ({"study.envs": ["CartPole-v1"]}, "has gone"),
    ):
        with pytest.raises(lab.SpecError, match=message):
            lab.resume(run.path, overrides)

    before = run.train.query("trial != 2 and trial != 5").reset_index(drop=True)
    variants["DQN"] = {"agent.algorithm": {"name": "DQN", "training_start_step": 100}}
    envs["Acrobot-v1"], spec["meta"]["max_session"] = {}, 3
    grown = lab.run(spec, "study", run_dir=run.path)
    kept = grown.train.query("trial != 2 and trial != 5 and trial < 14 and session < 2").reset_index(drop=True)
    pd.testing.assert_frame_equal(kept[list(before)], before, check_dtype=False)  # wall_t included
    final = grown.summary.query("stage == 'final' and variant != 'broken'")
    assert len(final) == 9 and set(final.sessions) == {3} and set(final.status) == {"done"}
    assert final.groupby("variant")[LR].nunique().max() == 1
    assert_alike(
        grown.train.query("trial == 0"), lab.run(lab.load_spec(run.path / "t0/spec.json"), "train", tmp_path).train
    )


def test_added_seeds_learn_as_in_a_run_that_began_with_them(tmp_path):
    first, whole = lab.run(SMALL, data_dir=tmp_path), copy.deepcopy(SMALL)
    whole["meta"]["max_session"], before = 5, first.train
    grown = lab.resume(first.path, {"meta.max_session": 5, "meta.tags": "more"})
    pd.testing.assert_frame_equal(grown.train.query("session < 2").reset_index(drop=True), before)
    assert_alike(grown.train, lab.run(whole, data_dir=tmp_path).train)
    assert list(lab.list_runs(tmp_path, {"tags": "more"}).path) == [first.path]
    assert set(lab.resume(first.path, {"env.max_frame": 500}).train.groupby("session").frame.max()) == {500}
    with pytest.raises(lab.SpecError, match="max_session: can only grow"):
        lab.resume(first.path, {"meta.max_session": 4})


def test_a_requeued_job_goes_on_in_its_folder_and_no_other_is_let_in(tmp_path):
    folder = tmp_path / "jobs/7"
    stopped = lab.run(SMALL, run_dir=folder, callback=lambda report: report.frame < 200)
    assert (stopped.path, stopped.status) == (folder, "stopped")
    early = stopped.train.query("frame <= 200").reset_index(drop=True)
    done = lab.run(SMALL, run_dir=folder)
    kept = done.train.query("frame <= 200").dropna(axis=1, how="all")  # some columns begin at the first evaluation
    assert done.status == "done" and kept.reset_index(drop=True).equals(early)
    (tmp_path / "spec.json").write_text("mine")
    other = SMALL | {"env": SMALL["env"] | {"max_t": 9}}
    for spec, mode, place, message in (
        (other, "train", folder, "another spec: env.max_t differs"),
        (SMALL, "search", folder, "in train mode"),
        (SMALL, "train", tmp_path, "holds other files"),
    ):
        with pytest.raises(lab.SpecError, match=message):
            lab.run(spec, mode, run_dir=place)
    assert (tmp_path / "spec.json").read_text("utf-8") == "mine"


def test_the_report_is_kept_fresh_at_a_small_share_of_the_time(tmp_path, monkeypatch):
    now, pages = [0.0], []

    def slowly(run, graphs=True):
        now[0] += 3
        pages.append(write_report(run, graphs).read_text("utf-8")[:9000])

    def an_age_passes(report):
        now[0] += 50

    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr("lab.report.report.write_report", slowly)
    lab.run(SMALL, data_dir=tmp_path, callback=an_age_passes)
    assert ["had not ended" in page for page in pages] == [True, True, True, False] and 3 * 3 / now[0] < 0.02
