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
BITS = {"name": "goal_envs:BitFlip", "kwargs": {"bits": 2}, "max_t": 3, "num_envs": 4}


def in_env_units(agent):
    """A sample, with its rewards scaled back."""
    batch, scale = agent.algorithm.memory.sample(agent.algorithm.random), agent.rewards.scale
    return batch._replace(reward=(batch.reward * torch.from_numpy(scale.unit)).float()) if scale else batch


def sampled(steps, env=None, **options):
    """The place, achieved goal and desired goal of each sample's last frames before and after, and the sample."""
    memory = {"name": "HindsightReplay", "batch_size": 3000, "max_size": 22} | options
    agent = advance(start({"name": "DQN", "gamma": 0.5}, LINE | (env or {}), memory=memory), steps).agent
    batch = in_env_units(agent)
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
        env = {"name": "goal_envs:BitFlip", "num_envs": 16, "max_t": 12, "max_frame": 16_000}
        net = {"hid_layers": [128], "polyak_coef": 0.05, "optim_spec": {"lr": 0.005}}
        algorithm, meta = (
            {"name": "DQN", "gamma": 0.9, "training_iter": 1},
            {"eval": {"episodes": 30, "frequency": 1e6}},
        )
        events = finish(start(algorithm, env, 1, meta, memory=memory, net=net))
        return reports(events, "eval")[-1].values["info.is_success"]

    assert success("HindsightReplay") > 0.9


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


@pytest.mark.parametrize("bound", [{"min_reward": -np.e / 9}, {"max_reward": -0.5}])
def test_a_wrapper_that_clips_rewards_is_followed(bound):
    """Either leaves two levels of reward, which a relabelled step must have too."""
    env = BITS | {"wrappers": [{"name": "ClipReward", "kwargs": bound}]}
    assert_close(
        replayed(env).reward.round(decimals=6).unique(), [bound.get("min_reward", -1), bound.get("max_reward", 0)]
    )


def replayed(env, steps=60):
    spec = resolve(raw_spec("DQN", env, memory={"name": "HindsightReplay", "batch_size": 2000}))
    group = SessionGroup(spec, check(spec, here=True)[0], [0])
    group.start(None)
    return in_env_units(advance(group, steps).agent)


def test_success_is_seen_to_end_episodes_without_compute_terminated():
    batch = replayed(BITS)
    assert torch.equal(batch.reward == 0, batch.discount == 0) and 0.2 < (batch.reward == 0).float().mean() < 0.8


@pytest.mark.parametrize(
    ("name", "wrapper", "rewards"),
    [
        ("BitFlip", "Tenth", [-0.1, 0]),
        ("Dial", None, [-1, 0]),
        ("Ruler", "UnitGoals", [-1, 0]),
        ("Effort", None, [-1.25, -1, -0.25, 0]),
    ],
    ids=["scaled rewards", "Discrete goals", "scaled goals", "a reward that reads info"],
)
def test_a_relabelled_step_is_paid_as_the_wrapped_env_would_pay_it(name, wrapper, rewards):
    wrappers = [f"goal_envs:{wrapper}"] if wrapper else []
    batch = replayed(BITS | {"name": f"goal_envs:{name}", "wrappers": wrappers})
    assert_close(batch.reward.round(decimals=6).unique(), rewards)
    achieved, desired = batch.next_obs.chunk(2, -1)
    assert torch.equal((achieved == desired).all(-1), batch.reward > -0.05 if name != "Effort" else batch.reward > -1)


@pytest.mark.parametrize("wrapper", ["NormalizeReward", "goal_envs:HalfAGoal"])
def test_a_wrapper_that_hindsight_cannot_follow_is_refused(wrapper):
    with pytest.raises(lab.SpecError, match=r"HindsightReplay: .*(in proportion|two goals differently)"):
        replayed(BITS | {"name": "goal_envs:Ruler", "wrappers": [wrapper]})
