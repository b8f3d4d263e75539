"""The table, the aggregates and the figures of a study or a comparison."""

import itertools
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from synthetic_runs import HOSTILE, Report, add_trial, compare, edit, study_run, train_run, write_run

import lab
from lab.cli import main
from lab.report.latex import latex_text
from lab.report.report import write_report
from lab.results import statistics
from lab.results.comparison import ComparisonResult
from lab.results.scales import known_scores
from lab.results.settings import traits
from lab.results.significance import Significance
from lab.results.wording import shortened

ENVS = {"CartPole-v1": "CartPole-v1", "mine": "Mine-v0"}
AWKWARD = ["a_b & 5% #1 {x} ~^\\ $", "[γ=λ|Δ] <é> --ż 学 *", HOSTILE.replace("\x1b", "")]


def against_best(samples):
    return Significance([{"": sample} for sample in samples]).against_best


def test_point_estimates_are_those_of_rliable():
    """The figures are rliable 1.2.0's, on these scores."""
    ours, theirs = np.random.default_rng(0).normal(0.7, 0.4, (2, 7, 3)).round(2)
    ours, theirs = (ours + 0.1).T, theirs.T
    found = [f(ours).value for f in (statistics.aggregate_iqm, statistics.aggregate_mean, statistics.optimality_gap)]
    assert found == pytest.approx([0.7318182, 0.727619, 0.3095238])
    assert statistics.probability_of_improvement(ours, theirs).value == pytest.approx(0.4965986)
    assert statistics.performance_profile(ours, np.array([0.25, 0.75, 1.25]))[0] == pytest.approx(
        [0.952381, 0.4285714, 0.047619], abs=1e-6
    )


def test_marks_come_from_welchs_test_with_holms_correction():
    best, near, far = [10, 11, 12, 13], [7.5, 8.5, 10, 10.5], [1, 2, 3, 4]
    raw = stats.ttest_ind(best, near, equal_var=False).pvalue
    found = against_best([near, best, far, [], [5]])
    assert [one.mark for one in found] == ["tied", "best", "worse", "", "tied"]
    assert [found[0].p, found[2].p] == pytest.approx([4 * raw, 2 / 70], rel=0.01)  # a sweep of 4 is no surer
    assert against_best([[7.5, 8.5, 9, 9.5], best])[0].mark == "worse"
    assert [one.mark for one in against_best([[500] * 4, [500] * 4, [9] * 4])] == ["best", "best", "worse"]
    assert [one.mark for one in against_best([[1, 1], [0, 0]])] == ["best", "tied"]


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 8])
def test_equal_learners_that_solve_or_fail_are_rarely_told_apart(seeds):
    outcomes = itertools.product(range(seeds + 1), repeat=2)
    marks = {pair: against_best([[1.0] * k + [0.0] * (seeds - k) for k in pair]) for pair in outcomes}
    marked = [pair for pair, both in marks.items() if any(one.mark == "worse" for one in both)]
    assert sum(stats.binom.pmf(pair, seeds, 0.5).prod() for pair in marked) <= 0.05
    assert ((0, seeds) in marked) == (seeds >= 4)


def test_equal_variants_are_rarely_told_apart_and_the_seeds_asked_for_settle_a_real_difference():
    random = np.random.default_rng(0)
    alarms = [any(one.mark == "worse" for one in against_best(random.normal(size=(5, 5)).tolist())) for _ in range(300)]
    assert np.mean(alarms) <= 0.05
    spread = np.array([-1, -1, 1, 1]) * np.sqrt(3 / 4)
    count = 4 + against_best([(spread + 0.5).tolist(), spread.tolist()])[1].more_seeds
    assert count == 64  # Cohen's table, for d = 0.5 and a power of 80%


def test_a_studys_tables_hold_its_scores_with_one_label_and_colour_for_each_variant(tmp_path):
    run = study_run(tmp_path / "run", ["first", "second", "third"], ENVS, tuning=3)
    edit(run / "spec.json", {"meta.reference_scores": {"mine": [100, 300]}})
    report, summary = Report(write_report(run, graphs=False)), pd.read_csv(run / "summary.csv")
    scores = summary.query("stage == 'final'").pivot(index="variant", columns="env", values="score")
    table, aggregate = (pd.read_csv(run / name, index_col="variant") for name in ("table.csv", "aggregate.csv"))
    np.testing.assert_allclose(table[list(ENVS)], scores)
    normalised = ((scores["CartPole-v1"] - 23.68) / (475 - 23.68) + (scores["mine"] - 100) / 200) / 2
    np.testing.assert_allclose(aggregate["mean"], normalised, atol=2e-3)
    assert (aggregate.iqm_low < aggregate.iqm).all() and table["mine mark"][scores["mine"].idxmax()] == "best"
    margin = table["mine high"].max() - table["mine"].max()
    assert f"**{scores['mine'].max():.0f} ± {margin:.0f}**" in (run / "table.md").read_text("utf-8")
    assert pd.read_csv(run / "sensitivity.csv").query("env == 'mine'").sensitivity.tolist() == pytest.approx(
        [0.1, 0.2, 0.3]
    )
    lines = [
        trace
        for name in ("returns", "profiles", "aggregate_curves")
        for panel in report.charts[name]
        for trace in panel["data"]
    ]
    assert (
        len({(line["meta"], line["line"]["color"]) for line in lines if "line" in line and line["meta"] in table.index})
        == 3
    )
    assert report.charts["aggregate_curves"][0]["data"][-1]["y"][-1] == pytest.approx(aggregate.iqm["first"])


def test_a_failed_cell_or_seed_is_shown_as_such(tmp_path):
    run = study_run(tmp_path / "run", ["first", "second"], ENVS)
    for number, statuses in ((1, ["failed"] * 5), (2, ["done"] * 4 + ["failed"])):
        shutil.rmtree(run / f"t{number}")
        add_trial(run, number, [1, 2, 3, 4, 5], statuses=statuses, variant="", env="")
    write_report(run, graphs=False)
    first, second, *_ = (run / "table.md").read_text("utf-8").splitlines()[2:]
    assert first.endswith("| 1 of 5 seeds failed | n/a |")  # the survivors' mean would flatter it
    assert second.startswith("| second | failed |") and second.endswith("| n/a |")


@pytest.mark.slow
def test_labels_stay_text_and_figures_come_as_pdf(tmp_path):
    run = study_run(tmp_path / "run", AWKWARD, {AWKWARD[1]: "CartPole-v1"})
    assert not {"img", "a"} & set(Report(write_report(run)).tags)
    assert {path.stem for path in run.glob("graph/*.pdf")} | {"losses_env1"} == {
        path.stem for path in run.glob("graph/*.png")
    }
    assert b"/Type3" not in (run / "graph/aggregate.pdf").read_bytes()
    assert all(
        len(re.findall(r"(?<!\\)\|", line)) == 3 for line in (run / "table.md").read_text("utf-8").splitlines()[:5]
    )
    assert pd.read_csv(run / "aggregate.csv").variant[2].startswith("'=")
    assert latex_text("a_b 5% γ<学 --") == r"a\_b 5\% \ensuremath{\gamma}\ensuremath{<}{[}U+5B66] -{}-"
    if shutil.which("pdflatex"):
        (run / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
        said = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=run, capture_output=True, check=True).stdout
        assert b"Overfull" not in said


def test_normalised_scores_stay_when_a_run_is_added(tmp_path):
    runs = [train_run(tmp_path / name, [level, level + 10], name=name) for name, level in (("a", 100), ("b", 490))]
    assert ComparisonResult(runs[:1]).scales == ComparisonResult(runs).scales
    assert ComparisonResult(runs, {"CartPole-v1": [0, 10]}).scales["CartPole-v1"].normalised(5) == 0.5
    assert known_scores("ALE/Pong-v5")[:2] == known_scores("PongNoFrameskip-v4")[:2] == (-20.7, 14.6)
    edit(runs[0] / "t0/spec.json", {"env.max_t": 50})
    assert not ComparisonResult(runs[:1]).scales["CartPole-v1"].fixed


def test_labels_keep_the_part_that_differs():
    long = [f"{'very_long_' * 6}{middle}{'_name' * 9}" for middle in ("A1", "A2", "B1")]
    assert all(
        middle in text and len(text) <= 30 for middle, text in zip(("A1", "A2", "B1"), shortened(long, 30), strict=True)
    )
    settings = [{"a": a, "b": a, "c": a, "lr": lr} for a, lr in ((1, 0.00100001), (1, 0.00100002), (2, 0.5))]
    assert traits(settings) == ["a=1, lr=0.00100001", "a=1, lr=0.00100002", "a=2, lr=0.5"]


def test_an_array_jobs_runs_pool_and_a_searchs_trials_enter_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("lab.report.comparison.write_graphs", lambda *_, **__: None)
    jobs = [train_run(tmp_path / f"job{k}", [score], {"first_seed": k}, seed=k) for k, score in enumerate([1, 2, 6])]
    search = write_run(tmp_path / "search", mode="search", name="tune")
    for number in range(3):
        edit(add_trial(search, number, [number] * 2) / "spec.json", {"agent.algorithm.gamma": number / 10})
    result = lab.compare([*jobs, search / "t0", str(search / "t2")], tmp_path / "out")
    assert result.summary[["variant", "score", "sessions"]].values.tolist() == [
        ["demo", 3, 3],
        ["tune t0", 0, 2],
        ["tune t2", 2, 2],
    ]
    assert result.summary.score_high[0] == pytest.approx(stats.t.interval(0.95, 2, 3, stats.sem([1, 2, 6]))[1])
    assert (result.path / "table.tex").exists() and "data:image/png" in result._repr_html_()
    with pytest.raises(lab.SpecError, match="Did you mean 'CartPole-v1'"):
        lab.compare(jobs, tmp_path, reference_scores={"CartPole": [0, 1]})


def test_two_studies_pool_their_seeds_variant_by_variant(tmp_path):
    runs = [study_run(tmp_path / name, ["first", "second"], ENVS, seeds=2) for name in "ab"]
    for record in runs[1].glob("t*/trial.json"):
        edit(record, {"sessions.0.seed": 8, "sessions.1.seed": 9})
    _, summary = compare(tmp_path, *runs)
    assert summary[["variant", "sessions"]].values.tolist() == [["first", 4], ["second", 4]] * 2


def test_runs_are_listed_and_filtered(tmp_path, capsys):
    tagged = train_run(tmp_path / "sweep/a", [1, 3], name="a<b>", lr=0.5)
    edit(tagged / "spec.json", {"meta.tags": ["paper", "7"], "meta.notes": "A second try."})
    assert "A second try." in Report(write_report(tagged, graphs=False)).text
    (train_run(tmp_path / "b", name="b", algorithm="DQN", status="running") / ".lock").touch()
    (train_run(tmp_path / "c") / "run.json").write_text("{")
    study_run(tmp_path / "d", ["first"], ENVS)
    runs = lab.list_runs(tmp_path).set_index("name")
    assert runs.status.to_dict() == {"c": "unreadable", "b": "interrupted", "demo": "done", "a<b>": "done"}
    assert (runs.score["a<b>"], runs.env["demo"]) == (2, "CartPole-v1, mine")
    assert runs["size"]["a<b>"] == sum(path.stat().st_size for path in tagged.rglob("*.*"))
    for where in ({"meta.tags": 7}, {"agent.net.optim_spec.lr": 0.5}, {"algorithm": "PPO", "status": "done"}):
        assert list(lab.list_runs(tmp_path, where).name) == ["a<b>"]
    assert main(["runs", "--data-dir", str(tmp_path), "-s", "env=mine"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["name", "demo", "1"]
    assert main(["runs", "--data-dir", str(tmp_path), "-s", "statuss=done"]) == 2
    shown = lab.load_run(tagged)._repr_html_()
    assert "a&lt;b&gt;" in shown and "score_low" in shown and "data:image/png" in shown
