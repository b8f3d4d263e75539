import pytest
from group_kit import LEARNERS

import lab
from lab.testing import check_units

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_algorithm_learns_the_same_in_any_units(algorithm):
    check_units(algorithm)


@lab.register
class KeepsItsRewards(lab.DQN):
    @classmethod
    def defaults(cls, num_envs, max_frame):
        return super().defaults(num_envs, max_frame) | {"env": {"normalize_reward": False}}


@lab.register
class ReadsRawFeatures(lab.DQN):
    def update(self, batch):
        return super().update(batch._replace(reward=batch.reward - batch.obs[..., 1].abs()))


@pytest.mark.parametrize(
    ("algorithm", "found", "sound"),
    [
        ("KeepsItsRewards", "its rewards are 10,000 times", "shifted"),
        ("ReadsRawFeatures", "shifted", "its rewards are"),
    ],
)
def test_a_dependence_on_units_is_named(algorithm, found, sound):
    with pytest.raises(AssertionError, match=found) as caught:
        check_units(algorithm)
    assert sound not in str(caught.value)
