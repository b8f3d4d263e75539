"""Whole updates against the papers' equations in plain torch. With SGD, the weights show the exact gradient."""

import copy
import math
from operator import itemgetter

import numpy as np
import pytest
import torch
from group_kit import BOX, RAW, advance, assert_close, counter, hasty, reports, sampler, start, weights
from gymnasium.spaces import Discrete
from torch import distributions, nn

from lab import Rollout, Sample, Transition
from lab.algorithm.exploration import explore, explore_persistently
from lab.compile.recording import mapped
from lab.ops.distributions import FORBIDDEN
from lab.ops.streams import Streams

S, E, T, B, FEATURES, CHOICES = 2, 4, 6, 7, 3, 5
RATE, GAMMA = 0.1, 0.9


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def build(name, actions=None, net=None, **options):
    """An algorithm whose nets and targets all hold different weights."""
    net = {"hid_layers": [8], "optim_spec": {"name": "SGD", "lr": RATE}, "clip_grad_val": None} | (net or {})
    env = sampler(actions=actions or Discrete(CHOICES), num_envs=E, **RAW)
    algorithm = start({"name": name, "gamma": GAMMA, **options}, env, S, net=net).agent.algorithm
    for built in algorithm.setup.nets.built:
        for each in (built, *built.targets):
            each.stack.params.add_(0.3 * torch.randn_like(each.stack.params))
    return algorithm


def plain(net):
    """For each session, its copies as plain modules."""
    return [[copy.deepcopy(model) for model in net.models(row)] for row in range(S)]


def run(model, *inputs):
    return model.output(model.body(torch.cat(inputs, -1)))


def descend(loss, *models):
    params = list(nn.ModuleList(models).parameters())
    for values, grad in zip(params, torch.autograd.grad(loss, params, retain_graph=True), strict=True):
        values.data = values.data - RATE * grad


def assert_same(net, references):
    for row, models in enumerate(references):
        for ours, theirs in zip(net.models(row), models, strict=True):
            assert_close(*(torch.cat([p.flatten() for p in model.parameters()]) for model in (ours, theirs)))


def some_actions(count, continuous):
    return torch.rand(S, count, 2) * 2 - 1 if continuous else torch.randint(CHOICES, (S, count))


def some_sample(continuous=False):
    obs, next_obs = torch.randn(2, S, B, FEATURES)
    discount = GAMMA * (torch.arange(B) % 3 > 0).expand(S, B)
    return Sample(obs, some_actions(B, continuous), torch.randn(S, B), discount, next_obs, torch.rand(S, B))


def some_rollout(continuous=False):
    frames, luck = torch.randn(S, E, T + 1, FEATURES), torch.rand(S, E * T)
    terminated, truncated = luck < 0.25, (luck > 0.75) | (luck < 0.1)
    next_obs = frames[:, :, 1:].flatten(1, 2) + 5 * (terminated | truncated).unsqueeze(-1)
    obs, action, first = frames[:, :, :-1].flatten(1, 2), some_actions(E * T, continuous), torch.zeros_like(terminated)
    return Rollout(Transition(obs, action, torch.randn(S, E * T), terminated, truncated, next_obs, first), E)


def rows(batch):
    return [mapped(batch, torch.Tensor, itemgetter(row)) for row in range(S)]


def taken(values, action):
    return values[torch.arange(len(action)), action]


def backwards(steps):
    """Each step from the last, and whether the one after it belongs to the same episode and sequence."""
    return [(t, t % T < T - 1 and not (steps.terminated[t] or steps.truncated[t])) for t in reversed(range(E * T))]


@pytest.mark.parametrize("name", ["VanillaDQN", "DQN", "DoubleDQN"])
def test_dqn(name):
    algorithm, batch = build(name), some_sample()
    online, targets = plain(algorithm.actor), plain(algorithm.target)
    errors = algorithm.train(batch)["td_error"]
    for [net], [target], row, error in zip(online, targets, rows(batch), errors, strict=True):
        best = run(net if name == "DoubleDQN" else target, row.next_obs).argmax(1)
        goal = row.reward + row.discount * taken(run(target, row.next_obs), best).detach()
        difference = taken(run(net, row.obs), row.action) - goal
        assert_close(error, difference.abs())
        descend((row.weight * difference**2).mean(), net)
    assert_same(algorithm.actor, online)


def test_sarsa_uses_the_action_really_taken_next_also_across_rounds():
    algorithm, whole = build("SARSA", explore_var_spec=0), some_rollout()
    nets = plain(algorithm.actor)
    for part in (slice(0, 1), slice(1, T)):
        algorithm.train(Rollout(Transition(*(whole.by_time(x)[:, :, part].flatten(1, 2) for x in whole.steps)), E))
    for [net], steps in zip(nets, rows(whole.steps), strict=True):
        q, next_q, errors = run(net, steps.obs), run(net, steps.next_obs).detach(), []
        for t in (t for t in range(E * T) if t % T < T - 1):
            following = next_q[t].max() if steps.truncated[t] else next_q[t, steps.action[t + 1]]
            errors.append(q[t, steps.action[t]] - steps.reward[t] - (0 if steps.terminated[t] else GAMMA * following))
        descend(torch.stack(errors).square().mean(), net)
    assert_same(algorithm.actor, nets)


@pytest.mark.parametrize("baseline", [False, True])
def test_reinforce(baseline):
    options = {"center_return": baseline, "scale_return": baseline, "entropy_coef_spec": 0.1, "policy_loss_coef": 2}
    algorithm, rollout = build("Reinforce", **options), some_rollout()
    nets = plain(algorithm.actor)
    algorithm.train(rollout)
    for [net], steps in zip(nets, rows(rollout.steps), strict=True):
        total = steps.reward.clone()
        for t, goes_on in backwards(steps):
            total[t] += GAMMA * total[t + 1] if goes_on else 0
        total = (total - total.mean()) / total.std(correction=0) if baseline else total
        policy = distributions.Categorical(logits=run(net, steps.obs))
        descend((-2 * policy.log_prob(steps.action) * total - 0.1 * policy.entropy()).mean(), net)
    assert_same(algorithm.actor, nets)


def policy_of(actor, obs, continuous):
    if continuous:
        return distributions.Independent(distributions.Normal(run(actor, obs), actor.heads.policy.log_std.exp()), 1)
    return distributions.Categorical(logits=run(actor, obs))


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "lam"),
    [
        ("A2C", {"lam": 0.7}, 0.7),
        ("A2C", {"num_step_returns": T}, 1),
        ("PPO", {"lam": 0.7, "minibatch_size": E * T, "training_epoch": 3, "clip_eps_spec": 0.02}, 0.7),
    ],
)
def test_a2c_and_ppo(name, options, lam, continuous):
    algorithm = build(name, BOX if continuous else None, entropy_coef_spec=0.1, val_loss_coef=0.3, **options)
    rollout, actors, critics = some_rollout(continuous), plain(algorithm.actor), plain(algorithm.critic)
    with torch.no_grad():
        algorithm.train(rollout)
    for [actor], [critic], steps in zip(actors, critics, rows(rollout.steps), strict=True):
        value, next_value = (run(critic, obs)[:, 0].detach() for obs in (steps.obs, steps.next_obs))
        advantage = steps.reward + GAMMA * next_value * ~steps.terminated - value
        for t, goes_on in backwards(steps):
            advantage[t] += GAMMA * lam * advantage[t + 1] if goes_on else 0
        goal, advantage = advantage + value, (advantage - advantage.mean()) / advantage.std(correction=0)
        old = policy_of(actor, steps.obs, continuous).log_prob(steps.action).detach()
        for _ in range(options.get("training_epoch", 1)):
            policy = policy_of(actor, steps.obs, continuous)
            ratio = (policy.log_prob(steps.action) - old).exp()  # at 1, its gradient is that of the log-probability
            gain = torch.min(ratio * advantage, ratio.clamp(0.98, 1.02) * advantage) + 0.1 * policy.entropy()
            descend((0.3 * (run(critic, steps.obs)[:, 0] - goal) ** 2 - gain).mean(), actor, critic)
    assert_same(algorithm.actor, actors)
    assert_same(algorithm.critic, critics)
    assert name != "PPO" or algorithm.setup.updater.metrics.take([0])[0]["clip_fraction"] > 0


def test_self_imitation():
    algorithm, batch = build("SIL", sil_policy_loss_coef=0.7, sil_val_loss_coef=0.3), some_sample()
    actors, critics = plain(algorithm.actor), plain(algorithm.critic)
    algorithm.optimize(algorithm.imitate, batch)
    for [actor], [critic], row in zip(actors, critics, rows(batch), strict=True):
        goal = row.reward + row.discount * run(critic, row.next_obs)[:, 0].detach()
        gain = (goal - run(critic, row.obs)[:, 0]).clamp(min=0)
        log_prob = policy_of(actor, row.obs, False).log_prob(row.action)
        descend((row.weight * (-0.7 * log_prob * gain.detach() + 0.3 * gain**2 / 2)).mean(), actor, critic)
    assert_same(algorithm.actor, actors)
    assert_same(algorithm.critic, critics)


def squashed(actor, obs, noise):
    mean, log_std = run(actor, obs).chunk(2, 1)
    normal = distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    raw = mean + normal.scale * noise
    return raw.tanh(), (normal.log_prob(raw) + 2 * raw.cosh().log()).sum(1)


def twins(critics, *inputs):
    return torch.stack([run(critic, *inputs).squeeze(1) for critic in critics])


@pytest.mark.parametrize("name", ["SAC", "CrossQ"])
def test_continuous_sac_and_crossq(name):
    algorithm, batch = build(name, BOX, init_alpha=0.5), some_sample(True)
    actors, critics, targets = map(plain, (algorithm.actor, algorithm.critics, algorithm.targets))
    random = copy.deepcopy(algorithm.random)
    noises = torch.stack([random.normal(B, 2), random.normal(B, 2)], 1)
    algorithm.train(batch)
    for [actor], pair, old, row, noise, alpha in zip(
        actors, critics, targets, rows(batch), noises, algorithm.temperature.alpha, strict=True
    ):
        action, log_prob = squashed(actor, row.next_obs, noise[0])
        if name == "SAC":
            q, next_q = twins(pair, row.obs, row.action), twins(old, row.next_obs, action)
        else:
            both = (torch.cat([row.obs, row.next_obs]), torch.cat([row.action, action.detach()]))
            q, next_q = twins([critic.train() for critic in pair], *both).chunk(2, 1)
        goal = row.reward + row.discount * (next_q.amin(0) - 0.5 * log_prob).detach()
        descend((row.weight * (q - goal) ** 2).mean(), *pair)
        action, log_prob = squashed(actor, row.obs, noise[1])
        descend((0.5 * log_prob - twins([critic.eval() for critic in pair], row.obs, action).amin(0)).mean(), actor)
        assert_close(alpha[0], 0.5 * (-RATE * 0.5 * (2 - log_prob.mean())).exp())
    assert_same(algorithm.critics, critics)
    assert_same(algorithm.actor, actors)


def test_discrete_sac():
    algorithm, batch = build("SAC", init_alpha=0.5), some_sample()
    actors, critics, targets = map(plain, (algorithm.actor, algorithm.critics, algorithm.targets))
    algorithm.train(batch)

    def soft_value(actor, pair, obs):
        policy = policy_of(actor, obs, False)
        return (policy.probs * twins(pair, obs).mean(0)).sum(1) + 0.5 * policy.entropy()

    for [actor], pair, old, row, alpha in zip(
        actors, critics, targets, rows(batch), algorithm.temperature.alpha, strict=True
    ):
        goal = row.reward + row.discount * soft_value(actor, old, row.next_obs).detach()
        q = torch.stack([taken(values, row.action) for values in twins(pair, row.obs)])
        descend((row.weight * (q - goal) ** 2).mean(), *pair)
        excess = policy_of(actor, row.obs, False).entropy().mean() - 0.6 * math.log(CHOICES)
        descend(-soft_value(actor, pair, row.obs).mean(), actor)
        assert_close(alpha[0], 0.5 * (-RATE * 0.5 * excess).exp())
    assert_same(algorithm.critics, critics)
    assert_same(algorithm.actor, actors)


@pytest.mark.parametrize(("name", "options"), [("DDPG", {}), ("TD3", {"target_noise": 0.8, "policy_delay": 1})])
def test_ddpg_and_td3(name, options):
    algorithm, batch = build(name, BOX, **options), some_sample(True)
    nets = [plain(getattr(algorithm, net)) for net in ("actor", "critics", "target_actor", "target_critics")]
    noises = (copy.deepcopy(algorithm.random).normal(B, 2) * options.get("target_noise", 0)).clamp(-0.5, 0.5)
    algorithm.train(batch)
    for [actor], critics, [old_actor], old_critics, row, noise in zip(*nets, rows(batch), noises, strict=True):
        action = (run(old_actor, row.next_obs).tanh() + noise).clamp(-1, 1)
        goal = row.reward + row.discount * twins(old_critics, row.next_obs, action).amin(0).detach()
        descend((row.weight * (twins(critics, row.obs, row.action) - goal) ** 2).mean(), *critics)
        descend(-run(critics[0], row.obs, run(actor, row.obs).tanh()).mean(), actor)
    assert_same(algorithm.actor, nets[0])
    assert_same(algorithm.critics, nets[1])


@pytest.mark.parametrize("delta", [None, 0.1])
def test_acer(delta):
    algorithm, rollout = build("ACER", truncation=1.5, trust_region=delta, entropy_coef_spec=0.1), some_rollout()
    behaviour = torch.randn(S, E * T, CHOICES).log_softmax(-1)
    actors, critics, averages = map(plain, (algorithm.actor, algorithm.critic, algorithm.average))
    algorithm.optimize(algorithm.update, rollout, behaviour)
    for [actor], [critic], [average], steps, mu in zip(
        actors, critics, averages, rows(rollout.steps), behaviour.exp(), strict=True
    ):
        probs, q = run(actor, steps.obs).softmax(1), run(critic, steps.obs)
        with torch.no_grad():
            rho, value, q_taken = probs / mu, (probs * q).sum(1), taken(q, steps.action)
            next_value = (run(actor, steps.next_obs).softmax(1) * run(critic, steps.next_obs)).sum(1)
            rho_taken, goal = taken(rho, steps.action), steps.reward + GAMMA * next_value * ~steps.terminated
            for t, goes_on in backwards(steps):
                goal[t] += GAMMA * min(1, rho_taken[t + 1]) * (goal[t + 1] - q_taken[t + 1]) if goes_on else 0
        f = probs.detach().requires_grad_()
        gain = rho_taken.clamp(max=1.5) * taken(f, steps.action).log() * (goal - value)
        gain += ((1 - 1.5 / rho).clamp(min=0) * f.detach() * f.log() * (q.detach() - value[:, None])).sum(1)
        [g] = torch.autograd.grad(gain.sum() - 0.1 * (f * f.log()).sum(), f)
        if delta:
            [k] = torch.autograd.grad(-(run(average, steps.obs).softmax(1) * f.log()).sum(), f)
            g = g - (((k * g).sum(1) - delta) / (k * k).sum(1)).clamp(min=0)[:, None] * k
        descend((0.5 * (taken(q, steps.action) - goal) ** 2 - (probs * g).sum(1)).mean(), actor, critic)
        for slow, fast in zip(average.parameters(), actor.parameters(), strict=True):
            slow.data = 0.99 * slow.data + 0.01 * fast.data
    for net, expected in ((algorithm.actor, actors), (algorithm.critic, critics), (algorithm.average, averages)):
        assert_same(net, expected)


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
@torch.no_grad()
def test_a_truncated_step_bootstraps_from_its_true_last_observation(terminated, truncated, target):
    algorithm = start(
        {"name": "A2C", "gamma": 0.9, "training_frequency": 2}, counter() | RAW, 1, net={"hid_layers": []}
    )
    algorithm = algorithm.agent.algorithm
    algorithm.critic.models(0)[0].output.weight.fill_(1)  # V(x) = x
    for obs, flags, next_obs in ((0, (terminated, truncated), 10), (100, (0, 0), 0)):
        ends = (np.array([[flag]], bool) for flag in flags)
        frames = np.full((2, 1, 1, 1), [[[[obs]]], [[[next_obs]]]], np.float32)
        algorithm.memory.add(
            Transition(frames[0], np.zeros((1, 1)), np.ones((1, 1)), *ends, frames[1], np.ones((1, 1)))
        )
    [rollout] = algorithm.memory.rollouts()
    assert algorithm.policy_value.assess(rollout).target[0, 0].item() == pytest.approx(target)


@pytest.mark.parametrize("alpha", [0.01, 50])
def test_a_terminal_soft_target_is_the_reward_at_any_temperature(alpha):
    batch = some_sample(True)._replace(reward=torch.ones(S, B), discount=torch.zeros(S, B))
    metrics = build("SAC", BOX, fixed_alpha=alpha).train(batch)
    assert_close(metrics["td_error"], (1 - metrics["q"].amin(1)).abs())


@pytest.mark.parametrize("net", [{"cell_type": "LSTM", "rnn_num_layers": 2}, {"shared": True}])
def test_recurrent_ppo_starts_each_round_from_the_policy_that_acted(net):
    options = {"name": "PPO", "time_horizon": 12, "bptt_steps": 4, "minibatch_size": 36, "training_epoch": 1}
    net = net | {"type": "RecurrentNet", "actor_init_std": 3}
    group = start(options, sampler(num_envs=3, normalize_obs=True), net=net)
    algorithm, acted, ratios = group.agent.algorithm, [], []
    act, update = algorithm.act, algorithm.update

    def watched_act(outputs, random):
        action = act(outputs, random)
        acted.append(distributions.Categorical(logits=outputs).log_prob(action))
        return action

    def watched_update(batch):
        assert batch.first.any()
        assert_close(batch.log_prob.sort().values, torch.cat(acted[-12:], 1).sort().values)
        policy = algorithm.policy_value(batch.obs, batch.state, batch.first)[0]
        ratios.append((policy.log_prob(batch.action) - batch.log_prob).exp())
        return update(batch)

    algorithm.act, algorithm.update = watched_act, watched_update
    advance(group, 36)
    assert_close(torch.stack(ratios), np.ones((3, 2, 36)))


@pytest.mark.parametrize("net", [{}, {"batch_norm": True}, {"batch_renorm": True}])
def test_a_minibatch_of_one_and_equal_advantages_leave_weights_finite(net):
    options = {"name": "PPO", "time_horizon": 65, "minibatch_size": 64, "training_epoch": 2}
    group = advance(start(options, counter(length=1), net=net), 65)
    assert group.agent.algorithm.opt_steps.tolist() == [4, 4]
    assert weights(group).isfinite().all()


@pytest.mark.parametrize(("name", "options"), [("TD3", {}), ("SAC", {"target_entropy": 5, "policy_delay": 2})])
def test_a_delayed_actor_counts_updates_across_rounds(name, options):
    group = advance(start(hasty({"name": name, "training_frequency": 1, **options}), sampler(actions=BOX)), 8)
    algorithm = group.agent.algorithm
    moved = [not torch.equal(weights(group)[0, :9], weights(advance(group, 1))[0, :9]) for _ in range(10)]
    assert algorithm.opt_steps.tolist() == [10, 10]
    assert moved == [False, True] * 5
    assert name != "SAC" or (algorithm.temperature.alpha > 1).all()


def test_rounds_follow_the_training_options():
    options = {"training_start_step": 12, "training_frequency": 4, "training_iter": 3, "training_batch_iter": 5}
    group = start({"name": "DQN", **options}, counter(2))
    counts = [advance(group, 1).agent.algorithm.opt_steps[0] for _ in range(10)]
    assert counts == [0] * 7 + [15, 15, 30]


def test_exploration_has_the_right_odds_and_independent_draws():
    q = torch.tensor([0.0, math.log(3) / 2]).expand(2, 20_000, 2)
    for policy, level, odds in (("epsilon_greedy", 0.4, 0.8), ("boltzmann", 0.5, 0.75)):
        action = explore(q, policy, torch.tensor(level), Streams([0, 1])).float()
        assert_close(action.mean(1), [odds, odds], 0.01)
        assert abs(np.corrcoef(action)[0, 1]) < 0.03


@pytest.mark.parametrize(("noise", "memory"), [("gaussian", 0), ("ornstein_uhlenbeck", 0.7)])
def test_action_noise_is_independent_over_sessions_envs_and_dimensions(noise, memory):
    algorithm = build("DDPG", BOX, action_noise=noise, ou_theta=0.3, explore_var_spec=0.05)
    draws = torch.stack([algorithm.act(torch.zeros(S, E, 2), algorithm.random).flatten() for _ in range(3000)])
    assert_close(np.corrcoef(draws.T), np.eye(S * E * 2), 0.15)
    assert_close((draws[1:] - memory * draws[:-1]).std(), 0.05, 0.002)


def test_correlated_noise_starts_afresh_with_each_episode():
    options = {"name": "DDPG", "action_noise": "ornstein_uhlenbeck", "training_start_step": 0}
    group = start(options, {"name": "Pendulum-v1", "max_t": 3})
    algorithm = group.agent.algorithm
    algorithm.episode_state += 100
    assert advance(group, 1).agent.algorithm.episode_state.max() < 1
    algorithm.episode_state += 100
    assert [bool(advance(group, 1).agent.algorithm.episode_state.min() > 50) for _ in range(3)] == [True, True, False]


def test_ez_greedy_repeats_a_random_action_for_a_heavy_tailed_time():
    q, random = torch.tensor([0.0, 0.0, 1.0, FORBIDDEN]).expand(2, 20_000, 4), Streams([0, 1])
    state = torch.zeros(2, 20_000, 5)
    actions = [explore_persistently(q, torch.tensor(level), state, random) for level in (0.6, 0.0, 0.0, 0.0)]
    for step, action in enumerate(actions, 1):
        share = 0.6 / step / 3
        assert_close([(action == choice).float().mean() for choice in range(4)], [share, share, 1 - 2 * share, 0], 0.01)
        assert ((action == actions[0]) | (action == 2)).all()


def test_evaluation_leaves_the_episode_state_of_training_alone(monkeypatch):
    options = {"name": "DQN", "action_policy": "ez_greedy"}
    group = advance(start(options, meta={"eval": {"frequency": 2, "episodes": 3}}), 2)
    monkeypatch.setattr(type(group.agent.algorithm), "has_greedy", False)
    before = group.agent.algorithm.episode_state.clone()
    with torch.no_grad():
        assert reports(group.report(), "eval")
    assert before.any()
    assert torch.equal(group.agent.algorithm.episode_state, before)


def test_a_loss_without_the_session_axis_and_a_metric_with_a_taken_name_are_refused():
    algorithm = build("DQN")
    q = algorithm.actor(torch.ones(S, B, FEATURES))
    with pytest.raises(ValueError, match="without the session axis"):
        algorithm.descend(q.mean(), algorithm.actor)
    with pytest.raises(ValueError, match="update returned 'return'"):
        algorithm.optimize(lambda: {"return": q})
