import numpy as np
import pytest
import torch
from policy_kit import CASES, batched, save_policy, scrambled_agent, spec_for, training_trace

import lab


@pytest.fixture
def policy_of(tmp_path):
    return lambda raw, frame=0: lab.load_policy(save_policy(scrambled_agent(raw), tmp_path / "policy.pt", frame))


@pytest.mark.parametrize("case", CASES)
def test_acts_as_training_does_in_batches_and_alone(case, tmp_path):
    agent = scrambled_agent(CASES[case])
    trace = training_trace(agent)
    assert len(np.unique(np.concatenate([actions for *_, actions in trace]), axis=0)) > 1
    policy = lab.load_policy(save_policy(agent, tmp_path / "policy.pt"))
    for observations, masks, first, expected in trace:
        policy.reset(first)
        actions = policy.act(batched(observations), action_mask=batched(masks))
        assert actions.dtype == expected.dtype
        np.testing.assert_allclose(actions, expected, atol=1e-4)
    space = policy.make_env().action_space
    for observations, masks, first, expected in trace:
        if first[0]:
            policy.reset()
        action = policy.act(observations[0], action_mask=masks[0])
        assert space.contains(action)
        np.testing.assert_allclose(action, expected[0], atol=1e-4)


def test_resetting_rows_by_index_leaves_the_others(policy_of):
    policy, observations = policy_of(CASES["window"]), np.random.default_rng(0).normal(size=(2, 3, 4))
    fresh = policy.act(observations[1])
    policy.reset()
    policy.act(observations[0])
    policy.reset([])
    policy.reset([1])
    assert np.isclose(policy.act(observations[1]), fresh).all(1).tolist() == [False, True, False]


def test_sampling_repeats_with_a_seed_and_explores_as_at_the_saved_frame(policy_of):
    schedule = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.0, "end_step": 1000}
    policy = policy_of(spec_for({"name": "DQN", "explore_var_spec": schedule}), frame=500)
    observations = np.zeros((4000, 4))
    draws = []
    for seed in (1, 1, 2):
        policy.reset(seed=seed)
        draws.append(policy.act(observations, greedy=False))
    assert (draws[0] == draws[1]).all() and (draws[0] != draws[2]).any()
    assert (draws[0] != policy.act(observations)).mean() == pytest.approx(0.5 * 4 / 5, abs=0.03)


def test_correlated_noise_starts_afresh_with_each_episode(policy_of):
    policy = policy_of(spec_for({"name": "DDPG", "action_noise": "ornstein_uhlenbeck"}, kwargs={"action": "box"}))
    draws = []
    for rows in (None, None, [0, 1]):
        policy.reset(rows, seed=3)
        draws.append([policy.act(np.zeros((2, 4)), greedy=False) for _ in range(3)])
    np.testing.assert_array_equal(draws[0], draws[1])
    np.testing.assert_array_equal(draws[0], draws[2])


def test_random_samples_within_an_offset_space(policy_of):
    policy = policy_of(spec_for("Random", kwargs={"observation": "offset", "action": "offset"}))
    assert {policy.act(11) for _ in range(50)} == {-1, 0, 1}


def test_a_mask_applies_even_if_training_had_none(policy_of):
    policy = policy_of(spec_for())
    assert [policy.act(np.ones(4), action_mask=mask) for mask in np.eye(5)] == [0, 1, 2, 3, 4]


def test_a_colour_atari_screen_counts_as_the_grey_one(policy_of):
    pytest.importorskip("ale_py")
    net = {"type": "ConvNet", "conv_hid_layers": [[2, 8, 8]], "fc_hid_layers": []}
    policy = policy_of(spec_for("PPO", net, "ALE/Breakout-v5", kwargs={"continuous": True}))
    with policy.make_env() as env:
        env.reset(seed=0)
        grey, colour = env.unwrapped.ale.getScreenGrayscale(), env.unwrapped.ale.getScreenRGB()
    expected = policy.act(grey)
    policy.reset()
    np.testing.assert_array_equal(policy.act(colour), expected)


def test_loading_and_acting_leave_the_global_generator_alone(tmp_path):
    file = save_policy(scrambled_agent(spec_for()), tmp_path / "policy.pt")
    before = torch.get_rng_state()
    lab.load_policy(file).act(np.zeros(4), greedy=False)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("case", "observation", "mask", "message"),
    [
        ("mlp", np.zeros(5), None, r"shape \(5,\), but its space has shape \(4,\)"),
        ("mlp", (np.zeros(4), {}), None, "Note that reset gives"),
        ("mlp", np.zeros(4), [1, 0], "the action mask has 2 value"),
        ("mixed", {"arm": 1}, None, r"observation\['camera'\] is missing"),
        ("renorm", 1, None, "outside its space"),
        ("renorm", 10, [1, 1], "cannot apply to Box"),
    ],
)
def test_says_what_is_wrong_with_an_input(policy_of, case, observation, mask, message):
    with pytest.raises(ValueError, match=message):
        policy_of(CASES[case]).act(observation, action_mask=mask)


def test_a_policy_that_remembers_needs_a_reset_to_change_its_batch(policy_of):
    policy = policy_of(CASES["carried"])
    policy.act(np.zeros((3, 4)))
    with pytest.raises(ValueError, match=r"reset\(\)"):
        policy.act(np.zeros(4))


def test_predict_takes_up_a_state_from_another_copy_of_the_policy(policy_of):
    first, second = (policy_of(CASES["carried"]) for _ in range(2))
    observations, starts = np.ones((3, 4), np.float32), np.array([False, True, False])
    _, state = first.predict(observations, deterministic=True)
    (_, ours), (_, theirs) = (one.predict(observations, state, starts, True) for one in (first, second))
    np.testing.assert_array_equal(ours, theirs)
