"""Env preprocessing, Atari, and what is logged and evaluated."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, counter, finish, hasty, reports, start, weights

from lab import SpecError
from lab.env.batch import EnvBatch
from lab.policy.scoring import greedy_episodes


def learned_from(group, steps):
    """The first session's next steps, as its memory gives them back."""
    ring = advance(group, steps).agent.algorithm.memory.ring
    transitions = ring.transitions(ring.latest_rows(steps))
    return type(transitions)(*(values[0] for values in transitions))


def episodes(env, frames):
    events = finish(start("Random", env | {"max_frame": frames}, meta={"log_frequency": 1, "eval": {"episodes": 0}}))
    return [(row.values["length"], row.values["return"]) for row in reports(events, "train") if "length" in row.values]


@pytest.mark.parametrize(
    ("env", "frames", "expected"),
    [
        (counter(), 9, [(3, 3)] * 3),
        (counter(length=5) | {"frame_skip": 2}, 6, [(3, 5)] * 2),
        (counter(length=50) | {"max_t": 4}, 8, [(4, 4)] * 2),
        (counter(length=50) | {"max_t": 4, "frame_skip": 3}, 4, [(4, 12)]),
        ({"name": "MountainCar-v0", "max_t": 230}, 230, [(230, -230)]),
        (counter() | {"wrappers": [{"name": "ClipReward", "kwargs": {"max_reward": 0.5}}]}, 3, [(3, 1.5)]),
        (counter() | {"reward_scale": 7, "normalize_reward": True}, 3, [(3, 3)]),
    ],
)
def test_logged_episodes_have_their_true_lengths_and_returns(env, frames, expected):
    assert episodes(env, frames) == expected


def test_max_t_truncates_and_does_not_terminate():
    steps = learned_from(start("DQN", counter(length=50) | {"max_t": 2}), 3)
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([False] * 3, [False, True, False])
    assert steps.next_obs.ravel().tolist() == [1, 2, 1]


def test_wrappers_apply_innermost_first():
    bounds = ({"min_reward": 5}, {"max_reward": 2})
    assert episodes(counter() | {"wrappers": [{"name": "ClipReward", "kwargs": kw} for kw in bounds]}, 3) == [(3, 6)]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (counter(lenght=3), r"env\.kwargs: .*lenght"),
        (counter() | {"wrappers": ["ClipRewards"]}, r"env\.wrappers\[0\]: .*Did you mean 'ClipReward'"),
        (counter() | {"image_downsize": [8, 8]}, "has no uint8 images"),
        (counter() | {"life_loss_info": True}, "Atari games only"),
    ],
)
def test_env_settings_that_cannot_apply_are_refused(env, message):
    with pytest.raises(SpecError, match=message):
        start("DQN", env)


@pytest.mark.parametrize(
    ("shaping", "expected"),
    [
        ({"reward_scale": "sign"}, [1, -1, 1]),
        ({"clip_reward": 8}, [8, -5, 8]),
        ({"reward_scale": 0.5, "clip_reward": [-1, 6]}, [5, -1, 6]),
    ],
)
def test_the_learner_sees_shaped_rewards(shaping, expected):
    assert learned_from(start("DQN", counter(rewards=[10, -5, 20]) | shaping), 3).reward.tolist() == expected


def test_rewards_are_divided_by_the_spread_of_the_discounted_return():
    env = counter(rewards=[10, -5, 20]) | {"normalize_reward": True}
    rewards = learned_from(start({"name": "A2C", "gamma": 0.5}, env), 30).reward
    assert_close(rewards[-1], 20 / np.std([10, 0, 20]))


def test_observations_are_standardised_then_clipped():
    group = advance(start({"name": "A2C", "training_frequency": 6}, counter() | {"normalize_obs": True}), 6)
    seen, _ = group.agent.algorithm.actor.reader(torch.tensor([0.0, 1, 1000]).expand(2, 3).unsqueeze(-1))
    assert_close(seen[0, :, 0], [-1 / np.std([0, 1, 2]), 0, 10])


def test_from_pixels_observes_the_rendered_frame():
    env = {"name": "CartPole-v1", "from_pixels": True, "image_downsize": [60, 40], "grayscale": False}
    group = start(hasty("DQN"), env, 1, net={"type": "ConvNet", "conv_hid_layers": [[2, 8, 8]]}, memory={"max_size": 9})
    before, screen = weights(group), advance(group, 12).envs.pool.adapters[0].env.render()
    expected = screen.reshape(40, 10, 60, 10, 3).mean((1, 3)).transpose(2, 0, 1)
    assert np.abs(group.envs.obs.reshape(3, 40, 60) - expected).max() <= 0.5 < expected.std()
    assert not torch.equal(weights(group), before)


SMALL = {"net": {"type": "ConvNet", "conv_hid_layers": [[2, 8, 8]], "fc_hid_layers": []}, "memory": {"max_size": 900}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ALE/Breakout-v5", "BreakoutNoFrameskip-v4"])
def test_an_atari_episode_is_a_whole_game_whose_lives_end_it_for_the_learner(name):
    pytest.importorskip("ale_py")
    group = start({"name": "DQN", "explore_var_spec": 1}, name, 1, **SMALL)
    ale = group.envs.pool.adapters[0].env.unwrapped.ale
    before = ale.getEpisodeFrameNumber()
    assert group.agent.algorithm.actor.reader.inputs.shape == (4, 84, 84)
    assert advance(group, 1) and ale.getEpisodeFrameNumber() == before + 4
    while not group.sessions[0].episodes:
        advance(group, 1)
    ring = group.agent.algorithm.memory.ring
    steps = ring.transitions(ring.latest_rows(group.frame))
    assert (steps.terminated.sum(), steps.first.sum(), steps.obs.dtype) == (5, 1, torch.uint8)
    assert group.sessions[0].unlogged["length"][0] == group.frame


def test_atari_fires_on_reset():
    pytest.importorskip("ale_py")
    envs = start("Random", "BreakoutNoFrameskip-v4", 1).envs
    assert any(envs.step(np.zeros((1, 1), int)).terminated.item() for _ in range(60))  # an unserved ball is never lost


@pytest.mark.parametrize("life_loss", [True, False])
def test_atari_rewards_are_clipped_for_the_learner_and_raw_in_the_log(life_loss):
    pytest.importorskip("ale_py")
    env = {"name": "ALE/Pong-v5", "wrappers": ["known_envs:ScriptedGame"], "life_loss_info": life_loss}
    group = start("DQN", env, 1, **SMALL)
    steps = learned_from(group, 3)
    assert (steps.reward.tolist(), steps.terminated.tolist()) == ([1, -1, 1], [False, life_loss, True])
    assert group.sessions[0].recent == [25]


def test_100_000_atari_transitions_fit_in_800_megabytes():
    pytest.importorskip("ale_py")
    group = start("DQN", {"name": "ALE/Pong-v5", "max_frame": 10**6}, 1, net=SMALL["net"])
    memory = advance(group, 2).agent.algorithm.memory
    held = sum(column.nbytes for column in memory.ring.columns.values())
    assert memory.options.max_size == 100_000
    assert 84 * 84 * 100_000 < held == memory.nbytes < 0.8e9


class Recording(gym.Wrapper):
    def __init__(self, env, record):
        super().__init__(env)
        self.record = record

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        self.record(tuple(observation))
        return observation, info


def test_every_env_starts_differently_and_the_same_on_a_rerun():
    def starts(seed):
        states = []
        wrapper = {"name": "test_env_steps:Recording", "kwargs": {"record": lambda state: states.append(state)}}
        env = {"name": "CartPole-v1", "num_envs": 4, "max_frame": 4, "wrappers": [wrapper]}
        finish(start("PPO", env, meta={"seed": seed, "eval": {"episodes": 2}}))
        return states[1:13]  # the first is from inspecting the env

    assert starts(0) == starts(0)
    assert len({*starts(0), *starts(1)}) == 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "net"), [("PPO", "RecurrentNet"), ("DQN", {"batch_norm": True}), ("SAC", {}), ("Reinforce", {})]
)
def test_evaluation_does_not_change_what_is_learned(algorithm, net):
    def trained(episodes):
        env = {"name": "CartPole-v1", "max_frame": 60, "max_t": 7, "normalize_obs": True, "frame_op": "concat"}
        group = start(hasty(algorithm), env, meta={"eval": {"episodes": episodes, "frequency": 13}}, net=net)
        assert len(reports(finish(group), "eval")) == (5 if episodes else 0)
        return weights(group)

    assert torch.equal(trained(0), trained(2))


@torch.no_grad()
def test_evaluation_does_not_favour_short_episodes():
    lengths = iter([1, 10])

    class Uneven(EnvBatch):
        def reset(self, *args):
            super().reset(*args)
            for adapter in self.pool.adapters:
                adapter.env.unwrapped.length = next(lengths)

    group = start("DQN", counter(), 1, meta={"eval": {"num_envs": 2}})
    played = greedy_episodes(group.agent, Uneven(group.spec.env, group.spaces, 1, 2), [0], 4, [True], lambda: None)
    assert sorted(episode.length for episode in played) == [1, 1, 10, 10]


def test_an_env_that_never_ends_is_cut_in_evaluation():
    events = finish(start("DQN", counter(length=-1) | {"max_frame": 2}, meta={"eval": {"max_t": 25, "frequency": 9}}))
    assert [row.values for row in reports(events, "eval")] == [{"return": 25, "length": 25}]


@pytest.mark.parametrize(("budget", "frames"), [(3000, [1002, 2004, 3000]), (100, [102])])
def test_intervals_fire_at_the_first_step_that_reaches_them_and_at_the_end(budget, frames):
    meta = {"log_frequency": 1000, "eval": {"frequency": 1000, "episodes": 1}}
    group = start("Random", counter(6, length=30) | {"max_frame": budget}, 1, meta)
    events = finish(group)
    assert [[row.frame for row in reports(events, kind)] for kind in ("train", "eval")] == [frames, frames]
    assert set(group.sessions[0].policies) == {"best", "last"}
