"""Targets and losses against numbers worked by hand from their papers, and the noise that some explore with."""

import ast
import importlib
import math
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from group_kit import BOX, RAW, advance, assert_close, hasty, sampler, start, weights
from gymnasium.spaces import Box, Discrete

import lab
from lab import Rollout, Sample, Transition
from lab.testing.training import quick_spec, started

OBS = torch.zeros(1, 1, 3)


def built(algorithm, actions=None, sessions=1, envs=1, **net):
    net = {"hid_layers": [], "optim_spec": {"name": "SGD", "lr": 0.1}} | net
    return start(algorithm, sampler(actions=actions, num_envs=envs, **RAW), sessions, net=net).agent.algorithm


def say(net, *outputs):
    """Makes each copy of a net without hidden layers give these, whatever it sees."""
    for model, values in zip(net.models(0), outputs, strict=True):
        model.output.weight.data.zero_()
        model.output.bias.data.copy_(torch.tensor(values).flatten())


def step(reward, discount, action=0):
    return Sample(OBS, torch.tensor([[action]]), torch.tensor([[reward]]), torch.tensor([[discount]]), OBS)


@pytest.mark.parametrize(
    ("kappa", "sizes", "slope"), [(1, [0.125, 4, 0.5, 2.5], -0.1875), (0, [0.5, 4.5, 1, 3], -0.25)]
)
def test_quantile_regression(kappa, sizes, slope):
    # τ = 1/4 has the errors 0.5 and 4.5, and τ = 3/4 has -1 and 3.
    quantiles, targets = torch.tensor([[0, 1.5]], requires_grad=True), torch.tensor([[0.5, 4.5]])
    found = lab.ops.quantile_huber_loss(quantiles, targets, kappa)
    assert_close(found[0], (np.array([0.25, 0.25, 0.25, 0.75]) * sizes).reshape(2, 2).mean(1))
    assert_close(torch.autograd.grad(found.sum(), quantiles)[0][0], [slope, -0.25])


@pytest.mark.parametrize(("double", "target"), [(False, [2.5, 3.5]), (True, [1, 4])])
def test_qrdqn(double, target):
    algorithm = built({"name": "QRDQN", "quantiles": 2, "double": double, "kappa": 0})
    say(algorithm.actor, [[2.0, 3], [0, 0]])
    say(algorithm.target, [[0.0, 6], [3, 5]])
    assert_close(algorithm.q_target(step(1.0, 0.5)), [[target]])
    metrics = algorithm.train(step(1.0, 0.5))
    loss = (0.75 + 0.5) / 2 + (0.5 + 0.75) / 2 if double else (0.125 + 0.375) / 2 + (0.125 + 0.375) / 2
    assert_close([metrics["q_loss"].item(), metrics["td_error"].item()], [loss, 0 if double else 0.5])


@pytest.mark.parametrize(
    ("reward", "discount", "target", "beyond"),
    [(0.5, 0.5, [0, 0.35, 0.65], 0), (0.25, 0.0, [0, 0.75, 0.25], 0), (1.0, 1.0, [0, 0.2, 0.8], 0.5)],
)
def test_rainbow_projects_onto_its_atoms_and_ranks_by_kl(reward, discount, target, beyond):
    options = {"atoms": 3, "v_min": -1, "v_max": 1, "noisy": False, "dueling": False}
    algorithm = built({"name": "Rainbow", **options})
    say(algorithm.actor, np.log([[0.5, 0.25, 0.25], [0.25, 0.25, 0.5]]).tolist())  # it prefers the second action
    say(algorithm.target, np.log([[0.01, 0.01, 0.98], [0.2, 0.3, 0.5]]).tolist())
    metrics = algorithm.train(step(reward, discount))
    divergence = sum(chance * math.log(chance / 0.25) for chance in target[1:])
    assert_close([metrics[key].item() for key in ("q_loss", "td_error", "beyond_atoms")], [divergence] * 2 + [beyond])
    moved = np.log([0.5, 0.25, 0.25]) + 0.1 * (np.array(target) - [0.5, 0.25, 0.25])
    assert_close(algorithm.actor.models(0)[0].output.bias[:3], moved)


def test_a_dueling_head_splits_each_atom():
    outputs = torch.tensor([[10.0, 20], [1, 2], [3, 8]]).flatten()
    assert_close(lab.Head(2, 2, per_action=True, dueling=True)(outputs), [[9, 17], [11, 23]])


def test_rainbow_with_every_part_off_is_dqn():
    off = dict.fromkeys(("double", "dueling", "noisy", "distributional"), False)
    memory = {"name": "Replay", "n_step": 1}
    pair = [advance(start(hasty(block), memory=memory), 30) for block in ({"name": "Rainbow", **off}, "DQN")]
    assert torch.equal(*map(weights, pair))


def test_noisy_layers_draw_for_each_env_and_for_each_batch_but_not_in_evaluation():
    algorithm = built({"name": "Rainbow", "distributional": False, "dueling": False, "noisy_std": 0.6})
    obs, noise = torch.ones(1, 20_000, 3), algorithm.setup.nets.noise
    mean = algorithm.actor(obs)
    with noise.on(algorithm.random, acting=True):
        acting = algorithm.actor(obs) - mean
    with noise.on(algorithm.random):
        learning = algorithm.actor(obs) - mean
    # Each factor f(ε) = sgn(ε) √|ε| has variance √(2 / π). Three weights have two of them, and the bias one.
    factor = math.sqrt(2 / math.pi)
    assert_close(acting.var(1)[0], [0.6**2 / 3 * (3 * factor**2 + factor)] * 2, 0.02)
    assert learning.std(1).max() < 1e-6 < learning.abs().min() and torch.equal(algorithm.actor(obs), mean)


@pytest.mark.parametrize("terminated", [False, True])
def test_pqn_returns_stop_at_an_episodes_end(terminated):
    algorithm = built({"name": "PQN", "gamma": 0.9, "lam": 0.5})
    say(algorithm.actor, [5.0, 1])
    ends, obs = torch.tensor([[False, True, False]]), torch.zeros(1, 3, 3)
    steps = Transition(obs, None, torch.tensor([[1.0, 2, 3]]), ends & terminated, ends & (not terminated), obs, None)
    second = 2 if terminated else 2 + 0.9 * 5
    assert_close(algorithm.q_target(Rollout(steps, 1)), [[1 + 0.9 * (0.5 * second + 0.5 * 5), second, 3 + 0.9 * 5]])


def test_tqc_drops_the_highest_atoms_of_all_critics_together():
    algorithm = built({"name": "TQC", "quantiles": 3, "dropped_quantiles": 1, "fixed_alpha": 0.5}, BOX)
    q, log_prob = torch.tensor([[[[1.0, 2, 3]], [[9, 0, 7]]]]), torch.tensor([[-2.0]])
    assert_close(algorithm.q_target(step(1.0, 0.5), q, log_prob).sort().values, [[[1.5, 2, 2.5, 3]]])
    assert_close(algorithm.policy_loss(q, log_prob), [[-1 - 22 / 6]])
    # Against a target of 2: τ = 1/6 for an error of 1, none, and 1 - 5/6 for an error of -1.
    assert_close(algorithm.q_loss(q, torch.full((1, 1, 1, 4), 2.0))[0, 0], [(0.5 / 6 + 0.5 / 6) / 3])


def test_redq_takes_the_least_of_a_fresh_subset_and_climbs_the_mean():
    algorithm = built({"name": "SAC", "num_critics": 4, "critic_subset": 2, "policy_q": "mean", "fixed_alpha": 0}, BOX)
    q, zero = torch.arange(4.0).view(1, 4, 1), torch.zeros(1, 1)
    least = torch.cat([algorithm.q_target(step(0.0, 1.0), q, zero) for _ in range(1200)]).long().flatten()
    assert_close(least.bincount(minlength=4) / 1200, [3 / 6, 2 / 6, 1 / 6, 0], 0.03)
    assert_close(algorithm.policy_loss(q, zero), [[-1.5]])


def test_critic_dropout_acts_in_every_pass_of_an_update_and_keeps_the_mean():
    algorithm = built({"name": "SAC", "critic_dropout": 0.25}, BOX, hid_layers=[1], hid_layers_activation="identity")
    inputs = torch.ones(1, 8000, 3), torch.ones(1, 8000, 2)
    whole = algorithm.targets(*inputs)
    with algorithm.setup.nets.noise.on(algorithm.random):
        dropped = algorithm.targets(*inputs)
    bias = torch.stack([model.output.bias for model in algorithm.targets.models(0)])
    zeroed = (dropped == bias)[0]
    assert_close([*zeroed.float().mean(1), zeroed.all(0).float().mean()], [0.25, 0.25, 0.25**2], 0.02)
    assert_close(dropped.mean(2), whole[..., 0], 0.02)


def test_a_reset_starts_nets_optimisers_and_alpha_afresh_but_not_near_the_end():
    group = start(hasty({"name": "SAC", "reset_frequency": 20}), {"name": "Pendulum-v1", "max_frame": 50})
    algorithm, first = group.agent.algorithm, weights(group)
    trained, fresh = weights(advance(group, 19)), weights(advance(group, 1))
    assert (trained - first).abs().max() < 0.01 and min(
        (fresh - other).abs().mean() for other in (first, fresh.flip(0))
    ) > 0.05
    assert torch.equal(algorithm.targets.stack.params, algorithm.critics.stack.params) and (algorithm.alpha == 1).all()
    assert not any(values.any() for stepper in group.agent.steppers for values in stepper.moments.values())
    assert (weights(advance(group, 30)) - fresh).abs().max() < 0.02 and algorithm.memory.ring.time == 50


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_state_dependent_noise_is_held_for_some_steps_and_has_the_spread_that_the_policy_says(name):
    algorithm = built({"name": name, "use_sde": True, "sde_sample_freq": 3}, BOX, envs=4000, log_std_init=-2)
    linear = algorithm.actor.models(0)[0].output.linear
    torch.nn.init.zeros_(linear.weight), torch.nn.init.zeros_(linear.bias)

    def noise(*features):
        outputs = algorithm.actor(torch.tensor(features).expand(1, 4000, 3))
        assert_close(outputs[0, 0, 2:4].exp(), [math.exp(-2) * math.hypot(*features)] * 2, 1e-4)
        action = algorithm.act(outputs, algorithm.random)[0]
        return action.atanh() if name == "SAC" else action

    one, other, both, anew = noise(3.0, 0, 0), noise(0.0, 4, 0), noise(3.0, 4, 0), noise(3.0, 4, 0)
    assert_close(one + other, both, 1e-3)
    assert_close(both.std(0), [5 * math.exp(-2)] * 2, 0.03)
    algorithm.begin_episodes(np.arange(4000)[None] == 0)
    assert (anew != both).all() and (noise(3.0, 4, 0) != anew).any(1).nonzero().tolist() == [[0]]


def test_td3bc():
    algorithm = built({"name": "TD3BC", "alpha": 2.0}, Box(-1, 1, (1,)))
    say(algorithm.actor, [math.atanh(0.5)])
    say(algorithm.critics, [-6.0], [99.0])
    algorithm.critics.models(0)[0].output.weight.data[0, -1] = 4  # Q = 4 a - 6, so λ = 2 / 4
    with torch.enable_grad():
        loss = algorithm.policy_loss(step(0.0, 0.0)._replace(action=torch.tensor([[[-0.5]]])))
        slope = torch.autograd.grad(loss.sum(), algorithm.actor.leaves[-1])[0]
    assert_close([loss.item(), slope.item()], [1 + 0.5 * 4, (2 * 1 - 0.5 * 4) * 0.75])


def test_bc():
    algorithm = built("BC", clip_grad_val=None)
    say(algorithm.actor, [0, math.log(3)])
    assert_close(algorithm.train(step(0.0, 0.0))["policy_loss"], [[math.log(4)]])
    assert_close(algorithm.actor.models(0)[0].output.bias, [0.075, math.log(3) - 0.075])


def test_ppo_stops_each_session_at_its_own_target_kl_with_its_optimiser():
    block = {"name": "PPO", "target_kl": 0.01, "time_horizon": 8, "minibatch_size": 8, "training_epoch": 30}
    group = start(block, net={"optim_spec": {"name": "Adam", "lr": 0.002}}, sessions=3)
    algorithm, history = group.agent.algorithm, []
    update = algorithm.update

    def noting(batch):
        before, metrics = weights(group), update(batch)
        history.append((group.agent.updater.logged["approx_kl"].mean(1), (weights(group) != before).any(1)))
        return metrics

    algorithm.update = noting
    advance(group, 8)
    kl, moved = map(torch.stack, zip(*history, strict=True))
    assert torch.equal(moved, (kl <= 0.015).cummin(0).values) and len(set(moved.sum(0).tolist())) > 1
    assert_close(algorithm.actor.stepper.moments["mean_weight"][:, 0], 1 - 0.9 ** moved.sum(0))


def test_the_value_has_a_clip_range_of_its_own():
    algorithm = built({"name": "PPO", "clip_vloss": True, "clip_vloss_eps": 2})
    batch = lab.Experience(*[torch.zeros(1, 1)] * 8)._replace(target=torch.tensor([[6.0]]))
    assert_close(algorithm.value_loss(torch.tensor([[5.0]]), batch), [[0.5 * 4**2]])


@pytest.mark.parametrize(("together", "moves"), [(True, [0.06, 0.08]), (False, [0.1, 0.1])])
def test_one_gradient_limit_can_cover_actor_and_critic(together, moves):
    algorithm = built("PPO", sessions=2, clip_grad_val=1, clip_together=together)
    before, obs = [net.stack.params.clone() for net in algorithm.nets], OBS.expand(2, 1, 3)
    with torch.enable_grad():
        loss = (3 * algorithm.actor(obs)[..., 0] + 4 * algorithm.critic(obs)) * torch.tensor([[1], [0.1]])
        algorithm.descend(loss, *algorithm.nets)
    moved = [(net.stack.params - old).norm(dim=1) for net, old in zip(algorithm.nets, before, strict=True)]
    assert_close(torch.stack(moved, 1), [moves, [0.03, 0.04]])


class TwoCoins(gym.Env):
    """Pays 1 or 0, and then 1 or -1. With γ = 1/2, the return is -1/2, 1/2, 1/2 or 3/2."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.second = False
        return np.float32([1, 0]), {}

    def step(self, action):
        coin, last, self.second = self.np_random.integers(2), self.second, True
        return np.float32([0, 1]), 2 * coin - 1 if last else coin, last, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "answer"),
    [
        ({"name": "QRDQN", "quantiles": 4, "kappa": 0}, [-0.5, 0.5, 0.5, 1.5]),
        ({"name": "Rainbow", "atoms": 7, "v_min": -1, "v_max": 2}, [0, 0.25, 0, 0.5, 0, 0.25, 0]),
    ],
)
def test_the_learned_distribution_is_the_known_one(algorithm, answer):
    agent = {"algorithm": algorithm | {"gamma": 0.5}, "memory": {"name": "Replay", "n_step": 1}}
    with started(
        quick_spec(agent, {"name": f"{__name__}:TwoCoins", "num_envs": 4, "max_frame": 4000} | RAW), [0]
    ) as group:
        outputs = advance(group, 1000).agent.algorithm.actor(torch.tensor([[[1.0, 0]]]))[0, 0, 0]
    np.testing.assert_allclose(outputs if len(answer) == 4 else outputs.softmax(0), answer, atol=0.05)


@pytest.mark.parametrize("name", ["qrdqn", "rainbow", "pqn", "tqc", "bc", "td3_bc"])
def test_an_algorithm_is_short_and_needs_only_public_names(name):
    module = importlib.import_module(f"lab.algorithm.{name}")
    source = Path(module.__file__).read_text("utf-8")
    public = [getattr(owner, key) for owner in (lab, lab.ops) for key in owner.__all__]
    public += [vars(one).get(key) for one in public if isinstance(one, type) for key in ("Options", "NetOptions")]
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom) and "lab" in node.module]
    used = [alias.name for node in imports for alias in node.names]
    assert [key for key in used if not any(getattr(module, key) is one for one in public)] == []
    assert len(source.splitlines()) <= 150 and not re.search(r"\._[a-z]", source)
