"""Every kind of env, crossed with every feature that is read at the boundary."""

import copy

import numpy as np
import pytest
from group_kit import advance, finish, hasty, raw_spec, reports

from lab.spec.resolve import resolve
from lab.train.checks import check
from lab.train.group import SessionGroup

pytest.importorskip("pettingzoo")
import every_kind


def kind(name, wrapper=None, **kwargs):
    return {"name": f"every_kind:{name}", "kwargs": kwargs, "wrappers": [f"every_kind:{wrapper}"] if wrapper else []}


KINDS = {
    "plain": kind("Task"),
    "wrapped": kind("Task", "Counting"),
    "array": {"name": "EveryKindArray", "kwargs": {}},
    **{f"vector, {mode}": kind("vector", mode=mode) for mode in ("NextStep", "SameStep", "Disabled")},
    "vector of wrapped envs": kind("vector", mode="SameStep", counting="inside"),
    "wrapped vector": kind("vector", mode="NextStep", counting="outside"),
    "vector in the spec's wrapper": kind("vector", "Counting", mode="SameStep"),
    "vector of a fixed width": kind("of_fixed_width"),
    "vector in processes": kind("in_processes"),
    **{
        f"undeclared vector, {last}": kind("HandWritten", last=last)
        for last in ("final_obs", "final_observation", "terminal_observation", None)
    },
    "team": kind("Together"),
    "team that is not listed": kind("Together", listed=False),
    "team that stays when done": kind("Together", stays=True),
    "wrapped team": kind("Together", "CountingTeam"),
    "turn-based": kind("InTurns"),
    "wrapped turn-based": kind("InTurns", "CountingTurns"),
}
every = pytest.mark.parametrize("name", KINDS)
INFO = {"cost": "sum", "wrong": "sum", "lucky": "last"}


def started(name, algorithm="DQN", mask="info", saved=None, **env):
    env = KINDS[name] | {"num_envs": 2, "max_frame": 160, "log_info": INFO} | env
    env["kwargs"] = env["kwargs"] | {"mask": mask}
    meta = {"eval": {"episodes": 12, "num_envs": 2, "frequency": 10**6}, "log_frequency": 80}
    spec = resolve(raw_spec(hasty(algorithm), env, meta, net={"hid_layers": [4]}))
    group = SessionGroup(spec, check(spec, here=True)[0], [0])
    group.start(saved)
    return group


def logs(group):
    events = finish(group)
    group.envs.close()
    assert not group.sessions[0].failure
    return [[row.values for row in reports(events, log)] for log in ("train", "eval")]


@every
@pytest.mark.parametrize(("algorithm", "mask"), [("DQN", "info"), ("PPO", "method")])
def test_masks_are_obeyed_and_every_step_and_episode_is_counted(name, algorithm, mask):
    training, evaluation = logs(started(name, algorithm, mask))
    assert len(training) == 2 and 0 < evaluation[0]["info.lucky"] < 1
    for row in training + evaluation:
        assert [row[key] for key in ("return", "length", "info.cost", "info.wrong")] == [12, 3, 3, 0]
        assert row["info.is_success"] == pytest.approx(row["info.lucky"])


@every
def test_the_learner_gets_each_step_with_its_own_reward_and_last_observation(name):
    group = advance(started(name, normalize_reward=False), 30)
    algorithm = group.agent.algorithm
    batches = [algorithm.memory.sample(algorithm.random) for _ in range(4)]
    group.envs.close()
    steps = {
        tuple(step)
        for batch in batches
        for step in np.stack([batch.obs[0, :, 0], batch.reward[0], batch.next_obs[0, :, 0], batch.discount[0] > 0], 1)
    }
    last = 2 if name.endswith("None") else 3  # the nearest that there is
    assert steps == {(0, 10, 1, 1), (1, 1, 2, 1), (2, 1, last, 1)}


@every
def test_a_curriculum_reaches_the_env(name):
    paths = {"slope": "slope"} | ({} if "processes" in name else {"wind": "config.wind"})
    curriculum = {path: {"start_val": 1, "end_val": 9, "end_step": 60} for path in paths.values()}
    training, evaluation = logs(started(name, curriculum=curriculum, log_info=dict.fromkeys(paths, "last")))
    for key in paths:
        assert 3 < training[0][f"info.{key}"] < 8
        assert training[1][f"info.{key}"] == evaluation[0][f"info.{key}"] == 9


@pytest.mark.parametrize("name", [name for name in KINDS if "wrappe" in name])
def test_a_wrappers_statistics_reach_evaluation_a_resume_and_the_policy(name):
    group = advance(started(name), 40)
    resumed = started(name, saved=copy.deepcopy(group.state_dict()))
    assert resumed.envs.statistics(0) == group.envs.statistics(0) or resumed.envs.inexact
    every_kind.COUNTS_AT_FIRST_SIGHT.clear()
    logs(resumed)
    [[(path, _, count)]] = resumed.sessions[0].policies["last"]["wrappers"].values()
    assert path == ("count",) and count >= 80
    assert set(every_kind.COUNTS_AT_FIRST_SIGHT) == {count}
