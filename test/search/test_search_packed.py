"""Packed searches on a private Ray: pruned, as a population, killed and extended."""

import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from search_bench import descendants, record, start_cli, survivors, wait_for

import lab
from lab.report.report import write_report

pytestmark = pytest.mark.slow

LR = "agent.net.optim_spec.lr"


def spec_of(**meta):
    algorithm = {"name": "PPO", "time_horizon": 25, "minibatch_size": 50, "training_epoch": 2}
    return {
        "agent": {"algorithm": algorithm, "net": {"hid_layers": [8]}},
        "env": {"name": "CartPole-v1", "num_envs": 4, "max_frame": 1200},
        "meta": {"max_session": 2, "log_frequency": 100, "eval": {"episodes": 0}, "random_baseline": False}
        | {"checkpoint_frequency": 400, "search_retrain": 1, **meta},
        "search": {f"{LR}__loguniform": [1e-4, 5e-2], "agent.algorithm.gamma__uniform": [0.8, 0.99]},
    }


@pytest.fixture(autouse=True)
def unreported(monkeypatch, shared_ray):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)


def killed_and_resumed(spec, folder, far_enough):
    (folder / "spec.json").write_text(json.dumps({"run": spec}))
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        process = start_cli(folder, "spec.json", "search", TMPDIR=scratch)
        try:
            wait_for(lambda: any(map(far_enough, folder.glob("data/*"))), process)
            children = descendants(process)
        finally:
            process.kill()
        assert process.wait() == -9 and not survivors(children) and not any(Path(scratch).glob("lab-*"))
    (path,) = folder.glob("data/*")
    assert lab.load_run(path).status == "running"
    return lab.resume(path)


def assert_same_results(run, other):
    assert (run.status, run.errors, other.status) == ("done", [], "done")
    for ours, theirs in ((run.train, other.train), (run.summary, other.summary)):
        pd.testing.assert_frame_equal(ours.drop(columns="wall_t"), theirs.drop(columns="wall_t"), check_exact=True)


def test_a_packed_search_prunes_survives_a_kill_and_can_be_extended(tmp_path):
    scheduler = {"grace_period": 600, "reduction_factor": 2}
    spec = spec_of(max_trial=8, search_pack=4, search_scheduler=scheduler)
    whole = lab.run(spec, "search", tmp_path / "whole")
    assert [record(whole.path, k)["pack"] for k in (0, 7, 8)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    at_rung = pd.Series([record(whole.path, k)["standings"]["600"] for k in range(8)])
    weak = [*(at_rung[:4] < at_rung[:4].median()), *(at_rung[4:] < at_rung.median())]
    assert list(whole.summary.frames[:8]) == [600 if pruned else 1200 for pruned in weak]
    assert list(whole.summary.stop_reason[:8] == "pruned") == weak and sum(weak[:4]) == 2

    broken = killed_and_resumed(spec, tmp_path, lambda run: any(run.glob("t[0-3]/checkpoint/g0-*800.pt")))
    assert_same_results(broken, whole)

    longer = lab.resume(broken.path, {"meta.max_trial": 10})
    assert longer.status == "done" and longer.summary.retrain_of.isna().sum() == 10
    assert record(longer.path, 9)["pack"] == [9, 10] and longer.summary[LR][[*range(8), 9, 10]].is_unique
    pd.testing.assert_frame_equal(longer.train.query("trial < 9"), broken.train)
    with pytest.raises(lab.SpecError, match="can only grow"):
        lab.resume(broken.path, {"meta.max_trial": 9})


def test_a_population_survives_a_kill_and_its_best_spec_replays_the_winner(tmp_path):
    spec = spec_of(max_trial=4, search_scheduler={"name": "pbt", "interval": 400, "quantile": 0.5})
    whole = lab.run(spec, "search", tmp_path / "whole")
    records = [record(whole.path, k) for k in range(4)]
    steps = [(own, step) for own in records for step in own.get("lineage", ())]
    assert {step["frame"] for _, step in steps} == {400, 800}
    for own, step in steps:
        at = str(step["frame"])
        assert own["standings"][at] < records[step["parent"]]["standings"][at]
        logged = whole.train.query(f"trial == {own['trial']} and frame == {step['frame'] + 100}").lr
        assert list(logged) == pytest.approx([step["values"][LR]] * 2)

    broken = killed_and_resumed(spec, tmp_path, lambda run: any("lineage" in record(run, k) for k in range(4)))
    assert_same_results(broken, whole)

    winner = int(whole.summary.retrain_of[4])
    best = lab.load_spec(whole.path / "best_spec.json", overrides={"meta.seed": 0})
    assert best == json.loads((whole.path / f"t{winner}/spec.json").read_text("utf-8"))
    assert record(whole.path, 4).get("schedule") == records[winner].get("schedule")
    heir = max(records, key=lambda own: len(own.get("schedule", ())))["trial"]
    replay = lab.run(lab.load_spec(whole.path / f"t{heir}/spec.json"), "train", tmp_path / "replay")
    ours, theirs = (
        table.query("frame > 800").value_loss for table in (replay.train, whole.train.query("trial == @heir"))
    )
    assert list(ours) == pytest.approx(list(theirs), rel=1e-3)
    assert (
        "Winning schedule" in write_report(whole.path).read_text("utf-8")
        and (whole.path / "graph/lineage.png").exists()
    )
