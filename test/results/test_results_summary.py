import csv
import json
import math
import subprocess
import sys

import pytest
from synthetic_runs import HOSTILE, TRAIN_HEADER, add_trial, hostile_search, train_run, write_run, write_trial

from lab.core.errors import SpecError
from lab.report.report import write_report
from lab.report.run import load_run
from lab.results.metrics import session_metrics
from lab.results.trial import read_trials

WORKED_RETURNS = [[30, 70, 60, 120], [40, 50, 100, 100]]


def run_of_returns(path, returns, **record):
    rows = [[s, 1000 * i, 100 * i, i, i, r] for s, values in enumerate(returns) for i, r in enumerate(values, start=1)]
    write_trial(write_run(path), 0, rows[::-1], [], statuses=["done"] * len(returns), **record)
    return path


def first_row(path):
    return load_run(path).summary.iloc[0]


def summary_csv(path):
    write_report(path, graphs=False)
    with (path / "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_metrics_of_each_session_in_the_worked_example(tmp_path):
    sessions = read_trials(run_of_returns(tmp_path / "run", WORKED_RETURNS))[0].sessions
    a, b = (list(session_metrics(session.train, 20).values()) for session in sessions)
    assert a == pytest.approx([70, 50, 100, 100, 3.667e-4, 3.667e-3, 0.9], rel=1e-3)
    assert b == pytest.approx([72.5, 52.5, 80, 80, 3.889e-4, 3.889e-3, 1], rel=1e-3)


def test_metrics_of_the_trial_in_the_worked_example(tmp_path):
    expected = {"total_reward_ma": 71.25, "strength": 51.25, "max_strength": 90, "final_strength": 90}
    expected |= {
        "sample_efficiency": 3.778e-4,
        "training_efficiency": 3.778e-3,
        "stability": 0.95,
        "consistency": 0.379,
    }
    row = first_row(run_of_returns(tmp_path / "run", WORKED_RETURNS))
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3)


def test_metrics_skip_empty_rows_and_rows_before_the_first_update(tmp_path):
    rows = [[0, 1000, 0, 1, 1, 10], [0, 2000, 50, 2, 1, ""], [0, 3000, 100, 3, 2, 30]]
    write_trial(write_run(tmp_path / "run"), 0, rows, [], statuses=["done"], random_return=None)
    row = first_row(tmp_path / "run")
    assert (row.strength, row.training_efficiency) == pytest.approx((20, 0.3 / 40))


@pytest.mark.parametrize(
    ("last_rows", "expected"),
    [
        ([(970, 1000, 1), (980, 1060, 10), (990, 1100, 20), (1000, 1110, 30)], (600 + 800 + 300) / 110),
        ([(900, 10, 1), (950, 11, 10), (1000, 14, 20)], 17.5),
        ([(400, 10, 1), (500, 12, 7), (950, 12, ""), (1000, 12, "")], 7),
    ],
    ids=["hundred episodes", "last tenth", "last row with episodes"],
)
def test_score_is_the_closing_training_return_without_evaluation(tmp_path, last_rows, expected):
    rows = [[0, frame, 1, 1, episodes, value] for frame, episodes, value in last_rows]
    write_trial(write_run(tmp_path / "run"), 0, rows, [], statuses=["done"])
    row = first_row(tmp_path / "run")
    assert row.score == row.train_return == pytest.approx(expected)


def test_score_is_the_final_evaluation_of_the_sessions_that_did_not_fail(tmp_path):
    row = first_row(train_run(tmp_path / "run", [100, 9000, 200], {"statuses": ["done", "failed", "done"]}))
    assert (row.status, row.sessions, row.failed_sessions, row.frames) == ("failed", 3, 1, 100_000)
    assert (row.score, row.score_low, row.score_high) == pytest.approx((150, 150 - 635.31, 150 + 635.31), abs=0.01)


@pytest.mark.parametrize(("scores", "trial"), [([150], {}), ([100, 200], {"shared_model": True})])
def test_one_seed_has_no_interval_or_consistency(tmp_path, scores, trial):
    path = train_run(tmp_path / "run", scores, trial)
    undefined = ["score_low", "score_high", "iqm_low", "iqm_high", "consistency"]
    assert first_row(path)[undefined].isna().all()
    (row,) = summary_csv(path)
    assert [row[name] for name in ["score", "retrain_score", *undefined]] == ["150.0", "", *["n/a"] * 5]


def test_summary_has_a_row_per_trial_with_fresh_scores_on_the_original(tmp_path):
    run = write_run(tmp_path / "run", mode="search")
    for number in range(11):
        add_trial(run, number, [number, number + 2], rows=2, searched={"agent.net.hid_layers": [number, 8]})
    add_trial(run, 11, [5, 7], rows=2, searched={"agent.net.hid_layers": [10, 8]}, retrain_of=10)
    summary = load_run(run).summary
    assert list(summary.columns[:6]) == ["trial", "status", "agent.net.hid_layers", "score", "score_low", "score_high"]
    assert summary.trial.tolist() == list(range(12))
    assert summary.retrain_score.dropna().to_dict() == {10: 6}
    assert summary.retrain_of.dropna().to_dict() == {11: 10}
    rows = summary_csv(run)
    assert list(rows[0]) == list(summary.columns)
    assert (rows[11]["agent.net.hid_layers"], rows[11]["retrain_of"]) == ("[10, 8]", "10")


def test_csv_neutralises_formulas_and_keeps_negative_numbers(tmp_path):
    rows = summary_csv(hostile_search(tmp_path / "run"))
    assert [row[f"'{HOSTILE}"] for row in rows[:2]] == ["'-cmd", f"'{HOSTILE}"]
    assert (rows[0]["env.kwargs.gravity"], rows[0]["score"]) == ("-9.5", "-105.0")


def test_tables_hold_every_trial_and_no_half_written_line(tmp_path):
    run = write_run(tmp_path / "run", mode="search", status="running")
    add_trial(run, 0, [1, 2], rows=3)
    with (add_trial(run, 1, [3], rows=2, status="running") / "train.csv").open("a") as file:
        file.write("0,12")
    write_trial(run, 2, [], [], statuses=["running"], status="running")
    (run / "t3").mkdir()
    loaded = load_run(run)
    assert list(loaded.train.columns) == [*TRAIN_HEADER.split(","), "trial"]
    assert loaded.train.trial.tolist() == [0] * 6 + [1] * 2
    assert loaded.train.frame.dtype == loaded.eval.session.dtype == "int64"
    assert loaded.summary.status.tolist() == ["done", "running", "running", "running"]
    assert loaded.summary.score.tolist() == pytest.approx([1.5, 3, math.nan, math.nan], nan_ok=True)


def test_run_with_no_trials_has_empty_tables(tmp_path):
    run = load_run(write_run(tmp_path / "run", status="running"))
    assert (run.status, run.spec["name"], run.errors) == ("running", "demo", [])
    assert list(run.eval.columns) == ["session", "frame", "return", "length", "trial"]
    assert run.train.empty and run.summary.empty


def test_other_paths_are_refused(tmp_path):
    (tmp_path / "file").touch()
    for path, reason in [("missing", "not found"), ("file", "it is a file"), (".", "it has no run.json")]:
        with pytest.raises(SpecError, match=f"is not a run folder: {reason}"):
            load_run(tmp_path / path)


def test_newer_format_is_refused(tmp_path):
    (write_run(tmp_path / "run") / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(SpecError, match="format 99"):
        load_run(tmp_path / "run")


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "session,frame,return,length\n0,1,oops,1\n"])
def test_damaged_table_is_named(tmp_path, text):
    (train_run(tmp_path / "run") / "t0" / "eval.csv").write_text(text)
    with pytest.raises(SpecError, match=r"eval\.csv"):
        first_row(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("lab.report.run, lab.results.ranking, lab.report.tables", {"plotly", "matplotlib"}),
        ("lab.report.report, lab.report.comparison", {"matplotlib.pyplot"}),
    ],
)
def test_reading_results_loads_only_the_libraries_it_uses(modules, unwanted):
    code = f"import sys; import {modules}; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "pandas" in loaded
    assert not loaded & {"torch", "gymnasium", "ray", *unwanted}
