"""What the default normalisers make of observations and rewards."""

import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, counter, reports, sampler, start
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

STEPS = 2000


def seen_after(space, frames, probes):
    """What the net gets for each of the `probes`, once these frames have been recorded."""
    agent = start("DQN", sampler(space), 1).agent
    for frame in np.float32(frames):
        agent.observer.record(frame[None, None])
    agent.observer.refresh()
    return agent.algorithm.actor.reader(torch.tensor(np.float32(probes))[None])[0][0]


def unbounded(size):
    return Box(-np.inf, np.inf, (size,))


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_feature_is_standardised_however_large_its_unit(unit):
    frames = np.random.default_rng(0).normal(3, 2, (STEPS, 1))
    assert_close(seen_after(unbounded(1), frames * unit, np.array([[3], [5]]) * unit), [[0], [1]], 0.1)


def test_a_constant_feature_reads_zero_even_if_it_later_moves():
    assert seen_after(unbounded(2), [[0, 7e6]] * 50, [[0, 7e6], [1, 8e6]]).tolist() == [[0, 0], [0, 0]]


def test_a_glitch_does_not_flatten_its_feature():
    frames = np.random.default_rng(0).normal(size=(STEPS, 1))
    frames[500] = 1e9
    assert_close(seen_after(unbounded(1), frames, [[1], [1e9]]), [[1], [10]], 0.1)


def test_a_rare_feature_is_measured_by_its_departures():
    frames = np.zeros((STEPS, 1))
    frames[::200] = 1000
    resting, active = seen_after(unbounded(1), frames, [[0], [1000]])[:, 0]
    assert abs(resting) < 0.01 and 0.5 < active < 2  # by its plain deviation, it would be 14


def test_codes_and_flags_pass_as_they_are():
    space, frames = Dict(a=Discrete(2), b=MultiBinary(1), c=unbounded(1)), [[1, 0, 1, 10], [1, 0, 0, 30]] * 500
    assert_close(seen_after(space, frames, [[0, 1, 1, 30]]), [[0, 1, 1, 1]], 0.05)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_rewards_are_scaled_by_the_largest_return_and_logged_as_they_are(unit):
    env = counter(rewards=[0, unit, 2 * unit]) | {"return_size": 5}
    group = advance(start({"name": "DQN", "gamma": 0.5}, env, 1), 30)
    algorithm = group.agent.algorithm
    assert_close(algorithm.memory.sample(algorithm.random).reward.unique(), [0, 2, 4], 1e-3)
    row = reports(group.report("done"), "train")[-1].values
    assert (row["reward_unit"], row["return"]) == pytest.approx((unit / 2, 3 * unit))
