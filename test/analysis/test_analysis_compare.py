import pandas as pd
import pytest
from synthetic_runs import HOSTILE, Report, add_trial, hostile_search, train_run, write_run

from lab.analysis.compare import write_comparison
from lab.analysis.entrants import enter, normalised_scores
from lab.analysis.run import load_run
from lab.cli import main


def compare(tmp_path, *runs):
    out = tmp_path / "out"
    out.mkdir()
    assert write_comparison(runs, out) == out / "report.html"
    return Report(out / "report.html"), pd.read_csv(out / "summary.csv")


def entrants(*runs):
    return enter([load_run(run) for run in runs])


def test_two_settings_on_one_env(tmp_path):
    slow = train_run(tmp_path / "a", [1, 2, 3, 4], {"speed": 4}, lr=0.001)
    fast = train_run(tmp_path / "b", [5, 6, 7, 8], lr=0.01)
    report, summary = compare(tmp_path, slow, fast)
    a, b = "demo (lr=0.001)", "demo (lr=0.01)"
    assert summary[["run", "score"]].to_numpy().tolist() == [[a, 2.5], [b, 6.5]]
    assert [row["Run"] for row in report.table("Score")] == [b, a]
    assert report.table(f"vs {a}")[0][f"vs {b}"] == "0.00 [0.00, 0.60]\nworse"
    assert report.table(f"vs {a}")[1][f"vs {a}"] == "1.00 [0.40, 1.00]\nbetter"
    assert report.table(a) == [{"": "agent.net.optim_spec.lr", a: "0.001", b: "0.01"}]
    ends = {trace["meta"]: max(trace["x"]) for trace in report.charts["wall_time"][0]["data"]}
    assert (ends[a], ends[b]) == (50, 25)
    assert {path.stem for path in (tmp_path / "out/graph").iterdir()} == {
        "returns",
        "evaluation",
        "wall_time",
        "scores",
    }


def test_different_budgets_and_unfinished_runs(tmp_path):
    short = train_run(tmp_path / "a", [50, 60], {"frames": 40_000, "status": "running"}, name="short", status="running")
    empty = write_run(tmp_path / "c", name="empty", status="running")
    report, summary = compare(tmp_path, short, train_run(tmp_path / "b", name="long"), empty)
    assert summary.frames.tolist() == [40_000, 100_000, 0]
    assert "without failed sessions: short, empty." in report.text
    train = load_run(tmp_path / "b").train
    at_budget = float(report.table("Score")[0]["Training return at 40,000"])
    assert at_budget == pytest.approx(train[train.frame == 40_000]["return"].mean(), rel=1e-3)
    assert "too few sessions to tell" in report.table("vs long")[0]["vs long"]
    assert report.table("vs long")[0]["vs empty"] == "n/a"


def test_search_is_represented_by_its_winner_on_fresh_seeds(tmp_path):
    search = write_run(tmp_path / "search", mode="search")
    add_trial(search, 0, [100, 100])
    add_trial(search, 1, [400, 400])
    assert entrants(search)[0].trial.number == 1
    add_trial(search, 2, [300, 300], retrain_of=1)
    report, summary = compare(tmp_path, search, train_run(tmp_path / "other", name="other"))
    assert summary.loc[0, ["trial", "score", "retrain_of"]].tolist() == [2, 300, 1]
    assert "trial 1 of 2, on fresh seeds" in report.text


def test_labels_and_colours_are_distinct(tmp_path):
    run = train_run(tmp_path / "run")
    same = entrants(*[run] * 30)
    assert len({entrant.label for entrant in same}) == len({entrant.colour for entrant in same}) == 30


def test_several_envs_get_a_panel_each_and_a_normalised_aggregate(tmp_path):
    pendulum = {"random_return": -1200.0}
    report, _ = compare(
        tmp_path,
        train_run(tmp_path / "a", [420, 420, 420], name="a"),
        train_run(tmp_path / "b", [120, 120, 120], name="b", algorithm="SAC"),
        train_run(tmp_path / "c", [-700, -700, -700], pendulum, name="c", env="Pendulum-v1", lr=0.1),
        train_run(tmp_path / "d", [-200, -200, -200], pendulum, name="d", env="Pendulum-v1", algorithm="SAC"),
    )
    assert [figure["layout"]["title"]["text"] for figure in report.charts["returns"]] == ["CartPole-v1", "Pendulum-v1"]
    assert [(row["Method"], row["Mean"], row["Runs"]) for row in report.table("Method")] == [
        ("PPO", "0.75 [0.75, 0.75]", "a, c"),
        ("SAC", "0.625 [0.625, 0.625]", "b, d"),
    ]
    assert report.table("vs SAC")[0]["vs SAC"] == "0.50 [0.12, 0.88]\nno clear difference"


def test_aggregate_splits_settings_and_pools_new_seeds(tmp_path):
    first = train_run(tmp_path / "a", [20, 45], lr=0.1)
    more_seeds = train_run(tmp_path / "b", [70], {"first_seed": 9}, lr=0.1, seed=1)
    other = train_run(tmp_path / "c", [120], lr=0.2)
    assert normalised_scores(entrants(first, first, more_seeds, other)) == {
        "PPO (lr=0.1)": {"CartPole-v1": [0, 0.25, 0.5]},
        "PPO (lr=0.2)": {"CartPole-v1": [1]},
    }


def test_names_stay_text(tmp_path):
    report, summary = compare(tmp_path, hostile_search(tmp_path / "a"), train_run(tmp_path / "b"))
    assert summary.env[0] == f"'{HOSTILE}"
    assert summary.run[0].startswith("'=")
    assert report.tags.count("script") == 3
    assert not {"img", "a"} & set(report.tags)
    assert "not all run on the same envs" in report.text


def test_the_command_labels_dev_runs_skips_earlier_comparisons_and_prints_scores(tmp_path, capsys):
    train_run(tmp_path / "a", [1, 2, 3, 4], mode="dev")
    train_run(tmp_path / "b", [5, 6, 7, 8])
    (earlier := tmp_path / "compare_earlier").mkdir()
    assert main(["a", "b", str(earlier), "compare", "--data-dir", str(tmp_path)]) == 0
    _, _, first, second, report = capsys.readouterr().out.splitlines()
    assert (first.split()[:2], first.split()[5], second.split()[4]) == (["demo", "(dev)"], "2.5", "6.5")
    assert report.endswith("report.html")
