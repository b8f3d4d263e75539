"""Which of a spec's values are defaults, and whose: today's, or those of the release that saved it."""

import json
from pathlib import Path
from unittest import mock

import pytest
from spec_samples import ours

from lab.spec import load, released
from lab.spec.load import load_spec, spec_from_dict
from lab.spec.search_space import parse_search

RELEASED = Path(__file__).parents[1] / "released"


def test_a_default_follows_the_algorithm_and_the_other_keys():
    spec = spec_from_dict(ours({"env.num_envs": 8, "env.frame_op": "stack", "agent.algorithm.lam": 0.5}))
    usual = ["agent.algorithm.time_horizon", "agent.net.init_fn", "agent.net.type", "env.frame_op_len", "meta.eval"]
    chosen = ["agent.algorithm.lam", "agent.algorithm.name", "env.num_envs", "env.frame_op", "env.name"]
    assert [path for path in usual + chosen if spec.is_default(path)] == usual


def test_a_saved_spec_is_resolved_once_however_many_of_its_settings_are_unused():
    saved = spec_from_dict(ours({"agent.algorithm.name": "SAC"})).to_dict()
    with mock.patch.object(load, "validated", wraps=load.validated) as validated, mock.patch.object(load, "resolve"):
        assert "agent.algorithm.gamma" in spec_from_dict(saved).derived_paths
        assert (validated.call_count, load.resolve.call_count) == (1, 0)


def test_a_search_of_a_saved_spec_keeps_a_critic_that_has_only_defaults():
    changes = {"agent.net.hid_layers": [5], "agent.critic_net": "MLPNet", "search": {"env.num_envs__choice": [2]}}
    spec = spec_from_dict(spec_from_dict(ours(changes)).to_dict())
    assert parse_search(spec).applied(spec, {"env.num_envs": 2}).critic_net.options.hid_layers == [64, 64]


@pytest.mark.parametrize("folder", ["format_1/finished", "format_2/study"])
def test_a_spec_that_an_earlier_release_saved_keeps_its_defaults_as_a_file_too(folder):
    path = RELEASED / folder / "spec.json"
    assert "defaults" not in json.loads(path.read_text("utf-8"))["meta"]
    swapped = load_spec(path, None, {"agent.algorithm": "Rainbow"})
    assert (swapped.meta.defaults, swapped.algorithm.options.v_max) == ("1.1", 10)


def test_each_release_starts_from_the_defaults_of_the_next(monkeypatch):
    table = {
        "1.1": {"env.num_envs": lambda later: later.value + 1},
        "1.2": {"env.num_envs": lambda later: 4 * later.value, "agent.algorithm.lam": lambda _: 0.5},
    }
    monkeypatch.setattr(released, "EARLIER_DEFAULTS", table)
    specs = [spec_from_dict(ours({"meta.defaults": release})) for release in table]
    assert [(spec.env.num_envs, spec.algorithm.options.lam) for spec in specs] == [(5, 0.5), (4, 0.5)]
    assert specs[0].is_default("env.num_envs")
    assert spec_from_dict(ours({"meta.defaults": "1.1", "env.num_envs": 2})).env.num_envs == 2
