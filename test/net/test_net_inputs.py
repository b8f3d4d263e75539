"""A net reads the inputs that it declares, and no others."""

import copy
import json

import numpy as np
import pytest
import torch
from group_kit import DISCRETE, LEARNERS, RAW, advance, assert_close, hasty, raw_spec, sampler, start, weights
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from keyed_envs import Keyed, keyed
from policy_kit import batched, command, save_policy, scrambled_agent
from resume_kit import stop_at
from torch import nn

import lab
from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

CONV = {"type": "ConvNet", "conv_hid_layers": [[2, 3]], "fc_hid_layers": [8]}
CELLS = {"type": "RecurrentNet", "fc_hid_layers": [8], "rnn_hidden_size": 4}
WITH_CRITIC = ["A2C", "PPO", "SIL", "PPOSIL", "ACER", "SAC", "CrossQ", "DDPG", "TD3", "TQC"]


def trained(algorithm, env, steps=20, saved=None, **agent):
    spec = resolve(raw_spec(hasty(algorithm), env, **agent))
    group = SessionGroup(spec, spaces_of(spec), [0, 1], compiled=True)
    group.start(saved)
    assert not advance(group, steps).agent.updater.uncompiled
    return group


def keys_read(group):
    """For each net, the keys whose values change what its body is given."""
    agent, kwargs = group.agent, group.spec.env.kwargs

    def given(net, *altered):
        env, frames = Keyed(**kwargs | {"altered": altered}), agent.spaces.observations.blank(6 * net.observer.history)
        for seed, frame in enumerate(frames):
            agent.spaces.write(env.reset(seed=seed)[0], None, frame)
        return net.reader(torch.from_numpy(frames).view(1, 6, -1).expand(2, -1, -1))[0]

    keys = list(Keyed(**kwargs).observation_space)
    return [[key for key in keys if not torch.equal(given(net, key), given(net))] for net in agent.nets.built]


@pytest.mark.parametrize("algorithm", [name for name in LEARNERS if "BC" not in name])
def test_each_net_reads_its_own_key_by_default(algorithm):
    group = trained(algorithm, keyed(continuous=algorithm not in DISCRETE, normalize_obs=True))
    assert keys_read(group) == [["policy"], *[["critic"]] * (algorithm in WITH_CRITIC)]
    assert group.agent.algorithm.opt_steps.all()


@pytest.mark.parametrize(
    ("space", "agent", "expected"),
    [
        ("many", {}, ["abcde", "abcde"]),
        ("many", {"net": {"inputs": ["c", "a"]}}, ["ac", "ac"]),
        ("many", {"net": {"inputs": "e"}, "critic_net": {"hid_layers": [4]}}, ["e", "e"]),
        ("many", {"net": {"inputs": ["c.y"]}, "critic_net": {"inputs": ["b", "d"]}}, ["c", "bd"]),
        ("many", {"critic_net": {"inputs": ["b"]}}, ["abcde", "b"]),
        ("paired", {"net": {"inputs": ["policy"]}}, [["policy"], ["critic"]]),
        ("paired", {"critic_net": {"inputs": ["policy", "critic"]}}, [["policy"], ["policy", "critic"]]),
        ("paired", {"net": {"shared": True}}, [["policy"]]),
        ("paired", {"meta": {"defaults": "1.1"}}, [["policy", "critic"]] * 2),
        ("camera", {"net": CONV}, [["policy"], ["critic"]]),
        ("masked", {}, [["policy"], ["critic"]]),
    ],
)
def test_the_spec_says_which_keys_each_net_reads(space, agent, expected):
    assert list(map(set, keys_read(trained("PPO", keyed(space), **agent)))) == list(map(set, expected))


@pytest.mark.parametrize(
    ("algorithm", "net", "env"),
    [
        ("PPO", CELLS, {"normalize_obs": True}),
        ("A2C", {"shared": True}, {"frame_op": "stack", "clip_obs": 0.5}),
        ("ACER", CONV, {"frame_op": "concat", "frame_op_len": 2}),
        ("DQN", CELLS | {"seq_len": 2}, {"normalize_obs": True}),
        ("SAC", CELLS | {"conv_hid_layers": [[2, 3]]}, {"continuous": True}),
        ("TD3", CONV, {"continuous": True, "frame_op": "stack", "frame_op_len": 2, "normalize_obs": True}),
    ],
)
def test_training_is_as_if_the_other_keys_were_not_there(algorithm, net, env):
    keys, memory = ["a", "c", "e"], {"batch_size": 4} if algorithm in ("DQN", "SAC", "TD3") else {}
    filtered = {"wrappers": [{"name": "FilterObservation", "kwargs": {"filter_keys": keys}}]}
    chosen = trained(algorithm, keyed("many", **env), net=net | {"inputs": keys}, memory=memory)
    alone = trained(algorithm, keyed("many", **env | filtered), net=net, memory=memory)
    assert chosen.agent.algorithm.opt_steps.all()
    assert_close(weights(chosen), weights(alone))


def test_the_critics_key_reaches_the_actor_only_through_learning_and_a_resume_is_exact():
    env = {"continuous": True, "normalize_obs": True}
    usual, altered = (trained("PPO", keyed(altered=keys, **env), 7) for keys in ((), ["critic"]))
    saved = copy.deepcopy(usual.state_dict())
    np.testing.assert_array_equal(*(group.agent.act(group.envs.obs, group.envs.first) for group in (usual, altered)))
    whole, resumed = trained("PPO", keyed(**env), 27), trained("PPO", keyed(**env), 20, saved)
    assert torch.equal(weights(whole), weights(resumed))
    assert not torch.equal(weights(whole), weights(trained("PPO", keyed(altered=["critic"], **env), 27)))


def test_hindsight_relabels_a_goal_that_the_critic_alone_has_reached():
    agent = {"net": {"inputs": ["observation", "desired_goal"]}, "memory": {"name": "HindsightReplay"}}
    group = trained(
        "SAC", {"name": "goal_envs:Line"} | RAW, critic_net={"inputs": ["achieved_goal", "desired_goal"]}, **agent
    )
    algorithm, layout = group.agent.algorithm, group.spaces.observations
    obs = algorithm.memory.sample(algorithm.random).obs
    columns = dict(
        zip((leaf.path[0] for leaf in layout.leaves), obs.split([x.size for x in layout.leaves], -1), strict=True)
    )
    for net, left_out in ((algorithm.actor, "achieved_goal"), (algorithm.critics, "observation")):
        assert torch.equal(net.reader(obs)[0], torch.cat([x for key, x in columns.items() if key != left_out], -1))


@pytest.mark.parametrize(
    ("env", "agent", "message"),
    [
        (keyed(), {"net": {"inputs": ["polcy"]}}, r"agent.net.inputs: .* no key 'polcy'. Did you mean 'policy'\?"),
        (keyed("many"), {"critic_net": {"inputs": ["z"]}}, "agent.critic_net.inputs: .* Choose from: a, b, c, c.x, "),
        ("CartPole-v1", {"net": {"inputs": ["policy"]}}, "agent.net.inputs: .* no Dict, so remove this setting"),
        (keyed(), {"net": {"inputs": []}}, "agent.net.inputs: "),
        (keyed(), {"net": {"inputs": [3]}}, "agent.net.inputs"),
        (keyed(), {"net": {"shared": True}, "critic_net": {"inputs": ["critic"]}}, "has no separate critic"),
    ],
)
def test_bad_keys_are_refused_before_training(tmp_path, env, agent, message):
    with pytest.raises(lab.SpecError, match=message):
        lab.run(raw_spec("PPO", env, **agent), data_dir=tmp_path)
    assert not any(tmp_path.iterdir())


def observations(space, count=5):
    return [Keyed(space).reset(seed=seed)[0] for seed in range(count)]


def as_in_training(agent, seen):
    frames = agent.spaces.observations.blank(len(seen))
    agent.spaces.write(batched(seen), None, frames)
    with torch.no_grad():
        outputs = agent.new_actor(len(seen)).outputs(frames[None], np.ones((1, len(seen)), bool))
    return agent.spaces.actions.to_env(agent.algorithm.greedy(outputs)[0].numpy())


def test_a_policy_takes_the_actors_keys_or_the_whole_observation(tmp_path):
    agent, seen = scrambled_agent(raw_spec("SAC", keyed(continuous=True, normalize_obs=True))), observations("paired")
    policy, whole = lab.load_policy(save_policy(agent, tmp_path / "policy.pt")), batched(seen)
    for given in (whole, {"policy": whole["policy"]}, whole["policy"], whole | {"critic": None}):
        assert_close(policy.act(given), as_in_training(agent, seen))
    assert_close(policy.act({"policy": seen[0]["policy"]}), as_in_training(agent, seen)[0])
    with pytest.raises(ValueError, match=r"observation\['policy'\] is missing"):
        policy.act({"critic": whole["critic"]})


def test_a_policy_obeys_a_mask_that_its_actor_does_not_read(tmp_path):
    agent = scrambled_agent(raw_spec("DQN", keyed("masked"), net={"inputs": ["policy"]}))
    file, whole = save_policy(agent, tmp_path / "policy.pt"), batched(observations("masked"))
    policy, own, mask = lab.load_policy(file), {"policy": whole["policy"]}, whole["action_mask"]
    assert policy.act(whole).tolist() == policy.act(own, action_mask=mask).tolist() == mask.argmax(1).tolist()
    with pytest.raises(ValueError, match=r"observation\['action_mask'\] is missing"):
        policy.act(own)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_an_export_has_the_actors_keys_alone(tmp_path, capsys, form):
    runtime = pytest.importorskip("onnxruntime") if form == "onnx" else None
    env, net = (
        keyed("many", True, normalize_obs=True, frame_op="concat", frame_op_len=2),
        CONV | {"inputs": ["b", "c.x", "e"]},
    )
    agent, seen = scrambled_agent(raw_spec("PPO", env, net=net, critic_net={"inputs": ["a"]})), observations("many")
    file = command(capsys, save_policy(agent, tmp_path / "policy.pt"), "export", "--format", form)[1][-1]
    whole, size = batched(seen), 1 + 75 + 3 + 3
    feed = {"observation.e": whole["e"], "observation.b": whole["b"], "observation.c.x": whole["c"]["x"]}
    feed["state"] = np.zeros((5, size), np.float32)
    assert [
        entry["name"] for entry in json.loads((tmp_path / "export/policy.json").read_text("utf-8"))["inputs"]
    ] == list(feed)
    if runtime:
        runtime.disable_telemetry_events()
        action, _ = runtime.InferenceSession(file).run(None, feed)
    else:
        action, _ = torch.export.load(file).module()(*map(torch.from_numpy, feed.values()))
    assert_close(action, as_in_training(agent, seen), 1e-4)


@pytest.mark.slow
def test_a_run_that_a_release_stored_keeps_reading_every_key(tmp_path):
    meta = {"defaults": "1.1", "max_session": 1, "log_frequency": 16}
    spec = raw_spec(hasty("PPO"), keyed(continuous=True, max_frame=96), meta)
    whole, run = lab.run(spec, data_dir=tmp_path / "a"), lab.run(spec, data_dir=tmp_path / "b", callback=stop_at(48))
    observation = observations("paired")[0]
    expected = lab.load_policy(whole.path, which="last").act(observation)

    def as_released(stored):
        del stored["meta"]["defaults"], stored["agent"]["net"]["inputs"]
        return stored

    for file in run.path.rglob("spec.json"):
        file.write_text(json.dumps(as_released(json.loads(file.read_text("utf-8")))))
    assert lab.resume(run.path).train.value_loss.tolist() == whole.train.value_loss.tolist()
    content = torch.load(whole.path / "t0/s0/last.pt")
    torch.save(content | {"spec": as_released(content["spec"]), "format_version": 2}, tmp_path / "lone.pt")
    assert_close((policy := lab.load_policy(tmp_path / "lone.pt")).act(observation), expected)
    assert (policy.act(observation | {"critic": -observation["critic"]}) != expected).all()


@pytest.mark.slow
def test_demonstrations_teach_each_net_its_own_keys_and_weights_move_only_to_the_same_keys(tmp_path, capsys):
    env, meta = keyed(continuous=True, max_frame=64, normalize_obs=True), {"max_session": 1}
    first = lab.run(raw_spec(hasty("PPO"), env, meta), data_dir=tmp_path)
    demos = command(capsys, first.path, "record", "--episodes", 4)[1][-1]
    group = trained("TD3BC", env, 2, demos=demos, memory={"batch_size": 8})
    assert keys_read(group) == [["policy"], ["critic"]]
    with pytest.raises(lab.SpecError, match=r"would act differently.*agent.net.inputs"):
        lab.run(
            raw_spec("PPO", env, meta | {"init_from": str(first.path)}, net={"inputs": "critic"}), data_dir=tmp_path
        )


def extra(*arguments, env=None, net=None, **keywords):
    return start("PPO", env or keyed(), net=net).agent.nets.extra("model", *arguments, **keywords)


@torch.no_grad()
def test_an_extra_net_takes_keys_then_actions_and_sizes_in_the_declared_order():
    env = sampler(
        Dict(a=Box(0, 9, (1,)), action=Box(0, 9, (2,))), Dict(n=MultiDiscrete([2, 3]), x=Box(-1, 1, (1,))), **RAW
    )
    net = extra(lab.Head(), env=env, inputs=["obs.action", 2, "action", 1], body={"hid_layers": []})
    values = ([1.0, 2, 3], [4.0, 5], [1, 0, 0.5], 6.0)
    arguments = [torch.tensor([[value]] * 2) for value in values]
    assert net.feature_size == 11
    assert net.features(*arguments).tolist() == [[[2, 3, 4, 5, 0, 1, 1, 0, 0, 0.5, 6]]] * 2
    with pytest.raises(
        TypeError, match=r"takes \(obs, \[S, B, 2\], action, \[S, B, 1\]\), and was given \[\[2, 1, 3\]\]"
    ):
        net(arguments[0])


def test_a_net_without_observations_is_an_mlp_whatever_the_agents_body():
    net = extra("value", env=keyed("camera", frame_op="stack"), net=CONV, inputs=[4, "action"], copies=3)
    assert net(torch.ones(2, 5, 4), torch.zeros(2, 5, dtype=torch.int64)).shape == (2, 3, 5)


@pytest.mark.parametrize("inputs", [["policy"], ["action", "obs"], [0], [], [2.5], "obs"])
def test_inputs_that_mean_nothing_are_refused(inputs):
    with pytest.raises(lab.SpecError, match=r"its net 'model' cannot have the inputs .*'obs.critic', 'obs.policy'"):
        extra("value", inputs=inputs)


@pytest.mark.parametrize(
    "net",
    [
        {"hid_layers": [8, 5], "layer_norm": True},
        {"hid_layers": [5]},
        CONV | {"fc_hid_layers": [5]},
        CELLS | {"rnn_hidden_size": 5},
    ],
)
def test_features_are_what_the_last_layer_reads_and_train_the_body_alone(net):
    algorithm = trained("TD3", keyed("camera", True), net=net, memory={"batch_size": 4}).agent.algorithm
    batch, critics = algorithm.memory.sample(algorithm.random), algorithm.critics
    features, last = critics.features(batch.obs, batch.action), critics.models(1)[1].output
    assert features.shape == (2, 2, 4, critics.feature_size) == (2, 2, 4, 5)
    assert_close(last(features[1, 1])[:, 0], critics(batch.obs, batch.action)[1, 1])
    grads = torch.autograd.grad(
        algorithm.actor.features(batch.obs).square().sum(), algorithm.actor.leaves, allow_unused=True
    )
    assert [grad is not None and bool(grad.any()) for grad in grads] == [True] * (len(grads) - 2) + [False] * 2


@pytest.mark.parametrize("asks", [True, False])
def test_any_body_can_ask_for_the_algorithms_initialisation(asks):
    @lab.register
    class Constant(nn.Sequential):
        default_init = asks

        def __init__(self, options, inputs):
            super().__init__(nn.Linear(inputs.size, 4))
            nn.init.constant_(self[0].weight, 0.25)

    nets = start("PPO", sampler(actions=Discrete(2)), net="Constant").agent.nets
    nets_of_mlp = start("PPO", sampler(actions=Discrete(2))).agent.nets
    for net in (*nets.built, nets_of_mlp.extra("model", "value", body={"type": "Constant"})):
        assert (net.models(0)[0].body[0].weight == 0.25).all() != asks
