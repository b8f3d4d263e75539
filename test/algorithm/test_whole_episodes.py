"""A round of whole episodes is one session's alone, whether it runs on that row or on all."""

import copy

import pytest
import torch
from group_kit import advance, raw_spec, start, weights

import lab
from lab.spec.load import with_values
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup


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


def test_a_round_keeps_every_step_however_long_and_resumes_among_others_that_needed_less(monkeypatch):
    def pack(trials, state=None):
        spec = resolve(raw_spec({"name": "Reinforce", "training_frequency": 3}, {"name": "CartPole-v1", "num_envs": 2}))
        specs = {trial: with_values(spec, {"meta.seed": trial}) for trial in trials}
        group = SessionGroup(specs, spaces_of(spec), [0])
        group.start(state and group.joined(copy.deepcopy(state)))
        return group

    roomy = [weights(advance(pack([trial]), 150)) for trial in range(3)]
    monkeypatch.setattr("lab.memory.rollout._FIRST_SIZE", 2)
    apart = [advance(pack([trial]), 45) for trial in range(3)]
    apart[0].agent.algorithm.memory.ring.grow(200)
    together = advance(pack(range(3), [group.state_dict() for group in apart]), 105)
    torch.testing.assert_close(weights(together), torch.cat(roomy), atol=1e-4, rtol=0)
    assert torch.equal(weights(advance(apart[1], 105)), roomy[1])
