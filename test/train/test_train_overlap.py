"""meta.overlap: the policy that acts is a round old, and runs still repeat, resume and pack."""

import copy
import time

import pytest
import torch
from group_kit import advance, finish, hasty, raw_spec, weights
from resume_kit import no_report, results, small_spec, stop_at  # noqa: F401

import lab
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup
from lab.train.overlap import Race, check_overlap


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr("lab.train.overlap.FEWEST_STEPS", 6)


def started(algorithm, saved=None, compiled=True, gammas=(0.99,), **env):
    env = {"name": "CartPole-v1", "num_envs": 2, "max_frame": 80, "normalize_obs": True} | env
    meta = {"overlap": True, "eval": {"episodes": 0}, "log_frequency": 80}
    specs = {k: resolve(raw_spec(hasty(algorithm) | {"gamma": gamma}, env, meta)) for k, gamma in enumerate(gammas)}
    group = SessionGroup(specs, spaces_of(specs[0]), range(2), compiled=compiled)
    group.start(saved)
    return group


def test_each_round_is_collected_by_the_policy_before_the_last_and_the_ratio_knows():
    group, seen = started("PPO", compiled=False), []
    algorithm, acting = group.agent.algorithm, group.overlap.collector.algorithm.actor
    update = algorithm.update

    def watched(batch):
        log_prob = algorithm.policy_value(batch.obs)[0].log_prob(batch.action)
        seen.append((algorithm.actor.stack.params.clone(), (log_prob - batch.log_prob).abs().max()))
        return update(batch)

    algorithm.update = watched
    collectors = [advance(group, 1 if not index else 8) and acting.stack.params.clone() for index in range(5)]
    finish(group)
    learners, gaps = zip(*seen[::4], strict=True)  # at the first update of each round
    assert len(learners) == 5 and not torch.equal(learners[0], learners[1])
    assert all(map(torch.equal, collectors, [learners[0], *learners]))
    assert gaps[0] < 1e-6 < min(gaps[1:])


@pytest.mark.filterwarnings("error:meta.compile")
@pytest.mark.parametrize("algorithm", ["PPO", "ACER", "DQN", "SAC"])
def test_results_owe_nothing_to_timing_or_to_a_break(algorithm):
    finish(whole := started(algorithm))
    slowed = started(algorithm)
    learn = slowed.overlap.learn
    slowed.overlap.learn = lambda steps: time.sleep(0.02) or learn(steps)
    for steps in (8, 11):  # between rounds, and within one
        finish(resumed := started(algorithm, copy.deepcopy(advance(slowed, steps).state_dict())))
        assert torch.equal(weights(resumed), weights(whole))
    assert whole.agent.algorithm.frame == 80 and whole.agent.algorithm.opt_steps.all()


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_both_sides_loop_and_learn_the_same_at_once_or_in_turn(algorithm, monkeypatch):
    results = []
    for at_once in (True, False):
        monkeypatch.setattr(Race, "note", lambda race, seconds, way=at_once: setattr(race, "at_once", way))
        finish(group := started(algorithm, max_frame=400, array_env=False))
        assert group.overlap.collecting.loops and group.overlap.replaying.loops
        results.append(weights(group))
    assert torch.equal(*results)


@pytest.mark.parametrize("gain", [1.6, 0.7])
def test_it_keeps_to_the_quicker_way(gain):
    race, rounds_at_once = Race(), 0
    for _ in range(1000):
        rounds_at_once += race.at_once
        race.note(1 / gain if race.at_once else 1.0)
    assert rounds_at_once > 980 if gain > 1 else rounds_at_once < 20


def test_an_off_policy_run_of_release_1_1_keeps_its_short_rounds():
    specs = [resolve(raw_spec("DQN", meta={"overlap": True} | old)) for old in ({}, {"defaults": "1.1"})]
    assert [SessionGroup(spec, spaces_of(spec), [0]).overlap.length for spec in specs] == [8, 4]


def test_a_trial_leaves_a_pack_in_the_middle_of_a_round():
    pack = advance(started("PPO", gammas=(0.99, 0.5)), 19)
    finish(alone := started("PPO", copy.deepcopy(dict(pack.trial_states())[1]), gammas=(0.5,)))
    finish(pack)
    torch.testing.assert_close(weights(alone), weights(pack)[2:])


@pytest.mark.slow
def test_a_run_stops_resumes_and_is_extended_exactly(tmp_path):
    spec = small_spec("PPO", changes={"meta.overlap": True, "meta.compile": True, "env.max_frame": 320})
    whole = lab.run(spec, data_dir=tmp_path)
    spec["env"]["max_frame"] = 160
    broken = lab.resume(lab.run(spec, data_dir=tmp_path, callback=stop_at(80)).path)
    assert results(lab.resume(broken.path, {"env.max_frame": 320}).path, ended_at=160) == results(
        whole.path, ended_at=160
    )


def test_an_algorithm_without_a_ratio_is_refused(tmp_path):
    with pytest.raises(lab.SpecError, match=r"meta.overlap: cannot be used, since \w+ has no ratio"):
        lab.run(raw_spec("A2C", meta={"overlap": True}), data_dir=tmp_path)


def test_a_variant_that_acts_in_its_own_way_is_handed_every_net():
    @lab.register
    class Guided(lab.DiscreteSAC):
        def act(self, outputs, random):
            return super().act(outputs, random)

    overlap = advance(started("Guided"), 24).overlap
    assert overlap.learner.algorithm.opt_steps.all()
    assert torch.equal(*(agent.algorithm.critics.stack.params for agent in (overlap.learner, overlap.collector)))


def test_acting_follows_what_the_learner_keeps_in_attributes_and_may_not_change_them():
    @lab.register
    class Phased(lab.DQN):
        def __init__(self, options, setup):
            super().__init__(options, setup)
            self.phase = 0

        def begin_round(self):
            self.phase = 1 - self.phase

    @lab.register
    class Restless(Phased):
        def act(self, outputs, random):
            self.phase += 1
            return super().act(outputs, random)

    group, phases = started("Phased", compiled=False), []
    for _ in range(8):
        advance(group, group.overlap.length)
        phases.append((group.agent.algorithm.phase, group.overlap.collector.algorithm.phase))
    assert set(phases[3:]) == {(0, 0), (1, 1)}
    with pytest.raises(lab.SpecError, match="Restless changes its attributes as it acts"):
        check_overlap(started("Restless").agent)
