"""Any input gives a spec or a SpecError, and resolving twice changes nothing."""

import contextlib
import copy
import json

import pydash
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spec_samples import ours, q_learning, upgraded, v4, v5

from lab.core.errors import SpecError
from lab.spec.load import load_specs
from lab.spec.plain import walk
from lab.spec.read import parse_assignments

pytestmark = pytest.mark.filterwarnings("ignore::lab.core.errors.SpecWarning")
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

SAMPLES = [ours(), v4(), v5(), v4(q_learning()), v5(q_learning()), upgraded(ours())[0], upgraded(v5(q_learning()))[0]]
OLD_PATHS = [
    *("search", "search.agent", "spec_params", "spec_params.env", "agent.critic_net", "agent.critic_net.type"),
    *("agent.net.arc", "agent.net.actor_arc", "agent.net.critic_hid_layers", "agent.net.seq_len", "env.continuous"),
    *(
        "meta.rigorous_eval",
        "meta.eval_frequency",
        "meta.num_cpus",
        "env.normalize_state",
        "agent.memory.sil_replay_name",
    ),
]
PATHS = sorted({path for sample in SAMPLES for path, _ in walk(sample) if path} - {"meta.imports"}) + OLD_PATHS
WORDS = [
    "name",
    "modules",
    "DQN",
    "Random",
    "SIL",
    "TorchArcNet",
    "RecurrentNet",
    "SGD",
    "polyak",
    "ALE/Pong-v5",
    "${env}",
]
words = st.sampled_from(WORDS) | st.text(max_size=4)
scalars = st.none() | st.booleans() | st.integers(-1, 9) | st.integers() | st.floats() | words
values = st.recursive(scalars, lambda x: st.lists(x, max_size=2) | st.dictionaries(words, x, max_size=2), max_leaves=4)
changes = st.dictionaries(st.sampled_from(PATHS), values, max_size=2)


@pytest.mark.slow
@seeded
@given(st.sampled_from(SAMPLES), changes, changes)
def test_any_change_gives_a_stable_spec_or_a_spec_error(sample, edits, overrides):
    raw = copy.deepcopy(sample)
    for path, value in edits.items():
        with contextlib.suppress(Exception):  # the path may lead through a number
            pydash.set_(raw, path, value)
    before = repr((raw, overrides))
    try:
        resolved, _ = upgraded(raw, overrides)
    except SpecError as error:
        assert str(error).startswith("spec")
    else:
        assert upgraded(json.loads(json.dumps(resolved, allow_nan=False))) == (resolved, "")
    assert repr((raw, overrides)) == before


@seeded
@given(
    st.sampled_from([("a.json", json.dumps({"a": v4()}, indent=1)), ("a.yaml", yaml.dump({"a": v5()}))]),
    st.integers(0, 700),
    st.integers(0, 3),
    st.binary(max_size=4) | st.text("{}[]\"',:/*#&!<$\\\n\t -?0e.", max_size=4).map(str.encode),
)
def test_any_damage_to_a_file_gives_a_spec_or_a_spec_error(tmp_path, file, start, length, inserted):
    path, data = tmp_path / file[0], file[1].encode()
    path.write_bytes(data[:start] + inserted + data[start + length :])
    try:
        assert load_specs(path)
    except SpecError as error:
        assert str(error).startswith(str(path))


@seeded
@given(st.text("{}[]\"',:=/*$\\ -0e._an", max_size=8))
def test_any_assignment_gives_a_value_or_a_spec_error(text):
    try:
        assert list(parse_assignments([f"key={text}"])) == ["key"]
    except SpecError as error:
        assert str(error).startswith("-s key")
