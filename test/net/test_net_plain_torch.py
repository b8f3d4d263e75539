"""What plain torch allows in a module does the same in a stack, or is refused with its cause."""

import pytest
import torch
from group_kit import advance, assert_close, weights
from module_kit import MODULES, T, Uses, W, linear
from test_net_any_module import started
from torch import nn

from lab.core.errors import SpecError

pytestmark = pytest.mark.filterwarnings("error:meta.compile")
OBS, PULL = torch.randn(2, 3, 17, 3 * T, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def start(monkeypatch):
    def start(make, *arguments, **options):
        monkeypatch.setitem(MODULES, "tried", make)
        return started("tried", *arguments, **options)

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
    assert_close([grad[1] for name, grad in gradients(net).items() if "part0" in name][0], expected.real)
    assert_close([grad[1] for name, grad in gradients(net).items() if "part0" in name][1], expected.imag)
    assert_close(weights(advance(group, 17)), weights(advance(eager, 17)))


def test_a_module_that_needs_double_parameters_is_refused_with_the_fix(start):
    with pytest.raises(SpecError, match=r"body.inner.0.part0.bias is torch.float64.*cast them in forward"):
        start(lambda: Uses(lambda x, layer: layer(x.double()).float(), linear().double()))
    assert weights(advance(start(lambda: Uses(torch.mul, nn.Parameter(torch.ones(W).double()))), 9)).isfinite().all()
