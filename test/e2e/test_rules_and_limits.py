"""The user's rules, the final test, limits on costs, and what the report shows of a policy."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pydash
import pytest
from limited_envs import optimum
from policy_kit import command
from resume_kit import results, small_spec, stop_at
from synthetic_runs import Report

import lab
from lab.memory.prices import Prices

pytestmark = pytest.mark.slow
FILE = str(Path(__file__).parents[1] / "kits" / "limited_envs.py")
HOSTILE = '=1+1, "<script>'


def spec_for(algorithm="PPO", changes=None, frames=600):
    spec = {"agent": {"algorithm": {"name": algorithm}}, "env": {"name": f"{FILE}:Offers", "max_frame": frames}}
    spec["meta"] = {"max_session": 3, "cores": 1, "eval": {"episodes": 8, "frequency": frames // 3}}
    for path, value in (changes or {}).items():
        pydash.set_(spec, path, value)
    return spec


def rules(**named):
    return {label: f"{FILE}:{name}" for label, name in named.items()}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    changes = {
        "agent.algorithm.time_horizon": 100,
        "env.kwargs.size": 2,
        "env.log_info": {"offered": "sum"},
        "env.constraints": {"cost": 20},
        "meta.baselines": rules(all="take_all", two="FirstTwo", dice="by_chance") | {HOSTILE: f"{FILE}:choosy"},
        "meta.test": {"env": {"kwargs": {"bonus": 100}}, "episodes": 11},
    }
    return lab.run(spec_for(changes=changes), data_dir=tmp_path_factory.mktemp("judged"))


def test_rules_play_the_very_episodes_of_each_session(judged):
    table, last = pd.read_csv(judged.path / "baselines.csv"), judged.eval.groupby("session").last()
    test = pd.read_csv(judged.path / "t0/test.csv").set_index("session")
    assert list(table)[:5] == ["baseline", "stage", "session", "return", "length"] and len(table) == 4 * 2 * 3
    assert list(test)[:2] == ["return", "length"] and test["return"].between(1000, 1010).all()
    assert last["return"].max() <= 10 and test["info.offered"].nunique() == 3
    for (_, stage), own in table.groupby(["baseline", "stage"]):
        np.testing.assert_allclose(own["info.offered"], (last if stage == "eval" else test)["info.offered"], rtol=1e-5)
    by_rule = table[table["stage"] == "eval"].set_index("baseline")
    np.testing.assert_allclose(by_rule.loc["all", "return"], last["info.offered"], rtol=1e-5)
    assert by_rule.loc["two", "info.cost"].tolist() == [2] * 3
    gain = last["return"].to_numpy() - by_rule.loc["two", "return"].to_numpy()
    assert judged.summary["gain.two"][0] == pytest.approx(gain.mean())
    assert judged.summary["gain.two_high"][0] == pytest.approx(
        gain.mean() + 4.3027 * gain.std(ddof=1) / 3**0.5, rel=1e-3
    )


def test_the_report_judges_the_policy_and_shows_what_it_does(judged, capsys):
    report = Report(judged.path / "report.html")
    assert re.search(r'In validation, the policy (falls short of|cannot be told from) the rule "all"', report.text)
    assert "In the test," in report.text and "within the limit of 20" in report.text and HOSTILE in report.text
    validation, test = (table for table in report.tables if "Played by" in table[0])
    assert validation[2]["info.cost (limit 20)"].startswith("2 ") and test[0]["return"].startswith("1,00")
    levels = report.explorer["tasks"][0]["levels"]
    assert dict(levels["eval/info.cost"]).items() >= {"Rule: all": 10, "Rule: two": 2, "Limit": 20}.items()
    titles = [figure["layout"]["title"]["text"] for figure in report.charts["episode1"]]
    assert titles[:4] == ["offer &lt;b&gt;", "noise", "Action: taken", "reward"]
    assert report.tags.count("script") == 4 and len(report.charts["episode1"][0]["data"]) == 5
    worst = report.table("seed")[0]
    status, out, _ = command(capsys, judged.path, "enjoy", "--seed", worst["seed"], "--format", "gif")
    assert status == 0 and float(re.search(r"return (\S+),", out[0])[1]) == pytest.approx(
        float(worst["return"]), abs=1e-3
    )


def test_episodes_are_paired_and_replayed_whatever_an_env_draws(tmp_path, capsys):
    changes = {"env.name": f"{FILE}:Coins", "meta.eval.episodes": 40, "meta.test.episodes": 40}
    spec = spec_for("Random", changes | {"env.kwargs.prize": 0, "meta.baselines": rules(one="take_all")}, 30)
    run = lab.run(spec, data_dir=tmp_path)
    assert run.summary.filter(like="gain.one").to_numpy().tolist() == [[0] * 6] and run.summary["score"][0]
    for worst in json.loads((run.path / "t0/behaviour.json").read_text("utf-8"))["worst"][:2]:
        _, out, _ = command(capsys, run.path, "enjoy", "--seed", worst["seed"], "--format", "gif")
        assert float(re.search(r"return (\S+),", out[0])[1]) == pytest.approx(worst["return"], abs=1e-3)
    run = lab.run(spec_for("Random", changes | {"meta.baselines": rules(dice="by_chance")}, 30), data_dir=tmp_path)
    assert abs(run.summary["gain.dice"][0]) < 1


def test_traces_can_be_asked_for_or_left_out(tmp_path):
    for changes in ({"meta.traces": True}, {"meta.traces": False, "meta.test.episodes": 1}):
        run = lab.run(spec_for("Random", changes, 30), data_dir=tmp_path)
        assert (run.path / "t0/behaviour.json").exists() == changes["meta.traces"]


def test_a_rule_obeys_the_mask(tmp_path):
    spec = spec_for("Random", {"env.name": f"{FILE}:Coins", "env.kwargs.masked": True}, 30)
    with pytest.raises(lab.SpecError, match="gave 1, which the env's action mask forbids"):
        lab.run(pydash.set_(spec, "meta.baselines", rules(mine="take_all")), data_dir=tmp_path)
    run = lab.run(pydash.set_(spec, "meta.baselines", rules(mine="first_allowed")), data_dir=tmp_path)
    assert run.summary["gain.mine"][0] == 0


def test_a_rule_that_fails_late_loses_nothing(tmp_path):
    run = lab.run(spec_for("Random", {"meta.test.episodes": 2000, "meta.max_session": 2}, 30), data_dir=tmp_path)
    before, failed = (
        (run.path / "t0/test.csv").read_text("utf-8"),
        lab.resume(run, {"meta.baselines": rules(mine="fussy")}),
    )
    assert failed.status == "failed" and "fussy gave 7" in Report(run.path / "report.html").text
    assert (run.path / "t0/test.csv").read_text("utf-8") == before
    mended = lab.resume(run, {"meta.baselines.mine": f"{FILE}:choosy"})
    assert (mended.status, mended.record["tests"]) == ("done", 1) and "test_gain.mine" in mended.summary


def test_a_test_changes_nothing_and_is_played_once(tmp_path):
    plain = lab.run(spec_for(changes={"agent.algorithm.time_horizon": 100}), data_dir=tmp_path)
    changes = {
        "meta.test": {"env": {"kwargs": {"euros": -1}}, "episodes": 5},
        "meta.baselines": rules(dice="by_chance"),
    }
    run = lab.run(spec_for(changes=changes | {"agent.algorithm.time_horizon": 100}), data_dir=tmp_path)
    assert results(run.path) == results(plain.path) and lab.resume(run).record["tests"] == 1
    assert "played 2 times" in Report(lab.resume(run, {"env.max_frame": 700}).path / "report.html").text
    late = lab.resume(plain, changes)
    assert len(pd.read_csv(late.path / "t0/test.csv")) == 3 and late.summary["test_score"][0] <= 0
    assert not (
        lab.run(spec_for(changes=changes | {"agent.algorithm.time_horizon": 100}), "dev", tmp_path).path / "t0/test.csv"
    ).exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"meta.baselines": rules(mine="broken")}, r"meta\.baselines: .*broken raised.*tariff"),
        ({"meta.baselines": rules(mine="wild")}, r"wild gave 7, which is not in the action space"),
        ({"meta.baselines": rules(mine="choosey")}, "Did you mean 'choosy'"),
        ({"meta.baselines": {"mine": "nowhere.py:rule"}}, r"nowhere\.py"),
        ({"env.constraints": {"cost": 1}, "env.kwargs.silent": True}, r"env\.constraints\.cost: .*did not put it"),
        ({"env.constraints": {"cost": 1}, "env.kwargs.least": float("inf")}, "has to be finite"),
        ({"env.constraints": {"cost": 1}, "meta.eval": {"episodes": 0}}, "Turn evaluation on"),
        ({"meta.test.env.kwargs.size": 2}, r"meta\.test\.env: .*not those of the training env"),
    ],
)
def test_bad_input_is_refused_before_training(tmp_path, changes, message):
    with pytest.raises(lab.SpecError, match=message):
        lab.run(spec_for(changes=changes), data_dir=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("algorithm", "kind", "frames", "euros", "tonnes"),
    [("PPO", "Discrete", 60_000, 1e4, 1e-3), ("SAC", "Box", 6000, 1e-3, 1), ("Auto", "Discrete", 5000, 1, 1e4)],
)
def test_it_finds_the_constrained_optimum_in_any_units(tmp_path, algorithm, kind, frames, euros, tonnes):
    changes = {"env.kwargs": {"kind": kind, "euros": euros, "tonnes": tonnes, "size": 2}, "meta.max_session": 2}
    changes |= {"env.constraints": {"cost": 3 * tonnes}, "meta.eval": {"episodes": 200}}
    run = lab.run(spec_for(algorithm, changes, frames), data_dir=tmp_path)
    last = run.eval.groupby("session").last().mean()
    assert last["info.cost"] / tonnes == pytest.approx(2.85, abs=0.5)
    for session, rows in run.eval.groupby("session"):
        within = rows[rows["info.cost"] <= 3.000001 * tonnes]
        assert lab.load_policy(run, session=session).frame == within["frame"][within["return"].idxmax()]
        assert within["return"].max() / euros > 0.8 * optimum(3)
    inputs = json.loads((run.path / "t0/behaviour.json").read_text("utf-8"))["inputs"]
    assert inputs["offer <b>"] > 2 * inputs["noise"] and run.findings.empty


def test_prices_are_the_same_in_any_units_and_stay_at_0_within_the_limit():
    prices = Prices(2, [3.0, 50.0]), Prices(2, [3e6, 50e-4])
    for frame, cost in enumerate([9, 8, 5, 2, 4, 3.5], start=1):
        prices[0].adjust(1, frame, 7.0, np.array([cost, 1.0]))
        prices[1].adjust(1, frame, 7e-3, np.array([cost * 1e6, 1e-4]))
    assert prices[0].price[1, 0, 0] > 0 and np.count_nonzero(prices[0].price) == 1
    np.testing.assert_allclose(prices[1].price * 1e9, prices[0].price)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_an_array_env_is_charged_inside_its_compiled_round(tmp_path, algorithm):
    changes = {"env.constraints": {"cost": 1}, "meta.cores": 1, "meta.traces": False}
    spec = small_spec(algorithm, "NoisyBattery", changes | {"meta.imports": [FILE.replace("limited", "array")]})
    whole, eager = (lab.run(pydash.set_(spec, "meta.compile", on), data_dir=tmp_path).train for on in (True, False))
    free = lab.run(pydash.set_(spec, "env.constraints.cost", 1e3), data_dir=tmp_path).train
    assert whole["price.cost"].max() > 0 == free["price.cost"].max()
    np.testing.assert_allclose(whole["reward_unit"], eager["reward_unit"], rtol=0.02)
    assert whole["reward_unit"].iloc[-1] > 1.2 * free["reward_unit"].iloc[-1]


def test_a_limit_that_cannot_be_kept_is_reported(tmp_path):
    run = lab.run(spec_for("DQN", {"env.constraints": {"cost": 3}, "env.kwargs.least": 1}, 1200), data_dir=tmp_path)
    assert run.findings["kind"][0] == "over_limit" and "In 3 of 3 sessions" in run.findings["message"][0]
    with pytest.warns(lab.SpecWarning, match="no policy of its session kept within"):
        lab.load_policy(run)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "Stride", "SIL"])
def test_limits_resume_exactly_and_owe_nothing_to_other_sessions(tmp_path, algorithm):
    changes = {"env.constraints": {"cost": 1}, "env.kwargs.least": 0.05, "meta.cores": 1, "meta.traces": False}
    spec = small_spec(algorithm, f"{FILE}:Offers", changes)
    whole, parts = lab.run(spec, data_dir=tmp_path), lab.run(spec, data_dir=tmp_path, callback=stop_at(120))
    assert results(lab.resume(parts).path) == results(whole.path) and whole.train["price.cost"].max() > 0
    wider = lab.run(lab.load_spec(spec, overrides={"meta.max_session": 3}), data_dir=tmp_path)
    assert results(wider.path, [1]) == results(whole.path, [1])


def test_a_rule_is_recorded_or_cloned(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = spec_for(
        "BC", {"meta.baselines": rules(mine="choosy"), "agent.demos": "mine", "meta.max_session": 1}, 60_000
    )
    policy = lab.load_policy(run := lab.run(spec))
    assert policy.act(np.float32([[0.1], [0.6], [0.8], [0.95]])).tolist() == [0, 0, 1, 1]
    _, out, _ = command(capsys, run.path, "record", "--baseline", "mine", "--episodes", 3)
    data = np.load(out[-1])
    assert data["actions"].tolist() == (data["observations"][:, 0] > 0.7).tolist() and len(data["actions"]) == 30
    limited = spec_for("Auto", {"meta.baselines": rules(mine="choosy"), "env.constraints": {"cost": 3}})
    with pytest.raises(lab.SpecError, match="array costs"):
        lab.run(lab.load_spec(limited, overrides={"agent.demos": out[-1]}))
    run = lab.run(lab.load_spec(limited, overrides={"agent.demos": lab.record(limited, 5, baseline="mine")}))
    assert np.load(lab.record(run, 2, "npz"))["costs"].shape == (20, 1)


def test_a_search_and_a_study_choose_within_the_limit_and_test_only_what_they_chose(tmp_path, shared_ray):
    changes = {"env.constraints": {"cost": 3}, "meta.baselines": rules(mine="choosy"), "meta.test.episodes": 4}
    changes |= {"meta.max_session": 2, "agent.demos": "all", "meta.baselines.all": f"{FILE}:take_all"}
    spec = spec_for("BC", changes | {"meta.baselines.few": f"{FILE}:FirstTwo", "meta.search_retrain": 1}, 20_000)
    spec["meta"]["eval"]["episodes"], spec["env"]["constraints"]["cost"] = 20, 5
    run = lab.run(spec | {"search": {"agent.demos__grid_search": ["all", "mine"]}}, "search", tmp_path)
    assert run.summary["score"][0] > run.summary["score"][1] and run.ranked[0].number == 1
    assert [file.parent.name for file in run.path.glob("t*/test.csv")] == ["t1"]
    with pytest.raises(lab.SpecError, match=r"meta\.baselines\.more: cannot change"):
        lab.resume(run, {"meta.baselines.more": f"{FILE}:choosy"})
    assert lab.resume(run, {"meta.test.env.kwargs.bonus": 100}).summary["test_score"][1] > 1000
    ranking = Report(run.path / "report.html").table("Rank")
    assert [row["Trial"] for row in ranking] == ["1", "0", "Rule: mine", "Rule: all", "Rule: few"]
    variants = {"greedy": {}, "careful": {"agent.demos": "mine"}}
    study = lab.run(spec | {"study": {"variants": variants}}, "study", tmp_path)
    report = Report(study.path / "report.html")
    assert len(list(study.path.glob("t*/test.csv"))) == 2 and "Rule: few" in (study.path / "table.md").read_text(
        "utf-8"
    )
    assert re.search(r"the best is careful.*greedy: In the test.*over the limit of 5", report.text, re.DOTALL)
    assert "In the test" in Report(lab.compare([run, study], tmp_path).path / "report.html").text
