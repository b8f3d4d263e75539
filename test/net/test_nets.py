"""Stacked nets, cells and optimisers against torch's plain ones."""

import copy

import numpy as np
import pytest
import torch
from group_kit import BOX, RAW, advance, assert_close, hasty, sampler, start, weights
from gymnasium.spaces import Box, Discrete
from torch import nn

from lab import SpecError
from lab.net import optimizers
from lab.net.recurrent import Recurrence, RecurrentOptions, Window
from lab.net.renorm import BatchRenorm1d
from lab.net.stepper import Stepper

IMAGE = Box(-1, 1, (2, 6, 7))
LINEAR = {"LazyLinear": {"out_features": 6}}
DROPOUT = {"type": "TorchArcNet", "arc": [LINEAR, {"Dropout": {"p": 0.5}}]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("observations", "net"),
    [
        (None, {"hid_layers": [40, 5], "hid_layers_activation": "gelu", "out_layer_activation": "tanh"}),
        (None, {"hid_layers": []}),
        (None, {"type": "DuelingMLPNet", "layer_norm": True, "batch_norm": True}),
        (None, {"batch_renorm": True}),
        (None, {"type": "RecurrentNet", "seq_len": 4, "bidirectional": True, "layer_norm": True}),
        (None, {"type": "TorchArcNet", "arc": [LINEAR, "PReLU", {"LazyLinear": {"out_features": 5, "bias": False}}]}),
        (IMAGE, {"hid_layers": [5]}),
        (IMAGE, {"type": "ConvNet", "conv_hid_layers": [[3, 3, 1, 1], [4, 2, 2]], "batch_norm": True}),
        (IMAGE, {"type": "RecurrentNet", "seq_len": 2, "conv_hid_layers": [[3, 3]], "cell_type": "LSTM"}),
    ],
)
def test_a_stacked_net_trains_and_acts_like_its_plain_modules(observations, net):
    net = net | {"optim_spec": {"name": "SGD", "lr": 0.1}}
    agent = start("DQN", sampler(observations, Discrete(4), **RAW), sessions=3, net=net).agent
    stacked, shape = agent.algorithm.actor, agent.algorithm.actor.reader.inputs.shape
    plain = [copy.deepcopy(stacked.models(row)[0]).train() for row in range(3)]
    obs, pull = torch.randn(3, 20, stacked.reader.inputs.size), torch.randn(3, 20, 4)
    agent.algorithm.descend(stacked(obs) * pull, stacked)
    for model, x, direction in zip(plain, obs, pull, strict=True):
        (model(x.view(-1, *shape))[0][0] * direction).mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    for row, model in enumerate(plain):
        for name, values in stacked.models(row)[0].state_dict().items():
            if "num_batches" not in name:
                assert_close(values, model.state_dict()[name])
        with torch.no_grad():
            for count in (1, 20):
                assert_close(stacked(obs[:, :count])[row], model.eval()(obs[row, :count].view(-1, *shape))[0][0])


def test_dense_layers_freeze_and_refuse_a_wrong_input():
    critics, action = start("SAC", "Pendulum-v1").agent.algorithm.critics, torch.ones(2, 20, 1, requires_grad=True)
    q = critics.frozen(torch.ones(2, 20, 3), action)
    to_action, *to_weights = torch.autograd.grad(q.sum(), [action, *critics.leaves], allow_unused=True)
    assert to_action.any()
    assert set(to_weights) == {None}
    (dense,) = critics.stack.layers
    for wrong in (torch.ones(1, 5, 4), torch.ones(4, 5, 1), torch.ones(4, 5, 4).double()):
        with pytest.raises(RuntimeError):
            dense(wrong)


def test_wide_layers_match_their_plain_modules_whoever_their_neighbours_are():
    x, results = torch.randn(2, 64, 4), []
    for numbers in ([0, 1], [0, 2]):
        actor = start(
            "DQN", {"name": "CartPole-v1"} | RAW, numbers, net={"hid_layers": [300, 260]}
        ).agent.algorithm.actor
        results.append(actor.stack.flatten(torch.autograd.grad(actor(x).square().mean(), actor.leaves))[0])
    model = copy.deepcopy(actor.models(0)[0])
    grads = torch.autograd.grad(model(x[0])[0][0].square().mean() / 2, list(model.parameters()))
    assert_close(results[0], torch.cat([grad.flatten() for grad in grads]))
    assert torch.equal(*results)


def test_a_gradient_through_weights_that_have_since_moved_is_refused():
    algorithm = start("DQN").agent.algorithm
    stale = algorithm.actor(torch.ones(2, 3, 4))
    algorithm.descend(algorithm.actor(torch.ones(2, 3, 4)), algorithm.actor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        algorithm.descend(stale, algorithm.actor)


def torch_twin(cells, kind, **options):
    twin = getattr(nn, kind)(3, 5, num_layers=2, batch_first=True, **options)
    for cell, (weight_input, weight_hidden, bias_input, bias_hidden) in zip(cells, twin.all_weights, strict=True):
        weight_input.data, weight_hidden.data = cell.weight_input.T.clone(), cell.weight_hidden.T.clone()
        bias_input.data, bias_hidden.data = cell.bias_input.clone(), cell.bias_hidden.clone()
    return twin


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN"])
@torch.no_grad()
def test_cells_match_torch(kind):
    x, shape = torch.randn(4, 6, 3), {"cell_type": kind, "rnn_hidden_size": 5, "rnn_num_layers": 2}
    window = Window(RecurrentOptions(**shape, seq_len=6, bidirectional=True), 3)
    readings = torch_twin(window.cells, kind, bidirectional=True)(x)[0]
    assert_close(window(x), torch.cat([readings[:, -1, :5], readings[:, 0, 5:]], -1))

    carried = Recurrence(RecurrentOptions(**shape), 3)
    twin, first = torch_twin(carried.cells, kind), (torch.arange(6) % 4 == 0).repeat(4)
    outputs, _ = carried(x.flatten(0, 1), torch.randn(4, carried.recurrent_state_size), first)
    assert_close(outputs.view(4, 6, 5), torch.cat([twin(x[:, :4])[0], twin(x[:, 4:])[0]], 1))


def test_batch_renorm_starts_as_batch_norm_and_ends_on_its_running_statistics():
    x, layer = 0.5 + 2 * torch.randn(32, 3), BatchRenorm1d(3, momentum=0.1, warmup_steps=1)
    assert_close(layer(x), nn.BatchNorm1d(3)(x))
    assert_close(layer.running_mean, 0.1 * x.mean(0))
    expected = (x - 0.1 * x.mean(0)) / (0.9 + 0.1 * x.var(0, correction=0) + 1e-5).sqrt()
    assert_close(layer.eval()(x), expected)
    assert_close(layer.train()(x), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("RMSprop", {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "weight_decay": 0.1}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("RAdam", {}),
        ("RAdam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ],
)
def test_optimisers_and_clipping_match_torch_in_each_session(name, options):
    params, grads = torch.randn(2, 7), torch.randn(20, 2, 7) * torch.tensor([[0.1], [10]])
    rows = [nn.Parameter(row.clone()) for row in params]
    ours = Stepper(params, getattr(optimizers, name)(lr=0.05, **options), clip=1.0)
    theirs = getattr(torch.optim, name)(rows, lr=0.05, **options)
    for grad in grads:
        for row, own in zip(rows, grad, strict=True):
            row.grad = own.clone()
            nn.utils.clip_grad_norm_(row, 1.0)
        theirs.step()
        ours.step(grad.clone())
    assert_close(params, torch.stack(rows), 1e-4)


def test_lookahead_pulls_back_every_k_steps():
    params = torch.zeros(1, 1)
    stepper, path = Stepper(params, optimizers.Lookahead(optimizer="Adam", lr=1, k=2, alpha=0.25)), []
    for _ in range(4):
        stepper.step(-torch.ones(1, 1))  # Adam turns a constant gradient into steps of lr
        path.append(params.item())
    assert_close(path, [1, 0.5, 1.5, 1], 1e-4)


def test_lookahead_starts_from_weights_that_were_loaded():
    net = {"optim_spec": {"name": "Lookahead", "lr": 1e-6, "k": 1}}
    source, group = (start(hasty("DQN"), sessions=[number], net=net) for number in (0, 1))
    group.agent.load_weights(0, source.agent.weights(0))
    assert_close(weights(advance(group, 16)), weights(source), 1e-4)


def test_the_learning_rate_follows_its_scheduler():
    net = {"optim_spec": {"lr": 0.1}, "lr_scheduler_spec": {"name": "LinearToZero", "frame": 32}}
    group = advance(start(hasty("DQN"), net=net), 16)
    assert group.agent.report([0])[0]["lr"] == pytest.approx(0.05)
    assert not torch.equal(weights(group), frozen := weights(advance(group, 16)))
    assert torch.equal(weights(advance(group, 16)), frozen)


@pytest.mark.parametrize("net", [DROPOUT, {"batch_norm": True}, {"batch_renorm": True}])
def test_a_net_with_modes_acts_repeatably_and_its_target_is_a_full_copy(net):
    group = start(hasty("DQN"), sampler(), net=net | {"update_type": "replace", "update_frequency": 20})
    online, target, obs = group.agent.algorithm.actor, group.agent.algorithm.target, torch.randn(2, 5, 3)
    for steps, same in ((0, True), (19, False), (1, True)):
        advance(group, steps)
        with torch.no_grad():
            assert torch.equal(online(obs), online(obs))
            assert torch.equal(online(obs), target(obs)) == same


def test_dropout_draws_afresh_for_each_update_and_session():
    net = start("DQN", sampler(), net=DROPOUT).agent.algorithm.actor
    net.stack.params[1] = net.stack.params[0]
    first, second = (net(torch.ones(2, 8, 3)) for _ in range(2))
    assert not torch.equal(first, second)
    assert not torch.equal(first[0], first[1])


def test_a_polyak_target_moves_its_share():
    group = advance(start(hasty("DQN"), net={"polyak_coef": 0.25}), 11)
    algorithm = group.agent.algorithm
    before = algorithm.target.stack.params.clone()
    advance(group, 1)
    assert_close(algorithm.target.stack.params, 0.75 * before + 0.25 * algorithm.actor.stack.params, 1e-7)
    assert not torch.equal(algorithm.target.stack.params, before)


@torch.no_grad()
def test_a_dueling_head_adds_centred_advantages_to_a_value():
    net = start("DQN", sampler(actions=Discrete(3)), sessions=1, net="DuelingMLPNet").agent.algorithm.actor
    net.models(0)[0].output.weight.zero_()
    net.models(0)[0].output.bias.copy_(torch.tensor([10.0, 1, 2, 6]))
    assert_close(net(torch.zeros(1, 1, 3)), [[[8, 9, 13]]])


def test_initialisers_use_the_activations_gain_and_each_heads_own():
    net = {"hid_layers": [8], "hid_layers_activation": "relu", "shared": True, "critic_init_std": 3, "log_std_init": -1}
    model = start("PPO", sampler(actions=BOX), net=net).agent.algorithm.actor.models(0)[0]
    assert_close(torch.linalg.svdvals(model.body[0].weight), np.full(3, 2**0.5))
    assert_close(model.output.weight.norm(dim=1), [0.01, 0.01, 3])
    assert model.heads.policy.log_std.tolist() == [-1, -1]
    assert not model.body[0].bias.any()


def test_sessions_and_twin_critics_start_from_different_weights():
    params = start("TD3", sampler(actions=BOX)).agent.algorithm.critics.stack.params
    assert len(params.unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("algorithm", "net", "message"),
    [
        ("SARSA", "RecurrentNet", "cannot carry recurrent state"),
        ("PPOSIL", "RecurrentNet", "cannot carry recurrent state"),
        ("PPO", "DuelingMLPNet", "dueling head needs Q values"),
        ("DQN", "ConvNet", "convolutions need an image"),
    ],
)
def test_a_net_that_does_not_fit_is_refused(algorithm, net, message):
    with pytest.raises(SpecError, match=message):
        start(algorithm, net=net)
