"""No verdict, ranking or winner across tasks."""

import pandas as pd
import pytest
from rich.console import Console
from synthetic_runs import Report, add_trial, compare, edit, train_run, with_bonus, write_run

from lab.core.errors import SpecWarning
from lab.env.options import EnvOptions
from lab.policy.choosing import find_trial
from lab.report.report import write_report
from lab.report.run import load_run
from lab.report.tables import results_table
from lab.results.comparison import ComparisonResult
from lab.results.tasks import TASK_KEYS

LEARNERS_KEYS = {"max_frame", "num_envs", "image_downsize", "grayscale", "frame_op", "frame_op_len", "reward_scale"}
LEARNERS_KEYS |= {"normalize_obs", "clip_obs", "normalize_reward", "clip_reward", "life_loss_info", "action_mask"}
LEARNERS_KEYS |= {"array_env", "return_size"}


def pair(tmp_path):
    return train_run(tmp_path / "a", [1, 2, 3, 4], name="a"), train_run(tmp_path / "b", [1, 2, 3, 4], name="b")


def printed(run):
    with (console := Console(width=1000)).capture() as capture:
        console.print(results_table(load_run(run)))
    return capture.get()


@pytest.fixture
def two_envs(tmp_path):
    run = write_run(tmp_path / "run", mode="search")
    for number, (env, score) in enumerate([("Hard", -90), ("Easy", 400), ("Hard", -80), ("Easy", 300)]):
        trial = add_trial(run, number, [score, score + 2], searched={"env.name": env, "agent.net.lr": number})
        edit(trial / "spec.json", {"env.name": env})
    return run


def test_every_key_of_env_is_either_the_tasks_or_the_learners():
    assert {key for key in EnvOptions.model_fields if f"env.{key}" not in TASK_KEYS} == LEARNERS_KEYS | {
        "wrappers",
        "log_info",
        "self_play",
    }


@pytest.mark.parametrize(
    ("values", "tasks"),
    [
        ({"env.kwargs": {"map_name": "8x8"}}, 2),
        ({"env.max_t": 50}, 2),
        ({"env.frame_skip": 4}, 2),
        ({"env.from_pixels": True}, 2),
        ({"meta.eval.max_t": 50}, 2),
        ({"env.kwargs": {}, "env.frame_skip": 1, "env.num_envs": 1, "env.reward_scale": 10}, 1),
    ],
)
def test_what_makes_another_task(tmp_path, values, tasks):
    runs = pair(tmp_path)
    edit(runs[1] / "t0/spec.json", values)
    assert len(ComparisonResult(runs).tasks) == tasks


def test_a_wrappers_bonus_wins_nothing(tmp_path):
    plain, wrapped = pair(tmp_path)
    with_bonus(wrapped / "t0", 500)
    edit(wrapped / "t0/trial.json", {"random_return": 520})
    edit(plain / "run.json", {"code": {"agent": {}, "env": {}}})
    edit(wrapped / "run.json", {"code": {"agent": {}, "env": {"bonus.py": "1"}}})
    report, summary = compare(tmp_path, plain, wrapped)
    assert summary[["score", "scored_by"]].to_numpy().tolist() == [[2.5, "return"], [2.5, "env_return"]]
    assert report.table("vs b")[0]["vs b"] == "0.50 [0.07, 0.93]\nno clear difference"
    assert "scores and curves are of env_return" in report.text
    [random] = (line for line in report.charts["evaluation"][0]["data"] if line["meta"] == "Random policy")
    assert random["y"] == [20, 20]  # without the bonus


@pytest.mark.slow
def test_without_env_return_other_wrappers_are_another_task(tmp_path):
    runs = pair(tmp_path)
    with_bonus(runs[1] / "t0", 500, logged=False)
    report, summary = compare(tmp_path, *runs)
    assert summary.task.nunique() == 2
    assert "played different tasks" in report.text
    assert "Head to head" not in report.text


@pytest.mark.parametrize("logged", [True, False])
def test_runs_under_the_same_wrappers_are_scored_through_them(tmp_path, logged):
    runs = pair(tmp_path)
    with_bonus(runs[0] / "t0", 500)
    with_bonus(runs[1] / "t0", 500, logged=logged)
    assert [entry.trial.score.value for entry in ComparisonResult(runs).tasks["CartPole-v1"]] == [502.5, 502.5]


def test_env_return_is_charted_as_a_return_and_changed_code_is_named(tmp_path):
    run = train_run(tmp_path / "run", [1, 3])
    with_bonus(run / "t0", 500)
    edit(run / "run.json", {"code_changes": [{"file": "bonus.py"}]})
    report = Report(write_report(run))
    assert [panel["data"][-1]["y"][-1] for panel in report.charts["returns"][1::2]] == [502, 2]
    assert "env_return" not in [panel["layout"]["title"]["text"] for panel in report.charts["losses"]]
    assert all("mix versions of bonus.py" in text for text in (report.text, printed(run)))


@pytest.mark.slow
def test_a_search_over_envs_names_a_best_trial_for_each(two_envs):
    report, summary = Report(write_report(two_envs)), load_run(two_envs).summary
    assert [(row["Task"], row["Best trial"]) for row in report.table("Best trial")] == [("Hard", "2"), ("Easy", "1")]
    assert [row["Rank"] + row["Trial"] for row in report.table("Rank")] == ["12", "20", "11", "23"]
    assert list(report.table("vs Trial 2")[0]) == ["", "vs Trial 2", "vs Trial 0"]
    assert summary.query("best_of_task")[["trial", "task"]].to_numpy().tolist() == [[1, "Easy"], [2, "Hard"]]
    assert all("trial 2 on Hard, trial 1 on Easy" in text for text in (report.text, printed(two_envs)))


def test_it_still_has_a_default_policy_and_enters_a_comparison_once_for_each_task(two_envs):
    with pytest.warns(SpecWarning, match="2 different tasks.* those of trial 1"):
        assert find_trial(two_envs).name == "t1"
    assert [(e.task, e.trial.number) for e in ComparisonResult([two_envs]).entries] == [("Hard", 2), ("Easy", 1)]


def test_a_search_over_wrappers_goes_by_the_return_beneath_them(tmp_path):
    run = write_run(tmp_path / "run", mode="search")
    add_trial(run, 0, [10], searched={"env.wrappers": []})
    with_bonus(add_trial(run, 1, [5], searched={"env.wrappers": ["Bonus"]}), 500)
    loaded = load_run(run)
    assert loaded.summary[["score", "scored_by"]].to_numpy().tolist() == [[10, "return"], [5, "env_return"]]
    assert loaded.eval["return"].iloc[-1] == 505
    assert find_trial(run).name == "t0"
    assert "env_return" in printed(run)


def test_runs_on_unlike_splits_get_no_aggregate(tmp_path):
    runs = train_run(tmp_path / "a", [1, 2, 3, 4], name="a"), train_run(tmp_path / "b", algorithm="DQN", name="b")
    for run, split in zip(runs, ("easy", "hard"), strict=True):
        edit(run / "t0/spec.json", {"meta.eval.env": {"kwargs": {"split": split}}})
    report, _ = compare(tmp_path, *runs)
    assert "no aggregate: a, b." in report.text and "aggregate" not in report.charts


def test_samples_and_frames_never_share_an_axis(tmp_path):
    online, offline = pair(tmp_path)
    edit(offline / "t0/spec.json", {"agent.algorithm": {"name": "BC"}, "agent.demos": "shown.npz"})
    for file in offline.glob("t0/train.csv"):
        pd.read_csv(file).assign(episodes=0, **{"return": None}).to_csv(file, index=False)
    panels = compare(tmp_path, online, offline)[0].charts["evaluation"]
    shown = [
        (panel["layout"]["xaxis"]["title"]["text"], {x["meta"] for x in panel["data"]} & {"a", "b"}) for panel in panels
    ]
    assert shown == [("Frames", {"a"}), ("Samples trained on", {"b"})]


def test_a_variant_is_never_shown_as_better_for_having_failed(tmp_path):
    sound = train_run(tmp_path / "a", [100, 110, 120, 130], name="sound")
    fragile = train_run(tmp_path / "b", trial={"statuses": ["done", "failed"] * 2}, algorithm="DQN", name="fragile")
    report, summary = compare(tmp_path, sound, fragile)
    assert "| fragile | 2 of 4 seeds failed |" in (tmp_path / "out/table.md").read_text("utf-8")
    assert [row["Variant"] for row in report.table("Variant")] == ["sound"] and summary.score.isna().tolist() == [0, 1]
    ends = {trace["meta"]: max(trace["x"]) for trace in report.charts["evaluation"][0]["data"]}
    assert (ends["sound"], ends["fragile"]) == (100_000, 50_000)  # its curve has all four, as far as they all got


def test_a_run_of_an_earlier_release_plays_the_same_task(tmp_path):
    runs = pair(tmp_path)
    for run, meta in zip(runs, ({"eval.max_t": 30_000}, {"eval.max_t": None, "defaults": "1.2"}), strict=True):
        edit(run / "t0/spec.json", {f"meta.{key}": value for key, value in meta.items()})
    assert len(ComparisonResult(runs).tasks) == 1
