"""Random small modules, losses and array envs give the same natively as in plain torch and NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from module_kit import BATCHED, DRAWING, LOOPED, Around, T
from torch.nn import functional as F

from lab.compile.arrays import compiled_on
from lab.compile.program import Program
from lab.compile.recording import Recorder
from lab.net.base import Inputs
from lab.net.heads import Head
from lab.net.model import Model
from lab.net.noise import Noise
from lab.net.stack import Stack
from lab.ops.streams import Streams

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
SEEDS = st.integers(0, 2**16)

# Each maps [rows, batch, width] to that shape.
STEPS = [
    *(F.softplus, F.mish, F.hardtanh, F.logsigmoid, F.softsign, F.tanhshrink, F.hardsigmoid, F.gelu),
    *(torch.sigmoid, torch.expm1, torch.erf, torch.sinh, torch.atan, torch.tril, torch.trunc, torch.nan_to_num),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.flip(1, 2) * x,
    lambda x: x.flip(2) @ x.mT.softmax(-1) @ x,
    lambda x: x.flip(1).gather(1, x.detach().argmin(1, True).expand_as(x)),
    lambda x: x - x.flip(2).amax(2, True) + x.flip(1).sum(1, True) / 9,
    lambda x: x[:, :, [-1] * x.shape[2]] + x,
    lambda x: x.index_put((torch.tensor([0]),), x[-1:] * 2),
    lambda x: x.index_fill(2, torch.tensor([0]), 0.5),
    lambda x: x.roll(1, 0) + x,
    lambda x: x.cumsum(2) / 4 + x.var(1, correction=0, keepdim=True),
    lambda x: x.sort(2).values,
    lambda x: x + x.topk(-(-x.shape[1] // 2), 1, largest=False).values.mean(1, True),
    lambda x: x.index_add(2, torch.tensor([0, 0]), x[:, :, [0, -1]]),
    lambda x: F.layer_norm(x, x.shape[2:], eps=0.1) + (x @ x.mT).relu() @ x / 9,
    lambda x: torch.where(x > 0.1, x, x.double().square().float()),
    lambda x: x * F.one_hot(x.argmax(2), x.shape[2]),
    lambda x: F.pad(x, (1, 0))[..., :-1] + F.normalize(x + 3, dim=2),
    lambda x: torch.logaddexp(x, x.roll(1, 1)) + x.log_softmax(1),
    lambda x: (x.unsqueeze(3) @ x.unsqueeze(2)).mean(3),
    lambda x: x.clone().mul_(2).clamp_(max=1).lerp(x, 0.3),
]
LOSSES = [
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.cosine_similarity),
    lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
    lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(0, 1).argmax(1), reduction="none"),
    lambda x, y: F.kl_div(x.log_softmax(2), y.softmax(2), reduction="sum"),
    lambda x, y: torch.distributions.Normal(x, x.exp() + 0.1, validate_args=False).log_prob(y),
]


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_near(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        scale = max(1, float(expected.detach().nan_to_num(0, 0, 0).abs().max()))
        torch.testing.assert_close(found, expected.detach(), atol=3e-4 * scale, rtol=0, equal_nan=True)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=3),
    st.sampled_from(LOSSES),
    st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 16, 37]), st.sampled_from([1, 4, 16, 19, 70])),
    SEEDS,
)
def test_losses_and_their_gradients(steps, loss, shape, seed):
    def function(x, target):
        y = x.requires_grad_()
        for step in steps:
            y = step(y.tanh())
        return [value := loss(y, target), *torch.autograd.grad(value.sum(), x)]

    recorder = Recorder()
    examples = [recorder.given(normal(seed + offset, *shape)) for offset in (0, 1)]
    program = Program(recorder.run(lambda: function(*examples)), shape[0])
    inputs = [normal(seed + offset, *shape) for offset in (2, 3)]
    assert_near(program(inputs), function(*inputs))


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([*BATCHED, *DRAWING, *LOOPED]), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([2, 16, 70]),
    SEEDS,
)
def test_modules_their_gradients_and_their_buffers(names, rows, batch, seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        inputs, options = Inputs(((3,),), T), SimpleNamespace(modules=names)
        models = [Model(Around(options, inputs), inputs, {"value": Head(2)}) for _ in range(rows)]
    stack, random = Stack(models, {}, range(rows), torch.device("cpu"), Noise()), Streams(range(rows))
    recorder, drawn = Recorder(), []

    def function(x):
        with stack.noise.on(random):
            (y,), _ = stack(x, None, None, None, True)
        return [y, stack.flatten(torch.autograd.grad(y.square().mean(), stack.leaves, materialize_grads=True))]

    def stand_in(kind, shape):
        drawn.append(Streams([seed + len(drawn)] * rows).array(kind, shape))
        return recorder.given(torch.full((rows, *shape), 0.5))

    random.stand_in, example = stand_in, recorder.given(normal(seed, rows, batch, T, 3))
    program = Program(recorder.run(lambda: function(example)), rows)
    x, noise = normal(seed + 1, rows, batch, T, 3), list(map(torch.from_numpy, drawn))
    before = [values.clone() for values in stack.buffers]
    ours = [*program([x, *noise]), *(values.clone() for values in stack.buffers)]
    for values, kept in zip(stack.buffers, before, strict=True):
        values.copy_(kept)
    random.stand_in = lambda *_: noise.pop(0)
    assert_near(ours, [*function(x), *stack.buffers])


# Each gives a column of the next state from two of this one.
DYNAMICS = [
    *(np.add, np.subtract, np.maximum, np.minimum, np.arctan2, np.hypot, np.copysign, np.less, np.greater_equal),
    lambda a, b: np.sin(a) * np.cos(b),
    lambda a, b: (a + np.pi) % (2 * np.pi) - b,
    lambda a, b: a // 0.7 + np.floor(b) + np.rint(a) + np.sign(b),
    lambda a, b: np.clip(a, -0.5, None) + np.clip(b, -1, a),
    lambda a, b: np.where((a > 0) & ~(b > 1), a**2, -b),
    lambda a, b: (a > 0) + (b > 0),
    lambda a, b: (3 * a).astype(np.int64) // 2 + (3 * b).astype(np.int64) % 3,
    lambda a, b: (3 * a).astype(np.int32) / 2 + b.astype(np.float32),
    lambda a, b: np.sqrt(np.abs(a)) + np.exp(-np.abs(b)),
    lambda a, b: np.sum(np.stack([a, b], 1), 1) + np.mean(a),
    lambda a, b: 1.0 * np.any(np.stack([a > 0, b > 0]), 0),
]
COLUMNS = st.integers(0, 3)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(DYNAMICS), COLUMNS, COLUMNS, COLUMNS, st.booleans()), min_size=1, max_size=4),
    st.sampled_from([1, 5, 33]),
    st.sampled_from("CF"),
    SEEDS,
)
def test_array_envs(lines, copies, order, seed):
    def advance(_, state):
        for function, first, second, out, shifts in lines:
            state[:, out] = function(state[:, first], state[:, second])
            if shifts:
                state[:, 1:] = state[:, :-1]

    random = np.random.default_rng(seed)
    ours = np.zeros((copies, 4), order=order)
    run = compiled_on(None, advance, [ours])
    for _ in range(3 if run else 0):  # it may stay in NumPy
        ours[...] = theirs = random.normal(size=ours.shape)
        advance(None, theirs)
        assert run()
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9)
