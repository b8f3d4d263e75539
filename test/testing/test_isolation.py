import pytest
import torch
from group_kit import LEARNERS, finish, hasty, start, weights
from torch import nn

import lab
from lab.algorithm.dqn import DQN
from lab.testing import check_isolation

pytestmark = pytest.mark.slow

NORMALISED = {"normalize_obs": True, "normalize_reward": True}
DROPOUT = {"type": "TorchArcNet", "arc": [{"LazyLinear": {"out_features": 16}}, {"Dropout": {"p": 0.3}}, "ReLU"]}
CONV = {"type": "ConvNet", "conv_hid_layers": [[4, 3], [4, 2]], "batch_norm": True}
CASES = {
    "batch norm": ({"algorithm": "DQN", "net": {"batch_norm": True, "layer_norm": True}}, None),
    "batch renorm": ({"algorithm": "PPO", "net": {"batch_renorm": True}}, None),
    "dropout": ({"algorithm": "DQN", "net": DROPOUT}, None),
    "convolutions": ({"algorithm": "DQN", "net": CONV, "memory": {"batch_size": 8}}, {"name": "known_envs:Screen"}),
    "carried state": ({"algorithm": "PPO", "net": {"type": "RecurrentNet", "cell_type": "LSTM"}}, None),
    "window": ({"algorithm": "DDQN", "net": {"type": "RecurrentNet", "seq_len": 3}}, None),
    "priorities": ({"algorithm": "TD3", "memory": {"name": "PrioritizedReplay", "n_step": 2, "use_cer": True}}, None),
    "temperature": ({"algorithm": {"name": "SAC", "fixed_alpha": None, "entropy_penalty_coef": 0.5}}, None),
    "gradient clipping": ({"algorithm": "DDPG", "net": {"clip_grad_val": 0.1, "optim_spec": "Lookahead"}}, None),
    "running scales": (
        {"algorithm": {"name": "PPO", "normalize_v_targets": True, "normalize_advantages": "percentile"}},
        None,
    ),
    "episodes with SIL": ({"algorithm": "SIL", "memory": "OnPolicyReplay", "net": {"batch_norm": True}}, NORMALISED),
    "episodes with dropout": ({"algorithm": "Reinforce", "net": DROPOUT}, None),
    "episodes with carried state": ({"algorithm": "A2C", "memory": "OnPolicyReplay", "net": "RecurrentNet"}, None),
    "best episodes": (
        {"algorithm": "Reinforce", "memory": {"name": "OnPolicyCrossEntropy", "cross_entropy": 0.5}},
        None,
    ),
}


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_keeps_normalised_sessions_apart(algorithm):
    check_isolation(algorithm, NORMALISED, frames=200 if algorithm == "Reinforce" else 128)


@pytest.mark.filterwarnings("ignore:.*discrete actions only")  # the cases run on both kinds of action
@pytest.mark.parametrize("case", CASES)
def test_nets_and_memories_keep_sessions_apart(case):
    check_isolation(*CASES[case], frames=200 if "episodes" in case else 128)


@lab.register
class NoisyBody(nn.Module):
    def __init__(self, options, inputs):
        super().__init__()
        self.layer = nn.Linear(inputs.size, 8)

    def forward(self, x):
        return self.layer(x) + torch.randn(len(x), 8)


def test_noise_drawn_while_acting_depends_on_neither_neighbours_nor_evaluation():
    check_isolation({"algorithm": "DQN", "net": "NoisyBody"})
    env = {"name": "CartPole-v1", "max_frame": 60}
    groups = [start(hasty("DQN"), env, meta={"eval": {"episodes": count}}, net="NoisyBody") for count in (0, 1)]
    assert all(map(finish, groups))
    assert torch.equal(*map(weights, groups))


@lab.register
class CentresOverAllSessions(DQN):
    def update(self, batch):
        return super().update(batch._replace(reward=batch.reward - batch.reward.mean()))


@lab.register
class SpreadsNaN(DQN):
    def update(self, batch):
        return super().update(batch._replace(reward=batch.reward + 0 * batch.reward.sum()))


@lab.register
class ScalesByGroupSize(DQN):
    def update(self, batch):
        return super().update(batch._replace(reward=batch.reward * self.setup.sessions))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("CentresOverAllSessions", "neighbours are other seeds"),
        ("SpreadsNaN", "change by nan if its neighbours have their rewards times 1000, or NaN"),
        ("ScalesByGroupSize", "when it is alone"),
        ("Random", "did not change"),
    ],
)
def test_a_leak_between_sessions_is_caught(algorithm, message):
    with pytest.raises(AssertionError, match=message):
        check_isolation(algorithm)
