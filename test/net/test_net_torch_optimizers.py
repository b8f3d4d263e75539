"""Any optimiser of torch.optim, by name."""

import copy

import pytest
import torch
from group_kit import advance, hasty, start, weights

import lab
from lab.net.torch_optimizer import TORCH_OPTIMIZERS


def group_with(optim_spec, sessions=2):
    return start(hasty("DQN"), sessions=sessions, net={"hid_layers": [4], "optim_spec": optim_spec})


@pytest.mark.parametrize("name", sorted(TORCH_OPTIMIZERS))
def test_each_one_trains_and_resumes_exactly_and_alike_in_any_company(name):
    spec = {"name": name, "lr": 0.01}
    group = group_with(spec)
    initial, saved = weights(group).clone(), copy.deepcopy(advance(group, 16).state_dict())
    resumed = group_with(spec)
    resumed.start(saved)
    assert torch.equal(weights(advance(resumed, 8)), weights(advance(group, 8)))
    assert not torch.equal(weights(group), initial)
    torch.testing.assert_close(weights(advance(group_with(spec, [1]), 24))[0], weights(group)[1], atol=2e-3, rtol=0)


def test_its_steps_are_torchs_own_with_the_keys_given():
    keys = {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0.2}
    net = group_with({"name": "Adagrad", **keys}).agent.algorithm.actor
    plain = net.stack.params.detach().clone().requires_grad_()
    optimizer = torch.optim.Adagrad([plain], **keys)
    for seed in range(3):
        plain.grad = 0.01 * torch.randn(plain.shape, generator=torch.Generator().manual_seed(seed))
        with torch.no_grad():
            net.stepper.step(plain.grad.clone())
        optimizer.step()
    torch.testing.assert_close(net.stack.params, plain)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "Adagrad", "lr_decai": 1}, "optim_spec.lr_decai: unknown key.*lr_decay"),
        ({"name": "Adagrat"}, "optim_spec.name.*Adagrad"),
        ({"name": "Adadelta", "rho": 2}, "Adadelta does not work with these keys.*rho"),
    ],
)
def test_a_wrong_name_or_key_is_refused(spec, message):
    with pytest.raises(lab.SpecError, match=message):
        group_with(spec)
