"""Estimators, losses, distributions, schedules and statistics, against worked numbers and torch's own."""

import math

import numpy as np
import pytest
import torch
from group_kit import assert_close, raw_spec
from torch import distributions as reference
from torch import tensor

import lab
from lab.compile.assembly import Assembly
from lab.compile.program import Program
from lab.compile.recording import Recorder
from lab.ops import distributions, losses, returns, schedules
from lab.ops.moments import RunningMoments
from lab.ops.streams import Streams
from lab.spec.resolve import resolve


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def flags(*values):
    return tensor(values, dtype=torch.bool)


@pytest.mark.parametrize(("terminated", "expected"), [(False, [5.85, 9, 3.6]), (True, [1.8, 0, 3.6])])
def test_gae_stops_at_any_ending_and_bootstraps_only_a_truncation(terminated, expected):
    reward = value = tensor([1.0, 2, 3])
    advantage = returns.gae(reward, value, tensor([2.0, 10, 4]), flags(0, terminated, 0), flags(0, 1, 0), 0.9, 0.5)
    assert_close(advantage, expected)


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33])
def test_discounted_sums_match_the_backward_loop(length):
    terms, decay = noise(2, 3, length), noise(2, 3, length, seed=1).clamp(0, 1)
    expected, total = torch.zeros_like(terms), 0
    for step in reversed(range(length)):
        expected[..., step] = total = terms[..., step] + decay[..., step] * total
    assert_close(returns.discounted_sum(terms, decay), expected)


def test_retrace_cuts_its_trace_by_the_next_steps_ratio():
    # From the end: 4 + 0.5 * 8; 3; 2 + 0.5 * (6 + 1 * (3 - 7)); 1 + 0.5 * (4 + 0.5 * (3 - 5)).
    reward, q, value = tensor([1.0, 2, 3, 4]), tensor([9.0, 5, 7, 1]), tensor([4.0, 6, 100, 8])
    ended = flags(0, 0, 1, 0)
    assert_close(returns.retrace(reward, q, value, tensor([0.1, 0.5, 3, 1]), ended, ended, 0.5), [2.5, 3, 3, 8])


def test_the_surrogate_is_clipped_only_where_that_lowers_the_objective():
    loss = losses.clipped_surrogate(tensor([1.5, 0.5, 1.5, 0.5]), tensor([2.0, 2, -2, -2]), 0.2)
    assert_close(loss, [-2.4, -1, 3, 1.6])


def test_the_clipped_value_loss_takes_the_larger_error():
    assert_close(losses.clipped_value_loss(tensor([3.0, 3]), tensor([1.0, 1]), tensor([4.0, 0]), 0.5), [3.125, 4.5])


def test_self_imitation_ignores_returns_below_the_value():
    value = tensor([1.0, 5], requires_grad=True)
    policy_loss, value_loss = lab.SIL.imitation_losses(None, tensor([-0.5, -0.5]), value, tensor([4.0, 4]))
    assert_close(torch.stack([policy_loss, value_loss]), [[1.5, 0], [4.5, 0]])
    assert not policy_loss.requires_grad


def test_the_trust_region_removes_only_the_excess():
    step = losses.trust_region_step(tensor([[3.0, 1], [0.25, 1]]), tensor([[2.0, 0], [2, 0]]), 1.0)
    assert_close(step, [[0.5, 1], [0.25, 1]])


def test_standardising_is_by_session_and_gives_zeros_without_spread():
    assert_close(losses.standardize(tensor([[1.0, 3], [10, 50], [7, 7]])), [[-1, 1], [-1, 1], [0, 0]])
    assert_close(losses.standardize(tensor([[5.0]])), [[0]])


def test_symlog_has_slope_one_at_zero():
    x = tensor([1 - math.e, 0, math.e**2 - 1], requires_grad=True)
    assert_close(losses.symlog(x), [-1, 0, 2])
    assert_close(torch.autograd.grad(losses.symlog(x).sum(), x)[0], [1 / math.e, 1, math.e**-2])


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.MSELoss(), [1, 16]),
        (losses.L1Loss(), [1, 4]),
        (losses.SmoothL1Loss(beta=2), [0.25, 3]),
        (losses.HuberLoss(delta=2), [0.5, 6]),
    ],
)
def test_regression_losses_never_broadcast(loss, expected):
    assert_close(loss(tensor([1.0, -3]), tensor([0.0, 1])), expected)
    with pytest.raises(ValueError, match="differ in shape"):
        loss(tensor([[1.0], [2], [3]]), tensor([1.0, 2, 3]))


def test_categoricals_match_torch():
    logits = noise(2, 7, 5)
    both = distributions.MultiCategorical(logits, [2, 3])
    action = both.sample(Streams([0, 1]))
    first, second = (reference.Categorical(logits=part) for part in (logits[..., :2], logits[..., 2:]))
    assert_close(both.log_prob(action), first.log_prob(action[..., 0]) + second.log_prob(action[..., 1]))
    assert_close(both.entropy(), first.entropy() + second.entropy())
    assert_close(both.mode(), torch.stack([first.mode, second.mode], -1))


def test_categorical_draws_follow_the_probabilities_and_the_mask():
    logits = tensor([math.log(0.2), distributions.FORBIDDEN, math.log(0.8)]).expand(1, 20_000, 3)
    policy = distributions.Categorical(logits)
    counts = policy.sample(Streams([0]))[0].bincount()
    assert counts[1] == 0
    assert_close(counts / 20_000, [0.2, 0, 0.8], 0.015)
    assert_close(policy.entropy()[0, 0], -0.2 * math.log(0.2) - 0.8 * math.log(0.8))


def test_gaussians_match_torch():
    outputs, draw = 0.5 * noise(2, 7, 6), Streams([0, 1]).normal(7, 3)
    mean, std = outputs[..., :3], outputs[..., 3:].exp()
    ours, theirs, raw = distributions.Normal(outputs), reference.Normal(mean, std), mean + std * draw
    assert_close(ours.sample(Streams([0, 1])), raw)
    assert_close(ours.log_prob(raw), theirs.log_prob(raw).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))
    action, log_prob = distributions.SquashedNormal(outputs).sample_with_log_prob(Streams([0, 1]))
    assert_close(action, raw.tanh())
    assert_close(log_prob, (theirs.log_prob(raw) - (1 - raw.double().tanh() ** 2).log()).sum(-1))


def test_a_saturated_action_has_a_finite_log_probability():
    action, log_prob = distributions.SquashedNormal(tensor([[[80.0, -80, 0, 0]]])).sample_with_log_prob(Streams([0]))
    assert action.tolist() == [[[1, -1]]]
    assert log_prob.isfinite().all()


def test_a_sessions_random_numbers_do_not_depend_on_its_group():
    def draws(seeds):
        random = Streams(seeds)
        parts = [random.normal(3000), random.uniform(5), random.normal(3000), random.fractions(4), random.gumbel(9)]
        return np.concatenate([*parts, random.permutation(6)], 1)

    assert np.array_equal(draws([7])[0], draws([3, 7])[1])


@pytest.mark.parametrize(
    ("name", "start", "end", "halfway"),
    [
        ("linear_decay", 1, 0.1, 0.55),
        ("linear_decay", 0.2, 0.6, 0.4),
        ("rate_decay", 1, 0.1, 0.9**10),
        ("periodic_decay", 1, 0.2, 0.2 + 0.2 * (1 + math.cos(30))),
    ],
)
def test_schedules_move_between_their_steps(name, start, end, halfway):
    schedule = schedules.Schedule(name=name, start_val=start, end_val=end, start_step=100, end_step=300)
    assert_close([schedule.at(frame, 1000) for frame in (0, 100, 200, 300, 999)], [start, start, halfway, end, end])


@pytest.mark.parametrize(
    ("given", "halfway"),
    [(0.3, 0.3), ({"start_val": 0.4, "end_val": 0}, 0.2), ({"name": "no_decay", "start_val": 0.4, "end_val": 0}, 0.4)],
)
def test_a_schedule_without_a_name_moves_if_it_has_an_end(given, halfway):
    spec = resolve(raw_spec({"name": "PPO", "entropy_coef_spec": given}))
    assert spec.algorithm.options.entropy_coef_spec.at(500, 1000) == pytest.approx(halfway)


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (schedules.LinearToZero(), [2, 1.5, 1, 0]),
        (schedules.LinearToZero(frame=50), [2, 1, 0, 0]),
        (schedules.LinearToMin(frame=50, min_factor=0.5), [2, 1.5, 1, 1]),
        (schedules.StepLR(step_size=50, gamma=0.5), [2, 2, 1, 0.5]),
        (schedules.MultiStepLR(milestones=[25, 60], gamma=0.5), [2, 1, 1, 0.5]),
        (schedules.ExponentialLR(gamma=0.5**0.04), [2, 1, 0.5, 0.125]),
        (schedules.CosineAnnealingLR(T_max=50, eta_min=1), [2, 1.5, 1, 1]),
    ],
)
def test_learning_rates_count_frames(scheduler, rates):
    assert_close([scheduler.rate(2, frame, 100) for frame in (0, 25, 50, 100)], rates)


def test_running_moments_match_numpy():
    values = np.random.default_rng(0).normal([1e6, 0, -3], [0.5, 100, 1], (2, 900, 3))
    moments = RunningMoments(2, 3)
    for block in np.split(values, 300, 1):
        moments.add(block)
    assert_close(moments.mean, values.mean(1, keepdims=True), 1e-8)
    assert_close(moments.variance, values.var(1, keepdims=True), 1e-8)


def test_running_moments_are_updated_by_a_native_program():
    values, moments = 1e6 + torch.randn(2, 40, 3, generator=torch.Generator().manual_seed(0)), RunningMoments(2, 3)
    recorder = Recorder()
    first = recorder.given(values[:, :8].clone())
    program = Program(recorder.run(lambda: moments.update(first) or []), 2)
    for block in values[:, 8:].split(8, 1):
        program([block.contiguous()])
    assert [type(part) for part in program.parts] == [Assembly]
    assert moments.count.tolist() == [[[40]]] * 2
    assert_close(moments.mean, values.double().mean(1, keepdim=True), 1e-12)
    assert_close(moments.variance, values.double().var(1, keepdim=True, correction=0), 1e-8)
