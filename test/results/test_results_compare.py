import pytest
from synthetic_runs import HOSTILE, add_trial, compare, edit, hostile_search, train_run, write_run

from lab.cli import main
from lab.report.chart import colour
from lab.report.run import load_run
from lab.report.table import TableCell
from lab.report.tables import pairwise_table
from lab.results import significance
from lab.results.comparison import ComparisonResult


def pooled(*runs):
    return {
        m.label: [score for trial in m.trials.values() for score in trial.scores]
        for m in ComparisonResult(runs).variants
    }


def said(*runs):
    return " ".join(f"{concern}: {', '.join(names)}." for concern, names in ComparisonResult(runs).notes.items())


def coded(run, agent=None, env=None):
    edit(run / "run.json", {"code": {"agent": agent or {}, "env": env or {}}})
    return run


def importing(run, **files):
    (run / "imports").mkdir()
    for name, text in files.items():
        (run / "imports" / f"{name}.py").write_text(text)
    return run


def entries(*runs):
    return ComparisonResult(runs).entries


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


def test_different_budgets_and_unfinished_runs(tmp_path):
    short = train_run(tmp_path / "a", [50, 60], {"frames": 40_000, "status": "running"}, name="short", status="running")
    empty = write_run(tmp_path / "c", name="empty", status="running")
    report, summary = compare(tmp_path, short, train_run(tmp_path / "b", name="long"), empty)
    assert summary.frames.tolist() == [40_000, 100_000, 0]
    assert "score is the latest there is: short, empty." in report.text
    train = load_run(tmp_path / "b").train
    at_budget = float(report.table("Score")[0]["Training return at 40,000"])
    assert at_budget == pytest.approx(train[train.frame == 40_000]["return"].mean(), rel=1e-3)
    assert "too few sessions to tell" in report.table("vs long")[0]["vs long"]
    assert report.table("vs long")[0]["vs empty"] == "n/a"


def test_search_is_represented_by_its_winner_on_fresh_seeds(tmp_path):
    search = write_run(tmp_path / "search", mode="search")
    add_trial(search, 0, [100, 100])
    add_trial(search, 1, [400, 400])
    assert entries(search)[0].trial.number == 1
    add_trial(search, 2, [300, 300], retrain_of=1)
    report, summary = compare(tmp_path, search, train_run(tmp_path / "other", name="other"))
    assert summary.loc[0, ["trial", "score", "retrain_of"]].tolist() == [2, 300, 1]
    assert "trial 1 of 2, on fresh seeds" in report.text


def test_labels_and_colours_are_distinct(tmp_path):
    unlike = ComparisonResult([train_run(tmp_path / str(k), [k]) for k in range(12)]).variants
    assert len({variant.label for variant in unlike}) == len({colour(variant.number) for variant in unlike}) == 12


def test_several_envs_get_a_panel_each_and_a_normalised_aggregate(tmp_path):
    pendulum, references = {"random_return": -1200.0}, {"CartPole-v1": [20, 420], "Pendulum-v1": [-1200, -200]}
    a = train_run(tmp_path / "a", [420, 420, 420], name="a")
    c = train_run(tmp_path / "c", [-700, -700, -700], pendulum, name="c", env="Pendulum-v1", lr=0.1)
    for run in (a, c):
        edit(run / "spec.json", {"meta.reference_scores": references})
    report, _ = compare(
        tmp_path,
        a,
        train_run(tmp_path / "b", [120, 120, 120], name="b", algorithm="SAC"),
        c,
        train_run(tmp_path / "d", [-200, -200, -200], pendulum, name="d", env="Pendulum-v1", algorithm="SAC"),
    )
    assert [figure["layout"]["title"]["text"] for figure in report.charts["returns"]] == ["CartPole-v1", "Pendulum-v1"]
    assert [(row["Variant"], row["Mean"]) for row in report.table("Variant")] == [
        ("PPO", "0.75 [0.75, 0.75]"),
        ("SAC", "0.625 [0.625, 0.625]"),
    ]
    assert report.table("vs SAC")[0]["vs SAC"] == "0.50 [0.12, 0.88]\nno clear difference"


def test_aggregate_splits_settings_and_pools_new_seeds(tmp_path):
    first = train_run(tmp_path / "a", [20, 45], lr=0.1)
    more_seeds = train_run(tmp_path / "b", [70], {"first_seed": 9}, lr=0.1, seed=1)
    other = train_run(tmp_path / "c", [120], lr=0.2)
    assert pooled(first, first, more_seeds, other) == {"demo (lr=0.1)": [20, 45, 70], "demo (lr=0.2)": [120]}


def test_a_fix_to_the_agents_code_makes_another_variant(tmp_path):
    runs = [
        coded(train_run(tmp_path / f"{env}{digest}", [score], env=env), {"algo.py": digest}, {f"{env}.py": env})
        for digest, score in (("aaa", 1), ("bbb", 9))
        for env in "XY"
    ]
    assert pooled(*runs) == {"demo (algo.py aaa)": [1, 1], "demo (algo.py bbb)": [9, 9]}
    assert [e.label for e in entries(*runs[::2])] == ["demo (algo.py aaa)", "demo (algo.py bbb)"]
    assert said(*runs[::2]) == "The runs on X differ in their code, so they are different variants. Files: algo.py."


def test_copies_of_imported_files_tell_runs_apart_where_no_hashes_were_recorded(tmp_path):
    runs = [
        importing(train_run(tmp_path / f"{env}{score}", [score], env=env), algo=str(score), **{env: env})
        for score in (1, 9)
        for env in "XY"
    ]
    assert pooled(*runs) == {"demo (algo.py 6b86b2)": [1, 1], "demo (algo.py 19581e)": [9, 9]}
    assert "the env may have changed too. Files: algo.py." in said(*runs)


@pytest.mark.parametrize(
    ("first", "second", "tasks", "doubt"),
    [
        (({}, {"e.py": "1"}), ({}, {"e.py": "2"}), ["CartPole-v1 (e.py 1)", "CartPole-v1 (e.py 2)"], False),
        (({}, {"e.py": "1"}), ({}, {}), ["CartPole-v1 (e.py 1)", "CartPole-v1 (e.py absent)"], False),
        (({}, {"e.py": "1"}), ({}, {"renamed.py": "1"}), ["CartPole-v1"], False),
        (({}, {"e.py": "1"}), ({"e.py": "1"}, {"e.py": "1"}), ["CartPole-v1"], False),
        (({"e.py": "1"}, {"e.py": "1"}), ({"e.py": "2"}, {"e.py": "2"}), ["CartPole-v1"], True),
    ],
)
def test_a_change_to_the_envs_code_makes_another_task(tmp_path, first, second, tasks, doubt):
    runs = coded(train_run(tmp_path / "a"), *first), coded(train_run(tmp_path / "b"), *second)
    assert list(ComparisonResult(runs).tasks) == tasks
    assert ("may have changed" in said(*runs)) == doubt


@pytest.mark.parametrize(("key", "value"), [("distributed", "shared"), ("init_from", "a"), ("stop_at_return", 9)])
def test_keys_of_meta_that_change_learning_are_not_pooled(tmp_path, key, value):
    other = train_run(tmp_path / "b", [2], {"first_seed": 9})
    edit(other / "t0/spec.json", {f"meta.{key}": value, "meta.cores": 1})
    assert pooled(train_run(tmp_path / "a", [1]), other) == {f"demo ({key}=unset)": [1], f"demo ({key}={value})": [2]}


def test_all_that_is_pooled_or_left_out_is_named(tmp_path):
    first = train_run(tmp_path / "a", [30, 40], name="a")
    edit(first / "run.json", {"code_changes": [{"file": "algo.py"}]})
    (earlier := tmp_path / "compare_1").mkdir()
    report, summary = compare(
        tmp_path,
        *(first, tmp_path / "a/../a", earlier),
        train_run(tmp_path / "b", [30, 40, 50], name="a"),
        train_run(tmp_path / "c", [80, 90], name="a"),
        train_run(tmp_path / "d", [5, 0, 7], {"statuses": ["done", "failed", "done"]}, name="d", env="Other"),
        write_run(tmp_path / "e", name="e"),
    )
    assert summary.variant.tolist() == ["PPO", "a", "PPO", "e"]
    assert [row["Seeds on each"] for row in report.table("Seeds on each")] == ["3", "2"]
    for text in [
        f"earlier comparisons: {earlier}.",
        f"counted once: {tmp_path / 'a/../a'}.",
        "verdicts and aggregates: e.",
        "would flatter it: d (1 of 3).",
        "PPO = a + b + d.",
        "count once: b (2 seeds).",
        "kept apart: c.",
        "mix its versions: a (algo.py).",
    ]:
        assert text in report.text


def test_an_unknown_baseline_is_not_taken_as_zero(tmp_path):
    runs = train_run(tmp_path / "a", [30, 40], {"random_return": None}, env="X"), train_run(tmp_path / "b", env="Other")
    assert [scale[:2] for scale in ComparisonResult(runs).scales.values()] == [(30, 40), (20, 500)]
    assert "move when a run is added" in said(*runs)


def test_verdicts_grow_in_proportion_to_the_runs():
    significance._shuffled_sums.cache_clear()
    test = significance.Significance([{"": [run + seed / 400 for seed in range(4)]} for run in range(100)])
    table = pairwise_table(test, {run: TableCell(str(run)) for run in range(100)})
    verdicts = [cell.text.rpartition("\n")[2] for row in table.cells for cell in row]
    assert (verdicts.count("better"), verdicts.count("worse")) == (45, 945)
    assert significance._shuffled_sums.cache_info().misses == 1


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    report, summary = compare(tmp_path, hostile_search(tmp_path / "a"), train_run(tmp_path / "b"))
    assert summary.env[0] == f"'{HOSTILE}"
    assert summary.run[0].startswith("'=")
    assert report.tags.count("script") == 4
    assert not {"img", "a"} & set(report.tags)
    assert "lack a score on some task" in report.text


def test_the_command_labels_dev_runs_skips_earlier_comparisons_and_prints_scores(tmp_path, capsys):
    train_run(tmp_path / "a", [1, 2, 3, 4], mode="dev")
    train_run(tmp_path / "b", [5, 6, 7, 8])
    (earlier := tmp_path / "compare_earlier").mkdir()
    assert main(["a", "b", str(earlier), "compare", "--data-dir", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert err.startswith("note: Left out, being earlier comparisons: ")
    _, _, first, second, *findings, report = out.splitlines()
    assert findings[0].startswith("No better than random (demo (dev))")
    assert (first.split()[:2], first.split()[5], second.split()[4]) == (["demo", "(dev)"], "2.5", "6.5")
    assert report.endswith("report.html")
