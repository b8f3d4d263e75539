"""The plain attributes of every kind of env come back at a resume, and constant data stays out of checkpoints."""

import contextlib
import io
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from group_kit import advance, finish, hasty, raw_spec, reports
from resume_kit import no_report  # noqa: F401

import lab
from lab.env.attributes import EnvAttributes
from lab.env.parallel import Helpers
from lab.env.single import SNAPSHOT_STEPS
from lab.env.statistics import Statistics, as_json
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

pytest.importorskip("pettingzoo")
import stateful_envs

HOLDERS = ("number", "counter", "set", "dataclass", "dict", "object", "new_object", "objects", "array", "view")
UNUSUAL = ("epochs", "frame", "date", "method", "closure", "pointer", "queue", "late_objects", "library_types")
UNUSUAL += ("cycle",) * (sys.version_info < (3, 14))
META = {"log_frequency": 1, "eval": {"episodes": 0}}
LATE = SNAPSHOT_STEPS + 45


def env_of(name, **kwargs):
    return {"name": f"stateful_envs:{name}", "kwargs": kwargs}


KINDS = {
    **{holder: env_of("Walk", holder=holder) for holder in HOLDERS},
    **{holder: env_of("Unusual", holder=holder) for holder in UNUSUAL},
    "wrapper": env_of("Walk", holder="iterator") | {"wrappers": ["stateful_envs:Counted"]},
    **{f"vector, {mode}": env_of("vector", mode=mode) for mode in ("NextStep", "SameStep", "Disabled")},
    "vector, one copy wide": env_of("vector") | {"array_env": False},
    "vector of arrays": env_of("Batched"),
    "team": env_of("Together"),
    "turn-based": env_of("InTurns"),
    "array env": {"name": "WalkArray"},
}


def started(env, saved=None, **settings):
    algorithm = hasty("DQN") | {"training_start_step": 10**5}
    spec = resolve(raw_spec(algorithm, {"num_envs": 1, "max_frame": LATE + 12} | env, META, net={"hid_layers": [2]}))
    (group := SessionGroup(spec, spaces_of(spec), range(2), compiled=True, **settings)).start(saved)
    return group


def as_file(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def resumed(group, env, **settings):
    return started(env, torch.load(io.BytesIO(as_file(group.state_dict())), weights_only=True), **settings)


def returns(group):
    """Of each session's episodes from here on."""
    list(group.report())
    events = finish(group)
    return [[row.values["return"] for row in reports(events, "train", k) if "return" in row.values] for k in (0, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_count_of_episodes_goes_on_after_resumes_before_and_after_a_snapshot(kind):
    group = resumed(advance(started(env := KINDS[kind]), 7), env)
    assert not group.envs.inexact
    group = resumed(advance(group, LATE - 7), env)
    each = 3 if kind == "vector, NextStep" else 2
    assert not group.envs.inexact
    assert returns(group) == [list(range((LATE + each - 2) // each, (LATE + 12 + each - 2) // each))] * 2


def test_attributes_pass_through_the_processes_that_step_envs():
    with contextlib.closing(Helpers(1, [])) as helpers:
        group = advance(started(env := KINDS["dataclass"], helpers=helpers), LATE)
        assert returns(resumed(group, env, helpers=helpers)) == [list(range(150, 156))] * 2


def test_a_legacy_generator_passes_through_those_processes():
    with contextlib.closing(Helpers(1, [])) as helpers:
        group = advance(started(env := {"name": "quirky_envs:OwnDice"}, helpers=helpers), LATE)
        assert returns(resumed(group, env, helpers=helpers)) == returns(group) != [[], []]


def test_a_replay_tells_each_episode_the_progress_that_it_had():
    env = {"name": "applied_envs:Steps", "curriculum": {"level": {"start_val": 0, "end_val": 1}}}
    group = advance(started(env), LATE)
    assert not (again := resumed(group, env)).envs.inexact and returns(again) == returns(group)


@pytest.mark.parametrize("holder", ["number", "dataclass", "dict", "view"])
def test_a_checkpoint_holds_no_constant_data_and_no_argument_of_the_env(holder):
    env = env_of("Walk", holder=holder, size=10**6, secret="hunter2")
    group = advance(started(env), LATE)
    assert len(saved := as_file(group.envs.state_dict())) < 30_000 and b"hunter2" not in saved
    assert returns(resumed(group, env)) == [list(range(150, 156))] * 2


def test_a_checkpoint_holds_no_constant_table():
    group = advance(started(env_of("Unusual", holder="number", size=10**6)), LATE)
    assert len(as_file(group.envs.state_dict())) < 30_000


def test_a_generator_that_outlasts_a_reset_is_refused_before_training(tmp_path):
    raw = raw_spec("DQN", env_of("Streaming") | {"max_frame": 200})
    with pytest.raises(lab.SpecError, match=r"env\.name: Streaming\.stream holds .* generator.*state_dict.*unsaved"):
        lab.run(raw, data_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("swaps", [False, True])
def test_a_generator_or_a_lambda_that_came_later_stops_the_resume_until_it_is_named_unsaved(swaps, monkeypatch):
    group = advance(started(env := env_of("Streaming", since=50, swaps=swaps)), LATE)
    for session in resumed(group, env).sessions:
        assert session.status == "failed" and "add unsaved = ('stream',) to Streaming" in session.failure[0]
    monkeypatch.setattr(
        stateful_envs, "Streaming", type("Mended", (stateful_envs.Streaming,), {"unsaved": ("stream",)})
    )
    assert returns(resumed(group, env)) == [list(range(150, 156))] * 2


def test_a_large_value_that_changes_is_saved_as_it_is_at_the_checkpoint():
    group = advance(started(env := env_of("Walk", size=10**5)), LATE)
    group.envs.pool.adapters[0].core.data[-1] = -7
    group = resumed(group, env)
    assert [adapter.core.data[-1] for adapter in group.envs.pool.adapters] == [-7, 10**5 - 1] and not group.envs.inexact


def test_an_attribute_that_is_named_unsaved_starts_afresh():
    group = resumed(advance(started(env := env_of("Forgetful")), LATE), env)
    assert group.envs.inexact and returns(group)[0][0] < 30


def test_a_vector_env_with_hidden_state_starts_new_episodes_and_still_keeps_its_count():
    group = resumed(advance(started(env := env_of("vector", mode="NextStep", kind="Walk")), LATE), env)
    assert group.envs.inexact and group.envs.first.all()
    assert returns(group) == [[101, 102, 103, 104]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dataclass", "vector of arrays", "array env"])
def test_a_count_of_episodes_goes_on_at_the_rungs_of_a_search(kind, tmp_path, shared_ray):
    meta = {"max_session": 1, "log_frequency": 100, "imports": [stateful_envs.__file__], "search_retrain": 0}
    meta |= {"search_scheduler": {"grace_period": 300}, "search_pack": 2, "eval": {"episodes": 1, "frequency": 1000}}
    raw = raw_spec(hasty("DQN"), KINDS[kind] | {"num_envs": 1, "max_frame": 1000}, meta, net={"hid_layers": [2]})
    run = lab.run(raw | {"search": {"agent.algorithm.gamma__grid_search": [0.5, 0.9]}}, "search", data_dir=tmp_path)
    assert run.train.frame.max() == 1000
    assert run.train["return"].tolist() == (run.train.frame / 2 - 25.5).tolist()


class Item:
    def __init__(self):
        self.uses = 0


class Stocked(gym.Env):
    """Each episode pays what its objects have counted."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.sold, self.shelf, self.grid, self.dice = [], [Item() for _ in range(150)], {(0, 0): Item()}, None
        self.front = self.shelf[0]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.sold.append(Item())
        self.dice = self.dice or np.random.default_rng(0)
        self.front.uses += 1
        self.grid[0, 0].uses += 1
        return 0, len(self.sold) + self.shelf[0].uses + self.grid[0, 0].uses + self.dice.random(), True, False, {}


def test_long_lists_and_odd_keys_of_objects_and_a_late_generator_come_back():
    group = advance(started(env := {"name": lab.register(Stocked).__name__}), LATE)
    assert not (again := resumed(group, env)).envs.inexact and returns(again) == returns(group)


def test_a_level_that_only_some_resets_build_anew_comes_back():
    (env := stateful_envs.Walk()).reset(seed=0)
    watch, env.level = EnvAttributes({0: env}), stateful_envs.Job(1)
    watch.changes()
    env.level = stateful_envs.Job(2)
    env.reset()
    assert watch.outlasting() == []
    changes = watch.changes()
    env.reset()
    changes += watch.outlasting()
    (fresh := stateful_envs.Walk()).reset(seed=0)
    EnvAttributes({0: fresh}).load(changes)
    assert fresh.level.number == 2


class Centred(gym.ObservationWrapper):
    """It makes its statistics only once it has seen something."""

    def observation(self, observation):
        self.seen = getattr(self, "seen", None) or stateful_envs.Job(np.zeros(1))
        self.seen.number += 1
        return observation + self.seen.number


def test_statistics_that_a_wrapper_makes_later_reach_another_env_and_an_export():
    spaces, envs = SimpleNamespace(observation_wrappers=("Centred",)), [Centred(stateful_envs.Walk()) for _ in range(2)]
    ours, theirs = (Statistics(env, SimpleNamespace(curriculum={}), spaces) for env in envs)
    envs[0].reset(), envs[0].reset()
    theirs.load(state := ours.state())
    assert envs[1].reset()[0] == 3
    assert as_json(state) == {"Centred.0": [[["seen"], "new", {"number": [2.0], "loader": {}}]]}
