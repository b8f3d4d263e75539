"""The native kernels give what torch gives, for odd sizes and strides, on each kind of processor."""

import math
import platform

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from lab.compile.assembly import Assembly
from lab.compile.instructions import TYPES
from lab.compile.program import Program
from lab.compile.recording import Recorder
from lab.net.optimizers import OPTIMIZERS
from lab.net.stepper import Stepper

SIZES = st.sampled_from([1, 2, 3, 5, 15, 16, 17, 33, 64, 67, 130, 300])
ROWS = st.integers(1, 3)
SPECIAL = torch.tensor(
    [0.0, -0.0, 1, -1, 1e-30, -1e-8, 20.5, -20.5, 88.5, 100, -200, 1e30, torch.inf, -torch.inf, torch.nan]
)


def program_of(function, *examples, rows=1):
    recorder = Recorder()
    inputs = [recorder.given(values.clone()) for values in examples]
    return Program(recorder.run(lambda: function(*inputs)), rows)


def assert_like_torch(function, *inputs, rows=1, tolerance=2e-5):
    """It is recorded on other values than it is run on."""
    program = program_of(function, *(values.flip(-1) for values in inputs), rows=rows)
    assert [type(part) for part in program.parts] == [Assembly]
    expected = [values.detach() for values in function(*(values.clone() for values in inputs))]
    torch.testing.assert_close(program(inputs), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return program


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradients(function):
    def both(*inputs):
        result = function(*(leaves := [values.requires_grad_() for values in inputs]))
        return [result, *torch.autograd.grad((result * result.detach().cos()).sum(), leaves)]

    return both


def dense(x, first, bias, second):
    return torch.bmm(torch.baddbmm(bias, first, x.mT).tanh().mT, second).relu()


def dense_inputs(rows, batch, features, width, outputs):
    weights = (
        normal(rows, width, features) / features**0.5,
        normal(rows, width, 1),
        normal(rows, width, outputs) / width,
    )
    return normal(rows, batch, features, seed=1), *weights


@settings(max_examples=60)
@given(ROWS, SIZES, SIZES, SIZES, SIZES)
def test_dense_layers_forward_and_backward_run_a_row_at_a_time(rows, batch, features, width, outputs):
    inputs = dense_inputs(rows, batch, features, width, outputs)
    program = assert_like_torch(with_gradients(dense), *inputs, rows=rows, tolerance=2e-4)
    assert program.parts[0].rows == rows
    alone = [values[-1:].contiguous() for values in inputs]
    for ours, theirs in zip(program_of(with_gradients(dense), *alone)(alone), program(inputs), strict=True):
        assert torch.equal(ours, theirs[-1:])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are its narrower vectors")
@pytest.mark.parametrize("target", ["-march=x86-64", "-march=haswell"])
def test_other_processors_get_the_same(target, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", target)
    for sizes in ((67, 33, 130, 5), (3, 300, 17, 64)):
        assert_like_torch(with_gradients(dense), *dense_inputs(2, *sizes), rows=2, tolerance=2e-4)
    assert_like_torch(lambda x: [x.exp(), x.log(), x.sqrt(), x > 0, x.sum(), x.argmax(0)], normal(67))


SMOOTH = {
    **{name: getattr(torch, name) for name in ("exp", "tanh", "sigmoid", "abs", "neg", "sin", "cos", "square", "relu")},
    **{name: getattr(F, name) for name in ("softplus", "silu", "elu", "selu", "leaky_relu")},
    "logs": lambda x: x.abs().log() + x.square().log1p(),
    "roots": lambda x: (x.abs() + 1).sqrt() + (x.abs() + 1).rsqrt() + (x.abs() + 1) ** 0.3 + 2**x + 1 / (x.abs() + 1),
    "limits": lambda x: x.clamp(-0.3, 0.5) + torch.minimum(x, x.roll(1, -1)) + x.masked_fill(x > 1, 2),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(1),
    "folds": lambda x: x.sum(1, True) + x.mean((1, 2), True) + x.amax(2, True) + x.min(1, True).values,
    "norms": lambda x: F.layer_norm(x, x.shape[2:], eps=0.1) + (x * x).sum(1, True).sqrt(),
    "losses": lambda x: sum(
        loss(x, x.detach().roll(1, 1) + 1, reduction="none") for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)
    ),
    "parts": lambda x: torch.cat([x[:, :, ::2], torch.stack([x[:, :, -1], x[:, :, 0]], 2), F.pad(x, (2, 1))], 2),
    "lengths": lambda x: (x.flatten(1) + 3).norm(dim=1) + (x + 3).norm(dim=1).mean(1),
    "turned": lambda x: torch.cat([torch.cat([x] * 5, 1)] * 4, 2).mT.contiguous(),
    "running sums": lambda x: (x.cumsum(1) + x.cumsum(2)) / 30,
    "orders": lambda x: (x := x[:, :256, :256]).sort(1).values + x.sort(2, descending=True).values + x.topk(1).values,
    "the lowest": lambda x: x[..., :256].topk(-(-x.shape[2] // 2), largest=False, sorted=False).values.square().mean(2),
    "picks": lambda x: x.gather(1, x.argmax(1, True).expand(-1, 3, -1)).mT,
}


@pytest.mark.parametrize("name", SMOOTH)
@settings(max_examples=6)
@given(ROWS, SIZES, SIZES, st.booleans())
def test_operations_and_their_gradients(name, rows, height, width, transposed):
    def function(x):
        return SMOOTH[name](x.mT if transposed else x)

    assert_like_torch(with_gradients(function), normal(rows, height, width), rows=rows, tolerance=3e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_infinities_and_nans_come_out_as_in_torch(dtype):
    unary = (
        torch.exp,
        torch.log,
        torch.log1p,
        torch.tanh,
        torch.sqrt,
        torch.relu,
        torch.sigmoid,
        torch.floor,
        torch.ceil,
        lambda x: x.sign().nan_to_num(0),
        torch.isfinite,
        torch.nan_to_num,
        lambda x: x.nan_to_num(1, 2, 3),
        F.softplus,
    )

    def function(x):
        pairs = [f(x[:, None], x) for f in (torch.maximum, torch.minimum, torch.div, torch.ge, torch.ne)]
        return [*(f(x) for f in unary), *pairs, x.argmax(0), x[:-1].argmin(0), x.amax(), x.round(), x.isnan()]

    assert_like_torch(function, SPECIAL.to(dtype), tolerance=1e-6)


def test_tanh_reaches_one_and_never_passes_it():
    x = torch.linspace(7, 30, 100_000)
    (found,) = program_of(lambda x: [x.tanh()], x)([x])
    assert found.max() == 1 and (found[x > 9.2] == 1).all()


def test_exp_log_and_tanh_are_right_to_the_last_digits():
    x = torch.cat([torch.linspace(-80, 80, 50_001), normal(50_000) * 10 ** normal(50_000, seed=1).clamp(max=1)])
    found = program_of(lambda x: [x.exp(), x.tanh(), x.abs().log(), x.abs().log1p()], x)([x])
    for ours, exact in zip(found, [(x := x.double()).exp(), x.tanh(), x.abs().log(), x.abs().log1p()], strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=4e-7, atol=0)


@given(st.lists(st.integers(-(2**61), 2**61), min_size=1, max_size=20), st.sampled_from([-7, -1, 1, 3, 2**55 + 1]))
def test_integers_keep_all_their_digits(numbers, divisor):
    def function(x):
        flags = (x > 0) & ~(x % 2 == 0)
        return [
            x % divisor,
            x // divisor,
            x + 1,
            x.clone(),
            flags,
            flags.sum(),
            flags.any(),
            x.to(torch.uint8),
            x.amax(),
        ]

    assert_like_torch(function, torch.tensor(numbers), tolerance=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@settings(max_examples=4)
@given(ROWS, SIZES)
def test_clipping_optimisers_and_target_updates_work_in_place(kind, rows, size):
    def learner():
        stepper, target = (
            Stepper(normal(rows, size), kind(lr=0.1, weight_decay=0.1), clip=2.0),
            normal(rows, size, seed=1),
        )
        return stepper, lambda grad: [stepper.step(grad.clone()), target.lerp_(stepper.params, 0.3)][1:]

    (ours, step), (theirs, plain_step) = learner(), learner()
    program = program_of(step, grad := normal(rows, size, seed=2), rows=rows)
    plain_step(grad)
    for seed in range(8):
        grad = normal(rows, size, seed=seed)
        torch.testing.assert_close(program([grad]), plain_step(grad), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(ours.moments, theirs.moments, atol=1e-5, rtol=1e-4)
    assert program.parts[0].rows == rows


def test_rows_that_meet_are_not_run_apart():
    def function(x):
        return [(y := x.exp()) - y.mean(0) + y.roll(1, 0) + torch.ones(3).cumsum(0)]

    x = normal(3, 5000, 3)
    program = program_of(function, x.flip(0), rows=3)
    torch.testing.assert_close(program([x]), function(x))


def test_what_the_kernels_lack_is_left_to_torch_between_them():
    def function(x):
        return [(x.add_(1).sort(1).values * 2).cumsum(1).half().float() + torch.tensor(1.0).add_(x[0, 0])]

    program = program_of(function, normal(2, 9), rows=2)
    for seed in (1, 2):
        ours, theirs = normal(2, 9, seed=seed), normal(2, 9, seed=seed)
        torch.testing.assert_close((program([ours]), ours), (function(theirs), theirs))


@pytest.mark.parametrize("start", [0, 1, 3])
def test_every_type_converts_to_every_other_wherever_it_lies(start):
    def function(*inputs):
        results = [torch.zeros(start + 70, dtype=dtype) for _ in TYPES for dtype in TYPES]
        for place, values in zip(results, (x for x in inputs for _ in TYPES), strict=True):
            place[start:] = values[start:]
        return [*results, *(x[start:].sum() for x in inputs), *(x[start:].amax() for x in inputs)]

    assert_like_torch(function, *(normal(start + 70).relu().mul(9).round().to(dtype) for dtype in TYPES), tolerance=0)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("copies", [1, 5])
def test_sorting_is_stable_and_puts_nans_last(descending, copies):
    assert_like_torch(lambda x: list(x.sort(descending=descending, stable=True)), SPECIAL.repeat(copies), tolerance=0)


# Each takes a ring [2, steps, 3], values [2, 4, 3] and four places.
ON_RINGS = {
    "index_select": lambda ring, new, at: ring.index_select(1, at),
    "index_copy_": lambda ring, new, at: ring.index_copy_(1, at, new),
    "index_add_": lambda ring, new, at: ring.index_add_(1, at // 2, new),
    "gather": lambda ring, new, at: ring.gather(1, at.view(1, 4, 1).expand(2, 4, 3)),
    "scatter_": lambda ring, new, at: ring.scatter_(1, at.view(1, 4, 1).expand(2, 4, 3), new),
    "scatter_ of a number": lambda ring, new, at: ring.scatter_(1, at.view(1, 4, 1).expand(2, 4, 3), 1),
    "index": lambda ring, new, at: ring[:, at.view(2, 2) - 3],
    "index by rows": lambda ring, new, at: ring[torch.arange(2)[:, None], at - 3],
    "index_put_": lambda ring, new, at: ring.__setitem__((slice(None), at - 3), new),
    "index_put_ by rows": lambda ring, new, at: ring.index_put_((torch.arange(2)[:, None], at), new),
    "index_put_ at one place": lambda ring, new, at: ring.index_put_((at[0] * 0, at[1]), new[0, 0]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool])
@pytest.mark.parametrize("name", ON_RINGS)
def test_rings_are_read_and_written_in_place(name, dtype):
    def on(ring):
        def function(new, at):
            found = ON_RINGS[name](ring, new, at)
            return [] if found is None or found is ring else [found]

        return function

    dtype = torch.int64 if name == "index_add_" and dtype.itemsize == 1 else dtype
    start, new = (normal(2, steps, 3, seed=steps).relu().mul(9).to(dtype) for steps in (50_000, 4))
    program = program_of(on(ours := start.clone()), new, torch.arange(4), rows=2)
    ours.copy_(theirs := start)
    at = torch.tensor([49_999, 1, 0, 7])
    torch.testing.assert_close((program([new, at]), ours), (on(theirs)(new, at), theirs), rtol=0, atol=0)
    assert [type(part) for part in program.parts] == [Assembly]
    assert all(math.prod(size for size, _ in step.loops) <= 24 for step in program.parts[0].steps)
    with pytest.raises(IndexError):
        program([new, at * 0 + 200_000])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_raises(index):
    program = program_of(lambda x, at: [x.gather(0, at)], normal(4), torch.tensor([0]))
    with pytest.raises(IndexError):
        program([normal(4), torch.tensor([index])])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.complex(x, y).conj().imag,
        lambda x, y: torch.complex(x, y).conj().imag * 2,
        lambda x, y: (torch.complex(x, y) * torch.complex(y, x.sin())).real,
        lambda x, y: (torch.complex(x, y) @ torch.complex(y, x.sin()).mH).imag,
        lambda x, y: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y)),
    ],
)
def test_lazy_conjugates_and_negatives_keep_their_signs(function):
    inputs, both = [normal(2, 4, 6), normal(2, 4, 6, seed=1)], with_gradients(function)
    program = program_of(both, *(values.flip(-1) for values in inputs))
    torch.testing.assert_close(program(inputs), [x.detach() for x in both(*(x.clone() for x in inputs))])
