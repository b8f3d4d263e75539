"""torch's recurrent modules in a user's net, and CrossQ's normalisation in every kind of net."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from group_kit import advance, assert_close, hasty, raw_spec, start, weights
from torch import nn

import lab
from lab.net.renorm import BatchRenorm1d
from lab.policy.export import export_policy
from lab.policy.saved import SavedPolicy
from lab.spec.load import spec_from_dict
from lab.spec.resolve import resolve
from lab.store.checkpoints import save_tensors
from lab.train.checks import check
from lab.train.hogwild import join_model, share_model


class MeanOverSteps(nn.Module):
    def forward(self, result):
        return result[0].mean(1)


@lab.register
class OwnLSTM(nn.Module):
    def __init__(self, options, inputs):
        super().__init__()
        self.cells = nn.LSTM(inputs.shape[-1], 5, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, x):
        self.cells.flatten_parameters()
        return self.cells(x)[0][:, -1]


@lab.register
class OwnGRU(nn.Sequential):
    def __init__(self, options, inputs):
        super().__init__(
            nn.Linear(inputs.shape[-1], 4), nn.GRU(4, 5, batch_first=True, bidirectional=True), MeanOverSteps()
        )


def own(algorithm, net, sessions=2, **meta):
    env = {"name": "Pendulum-v1", "frame_op": "stack", "frame_op_len": 3}
    return start(hasty(algorithm), env, sessions, meta, net=net)


@pytest.mark.parametrize("net", ["OwnLSTM", "OwnGRU"])
@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_a_net_with_torchs_recurrent_modules_trains_every_weight_and_resumes_exactly(algorithm, net):
    group = own(algorithm, net)
    before, saved = group.agent.weights(1)["nets"], copy.deepcopy(advance(group, 13).state_dict())
    (resumed := own(algorithm, net)).start(saved)
    assert torch.equal(weights(advance(resumed, 11)), weights(advance(group, 11)))
    for old, new in zip(before, group.agent.weights(1)["nets"], strict=True):
        assert [key for key in old[0] if torch.equal(old[0][key], new[0][key])] == []
    assert_close(weights(advance(own(algorithm, net, [1]), 24))[0], weights(group)[1], 1e-3)


def test_such_a_net_acts_with_the_common_weights_of_workers():
    group = own("A3C", "OwnLSTM", 1, distributed="shared")
    join_model(group.agent, model := share_model(group.agent), "shared")
    advance(group, 8)
    model[0][0].zero_()
    assert not any(values.any() for values in group.agent.algorithm.actor.models(0)[0].parameters())


def stored(agent, path, spec=None):
    content = {"spec": spec or agent.spec.to_dict(), "spaces": agent.spaces.to_dict(), "session": 0, "frame": 0}
    save_tensors(
        path,
        content := content | {"return": None, "wrappers": {}, "endless": False, "attributes": {}} | agent.weights(0),
    )
    return SavedPolicy.from_content(content, str(path))


@pytest.mark.slow
@pytest.mark.parametrize("net", ["OwnLSTM", "OwnGRU"])
@torch.no_grad()
def test_such_a_net_plays_and_exports(net, tmp_path):
    agent = advance(own("PPO", net), 16).agent
    saved, obs = stored(agent, tmp_path / "policy.pt"), torch.linspace(-1, 1, 21).view(7, 3)
    expected = 2 * agent.algorithm.greedy(agent.algorithm.actor(obs.repeat(2, 1, 3)))[0]
    assert_close(lab.load_policy(tmp_path / "policy.pt").act(np.array(obs[0].tolist())), expected[0])
    program, description = export_policy(saved, "pt2")
    module, size = torch.export.load(io.BytesIO(program)).module(), description["inputs"][-1]["shape"][1]
    for rows in (1, 7):
        assert_close(module(obs[:rows], torch.zeros(rows, size))[0], expected[:rows])


WINDOW = {"type": "RecurrentNet", "seq_len": 3, "fc_hid_layers": [4], "rnn_hidden_size": 4}
ARC = {"type": "TorchArcNet", "arc": [{"LazyLinear": {"out_features": 4}}, "ReLU"]}


def renormalised(agent):
    return [any(isinstance(layer, BatchRenorm1d) for layer in net.models(0)[0].modules()) for net in agent.nets.built]


def complaints(raw):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(resolve(raw))
    return [str(one.message) for one in caught if one.category is lab.SpecWarning]


@pytest.mark.parametrize(
    "nets",
    [
        {"critic_net": {"hid_layers": [7]}},
        {"net": WINDOW},
        {"critic_net": WINDOW},
        {"net": ARC, "critic_net": "MLPNet"},
        {"critic_net": ARC | {"arc": [*ARC["arc"], "LazyBatchRenorm1d"]}},
    ],
)
def test_crossqs_critics_are_renormalised(nets):
    group = advance(start(hasty("CrossQ"), "Pendulum-v1", **nets), 16)
    assert renormalised(group.agent) == [False, True]
    assert resolve(group.spec.to_dict()) == group.spec
    assert complaints(group.spec.to_dict()) == []


def test_renormalising_a_window_keeps_sessions_apart_and_pools_its_steps():
    lab.testing.check_isolation({"algorithm": "CrossQ", "net": WINDOW}, frames=80)
    x = torch.arange(24.0).view(4, 3, 2)
    assert_close(BatchRenorm1d(2)(x), (x - x.mean((0, 1))) / x.std((0, 1), correction=0))


@pytest.mark.parametrize(
    ("nets", "block", "fix"),
    [
        ({"net": ARC}, "net", "LazyBatchRenorm1d"),
        ({"critic_net": {"batch_renorm": False}}, "critic_net", "batch_renorm: true"),
        ({"net": {"hid_layers": []}}, "net", "hidden linear layers"),
        ({"net": "OwnGRU"}, "net", "nn.BatchNorm1d"),
    ],
)
def test_crossq_without_normalisation_is_told_how_to_add_it(nets, block, fix):
    env = {"name": "Pendulum-v1", "frame_op": "stack" if "OwnGRU" in str(nets) else None}
    with pytest.raises(lab.SpecError, match=f"agent.{block}: CrossQ's critics have no batch normalisation.*{fix}"):
        check(resolve(raw_spec("CrossQ", env, **nets)))


@pytest.mark.parametrize("block", ["net", "critic_net"])
def test_a_released_recurrent_crossq_keeps_the_nets_that_it_trained(block, tmp_path):
    saved = resolve(raw_spec("CrossQ", "Pendulum-v1", **{block: WINDOW})).to_dict()
    del saved["agent"][block]["batch_renorm"]  # as the release wrote it
    agent = start("CrossQ", "Pendulum-v1", **{block: WINDOW} | {"critic_net": WINDOW | {"batch_renorm": False}}).agent
    assert renormalised(stored(agent, tmp_path / "policy.pt", saved).build_agent()) == [False, False]
    assert resolve(resolve(saved).to_dict()) == resolve(saved)
    with pytest.raises(lab.SpecError, match="batch_renorm: true"):
        check(resolve(saved))
    assert check(resolve(saved), resuming=True)[0] == agent.spaces


def test_a_released_recurrent_spec_still_takes_another_net():
    saved = resolve(raw_spec("PPO", net="RecurrentNet")).to_dict()
    del saved["agent"]["net"]["batch_renorm"]
    assert spec_from_dict(saved, {"agent.net.type": "MLPNet"}).net == resolve(raw_spec("PPO")).net
