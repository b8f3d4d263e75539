import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from synthetic_runs import (
    HOSTILE,
    Report,
    add_trial,
    hostile_search,
    ranked_trials,
    search_run,
    train_run,
    write_run,
    write_trial,
)

from lab.report.chart import value_axis
from lab.report.report import GRAPHED_TRIALS, write_report
from lab.report.run import load_run
from lab.results.curves import MAX_POINTS, trial_curve
from lab.results.ranking import importance, is_continuous
from lab.results.trial import read_trials, searched_paths

pytestmark = pytest.mark.slow


def graph_names(folder):
    return {path.stem for path in (folder / "graph").glob("*.png")}


def traces(figure, label):
    return [trace for trace in figure["data"] if trace["meta"] == label]


def test_train_report_draws_the_mean_its_band_and_the_losses(tmp_path):
    run = train_run(tmp_path / "run", [100, 200])
    assert write_report(run) == run / "report.html"
    report = Report(run / "report.html")
    band, mean = traces(report.charts["returns"][1], "Mean of 2 sessions")
    assert (mean["x"][-1], mean["y"][-1], max(band["y"])) == pytest.approx((100_000, 150, 785.31))
    assert report.charts["returns"][1]["layout"]["yaxis"]["range"] == pytest.approx([-34, 254], abs=1)
    titles = [figure["layout"]["title"]["text"] for figure in report.charts["losses"]]
    assert titles == ["policy_loss", "value_loss", "entropy", "lr", "episode length"]
    assert "Too few sessions" in report.text
    assert (run / "summary.csv").exists()
    assert graph_names(run) == graph_names(run / "t0") == {"returns", "losses"}
    with Image.open(run / "graph" / "returns.png") as image:
        assert (np.asarray(image.convert("RGB")) == (0x00, 0x72, 0xB2)).all(axis=-1).sum() > 1000


def test_single_row_is_drawn_as_a_point(tmp_path):
    report = Report(write_report(train_run(tmp_path / "run", [42], {"rows": 1})))
    (mean,) = traces(report.charts["returns"][1], "Mean of 1 session")
    assert (mean["y"], mean["mode"]) == ([42], "markers")
    assert "95% interval n/a" in report.text


@pytest.mark.parametrize("mode", ["train", "search"])
@pytest.mark.parametrize("stage", ["no trial", "empty folder", "headers", "no episode"])
def test_run_that_has_only_just_started(tmp_path, mode, stage):
    run = write_run(tmp_path / "run", mode=mode, status="running")
    if stage == "empty folder":
        (run / "t0").mkdir()
    elif stage != "no trial":
        write_trial(run, 0, [[0, 10, 0, 0.1, 0]] * (stage == "no episode"), [], statuses=["running"], status="running")
    report = Report(write_report(run))
    assert "had not ended" in report.text
    assert "Nothing has been logged" in report.text


def test_failed_run_shows_its_cause_once_and_marks_the_session(tmp_path):
    error = {"trial": 0, "session": 1, "env": None, "frame": 5, "field": None, "message": "The env raised."}
    trial = {"statuses": ["done", "failed"], "errors": [error]}
    report = Report(write_report(train_run(tmp_path / "run", [100, 900], trial, status="failed", errors=[error])))
    assert report.table("Message") == [{"Trial": "0", "Session": "1", "Frame": "5", "Message": "The env raised."}]
    evaluation = report.charts["returns"][1]
    assert traces(evaluation, "Failed")[0]["y"][-1] == 900
    assert max(traces(evaluation, "Mean of 1 session")[0]["y"]) == 100


def test_search_in_which_everything_failed(tmp_path):
    run = write_run(tmp_path / "run", mode="search", status="failed")
    add_trial(run, 0, [5], status="failed", searched={"agent.algorithm.gamma": 0.9})
    add_trial(run, 1, [], status="failed", searched={"agent.algorithm.gamma": None})
    report = Report(write_report(run))
    assert "no winner" in report.text
    assert [(row["Rank"], row["Status"]) for row in report.table("Rank")] == [("", "failed")] * 2


@pytest.mark.parametrize(("status", "expected"), [("stopped", [20, 60, 70]), ("running", [20, 60, 40])])
def test_only_a_session_that_has_ended_keeps_its_last_return(tmp_path, status, expected):
    evaluations = [[1, 30, 40], [0, 10, 30], [1, 10, 10], [0, 20, 100], [1, 20, 20]]
    write_trial(write_run(tmp_path / "run"), 0, [], evaluations, statuses=[status, "running"])
    assert trial_curve(read_trials(tmp_path / "run")[0], "eval").mean.tolist() == expected


def test_long_logs_are_averaged_down(tmp_path):
    rows = [[0, frame, 1, 1, frame, frame % 2] for frame in range(1, 20_001)]
    write_trial(write_run(tmp_path / "run"), 0, rows, [], statuses=["done"])
    curve = trial_curve(read_trials(tmp_path / "run")[0], "train")
    assert curve.mean.tolist() == [0.5] * MAX_POINTS
    assert curve.frames[-1] == 20_000


def test_names_stay_text(tmp_path):
    report = Report(write_report(hostile_search(tmp_path / "run")))
    assert report.table("Message")[0]["Message"] == HOSTILE
    assert report.tags.count("script") == 4
    assert not {"img", "a"} & set(report.tags)
    assert "<" not in json.dumps(report.figures).replace("<br>", "")


@pytest.fixture(scope="module")
def large_search(tmp_path_factory):
    return search_run(tmp_path_factory.mktemp("search") / "run", 200, rows=10)


def test_report_of_200_trials(large_search):
    ranking = ranked_trials(load_run(large_search))
    stale = large_search / f"t{ranking[-1]}" / "graph" / "returns.png"
    stale.parent.mkdir()
    stale.touch()
    report = Report(write_report(large_search))

    rows = report.table("Rank")
    assert len(rows) == 200
    assert [int(row["Trial"]) for row in rows if row["Rank"]] == ranking
    assert [bool(row["Run-off"]) for row in rows[:4]] == [True, True, True, False]
    assert list(report.table(f"vs Trial {ranking[0]}")[0])[1:] == [f"vs Trial {number}" for number in ranking[:3]]

    pruned, failed = (sum(row["Status"] == status for row in rows) for status in ("pruned", "failed"))
    assert pruned and failed
    for name in ("returns", "parallel_coordinates"):
        assert [len(traces(report.charts[name][0], kind)) for kind in ("Pruned", "Failed")] == [pruned, failed]
    assert len(report.charts["score_by_value"]) == 3
    for figure in report.charts["score_by_value"]:
        assert sum(len(trace["x"]) for trace in figure["data"] if trace["meta"]) == 200
        assert [len(traces(figure, kind)[0]["x"]) for kind in ("Pruned", "Failed")] == [pruned, failed]

    assert graph_names(large_search) == set(report.charts)
    assert len(list(large_search.glob("t*/graph/returns.png"))) == GRAPHED_TRIALS + 3
    assert not stale.exists()


def test_importance_finds_the_value_that_matters(large_search):
    trials = read_trials(large_search)[:200]
    shares = importance(trials, searched_paths(trials))
    assert next(iter(shares)) == "agent.net.optim_spec.lr"
    assert shares["agent.net.optim_spec.lr"] > 0.5
    assert shares["agent.algorithm.gamma"] < 0.05
    assert importance(trials[:2], searched_paths(trials)) == {}


def test_axes_suit_the_values(large_search):
    values = list(zip(*(trial.searched.values() for trial in read_trials(large_search)), strict=True))
    (places, lr), (_, gamma), (_, layers) = map(value_axis, values)
    assert {"0.0001", "0.001"} <= set(lr.ticks.values())
    assert np.median(places) == pytest.approx(0.5, abs=0.1)
    assert list(gamma.ticks.values()) == ["0.92", "0.94", "0.96", "0.98"]
    assert is_continuous(values[1][:4])
    assert list(layers.ticks.values()) == ["[32]", "[64, 64]", "[256, 256]"]


def test_a_constant_takes_no_panel(tmp_path):
    run = train_run(tmp_path / "run")
    pd.read_csv(run / "t0/train.csv").assign(lr=0.0005).to_csv(run / "t0/train.csv", index=False)
    report = Report(write_report(run))
    assert "lr" not in [panel["layout"]["title"]["text"] for panel in report.charts["losses"]]
    constants = {column["key"]: column["constant"] for column in report.explorer["columns"] if column["constant"]}
    assert constants == {"train/lr": "0.0005", "eval/length": "100"}


def test_headline_of_a_small_search_and_its_size(tmp_path):
    run = write_run(tmp_path / "run", mode="search")
    for number, level in enumerate([100, 400, 395]):
        add_trial(run, number, level + np.array([-9, -3, 3, 9]), searched={"agent.algorithm.gamma": number / 4})
    table = pd.read_csv(run / "t1/eval.csv")
    table.loc[table["frame"] == 50_000, "return"] += 300
    table.to_csv(run / "t1/eval.csv", index=False)
    report = Report(file := write_report(run, graphs=False))
    assert "The best is trial 1 (gamma=0.25), at 400 [388, 412]. Trial 2 cannot be told from it." in report.text
    assert f"The best saved policies scored {load_run(run).trials[1].peak}" in report.text
    assert load_run(run).trials[1].peak.value == pytest.approx(table["return"][table["frame"] == 50_000].mean())
    assert [line["label"] for line in report.explorer["lines"]] == ["1: gamma=0.25", "2: gamma=0.5", "0: gamma=0"]
    assert file.stat().st_size < 2e6
