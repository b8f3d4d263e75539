"""Runs on another footing are never pooled, and are ranked only with a mark in every table."""

import shutil

import numpy as np
import pandas as pd
import pytest
from resume_kit import small_spec
from synthetic_runs import Report, add_trial, compare, edit, study_run, train_run, with_bonus, write_run

import lab
from lab.report.report import write_report
from lab.report.tables import comparison_table, results_table
from lab.results.comparison import ComparisonResult
from lab.results.tasks import sets_task

LOW, HIGH = [10, 11, 12, 13], [400, 410, 420, 430]


def pair(tmp_path, **trial):
    """Two runs of one spec with other seeds, which pool as they are. The second scores far more."""
    return train_run(tmp_path / "a", LOW), train_run(tmp_path / "b", HIGH, {"first_seed": 4} | trial, seed=1)


def with_data(run, key, path, digest):
    edit(run / "t0/spec.json", {key: path})
    edit(run / "run.json", {key.partition(".")[2]: {path: digest}})


def time_limit(steps, name="TimeLimit"):
    return {"env.wrappers": [{"name": name, "kwargs": {"max_episode_steps": steps}}]}


def other_demonstrations(tmp_path):
    runs = pair(tmp_path)
    for run, digest in zip(runs, ("aaaaaaaa1", "bbbbbbbb2"), strict=True):
        with_data(run, "agent.demos", "demos.npz", digest)
    return runs, ["demonstrations demos.npz aaaaaaaa", "demonstrations demos.npz bbbbbbbb"]


def extended(tmp_path):
    return pair(tmp_path, ends=[50_000]), ["", "budget changed from 50,000 frames"]


def shortened_half_way(tmp_path):
    return pair(tmp_path, earlier_budgets=[300_000]), ["", "budget changed from 300,000 frames"]


def larger_budget(tmp_path):
    runs = pair(tmp_path, frames=2_000_000)
    edit(runs[1] / "t0/spec.json", {"env.max_frame": 2_000_000})
    return runs, ["", "2,000,000 frames against 100,000"]


def pre_trained(tmp_path):
    runs = pair(tmp_path)
    with_data(runs[1], "meta.init_from", "teacher", "cccccccc3")
    return runs, ["", "pre-trained start teacher cccccccc"]


def own_wrapper(tmp_path):
    runs = pair(tmp_path)
    with_bonus(runs[1] / "t0", 0)
    return runs, ["", "wrapped in Bonus"]


def searched(tmp_path):
    search = write_run(tmp_path / "b", mode="search")
    for number, scores in enumerate([LOW, HIGH]):
        add_trial(search, number, scores)
    return (train_run(tmp_path / "a", LOW), search), ["", "best of 2 trials, chosen on these seeds, so likely too high"]


def not_evaluated(tmp_path):
    return pair(tmp_path, evaluate=False), ["", "scored by training return"]


def one_file_for_agent_and_env(tmp_path):
    runs = pair(tmp_path)
    for run in runs:
        edit(run / "run.json", {"code": {role: {"all.py": run.name} for role in ("agent", "env")}})
    return runs, ["the env's code may differ"] * 2


@pytest.mark.parametrize(
    "make",
    [
        *(other_demonstrations, extended, shortened_half_way, larger_budget, pre_trained, own_wrapper, searched),
        *(not_evaluated, one_file_for_agent_and_env),
    ],
)
def test_unlike_runs_are_apart_and_marked_in_every_table(tmp_path, make):
    runs, remarks = make(tmp_path)
    report, summary = compare(tmp_path, *runs)
    out, label = tmp_path / "out", summary.variant[1]
    assert summary.sessions.tolist() == [4, 4]
    for name, column in (("summary", "remark"), ("table", "CartPole-v1 remark"), ("aggregate", "remark")):
        assert pd.read_csv(out / f"{name}.csv")[column].fillna("").tolist() == remarks
    markdown, latex = ((out / name).read_text("utf-8") for name in ("table.md", "table.tex"))
    assert ["†" in line for line in markdown.splitlines()[2:4]] == [bool(remark) for remark in remarks]
    assert latex.count(r"^\dagger") == sum(map(bool, remarks))
    console = comparison_table(ComparisonResult(runs))
    assert all(f"({remarks[1]})" in text for text in (markdown, latex, report.text, console.notes("", "")))
    assert f"{label}†" in list(console.lines())[2]
    rows = [row for table in report.tables for row in table if label in (text.rstrip("†") for text in row.values())]
    assert len(rows) >= 4 and all("†" in "".join(row.values()) for row in rows)


def test_runs_on_one_footing_pool_and_carry_no_mark(tmp_path):
    runs = pair(tmp_path, ends=[100_000])  # as after a resume that only added seeds
    rival = train_run(tmp_path / "c", trial={"frames": 102_400}, algorithm="DQN", name="rival")
    for run in (*runs, rival):
        with_data(run, "agent.demos", "demos.npz", "a")
        with_data(run, "meta.init_from", "teacher", "b")
    report, summary = compare(tmp_path, *runs, rival)
    assert summary.sessions.tolist() == [8, 4] and summary.remark.isna().all()
    assert "†" not in report.text + (tmp_path / "out/table.md").read_text("utf-8")


def test_a_study_marks_a_cell_and_the_aggregate_that_rests_on_it(tmp_path):
    run = study_run(tmp_path / "run", ["first", "second"], {"X": "X", "Y": "Y"})
    shutil.rmtree(run / "t1")
    edit(add_trial(run, 1, [900] * 5, frames=300_000, variant="second", env="X") / "spec.json", {"env.name": "X"})
    report, remark = Report(write_report(run, graphs=False)), "†: second on X (300,000 frames against 100,000)."
    first, second, _, caption = (run / "table.md").read_text("utf-8").splitlines()[2:]
    assert "†" not in first and ["†" in cell for cell in second.split("|")[2:5]] == [True, False, True]
    assert caption.endswith(remark) and results_table(lab.load_run(run)).renderables[1].notes("", "").endswith(remark)
    assert [row["Variant"] for row in report.table("Variant")] == ["first", "second†"]
    assert pd.read_csv(run / "summary.csv").remark.dropna().to_dict() == {1: "300,000 frames against 100,000"}


@pytest.mark.parametrize(
    ("first", "second", "tasks"),
    [
        ({}, time_limit(50), ["CartPole-v1 (TimeLimit=unset)", "CartPole-v1 (TimeLimit=50)"]),
        (
            time_limit(9),
            time_limit(50, "gymnasium.wrappers:TimeLimit"),
            [f"CartPole-v1 (TimeLimit={n})" for n in (9, 50)],
        ),
        (time_limit(50), time_limit(50), ["CartPole-v1"]),
    ],
)
def test_another_time_limit_is_another_task(tmp_path, first, second, tasks):
    runs = pair(tmp_path)
    for run, values in zip(runs, (first, second), strict=True):
        with_bonus(run / "t0", 0)
        edit(run / "t0/spec.json", {"env.wrappers": []} | values)
    result = ComparisonResult(runs)
    assert list(result.tasks) == tasks
    assert not result.scales[tasks[-1]].fixed  # Gymnasium's threshold is for its own limit


def test_a_study_refuses_a_variant_with_its_own_time_limit(tmp_path):
    study = {"variants": {"usual": {}, "short": time_limit(5)}, "envs": {"CartPole-v1": {}}}
    with pytest.raises(lab.SpecError, match=r"env\.wrappers\.TimeLimit: changes the task"):
        lab.run(small_spec("PPO") | {"study": study}, "study", tmp_path)
    assert sets_task("env.wrappers.0.kwargs.max_episode_steps") and not sets_task("env.wrappers.0.kwargs.bonus")


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("lab.report.report.write_report", lambda path: None)

    def run(seed, callback=None, **changes):
        spec = small_spec("PPO", changes={"meta.seed": seed} | changes)
        return lab.run(spec, data_dir=tmp_path, callback=callback).path

    return run


def remarks_of(*runs):
    return [variant.remark() for variant in ComparisonResult(runs).variants]


@pytest.mark.slow
def test_a_budget_that_changed_at_a_resume(train):
    fresh, done = train(0), train(1, **{"env.max_frame": 120})
    stopped = train(2, callback=lambda report: False, **{"env.max_frame": 4000})
    for path in (done, stopped):
        lab.resume(path, {"env.max_frame": 240})
    assert remarks_of(fresh, done, stopped, train(3)) == [
        "",
        "budget changed from 120 frames",
        "budget changed from 4,000 frames",
    ]


@pytest.mark.slow
def test_other_weights_at_one_path(train, tmp_path):
    start, runs = tmp_path / "start.pt", []
    for seed, session in enumerate(["s0", "s1", "s1"], start=1):
        shutil.copy((runs[0] if runs else train(0)) / "t0" / session / "last.pt", start)
        runs.append(train(seed, **{"meta.init_from": str(start)}))
    variants = ComparisonResult(runs).variants
    assert [len(variant.entries) for variant in variants] == [1, 2]
    assert all(variant.remark().startswith("pre-trained start") for variant in variants)


@pytest.mark.slow
def test_other_demonstrations_at_one_path(tmp_path):
    file, runs = tmp_path / "demos.npz", []
    for action in (0, 1):
        np.savez(file, observations=np.zeros((40, 4)), actions=np.full(40, action), dones=np.arange(40) % 10 == 9)
        spec = {"name": "bc", "agent": {"algorithm": "BC", "demos": str(file)}, "meta": {"seed": action}}
        runs.append(lab.run(spec | {"env": {"name": "CartPole-v1", "max_frame": 2048}}, data_dir=tmp_path).path)
    first, second = remarks_of(*runs)
    assert first != second and first.startswith("demonstrations")
