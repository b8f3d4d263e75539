"""The user's own metrics, a score of their choice, a test split and curricula."""

import copy
import json

import pytest
from group_kit import advance, finish, hasty, raw_spec, reports
from synthetic_runs import edit, train_run

import lab
from lab.cli import main
from lab.env.parallel import Helpers
from lab.results.comparison import ComparisonResult
from lab.spec.resolve import resolve
from lab.train.checks import check, spaces_of
from lab.train.group import SessionGroup

pytest.importorskip("pettingzoo")
STEPS = {"name": "applied_envs:Steps", "num_envs": 2, "max_frame": 60}
META = {"log_frequency": 6, "eval": {"episodes": 2, "frequency": 30}}


def started(env, meta=None, saved=None, **settings):
    spec = resolve(raw_spec(hasty("DQN"), STEPS | env, META | (meta or {})))
    (group := SessionGroup(spec, spaces_of(spec), range(2), **settings)).start(saved)
    return group


def column(events, kind, name):
    return [row.values[name] for row in reports(events, kind)]


@pytest.mark.parametrize(("how", "value"), [("sum", 6), ("mean", 2), ("last", 3), ("min", 1), ("max", 3)])
def test_values_from_info_reach_both_logs(how, value):
    events = finish(started({"log_info": {"count": how, "deep.cost": "max"}}))
    for kind in ("train", "eval"):
        assert set(column(events, kind, "info.count")) == {value} and set(column(events, kind, "info.is_success")) == {
            1
        }
        assert 0 <= min(column(events, kind, "info.deep.cost")) <= 1


def test_a_curriculum_is_set_before_each_reset_and_evaluation_plays_its_end_unless_told_otherwise():
    env = {"log_info": {"level": "last"}, "curriculum": {"level": {"start_val": 0, "end_val": 0.6}}}
    events = finish(started(env))
    assert column(events, "train", "info.level") == pytest.approx([0.06 * k for k in range(10)])
    assert column(events, "eval", "info.level") == [0.6, 0.6] and column(events, "train", "curriculum.level")[-1] == 0.6
    told = {"eval": META["eval"] | {"env": {"curriculum": {"level": 2}, "kwargs": {"pay": 10}}}}
    assert column(finish(started(env, told)), "eval", "return") == [90, 90]


@pytest.mark.parametrize("helpers", [0, 1])
def test_an_env_that_adapts_learns_the_frame_and_the_latest_evaluation_also_across_a_resume(helpers):
    env, others = {"log_info": {"level": "last"}, "wrappers": ["applied_envs:Adapting"]}, Helpers(helpers, [])
    try:
        group = advance(started(env, helpers=others if helpers else None), 15)
        list(group.report())
        resumed = started(env, saved=copy.deepcopy(advance(group, 4).state_dict()))
        list(resumed.report()), list(group.report())
        ours, theirs = (column(finish(one), "train", "info.level") for one in (resumed, group))
    finally:
        others.close()
    assert not resumed.envs.inexact and ours == theirs == pytest.approx([3.036, 3.042, 3.048, 3.054])


@pytest.mark.parametrize(("mode", "best"), [("max", 9), ("min", 1)])
def test_the_score_picks_the_best_policy(mode, best):
    group = started({"log_info": {"level": "last"}}, {"score": {"name": "info.level", "mode": mode}})
    for level in (5, 9, 1, 5):
        group.spec.meta.eval.env["curriculum"] = {"level": level}
        list(group._evaluate([0], 1))
    assert group.sessions[0].policies["best"]["return"] == best


def test_the_lowest_score_leads_a_comparison(tmp_path):
    runs = [
        train_run(tmp_path / name, scores, name=name)
        for name, scores in (("dear", [90, 91, 92, 93]), ("cheap", [1, 2, 3, 4]))
    ]
    for file in tmp_path.rglob("spec.json"):
        edit(file, {"meta.score": {"name": "return", "mode": "min"}})
    result = ComparisonResult(runs)
    assert [one.contrast.mark for task in result.outcomes.values() for one in task] == ["worse", "best"]
    assert [round(result.aggregates[variant]["mean"].value, 1) for variant in result.variants] == [0, 1]


@pytest.mark.parametrize(
    ("env", "meta", "message"),
    [
        ({"log_info": {"cuont": "sum"}}, {}, "env.log_info.cuont: .* did not put it in the info .* 'count'"),
        ({"log_info": {"count": "sum"}, "kwargs": {"text": True}}, {}, r"env.log_info: .* info\['count'\] is 'x'"),
        ({}, {"score": "info.count"}, "meta.score: .* Add 'count' to env.log_info"),
        ({}, {"score": "length", "eval": {"episodes": 0}}, "Turn evaluation on"),
        ({}, {"eval": {"env": {"kwargs": {"size": 2}}}}, "meta.eval.env: gives an env whose observations"),
        ({}, {"eval": {"env": {"kwargs": {"sise": 2}}}}, "meta.eval.*env.kwargs"),
        ({}, {"eval": {"env": {"num_envs": 2}}}, "meta.eval.env.num_envs: cannot differ"),
        ({"curriculum": {"levle": 1}}, {}, "env.curriculum.levle: neither the env nor a wrapper has it. .*'level'"),
    ],
)
def test_bad_input_is_refused_before_any_work(env, meta, message):
    with pytest.raises(lab.SpecError, match=message):
        check(resolve(raw_spec(hasty("DQN"), STEPS | env, meta)), here=True)


@pytest.mark.slow
def test_a_run_reports_its_metrics_and_its_test_split_and_eval_scores_every_session_elsewhere(tmp_path, capsys):
    meta = {"max_session": 2, "score": "info.count", "eval": {"episodes": 1, "env": {"kwargs": {"pay": 10}}}}
    run = lab.run(raw_spec(hasty("DQN"), STEPS | {"log_info": {"count": "sum"}}, meta), data_dir=tmp_path)
    assert run.summary[["score", "return", "info.is_success", "scored_by"]].iloc[0].tolist() == [6, 30, 1, "info.count"]
    assert "from the evaluation env (kwargs.pay=10)" in (run.path / "report.html").read_text("utf-8")
    assert (run.path / "graph" / "info.png").is_file()
    for words, mean in (([], 30), (["-s", "env.kwargs.pay=2"], 6)):
        assert main([str(run.path), "eval", "--session", "all", "--episodes", "2", *words]) == 0
        assert f"mean return {mean}, 95% interval [{mean}, {mean}], over 2 session(s)" in capsys.readouterr().out
    assert json.loads((run.path / "eval" / "t0_s1_best.json").read_text("utf-8"))["episodes"][0]["info.count"] == 6
    with pytest.raises(lab.SpecError, match="would mix two tasks"):
        lab.resume(run.path, {"meta.eval.env.kwargs.pay": 3})
