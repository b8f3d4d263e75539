"""A round of whole episodes is one session's alone, whether it runs on that row or on all."""

import pytest
import torch
from group_kit import advance, start, weights

import lab


@lab.register
class Tallying(lab.Reinforce):
    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.rounds, self.widths = torch.zeros(setup.sessions), set()

    def advantages(self, rollout):
        self.rounds += 1
        self.widths.add(len(rollout.steps.reward))
        return super().advantages(rollout)


@lab.register
class TallyingOnAllRows(Tallying):
    trains_rows_apart = False


@pytest.mark.parametrize(("name", "width"), [("Tallying", 1), ("TallyingOnAllRows", 3)])
def test_a_session_learns_as_it_does_alone_and_a_variants_rows_follow(name, width):
    together, alone = (advance(start(name, sessions=sessions), 150) for sessions in ([0, 1, 2], [1]))
    algorithm = together.agent.algorithm
    due = [session.episodes // algorithm.horizon for session in together.sessions]
    assert width in algorithm.widths
    assert algorithm.rounds.tolist() == algorithm.opt_steps.tolist() == due
    assert len(set(algorithm.opt_steps)) > 1
    torch.testing.assert_close(weights(together)[1], weights(alone)[0], atol=1e-4, rtol=0)
