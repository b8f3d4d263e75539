import pytest
import torch
from group_kit import LEARNERS

import lab
from lab.algorithm.dqn import DQN
from lab.algorithm.ppo import PPO
from lab.testing import check_probes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_learns_the_known_answers(algorithm):
    check_probes(algorithm)


@pytest.mark.parametrize(
    "agent",
    [
        {"algorithm": "DQN", "memory": {"name": "PrioritizedReplay", "n_step": 3}, "net": "DuelingMLPNet"},
        {"algorithm": {"name": "A2C", "num_step_returns": 4}, "net": {"shared": True}},
    ],
    ids=["prioritised n-step dueling DQN", "shared n-step A2C"],
)
def test_variants_learn_the_known_answers(agent):
    check_probes(agent)


@pytest.mark.parametrize(
    ("algorithm", "net"),
    [("PPO", {"cell_type": "LSTM"}), ("A2C", {"cell_type": "GRU"}), ("DQN", {"seq_len": 3})],
)
def test_recurrent_nets_remember_a_cue(algorithm, net):
    check_probes({"algorithm": algorithm, "net": {"type": "RecurrentNet", **net}}, probes=["memory"], frames=2400)


def test_an_mlp_cannot_remember_a_cue():
    with pytest.raises(AssertionError, match=r"(?s)memory \(Discrete actions\): the action.*memory \(Box actions\)"):
        check_probes("PPO", probes=["memory"])


@lab.register
class EndsAtTimeLimits(DQN):
    def observe(self, transition):
        return super().observe(transition._replace(terminated=transition.terminated | transition.truncated))


@lab.register
class ForgetsToDiscount(DQN):
    def update(self, batch):
        return super().update(batch._replace(discount=batch.discount.sign()))


@lab.register
class SumsAcrossResets(PPO):
    action_kinds = ("Discrete",)

    def train(self, rollout):
        super().train(rollout._replace(steps=rollout.steps._replace(truncated=rollout.steps.truncated & False)))


@pytest.mark.parametrize(
    ("algorithm", "caught", "passed"),
    [
        ("EndsAtTimeLimits", r"time_limit .* value in state 0 is -?0\.0\d\d, and should be 0\.700", "discounting"),
        ("ForgetsToDiscount", r"discounting .* value in state 0 is (1\.0|0\.9)\d\d, and should be 0\.490", "constant"),
        ("SumsAcrossResets", r"no_leak_across_reset .* value in state 0 is 0\.\d+, and should be 0\.000", "constant"),
        ("Random", r"action_by_observation \(Discrete actions\): the action in state 1 is 0, and should be 1", "value"),
    ],
)
def test_a_broken_algorithm_is_caught_with_the_probe_and_the_numbers(algorithm, caught, passed):
    with pytest.raises(AssertionError, match=caught) as failure:
        check_probes(algorithm, frames=1000)
    assert passed not in str(failure.value)


@pytest.mark.parametrize(
    ("algorithm", "probes", "message"),
    [("DQN", ["discount"], "Did you mean 'discounting'"), ("Reinforce", ["discounting"], "only values")],
)
def test_probes_that_cannot_run_are_refused(algorithm, probes, message):
    with pytest.raises(lab.SpecError, match=message):
        check_probes(algorithm, probes=probes)


def test_the_callers_generator_is_left_alone():
    before = torch.get_rng_state()
    arc = [{"LazyLinear": {"out_features": 8}}, {"Dropout": {"p": 0.01}}]
    check_probes({"algorithm": "SARSA", "net": {"type": "TorchArcNet", "arc": arc}}, probes=["constant_value"])
    assert torch.equal(torch.get_rng_state(), before)
