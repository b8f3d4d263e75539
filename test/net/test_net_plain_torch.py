"""What plain torch allows in a module does the same in a stack, or is refused with its cause."""

import copy

import pytest
import torch
from group_kit import RAW, advance, assert_close, weights
from module_kit import MODULES, T, Uses, W, linear
from test_net_any_module import STACKED, started
from torch import nn
from torch.utils.checkpoint import checkpoint

from lab.core.errors import RunError, SpecError
from lab.net.adoption import with_hooks_copied

pytestmark = pytest.mark.filterwarnings("error:meta.compile")
OBS, PULL = torch.randn(2, 3, 17, 3 * T, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def start(monkeypatch):
    def start(make, *arguments, **options):
        monkeypatch.setitem(MODULES, "tried", make)
        return started("tried", *arguments, **options, env=STACKED | RAW)

    return start


def gradients(net):
    loss = (net(OBS) * PULL[..., :2]).sum()
    return dict(zip(net.stack.shapes, torch.autograd.grad(loss, net.leaves, materialize_grads=True), strict=True))


def filtered(x, weight):
    return torch.fft.irfft(torch.fft.rfft(x) * weight)


def test_a_complex_parameter_learns_both_its_parts(start):
    first = torch.randn(W // 2 + 1, dtype=torch.complex64, generator=torch.Generator().manual_seed(1))
    group, eager = (start(lambda: Uses(filtered, nn.Parameter(first.clone())), compiled) for compiled in (True, False))
    model = (net := eager.agent.algorithm.actor).models(1)[0]
    assert torch.equal(model.body.inner[0].part0, first)
    outputs = model.output(filtered(model.body.entry(OBS[1].view(-1, T, 3)), own := nn.Parameter(first)).flatten(1))
    (expected,) = torch.autograd.grad((model.heads["policy"](outputs) * PULL[1, :, :2]).sum(), own)
    real, imaginary = (grad[1] for name, grad in gradients(net).items() if "part0" in name)
    torch.testing.assert_close(torch.complex(real, imaginary), expected)
    assert_close(weights(advance(group, 17)), weights(advance(eager, 17)))


def test_a_module_that_needs_double_parameters_is_refused_with_the_fix(start):
    with pytest.raises(SpecError, match=r"body.inner.0.part0.bias is torch.float64.*cast them in forward"):
        start(lambda: Uses(lambda x, layer: layer(x.double()).float(), linear().double()))
    assert weights(advance(start(lambda: Uses(torch.mul, nn.Parameter(torch.ones(W).double()))), 9)).isfinite().all()


def stop_at_output(x, layer):
    if (y := layer(x)).requires_grad:
        y.register_hook(lambda grad: grad * 0)
    return x + y


def stop_at_node(x, layer):
    if node := (y := layer(x) * 2).grad_fn:
        node.register_prehook(lambda grads: (grads[0] * 0,))
    return x + y


def stopped_by(register):
    getattr(stop := nn.Identity(), register)(lambda _, grads, *more: (grads[0] * 0,))
    return Uses(lambda x, layer, stop: x + stop(layer(x)), linear(), stop)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Uses(stop_at_output, linear()), "a hook on a gradient"),
        (lambda: Uses(stop_at_node, linear()), "other gradients"),
        (lambda: stopped_by("register_full_backward_hook"), "a hook on a gradient"),
        (lambda: stopped_by("register_full_backward_pre_hook"), "a hook on a gradient"),
    ],
)
def test_a_hook_on_a_gradient_is_called(make, cause, start):
    net = (group := start(make)).agent.algorithm.actor
    held, free = (net.parameter(f"body.{name}.weight").clone() for name in ("inner.0.part0", "entry"))
    advance(group, 17)
    assert torch.equal(net.parameter("body.inner.0.part0.weight"), held) and cause in net.stack.fallbacks()[0]
    assert not torch.equal(net.parameter("body.entry.weight"), free)


def test_a_parameters_hook_masks_its_own_sessions_gradient_and_stays_batched(start):
    def make():
        layer, mask = linear(), torch.rand(W, W) < 0.5
        layer.weight.register_hook(lambda grad: grad * mask)
        layer.register_buffer("mask", mask.clone())
        return layer

    net = (group := start(make)).agent.algorithm.actor
    before = net.parameter("body.inner.0.weight").clone()
    advance(group, 17)
    masks = torch.stack([net.models(row)[0].body.inner[0].mask for row in range(3)])
    assert torch.equal(net.parameter("body.inner.0.weight") != before, masks) and net.stack.batched
    net.stack.move_to(torch.empty_like(net.stack.params), keep_values=True)  # as a Hogwild worker does
    assert torch.equal(gradients(net)["body.inner.0.weight"] != 0, masks)


def test_a_hook_that_waits_for_the_grad_attribute_is_refused(start):
    def make():
        (layer := linear()).bias.register_post_accumulate_grad_hook(print)
        return layer

    with pytest.raises(SpecError, match=r"never fills body.inner.0.bias.grad"):
        start(make)


class Thawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.updates = linear().requires_grad_(False), 0

    def forward(self, x):
        self.updates += self.training
        return self.layer.requires_grad_(self.updates > 4)(x)


def test_unfreezing_during_a_run_stops_it(start):
    with pytest.raises(RunError, match="requires_grad of its parameter weight changed"):
        advance(start(Thawing, False), 41)
    group = start(lambda: linear().requires_grad_(False))
    group.agent.algorithm.actor.models(2)[0].requires_grad_()
    with pytest.raises(RunError, match=r"requires_grad of its parameter body.inner.0.bias changed"):
        group.state_dict()


def test_each_session_and_net_trains_its_own_copy_of_a_module_built_at_import(start):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        shared, scale = nn.Sequential(linear(), nn.BatchNorm1d(T)), nn.Parameter(torch.ones(W))
    shared[0].bias.register_hook(torch.zeros_like)
    before = copy.deepcopy(shared)

    def holding(layers, scale):
        return Uses(lambda x, layers, scale: layers(x) * scale, layers, scale)

    group = advance(start(lambda: holding(shared, scale)), 17)
    copying = advance(start(lambda: holding(with_hooks_copied(shared), nn.Parameter(torch.ones(W)))), 17)
    assert torch.equal(weights(group), weights(copying))
    assert (group.agent.algorithm.actor.parameter("body.inner.0.part0.0.bias") == before[0].bias).all()
    torch.testing.assert_close([shared.state_dict(), scale.data], [before.state_dict(), torch.ones(W)], rtol=0, atol=0)
    with pytest.raises(SpecError, match="calls it by its global name"):
        start(lambda: Uses(lambda x, _: shared(x), shared))


def following(x, student, teacher):
    if student.training:
        for ours, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            ours.data = 0.5 * ours.data + 0.5 * theirs.data
    return student(x) + teacher(x)


def clipping(x, layer):
    layer.weight.data = layer.weight.data.clamp(-0.2, 0.2)
    return layer(x)


def recomputed(*more):
    layers = nn.Sequential(linear(), nn.BatchNorm1d(T), nn.LayerNorm(W), *more)
    return Uses(lambda x, layers: checkpoint(layers, x, use_reentrant=False), layers)


CHANGING = {
    "checkpoint": recomputed,
    "max_norm": lambda: Uses(lambda x, table: x * table(x.argmax(-1)), nn.Embedding(W, W, max_norm=1)),
    "teacher": lambda: Uses(following, linear(), linear().requires_grad_(False)),
    "clipping": lambda: Uses(clipping, linear()),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_module_that_recomputes_or_changes_its_weights_does_as_in_plain_torch(name, start):
    group = start(CHANGING[name], False)
    plain = [copy.deepcopy((net := group.agent.algorithm.actor).models(row)[0]).train() for row in range(3)]
    grads = gradients(net)
    for row, model in enumerate(plain):
        (model(OBS[row].view(-1, T, 3))[0][0] * PULL[row, :, :2]).sum().backward()
        for path, grad in grads.items():
            assert_close(grad[row], model.get_parameter(path).grad, 1e-4)
        torch.testing.assert_close(net.models(row)[0].state_dict(), model.state_dict())
        assert not any(part.training for part in net.models(row)[0].modules())
    if not group.agent.compile_obstacle():
        assert_close(*(weights(advance(start(CHANGING[name], compiled), 17)) for compiled in (True, False)))


def test_a_checkpoint_repeats_its_dropout_and_serves_a_frozen_critic(start):
    def unsaved():
        poisson = Uses(lambda x: x + 0 * torch.poisson(torch.ones(0)).sum())  # so that it too seeds torch's generator
        return nn.Sequential(linear(), nn.LayerNorm(W), nn.Dropout(0.5), poisson)

    saving, recomputing = (
        advance(start(make, False, algorithm="SAC"), 12)
        for make in (unsaved, lambda: Uses(lambda x, net: checkpoint(net, x, use_reentrant=False), unsaved()))
    )
    assert_close(weights(saving), weights(recomputing))


def test_the_obstacle_to_compiling_is_the_true_one(start):
    stack = start(lambda: nn.BatchNorm1d(T, momentum=None), False).agent.algorithm.actor.stack
    assert "since it turns a tensor into a Python value" in stack.compile_obstacle
    assert "torch.utils.checkpoint" in start(recomputed, False).agent.algorithm.actor.stack.compile_obstacle
    assert start(linear, False).agent.algorithm.actor.stack.compile_obstacle is None


def test_a_sessions_weights_include_a_random_buffer_that_is_not_persistent(start):
    def make():
        module = Uses(lambda x, waves: (x @ waves).sin(), torch.zeros(0))
        module.register_buffer("part0", torch.randn(W, W), persistent=False)
        return module

    group, other = start(make, False), start(make, False, [7])
    other.agent.load_weights(0, group.agent.weights(2))
    assert_close(other.agent.algorithm.actor(OBS[2:])[0], group.agent.algorithm.actor(OBS)[2])
    assert group.agent.nets.batched
