import math

import pandas as pd
import pytest
from rich.console import Console
from synthetic_runs import add_trial, edit, hostile_search, ranked_trials, search_run, train_run, write_run

from lab.report.report import write_report
from lab.report.run import load_run
from lab.report.tables import results_table
from lab.results.inventory import list_runs


def search_of(tmp_path, *trials):
    run = write_run(tmp_path / "run", mode="search")
    for number, (scores, record) in enumerate(trials):
        add_trial(run, number, scores, **record)
    return load_run(run)


def printed(run, width=120):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(results_table(run))
    return capture.get()


def test_nan_never_beats_a_negative_score(tmp_path):
    run = search_of(tmp_path, ([math.nan], {}), ([-200], {}), ([-100], {}))
    assert ranked_trials(run) == [2, 1]


def test_one_bad_session_rules_a_trial_out(tmp_path):
    failed = {"statuses": ["done", "failed"]}
    run = search_of(tmp_path, ([500, 500], failed), ([500, math.nan], {}), ([1, 1], {}))
    assert ranked_trials(run) == [2]


def test_no_winner_when_all_failed(tmp_path):
    run = search_of(tmp_path, ([5], {"status": "failed"}), ([], {"status": "failed"}))
    assert ranked_trials(run) == []
    assert "2 of 2 trials failed" in printed(run)
    assert "no winner" in printed(run)


def test_trials_cut_short_rank_below_finished_ones(tmp_path):
    run = search_of(
        tmp_path,
        ([400], {"status": "stopped", "stop_reason": "pruned"}),
        ([500], {"status": "running"}),
        ([10], {}),
        ([20], {"status": "stopped", "stop_reason": "stop_at_return"}),
        ([300], {"status": "stopped", "stop_reason": "time_budget"}),
    )
    assert ranked_trials(run) == [3, 2, 1, 0, 4]


def test_completed_retraining_decides_the_winner(tmp_path):
    run = search_of(tmp_path, ([500], {}), ([400], {}), ([300], {}), ([450], {}))
    assert ranked_trials(run) == [0, 3, 1, 2]
    add_trial(run.path, 4, [100], retrain_of=0)
    add_trial(run.path, 5, [200], retrain_of=1)
    add_trial(run.path, 6, [999], retrain_of=2, status="interrupted")
    assert ranked_trials(run) == [1, 0, 3, 2]


def test_tie_goes_to_the_faster_learner(tmp_path):
    assert ranked_trials(search_of(tmp_path, ([500], {"speed": 5}), ([500], {"speed": 20}))) == [1, 0]


def test_table_shows_the_score_and_the_failures(tmp_path):
    text = printed(load_run(train_run(tmp_path / "run", [100, 0, 200], {"statuses": ["done", "failed", "done"]})), 80)
    assert "150 [-490, 790]" in text
    assert "1 of 3 sessions failed" in text


def test_table_lists_the_ten_best(tmp_path):
    run = load_run(search_run(tmp_path / "run", 14, rows=3))
    lines = [line.split() for line in printed(run, 160).splitlines()]
    assert [int(words[0]) for words in lines if {"done", "pruned"} & set(words)] == ranked_trials(run)[:10]
    assert "on fresh seeds" in printed(run) and f"The best is trial {ranked_trials(run)[0]} " in printed(run)
    assert "1 of 14 trials failed" in printed(run)


def test_table_shows_names_as_text(tmp_path):
    text = printed(load_run(hostile_search(tmp_path / "run")), 200)
    assert "[red]" in text
    assert "\x1b" not in text


def test_the_list_of_runs_has_the_score_of_the_best_trial_within_the_limits(tmp_path):
    run = search_of(tmp_path, ([400], {}), ([100], {})).path
    for trial, cost in (("t0", 9), ("t1", 1)):
        edit(run / trial / "spec.json", {"env.constraints": {"cost": 2}})
        pd.read_csv(file := run / trial / "eval.csv").assign(**{"info.cost": cost}).to_csv(file, index=False)
    write_report(run, graphs=False)
    assert ranked_trials(load_run(run)) == [1, 0] and list_runs(tmp_path)["score"].tolist() == [100]


def test_a_session_that_never_succeeded_counts_in_the_test_and_against_the_rules(tmp_path):
    run = train_run(tmp_path / "run", (1, 1, 1))
    edit(run / "t0/spec.json", {"meta.score.name": "info.is_success", "meta.baselines": {"rule": "rules:act"}})
    (run / "t0/test.csv").write_text("session,return,info.is_success\n0,1,0.9\n1,1,\n2,1,0.6\n")
    rows = "".join(f"rule,test,{session},1,{share},0\n" for session, share in enumerate((0.3, 0.6, "")))
    (run / "baselines.csv").write_text(f"baseline,stage,session,return,info.is_success,trial\n{rows}")
    summary = load_run(run).summary.iloc[0]
    assert [summary["test_score"], summary["test_gain.rule"]] == pytest.approx([0.5, 0.2])


def test_a_run_is_found_under_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    run = train_run(tmp_path / "run")
    assert load_run("~/run").path == run
