import pydash
import pytest
from spec_samples import ours, q_learning, saved, upgraded, v4, v5

from lab.core import registry
from lab.core.errors import SpecError, SpecWarning
from lab.spec.load import load_spec, spec_from_dict, with_values
from lab.spec.resolve import resolve
from lab.spec.search_space import parse_search

A, M, N, C = "agent.algorithm", "agent.memory", "agent.net", "agent.critic_net"
LAYERS = [{"LazyLinear": {"out_features": 4}}, {"ReLU": {}}]
RATES = {
    f"{N}.actor_optim_spec": {"name": "GlobalAdam", "lr": 0.1},
    f"{N}.critic_optim_spec": {"name": "Adam", "lr": 0.2},
}
POLYAK = {f"{N}.update_type": "polyak", f"{N}.polyak_coef": 0.1, f"{N}.update_frequency": 32}
EVALUATED = {"meta.rigorous_eval": 6, "meta.eval_frequency": 50, "env.num_envs": 2}


def graph(layers):
    wiring = {"input": "x", "modules": {"body": ["x"]}, "output": "body"}
    return {"modules": {"body": {"Sequential": layers}}, "graph": wiring}


MEANINGS = {
    "SLM Lab's defaults replace ours": (
        v5(),
        {f"{N}.init_fn": None, f"{N}.clip_grad_val": None, f"{N}.log_std_init": None, f"{N}.actor_init_std": None},
    ),
    "a label alone leaves our defaults": (ours({"agent.name": "PPO"}), {f"{N}.init_fn": "orthogonal_"}),
    "v4 lists": (v4(), {f"{A}.gamma": 0.9, "env.max_frame": 64, f"{A}.entropy_coef_spec.start_val": 0}),
    "lam beats n-step": (v5({f"{A}.num_step_returns": 5}), {f"{A}.lam": 0.8, f"{A}.num_step_returns": None}),
    "v4 standardises only GAE": (
        v4({f"{A}.lam": None, f"{A}.num_step_returns": 5, f"{M}.name": "OnPolicyReplay"}),
        {f"{A}.standardize_advantages": False, f"{M}.name": "OnPolicyBatchReplay"},
    ),
    "v4 Reinforce": (v4({f"{A}.name": "Reinforce"}), {f"{A}.center_return": False, f"{A}.scale_return": False}),
    "v5 Reinforce": (v5({f"{A}.name": "Reinforce", f"{A}.center_return": False}), {f"{A}.center_return": True}),
    "PPO on episodes": (
        v5(
            {
                f"{A}.name": "PPO",
                f"{M}.name": "OnPolicyReplay",
                f"{A}.clip_vloss": True,
                f"{A}.normalize_v_targets": True,
            }
        ),
        {f"{M}.name": "OnPolicyBatchReplay", f"{A}.normalize_v_targets": False, f"{N}.optim_spec.eps": 1e-8},
    ),
    "SIL's replay": (
        v5({f"{A}.name": "SIL", f"{M}.sil_replay_name": "Replay", f"{M}.batch_size": 7}),
        {f"{M}.batch_size": 7},
    ),
    "Random": (v4({f"{A}.name": "Random", N: {}}), {M: {}, A: {"name": "Random"}}),
    "two optimisers": (v5(RATES), {f"{N}.actor_optim_spec.name": "Adam", f"{N}.critic_optim_spec.lr": 0.2}),
    "the critic copies the actor": (
        v5(RATES | {f"{N}.use_same_optim": True}),
        {f"{N}.optim_spec.lr": 0.1, f"{N}.critic_optim_spec": None},
    ),
    "a shared net": (
        v5(RATES | {f"{N}.shared": True}),
        {f"{N}.actor_optim_spec.lr": 0.1, f"{N}.critic_optim_spec": None},
    ),
    "a critic of its own": (
        v5({f"{N}.critic_hid_layers": [3], f"{N}.clip_grad_val": 2}),
        {f"{N}.hid_layers": [8], f"{C}.hid_layers": [3], f"{C}.clip_grad_val": 2, f"{C}.init_fn": None},
    ),
    "two arcs": (
        v5({N: {"type": "TorchArcNet", "actor_arc": graph(LAYERS), "critic_arc": graph([{"Tanh": None}])}}),
        {f"{N}.arc": LAYERS, f"{C}.arc": [{"Tanh": {}}]},
    ),
    "ConvNet": (v5({N: {"type": "ConvNet"}}), {f"{N}.batch_norm": True, f"{N}.normalize": False}),
    "v4's MLP has no batch norm": (v4({f"{N}.batch_norm": True}), {f"{N}.batch_norm": False}),
    "a window replaces stacking": (
        v4({N: {"type": "RecurrentNet", "seq_len": 3}, "env.frame_op": "concat", "env.frame_op_len": 4}),
        {"env.frame_op": None, f"{N}.seq_len": 3},
    ),
    "DQN": (
        v5(q_learning()),
        {f"{A}.training_start_step": 16, f"{N}.update_type": "replace", f"{N}.update_frequency": 1},
    ),
    "v4 polyak": (v4(q_learning(POLYAK)), {f"{N}.update_frequency": 32}),
    "v5 polyak": (v5(q_learning(POLYAK)), {f"{N}.update_frequency": 1}),
    "priorities without weights": (
        v5(q_learning({f"{M}.name": "PrioritizedReplay"})),
        {f"{M}.beta_spec.start_val": 0, f"{M}.beta_spec.name": "no_decay"},
    ),
    "v5 SAC warms up": (
        v5(q_learning({A: {"name": "SoftActorCritic", "action_pdtype": "GumbelSoftmax"}})),
        {f"{A}.training_start_step": 1000},
    ),
    "v4 Atari": (
        v4({"env.name": "PongNoFrameskip-v4"}),
        {"env.frame_op": None, "env.reward_scale": None, "env.life_loss_info": True, "env.frame_skip": 4},
    ),
    "v5 Atari": (
        v5({"env.name": "VideoPinball-v0", "env.num_envs": 2, "env.repeat_action_probability": 0}),
        {
            "env.name": "ALE/VideoPinball-v5",
            "env.frame_op_len": 4,
            "env.reward_scale": "sign",
            "env.life_loss_info": False,
            "env.kwargs": {"repeat_action_probability": 0},
        },
    ),
    "v5 constructor keys": (v5({"env.gravity": -5}), {"env.kwargs": {"gravity": -5}}),
    "v4 has none": (
        v4({"env.gravity": -5, "env.normalize_state": True}),
        {"env.kwargs": {}, "env.normalize_obs": True},
    ),
    "a retired id": (ours({"env.name": "Pendulum-v0"}), {"env.name": "Pendulum-v1"}),
    "a robot": (v4({"env.name": "HalfCheetahBulletEnv-v0"}), {"env.name": "HalfCheetah-v5"}),
    "eval_frequency alone": (v5({"meta.eval_frequency": 50}), {"meta.eval.frequency": 6}),
    "v4 evaluation": (v4(EVALUATED), {"meta.eval.frequency": 50, "meta.eval.episodes": 6}),
    "v5 evaluation": (v5(EVALUATED), {"meta.eval.frequency": 50, "meta.eval.episodes": 2}),
    "v4 resources": (v4({"meta.num_cpus": 2, "meta.num_gpus": 0}), {"meta.search_resources": {"cpu": 2, "gpu": 0}}),
    "a saved spec": (
        v5({"name": "old", "meta.random_seed": 5, "meta.model_prepath": "x"}),
        {"name": "old", "meta.seed": 0},
    ),
}


@pytest.mark.parametrize("case", MEANINGS)
def test_a_spec_keeps_its_meaning_and_warns_only_once(case):
    raw, expected = MEANINGS[case]
    resolved, warned = upgraded(raw)
    assert {path: pydash.get(resolved, path, "missing") for path in expected} == expected
    assert warned
    assert upgraded(resolved) == (resolved, "")


@pytest.mark.parametrize("name", list(registry.shipped("algorithm")))
def test_our_own_specs_pass_silently(name):
    resolved, warned = upgraded(ours({f"{A}.name": name}))
    assert not warned
    assert upgraded(resolved) == (resolved, "")


def test_ignored_keys_share_one_warning():
    _, warned = upgraded(v4({f"{A}.training_epoch": 4, f"{M}.max_size": 9, "meta.search": "RandomSearch"}))
    assert "\n" not in warned
    for path in ("body", f"{A}.training_epoch", f"{M}.max_size", "meta.search"):
        assert path in warned


def test_an_override_is_not_disregarded():
    assert upgraded(v5(q_learning(POLYAK)), {f"{N}.update_frequency": 8})[0]["agent"]["net"]["update_frequency"] == 8


@pytest.mark.parametrize("dialect", [v4, v5])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.num_env": 4}, "Did you mean 'num_envs'"),
        ({f"{A}.gama": 0.9}, "Did you mean 'gamma'"),
        ({f"{N}.hid_layer": [4]}, "Did you mean 'hid_layers'"),
        ({"meta.max_sesion": 4}, "Did you mean 'max_session'"),
        ({f"{A}.action_pdtype": "Categoricl"}, "Did you mean 'Categorical'"),
        ({f"{A}.action_pdtype": "Beta"}, "no 'Beta' policy"),
        ({f"{A}.action_policy": "epsilon_greedy"}, "own policy's actions"),
        ({f"{A}.name": "HydraDQN"}, "several envs"),
        ({"env.name": "Unity3DBall-v0"}, "Unity"),
        ({"env.name": "playground/Walk"}, "JAX"),
        ({"env.name": "RoboschoolHumanoidFlagrun-v1"}, "no such task"),
        (q_learning({f"{N}.update_type": "polyak"}), "freeze the target net"),
        ({N: {"type": "TorchArcNet", "arc": graph([]) | {"graph": {}}}}, "one after another"),
    ],
    ids=range(13),
)
def test_typos_and_what_cannot_run_are_refused(dialect, changes, message):
    with pytest.raises(SpecError, match=message):
        spec_from_dict(dialect(changes))


def test_several_agents_are_refused():
    with pytest.raises(SpecError, match="multi-agent"):
        spec_from_dict(v4() | {"agent": v4()["agent"] * 2})


def test_an_arc_file_lies_beside_the_spec(tmp_path):
    saved(tmp_path, graph(LAYERS), "body.yaml")
    with pytest.warns(SpecWarning):
        spec = load_spec(saved(tmp_path, v5({N: {"type": "TorchArcNet", "arc_file": "body.yaml"}})))
    assert spec.net.options.arc == LAYERS


def test_search_paths_follow_their_keys():
    rates = {"actor_optim_spec": {"lr__grid_search": [0.3]}, "critic_optim_spec": {"lr__choice": [0.4]}}
    search = {"agent": [{"net": rates}], "env": [{"normalize_state__grid_search": [True, False]}]}
    resolved, warned = upgraded(v4(RATES | {f"{N}.use_same_optim": True, "search": search}))
    spec = spec_from_dict(resolved)
    space = parse_search(spec)
    trial = with_values(spec, space.grid_point(0))
    assert (space.trials, trial.net.added.optim_spec.lr, trial.env.normalize_obs) == (2, 0.3, True)
    assert f"search.{N}.critic_optim_spec" in warned


def test_a_stored_spec_keeps_the_defaults_that_it_began_with():
    raw = {"agent": {"algorithm": {"name": "Rainbow"}}, "env": {"name": "CartPole-v1"}}
    now, then = (resolve(raw | {"meta": meta}) for meta in ({}, {"defaults": "1.1"}))
    assert (now.algorithm.options.v_max, now.meta.eval.max_t) == (None, None)
    assert (then.algorithm.options.v_max, then.meta.eval.max_t) == (10, 30_000)
    raw = {"agent": {"algorithm": "Reinforce"}, "env": {"name": "ale_py.vector_env:AtariVectorEnv"}}
    now, then = (resolve(pydash.clone_deep(raw) | {"meta": meta}) for meta in ({}, {"defaults": "1.1"}))
    assert (now.memory.options.max_size, now.env.kwargs) == (None, {"reward_clipping": False})
    assert (then.memory.options.max_size, then.env.kwargs) == (100_000, {"reward_clipping": True})
