"""Stride's target against its equations, its exploration, and learning where actions have several parts."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from group_kit import BOX, advance, assert_close, counter, finish, hasty, sampler, start
from gymnasium.spaces import Box, Dict, Discrete

from lab import Sample
from lab.testing.training import quick_spec, started

ATOMS = np.linspace(-6.25, 6.25, 11)


def spread(value):
    """One return, shared between the two atoms around it."""
    return np.maximum(0, 1 - abs(np.clip(value, ATOMS[0], ATOMS[-1]) - ATOMS) / 1.25)


def backed_up(reward, discount, chances):
    return sum(chance * spread(reward + discount * atom) for atom, chance in zip(ATOMS, chances, strict=True))


def built(actions, **options):
    """Its normaliser has seen some steps, and its nets and their targets all differ."""
    torch.manual_seed(1)
    block = {"name": "Stride", "atoms": 11, **options}
    algorithm = advance(start(block, sampler(actions=actions), 1, net={"hid_layers": [8]}), 20).agent.algorithm
    for net in (algorithm.actor, algorithm.critic, algorithm.target):
        net.stack.params.add_(torch.randn_like(net.stack.params))
    obs, next_obs = torch.randn(2, 1, 6, 3)
    action = torch.rand(1, 6, 2) if actions is BOX else torch.tensor([[0, 1, 2] * 2])
    return algorithm, Sample(obs, action, torch.randn(1, 6), torch.tensor([[0.9, 0.9, 0] * 2]), next_obs)


@torch.no_grad()
def test_for_choices_the_target_follows_the_best_one_and_loses_a_share_of_the_regret():
    algorithm, batch = built(Discrete(3), action_gap=0.5)
    now, after = (algorithm.target(obs)[0].softmax(-1).numpy() for obs in (batch.obs, batch.next_obs))
    for step, ours in enumerate(algorithm.q_target(batch)[0]):
        q, best = now[step] @ ATOMS, (after[step] @ ATOMS).argmax()
        reward = batch.reward[0, step].item() - 0.5 * (q.max() - q[batch.action[0, step]])
        assert_close(ours, backed_up(reward, batch.discount[0, step].item(), after[step, best]))


@torch.no_grad()
def test_for_reals_the_target_is_soft_and_from_the_critic_that_expects_less():
    (algorithm, batch), (twin, _) = (built(BOX, init_alpha=0.3) for _ in range(2))
    action, log_prob = twin.read_policy(twin.actor(batch.next_obs))[1].sample_with_log_prob(twin.random)
    after = twin.target(batch.next_obs, action)[0, :, :, 0].softmax(-1).numpy()
    lower = (after @ ATOMS).argmin(0)
    assert len(set(lower)) == 2
    for step, ours in enumerate(algorithm.q_target(batch)[0]):
        discount = batch.discount[0, step].item()
        reward = batch.reward[0, step].item() - discount * 0.3 * log_prob[0, step].item()
        assert_close(ours, backed_up(reward, discount, after[lower[step], step]))


@pytest.mark.parametrize(("rewards", "learns"), [([-1, -1, -1], False), ([0, 0, 0], False), ([0, 0, 1], True)])
def test_it_explores_in_full_until_some_steps_pay_better_than_others(rewards, learns):
    group = advance(start(hasty("Stride") | {"training_frequency": 1}, counter(rewards=rewards), 1), 108)
    assert group.agent.algorithm.clueless.item() == pytest.approx(0.99**100 if learns else 1, rel=0.02)


@pytest.mark.parametrize(("longest", "share"), [(1, 0), (4, 1 - 1 / (1 + 1 / 2 + 1 / 3 + 1 / 4))])
@torch.no_grad()
def test_noise_is_held_for_n_steps_with_probability_one_in_n(longest, share):
    env = sampler(actions=Box(-1, 1, (1,)), num_envs=200)
    algorithm = start({"name": "Stride", "longest_stride": longest}, env, 1).agent.algorithm
    actions = torch.cat([algorithm.act(torch.zeros(1, 200, 2), algorithm.random) for _ in range(200)])
    assert (actions[1:] == actions[:-1]).float().mean() == pytest.approx(share, abs=0.01)


class Order(gym.Env):
    """The best choice is the last that its mask allows, and the best amount is 3 more than ten times the feature."""

    observation_space = Box(0, 1, (2,))
    action_space = Dict(amount=Box(0, 20, (1,)), choice=Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.feature, self.open = self.np_random.random(), int(self.np_random.integers(2))
        mask = {"amount": None, "choice": np.int8([1, 1, self.open])}
        return np.float32([self.feature, self.open]), {"action_mask": mask}

    def step(self, action):
        assert action["choice"] < 2 + self.open
        reward = 500 * (action["choice"] - 1 - self.open) - 100 * abs(action["amount"][0] - 3 - 10 * self.feature)
        observation, info = self.reset()
        return observation, reward, True, False, info


def test_it_learns_both_parts_of_a_masked_mixed_action():
    env = {"name": f"{__name__}:Order", "num_envs": 4, "max_frame": 6000}
    with started(quick_spec("Stride", env, any_units=True), [0, 1]) as group:
        finish(group)
        frames = group.spaces.observations.blank(40)
        for seed, frame in enumerate(frames):
            observation, info = Order().reset(seed=seed)
            group.spaces.write(observation, info["action_mask"], frame)
        choice, amount = np.moveaxis(group.agent.greedy(np.stack([frames] * 2), np.ones((2, 40), bool)), -1, 0)
    assert (choice == 1 + frames[:, 1]).all()
    assert abs(10 * (amount + 1) - 3 - 10 * frames[:, 0]).mean() < 1
