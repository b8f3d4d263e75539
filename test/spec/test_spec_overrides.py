import pytest
from spec_samples import ours, saved, upgraded, v4

from lab.core.errors import SpecError, SpecWarning
from lab.spec.load import load_spec, load_specs, spec_from_dict, with_values
from lab.spec.read import parse_assignments
from lab.spec.search_space import parse_search


def test_assignments_are_json_or_else_text():
    texts = ["a=1e5", "b=[1, 2,]", "c=ALE/Pong-v5", "d=null", 'e="7"', "f=x=y", "g = true", "h=nan", "i=-3"]
    values = [1e5, [1, 2], "ALE/Pong-v5", None, "7", "x=y", True, "nan", -3]
    assert parse_assignments(texts) == dict(zip("abcdefghi", values, strict=True))
    with pytest.raises(SpecError, match="-s b: line 1, column 3"):
        parse_assignments(["b=[1"])


def test_paths_reach_lists_short_forms_and_missing_blocks():
    raw = ours({"agent.algorithm": "PPO", "agent.net.hid_layers": [8, 8]})
    changes = {"agent.algorithm.gamma": 0.5, "agent.net.hid_layers[1]": 4, "meta.eval.episodes": 0}
    spec = spec_from_dict(raw, changes)
    assert (spec.algorithm.options.gamma, spec.net.options.hid_layers, spec.meta.eval.episodes) == (0.5, [8, 4], 0)
    with pytest.raises(SpecError, match="no such item"):
        spec_from_dict(raw, {"agent.net.hid_layers.999999999": 4})


@pytest.mark.parametrize(
    "changes",
    [
        {"agent.algorithm.name": "DQN"},
        {"agent.algorithm.name": "Random"},
        {"agent.algorithm.name": "A3C", "meta.log_frequency": 5, "meta.eval.frequency": 5},
        {"agent.net.type": "RecurrentNet"},
    ],
    ids=str,
)
def test_swapping_a_component_of_a_filled_in_spec_is_like_writing_it_so(changes):
    assert with_values(spec_from_dict(ours()), changes).to_dict() == spec_from_dict(ours(changes)).to_dict()


def test_a_swap_keeps_chosen_values():
    values = {"agent.algorithm": {"name": "DQN", "gamma": 0.5}, "agent.net.optim_spec": {"name": "AdamW", "lr": 0.25}}
    swaps = {"agent.algorithm.name": "DDQN", "agent.memory.name": "PrioritizedReplay"}
    spec = with_values(spec_from_dict(ours(values)), swaps | {"agent.net.optim_spec.name": "RMSprop"})
    optimiser = spec.net.added.optim_spec
    assert (spec.algorithm.options.gamma, spec.algorithm.options.double) == (0.5, True)
    assert spec.memory.name == "PrioritizedReplay"
    assert (optimiser.name, optimiser.lr, optimiser.weight_decay) == ("RMSprop", 0.25, 0)


def test_a_swap_does_not_drop_a_chosen_value_that_has_no_place():
    with pytest.raises(SpecError, match=r"agent\.algorithm\.lam: unknown key"):
        with_values(spec_from_dict(ours({"agent.algorithm.lam": 0.5})), {"agent.algorithm.name": "DQN"})


def test_filled_in_defaults_stay_when_what_they_depend_on_changes():
    assert with_values(spec_from_dict(ours()), {"env.max_frame": 10**6}).meta.log_frequency == 10


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"t": {"agent": {"algorithm": "PPO"}, "env": {"name": "${env}", "max_frame": ${frames}}}}'),
        ("a.yaml", "t:\n  agent: {algorithm: PPO}\n  env: {name: ${env}, max_frame: '${frames}'}"),
    ],
)
def test_variables_are_filled_in_and_name_the_run(tmp_path, name, text):
    path = saved(tmp_path, text, name)
    spec = load_spec(path, None, {"env": "ALE/Pong-v5", "frames": 1e4})
    assert (spec.name, spec.env.name, spec.env.max_frame) == ("t_pong", "ALE/Pong-v5", 10_000)
    assert load_spec(path, None, {"env": 'x", "y": "z', "frames": 1}).env.name == 'x", "y": "z'
    with pytest.raises(SpecError, match=r"env\.max_frame: \$\{frames\} has no value. Give -s frames=VALUE"):
        load_spec(path, None, {"env": "x"})


def test_a_word_that_is_neither_path_nor_variable_is_refused(tmp_path):
    with pytest.raises(SpecError, match=r"Did you mean 'env\.max_frame'"):
        spec_from_dict(ours(), {"max_frame": 5})
    path = saved(tmp_path, {"a": ours(), "b": ours({"env.max_frame": "${frames}"})})
    with pytest.warns(SpecWarning, match=r"has no \$\{frames\}"):
        assert load_spec(path, "a", {"frames": 5}).env.max_frame == 1000


@pytest.mark.parametrize("path", ["env.max_frame", "env.0.max_frame", "env[0].max_frame"])
def test_paths_reach_into_v4_lists(path):
    assert upgraded(v4(), {path: 5})[0]["env"]["max_frame"] == 5


@pytest.mark.filterwarnings("ignore::lab.core.errors.SpecWarning")
def test_spec_params_stand_for_their_product(tmp_path):
    raw = v4({"env.name": "${env}", "env.num_envs": "${n}", "spec_params": {"env": ["A-v0", "B-v0"], "n": [1, 2]}})
    path = saved(tmp_path, {"t": raw})
    assert [spec.name for spec in load_specs(path)] == ["t_A-v0_1", "t_A-v0_2", "t_B-v0_1", "t_B-v0_2"]
    assert [spec.name for spec in load_specs(path, "t", {"env": "C-v0"})] == ["t_C-v0_1", "t_C-v0_2"]
    one = load_spec(path, "t_B-v0_2")
    assert (one.env.name, one.env.num_envs) == ("B-v0", 2)
    with pytest.raises(SpecError, match=r"stands for 4 specs.*t_A-v0_1"):
        load_spec(path)
    with pytest.raises(SpecError, match="more than 10,000 specs"):
        spec_from_dict(raw | {"spec_params": {key: list(range(100)) for key in "abcdef"}})


@pytest.mark.parametrize(
    ("algorithm", "others", "path", "value"),
    [
        ("DQN", {"agent.net.update_type": "replace"}, "agent.net.polyak_coef", 0.1),
        (
            "DQN",
            {"agent.algorithm.explore_var_spec": {"name": "no_decay", "start_val": 1}},
            "agent.algorithm.explore_var_spec.end_val",
            0.1,
        ),
        ("SAC", {}, "agent.algorithm.alpha_anneal_frames", 10),
        ("CrossQ", {"agent.algorithm.fixed_alpha": 0.1}, "agent.algorithm.alpha_lr", 0.1),
        ("TD3", {}, "agent.algorithm.ou_theta", 0.5),
        ("PPO", {"meta.eval.episodes": 0}, "meta.eval.video", True),
    ],
)
def test_a_value_that_can_have_no_effect_gets_a_warning(algorithm, others, path, value):
    raw = ours({"agent.algorithm.name": algorithm} | others)
    assert upgraded(raw)[1] == ""
    with pytest.warns(SpecWarning, match=f"{path}: has no effect, since"):
        spec_from_dict(raw, {path: value})
    with pytest.warns(SpecWarning, match=f"search.{path}: has no effect where"):
        parse_search(spec_from_dict(raw | {"search": {f"{path}__choice": [value]}}))
