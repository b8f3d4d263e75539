"""A score is of the final task and of whole episodes, from seeds that chose nothing."""

import numpy as np
import pytest
from group_kit import advance, finish, hasty, raw_spec, reports, start
from resume_kit import no_report  # noqa: F401

import lab
from lab.cli import main

pytest.importorskip("pettingzoo")
EASY_AT_FIRST = {"curriculum": {"difficulty": {"start_val": 0, "end_val": 1, "end_step": 400}}}


def env_of(name, frames, kwargs=None, **env):
    return {"name": f"misleading_envs:{name}", "kwargs": kwargs or {}, "max_frame": frames, **env}


def trained(folder, env, algorithm="Random", **meta):
    return lab.run(raw_spec(algorithm, env, {"max_session": 1, "cores": 1} | meta), data_dir=folder)


def test_an_episode_that_would_end_is_played_to_its_end():
    events = finish(start("Random", env_of("Steps", 2, {"length": -1}, max_t=40_000), 1, {"eval": {"episodes": 1}}))
    assert reports(events, "eval")[-1].values["return"] == 40_000


def test_the_first_episodes_to_end_do_not_meet_a_goal():
    group = start("Random", env_of("ShortOrLong", 2560, num_envs=256), 1, {"stop_at_return": -20})
    finish(group)
    assert (group.sessions[0].status, group.frame) == ("done", 2560)


def test_a_goal_that_is_met_stops_the_session():
    group = start("Random", env_of("ShortOrLong", 10**6, num_envs=4), 1, {"stop_at_return": -70})
    finish(group)
    assert group.sessions[0].status == "stopped" and group.frame < 10_000


def test_a_standing_is_not_that_of_the_short_episodes():
    group = advance(start("Random", env_of("ShortOrLong", 10**4, num_envs=256), 2, {"eval": {"episodes": 100}}), 4)
    assert [standing.score for standing in group.standings(1024)] == pytest.approx([-50, -50], abs=15)


def test_there_is_no_standing_before_a_trial_has_learned_for_a_while():
    group = start({"name": "DQN", "training_start_step": 90}, {"name": "CartPole-v1", "num_envs": 1})
    assert [len(list(advance(group, 50).standings(group.frame))) for _ in range(5)] == [0, 0, 0, 2, 2]


@pytest.mark.parametrize("meta", [{"stop_at_return": 0.9}, {"eval": {"episodes": 0}}], ids=str)
def test_a_curriculums_easy_stage_decides_nothing(meta):
    group = start("Random", env_of("Staged", 600, **EASY_AT_FIRST), 1, meta | {"log_frequency": 50})
    events, [session] = finish(group), group.sessions
    assert reports(events, "train")[0].values["return"] == 1 and (session.status, session.frame) == ("done", 600)
    assert reports(events, "eval")[-1].values["return"] == session.policies["best"]["return"] == 0


@pytest.mark.slow
def test_the_interval_over_sessions_holds_the_true_score(tmp_path, capsys):
    run, held = trained(tmp_path, env_of("Luck", 4), max_session=4), []
    for seed in range(40):
        assert main([str(run.path), "eval", "--session", "all", "--episodes", "5", "-s", f"meta.seed={seed}"]) == 0
        low, high = map(float, capsys.readouterr().out.rpartition("[")[2].partition("]")[0].split(","))
        held.append(low < 0 < high)
    assert np.mean(held) >= 0.85


@pytest.mark.slow
def test_a_missing_score_has_its_cause_named(tmp_path, capsys):
    meta = {"max_session": 8, "score": "info.rare", "eval": {"episodes": 2}}
    run = trained(tmp_path, env_of("Rarely", 400, log_info={"rare": "last"}), **meta)
    assert np.isnan(run.summary.score[0])
    assert "none of its last evaluation's episodes had info.rare" in capsys.readouterr().err


@pytest.mark.slow
def test_a_longer_run_keeps_the_evaluation_that_ended_the_shorter(tmp_path):
    run = trained(tmp_path, env_of("Luck", 41, num_envs=1), eval={"frequency": 20, "episodes": 2})
    before, longer = run.eval, lab.resume(run.path, {"env.max_frame": 80})
    assert list(longer.eval.frame) == [20, 40, 41, 60, 80] and longer.eval[:3].equals(before)
    with pytest.raises(lab.SpecError, match=r"meta\.eval\.max_t"):
        lab.resume(run.path, {"env.max_frame": 100, "meta.eval.max_t": 10})


@pytest.mark.slow
def test_units_do_not_change_under_what_was_learned(tmp_path):
    schedule = [{"frame": 20, "values": {"env.reward_scale": 10}}]
    with pytest.raises(lab.SpecError, match="reward_scale"):
        trained(tmp_path, env_of("Steps", 40), "DQN", value_schedule=schedule)
    narrow = trained(tmp_path, env_of("Lever", 16), hasty("PPO"))
    with pytest.raises(lab.SpecError, match=r"init_from.*bounds"):
        trained(tmp_path, env_of("Lever", 16, {"bound": 10}), hasty("PPO"), init_from=str(narrow.path))
