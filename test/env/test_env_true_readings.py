"""What is logged and learned is what the env meant, where a careless reading would give something else."""

import numpy as np
import pytest
from group_kit import finish, hasty, raw_spec, reports
from resume_kit import no_report  # noqa: F401

import lab
from lab.spec.resolve import resolve
from lab.train.checks import check
from lab.train.group import SessionGroup

pytest.importorskip("pettingzoo")
import misleading_envs  # noqa: F401

NET = {"hid_layers": [16], "optim_spec": {"name": "Adam", "lr": 0.01}}
META = {"max_session": 1, "eval": {"episodes": 20, "frequency": 10**6}}


def env_of(name, frames=200, kwargs=None, **env):
    return {"name": f"misleading_envs:{name}", "kwargs": kwargs or {}, "max_frame": frames, "num_envs": 4, **env}


def started(algorithm, env, net=NET):
    spec = resolve(raw_spec(hasty(algorithm), env, META, **({} if algorithm == "Random" else {"net": net})))
    group = SessionGroup(spec, check(spec, here=True)[0], [0], compiled=True)
    group.start()
    return group


def last_rows(group):
    events = finish(group)
    assert not group.sessions[0].failure
    return [reports(events, kind)[-1].values for kind in ("train", "eval")]


@pytest.mark.parametrize("nested", [False, True])
def test_a_mask_follows_the_order_of_a_dict_and_gymnasiums_rule_for_bits(nested):
    training, _ = last_rows(started("PPO", env_of("Orders", 60, {"nested": nested})))
    assert 0 < training["return"] < 3  # the env refuses all but the free bit


def test_a_skipped_frame_counts_in_a_metric():
    env = env_of("Steps", 240, {"length": 12}, frame_skip=4, log_info={"cost": "sum"})
    assert [(row["length"], row["info.cost"]) for row in last_rows(started("Random", env))] == [(3, 12)] * 2


def test_the_time_limit_that_gym_make_takes_is_taken():
    env = env_of("Steps", kwargs={"length": 12, "max_episode_steps": 5})
    assert [row["return"] for row in last_rows(started("Random", env))] == [5, 5]


def test_pay_after_an_agent_has_left_is_learned():
    assert last_rows(started("PPO", env_of("Bequest", 1200)))[1]["return"] == 2.5
    group = started("DQN", env_of("Bequest", 2400))
    assert last_rows(group)[1]["return"] == 2.5


@pytest.mark.parametrize("algorithm", [{"name": "PPO", "time_horizon": 16}, "Reinforce"], ids=str)
def test_pay_after_an_agent_has_left_reaches_its_earlier_moves(algorithm):
    assert last_rows(started(algorithm, env_of("Legacy", 2400)))[1]["return"] == 2.5


@pytest.mark.parametrize("member", ["action_masks", "action_mask"])
def test_a_mask_that_exists_only_after_a_reset_is_obeyed(member):
    assert [
        row["return"] for row in last_rows(started("Random", env_of("MaskFromReset", 200, {"member": member})))
    ] == [1, 1]


def test_a_mask_that_an_env_forwards_is_obeyed():
    assert [row["return"] for row in last_rows(started("Random", env_of("Forwarding")))] == [1, 1]


def test_a_step_that_a_wrapper_hides_counts_in_a_metric():
    wrappers = [{"name": "MaxAndSkipObservation", "kwargs": {"skip": 4}}]
    env = env_of("Steps", 240, {"length": 12}, wrappers=wrappers, log_info={"cost": "sum"})
    assert [(row["length"], row["info.cost"]) for row in last_rows(started("Random", env))] == [(3, 12)] * 2


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (env_of("Unsorted"), "allows no 'verb' if it is in the order of the action space, item, verb"),
        (env_of("SaysItOnce"), "'a' is no longer flagged so"),
        (env_of("Frozen", curriculum={"config.slope": 1}), "env.curriculum.config.slope: cannot be set"),
    ],
)
def test_what_would_have_to_be_guessed_is_refused(env, message):
    with pytest.raises(lab.SpecError, match=message):
        started("PPO", env)


def test_a_player_goes_on_when_the_other_is_done():
    assert [row["return"] for row in last_rows(started("PPO", env_of("Uneven")))] == [6, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        env_of("Reading", 1500, wrappers=["NormalizeObservation"]),
        env_of("Reading", 1500, {"offset": 1e8}, normalize_obs=True),
    ],
    ids=["a wrapper's statistics", "one bit on top of 1e8"],
)
def test_a_small_signal_on_a_large_reading_is_seen_in_evaluation_and_by_the_saved_policy(env, tmp_path):
    run = lab.run(raw_spec(hasty("PPO"), env, META, net=NET), data_dir=tmp_path)
    assert run.summary.score[0] == 1
    policy = lab.load_policy(run.path)
    env = policy.make_env()
    assert [env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(12)] == [1] * 12


@pytest.mark.slow
def test_a_mask_that_comes_late_is_obeyed(tmp_path):
    run = lab.run(raw_spec("Random", env_of("LateMask", 400, {"length": 30}), META), data_dir=tmp_path)
    assert set(run.train["return"].dropna()) == {0} == set(run.summary.score)


@pytest.mark.slow
def test_a_late_draw_from_a_global_generator_gives_the_same_on_any_cores(tmp_path):
    env = env_of("LateDraw", 400, {"length": 30})
    runs = [
        lab.run(raw_spec("Random", env, META | {"max_session": 2, "cores": cores}), data_dir=tmp_path)
        for cores in (1, 2)
    ]
    alone, apart = (run.train.sort_values(["session", "frame"])["return"].dropna().tolist() for run in runs)
    assert alone == apart and len(set(alone)) == len(alone) > 1


def test_ales_vector_env_logs_the_games_score_and_learns_from_its_sign():
    pytest.importorskip("ale_py")
    env = {"name": "ale_py.vector_env:AtariVectorEnv", "kwargs": {"game": "space_invaders"}, "max_frame": 600}
    group = started("Random", env | {"num_envs": 1})
    rewards = {float(group.envs.step(np.ones((1, 1), np.int64)).reward[0, 0]) for _ in range(200)}
    assert max(rewards) >= 5 and group.spec.env.reward_scale == "sign"


def test_a_users_weights_are_left_as_they_were_loaded():
    body = started("PPO", "CartPole-v1", {"type": "Pretrained"}).agent.algorithm.actor.models(0)[0].body
    assert {float(value) for values in body.parameters() for value in values.detach().flatten()} == {0.25}


@pytest.mark.slow
def test_rainbows_support_grows_to_the_returns():
    group = started({"name": "Rainbow", "atoms": 51}, env_of("Gamble", 4000))
    assert last_rows(group)[1]["return"] > 25


@pytest.mark.parametrize("random_share", [0, 1])
def test_a_time_limit_counts_the_learners_moves_against_any_opponent(random_share):
    env = {"name": "every_kind:InTurns", "max_t": 2, "max_frame": 200, "self_play": {"random_share": random_share}}
    assert [(row["length"], row["return"]) for row in last_rows(started("PPO", env))] == [(2, 11)] * 2
