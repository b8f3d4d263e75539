"""Hindsight replay, on a line whose every relabelled step has a known reward and ending."""

import copy

import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, finish, hasty, raw_spec, reports, start, weights

import lab
from lab.spec.resolve import resolve
from lab.testing import check_isolation
from lab.train.checks import check
from lab.train.group import SessionGroup

LINE = {"name": "goal_envs:Line", "num_envs": 2}


def sampled(steps, env=None, **options):
    """The place, achieved goal and desired goal of each sample's last frames before and after, and the sample."""
    memory = {"name": "HindsightReplay", "batch_size": 3000, "max_size": 22} | options
    agent = advance(start({"name": "DQN", "gamma": 0.5}, LINE | (env or {}), memory=memory), steps).agent
    batch = agent.algorithm.memory.sample(agent.algorithm.random)
    keys = [leaf.path[0] for leaf in agent.spaces.observations.leaves]
    return *(dict(zip(keys, obs[..., -3:].unbind(-1), strict=True)) for obs in (batch.obs, batch.next_obs)), batch


@pytest.mark.parametrize("steps", [3, 8, 30], ids=["in the first episode", "at an end", "after the ring has wrapped"])
def test_reward_and_termination_are_worked_out_for_a_goal_from_the_episodes_future(steps):
    before, after, batch = sampled(steps)
    goal, kept = before["desired_goal"], before["desired_goal"] == 99
    assert torch.equal(goal, after["desired_goal"]) and kept.float().mean() == pytest.approx(0.2, abs=0.02)
    ahead = (goal - after["achieved_goal"])[~kept]
    assert ahead.min() == 0 and (ahead + after["observation"][~kept]).max() == min(steps, 4)
    reached, crashed = goal == after["achieved_goal"], after["observation"] == 4
    assert_close(batch.reward, -1.0 * ~reached - 10 * crashed)  # the crash costs the same whatever the goal
    assert_close(batch.discount, 0.5 * ~(reached | crashed))


@pytest.mark.parametrize(("strategy", "places"), [("final", {4}), ("episode", {1, 2, 3, 4})])
def test_other_strategies(strategy, places):
    before, _, _ = sampled(8, strategy=strategy, goals=1)
    goal, kept = before["desired_goal"], before["desired_goal"] == 99
    assert kept.float().mean() == pytest.approx(0.5, abs=0.03)
    assert torch.equal(goal[~kept] // 10, before["achieved_goal"][~kept] // 10)
    assert set((goal[~kept & (before["observation"] == 3)] % 10).tolist()) == places


def test_a_sum_of_scaled_rewards_stops_where_the_new_goal_is_reached_and_a_stack_shows_that_goal_throughout():
    before, after, batch = sampled(8, {"reward_scale": 2, "frame_op": "concat", "frame_op_len": 2}, n_step=3)
    assert torch.equal(batch.obs[..., 1], batch.obs[..., 4])
    first = before["observation"] == 0
    found = torch.stack([before["desired_goal"] % 10, after["observation"], batch.reward, batch.discount], -1)[first]
    expected = {(1, 1, 0, 0), (2, 2, -2, 0), (3, 3, -3, 0), (4, 3, -3.5, 0.125), (9, 3, -3.5, 0.125)}
    assert set(map(tuple, found.tolist())) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rewards differ")  # the isolation check scales some
@pytest.mark.parametrize("algorithm", ["DQN", "TQC"])
def test_sessions_stay_apart_and_resume_exactly(algorithm):
    env, memory = LINE | {"kwargs": {"continuous": algorithm == "TQC"}}, {"name": "HindsightReplay", "max_size": 14}
    check_isolation({"algorithm": hasty(algorithm), "memory": memory}, env, frames=40)
    whole = advance(start(hasty(algorithm), env, memory=memory), 10)
    resumed = SessionGroup(whole.spec, whole.spaces, range(2))
    resumed.start(copy.deepcopy(whole.state_dict()))
    assert torch.equal(*(weights(advance(group, 9)) for group in (whole, resumed)))


@pytest.mark.slow
def test_bit_flipping_is_learned_though_chance_almost_never_finds_the_goal():
    def success(memory):
        env = {"name": "goal_envs:BitFlip", "num_envs": 16, "max_t": 12, "max_frame": 12_000}
        net = {"hid_layers": [128], "polyak_coef": 0.05, "optim_spec": {"lr": 0.005}}
        algorithm, meta = (
            {"name": "DQN", "gamma": 0.9, "training_iter": 1},
            {"eval": {"episodes": 30, "frequency": 1e6}},
        )
        events = finish(start(algorithm, env, 1, meta, memory=memory, net=net))
        return reports(events, "eval")[-1].values["info.is_success"]

    assert success({"name": "HindsightReplay", "success_reward": -0.5}) > 0.9


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "needs a goal env of one agent"),
        ("goal_envs:NeedsInfo", "could not work out a reward and a termination: KeyError: 'effort'"),
        (LINE | {"frame_skip": 2}, "env.frame_skip: a sum of rewards cannot be worked out again"),
    ],
)
def test_an_env_that_cannot_judge_goals_is_refused(env, message):
    with pytest.raises(lab.SpecError, match=message):
        check(resolve(raw_spec("DQN", env, memory="HindsightReplay")), here=True)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("goal_envs:BitFlip", "success_reward: the env has no compute_terminated"),
        (LINE | {"wrappers": [{"name": "ClipReward", "kwargs": {"min_reward": -np.e / 9}}]}, "rewards differ from its"),
    ],
)
def test_what_may_be_relabelled_wrongly_draws_a_warning(env, message):
    with pytest.warns(lab.SpecWarning, match=message):
        check(resolve(raw_spec("DQN", env, memory="HindsightReplay")), here=True)


def test_a_wrapper_that_pays_more_for_success_draws_a_warning_when_it_first_does():
    bonus = {"name": "ClipReward", "kwargs": {"max_reward": -0.5}}
    env = {"name": "goal_envs:BitFlip", "kwargs": {"bits": 2}, "wrappers": [bonus], "max_t": 3}
    with pytest.warns(UserWarning, match="rewards differ from its compute_reward"):
        advance(start("DQN", env, memory="HindsightReplay"), 30)
