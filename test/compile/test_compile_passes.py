"""The passes that drop copies, turn layouts and join steps leave every result as it was."""

import platform
import random

import numpy as np
import pytest
import torch
from test_kernels import dense, dense_inputs, normal, program_of, with_gradients

from lab.compile.assembly import Assembly

LAYOUT_SHAPES = [(1, 70, 64), (4, 19, 33), (16, 40, 1100), (40, 2, 16), (33, 70, 300), (4, 4, 16), (2, 2, 37)]


def part_of(x, draw):
    """A view of some lines or columns."""
    axis = draw.choice((1, 2))
    start, step = draw.randrange(x.shape[axis]), draw.choice((1, 1, 2))
    return (slice(None),) * axis + (slice(start, draw.choice((start + 1, start + 2, None)), step),)


# Each makes a tensor like x, or changes x. On small whole numbers all are exact, whatever the order of a sum.
MOVES = [
    lambda x, y, draw: x + y,
    lambda x, y, draw: (x * y).clamp(-9, 9),
    lambda x, y, draw: torch.where(x > y, x, 1 - y),
    lambda x, y, draw: x.clone(),
    lambda x, y, draw: x.mT.contiguous().mT,
    lambda x, y, draw: x.flip(draw.choice((1, 2))),
    lambda x, y, draw: x.roll(1, draw.choice((1, 2))),
    lambda x, y, draw: torch.cat([x[:, :, :1], y[:, :, 1:]], 2),
    lambda x, y, draw: torch.stack([x, y, x * 2, y, -x], 1).sum(1),
    lambda x, y, draw: (x - (x * 2).sum(draw.choice((1, 2)), keepdim=True)).clamp(-9, 9),
    lambda x, y, draw: y + x.amax(draw.choice((1, 2)), keepdim=True),
    lambda x, y, draw: x[:, :1].expand_as(x).clone() * 2,
    lambda x, y, draw: (x * 0.5).to(draw.choice((torch.float64, torch.int64, torch.bool))).to(x.dtype) + y,
    lambda x, y, draw: ((x > 0) & ~(y.double() > 1)).float(),
    lambda x, y, draw: (x @ (y.mT @ x).clamp(-2, 2)).relu().clamp(max=9),
    lambda x, y, draw: torch.ops.aten.threshold_backward((y @ x.mT).clamp(-2, 2) @ x, y, 0).clamp(-9, 9),
    lambda x, y, draw: x.gather(2, y.long() % x.shape[2]),
    lambda x, y, draw: x.scatter_add(1, y.long() % x.shape[1], y).clamp(-9, 9),
    lambda x, y, draw: x.flatten(1).add(1).view_as(x),
    lambda x, y, draw: x.copy_(y),
    lambda x, y, draw: x.copy_(x + y),
    lambda x, y, draw: x.sub_(y).clamp_(-9, 9),
    lambda x, y, draw: x.zero_(),
    lambda x, y, draw: x[(part := part_of(x, draw))].copy_(y[part] + 1),
    lambda x, y, draw: x[(part := part_of(x, draw))].add_(y[part].clone()),
    lambda x, y, draw: x[:, :, 1:].copy_(x[:, :, :-1].clone()),
    lambda x, y, draw: x[:, :, 0].copy_(x[:, :, -1] - y[:, :, 0]),
]


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs_that_work_in_place_are_exact(first):
    for seed in range(first, first + 100):
        draw = random.Random(seed)
        shape = (draw.randint(1, 3), draw.choice((1, 2, 5, 16, 37, 64)), draw.choice((1, 2, 3, 6, 16, 23, 64, 130)))
        start, given = ([normal(*shape, seed=seed + i).mul(2).round() for i in pair] for pair in ((0, 1), (2, 3)))

        def function(state, *inputs, seed=seed):
            draw, known = random.Random(seed), [*state, *inputs]
            for _ in range(draw.randint(2, 14)):
                x, y = (draw.choice(known[-3:] if draw.random() < 0.6 else known) for _ in range(2))
                if (made := draw.choice(MOVES)(x, y, draw)).shape == x.shape and made._base is not x:
                    known.append(made)
            return [known[-1], draw.choice(known)]

        ours, theirs = ([x.clone() for x in (*start, *given)] for _ in range(2))
        program = program_of(lambda *inputs, ours=ours: function(ours[:2], *inputs), *start, rows=shape[0])
        for place, values in zip(ours, start, strict=False):
            place.copy_(values)
        assert [type(part) for part in program.parts] == [Assembly]
        found, expected = program(ours[2:]), function(theirs[:2], *theirs[2:])
        assert all(map(torch.equal, (*found, *ours), (*expected, *theirs))), seed


def test_arrays_that_share_memory_keep_the_order_of_their_steps():
    def function(first, second):
        kept = second.clone()
        first += 1
        return [kept * 2, second * 2, first.sum()]

    ours, theirs = ([torch.from_numpy(memory[:6]), torch.from_numpy(memory[3:])] for memory in np.zeros((2, 9)))
    program = program_of(lambda: function(*ours))
    function(*theirs)
    torch.testing.assert_close(program([]), function(*theirs))


@pytest.mark.parametrize("sizes", [(128, 4, 64, 2), (3, 300, 17, 64), (64, 17, 64, 64), (600, 33, 16, 5)])
def test_the_passes_change_no_bit(sizes, monkeypatch):
    inputs = dense_inputs(2, *sizes)
    joined = program_of(with_gradients(dense), *inputs, rows=2)
    monkeypatch.setattr("lab.compile.assembly.rewritten", lambda steps, private: steps)
    monkeypatch.setattr("lab.compile.fusing.Chain.takes", lambda *_: False)
    apart = program_of(with_gradients(dense), *inputs, rows=2)
    assert len(joined.parts[0].steps) < len(apart.parts[0].steps)
    assert all(map(torch.equal, joined(inputs), apart(inputs)))


@pytest.mark.parametrize("shape", LAYOUT_SHAPES)
def test_the_order_of_a_sum_does_not_depend_on_the_layout(shape):
    """torch lays some tensors out in one way for one session, and in another for several."""

    def function(turn_a, turn_b):
        def both(a, b):
            a, b = (x.mT.contiguous().mT if turn else x for x, turn in ((a, turn_a), (b, turn_b)))
            return [a @ b, b.sum(1), b.sum(2), torch.stack([b] * 17, 1).sum(1)]

        return both

    inputs = [normal(2, shape[0], shape[2]), normal(2, shape[2], shape[1], seed=1)]
    first, *others = (program_of(function(a, b), *inputs)(inputs) for a in (0, 1) for b in (0, 1))
    torch.testing.assert_close(first, function(0, 0)(*inputs), atol=2e-4, rtol=1e-4)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are its narrower vectors")
@pytest.mark.parametrize("target", ["-march=x86-64", "-march=haswell"])
def test_the_same_holds_on_other_processors(target, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", target)
    test_random_programs_that_work_in_place_are_exact(400)
    for shape in LAYOUT_SHAPES:
        test_the_order_of_a_sum_does_not_depend_on_the_layout(shape)


def test_a_layer_is_one_step_and_an_optimiser_one_pass():
    def function(x, weight, bias, mean):
        y = torch.baddbmm(bias, x, weight).relu()
        return [mean.lerp_(y, 0.1) / (y.square() + 1).sqrt()]

    program = program_of(function, normal(2, 32, 8), normal(2, 8, 64), normal(2, 1, 64), normal(2, 32, 64), rows=2)
    assert [(laid.step.kind, laid.step.function) for laid in program.parts[0].steps] == [
        ("product", "max"),
        ("map", "chain"),
    ]
