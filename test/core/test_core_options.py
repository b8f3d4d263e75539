"""Every option that an algorithm, its net or its memory accepts changes what is learned."""

from functools import cache

import pydash
import pytest
import torch
from core_kit import BOX, LEARNERS, advance, hasty, raw_spec, sampler, start, usual_actions, weights

import lab
from lab.spec.resolve import resolve

SGD = {"name": "SGD", "lr": 0.05}
CHANGES = {
    "algorithm": {
        "gamma": 0.5,
        "lam": 0.5,
        "training_start_step": 16,
        "training_frequency": 7,
        "training_iter": 2,
        "training_batch_iter": 2,
        "training_epoch": 1,
        "time_horizon": 4,
        "minibatch_size": 5,
        "num_step_returns": 3,
        "bptt_steps": 2,
        "action_policy": "boltzmann",
        "explore_var_spec": 0.4,
        "entropy_coef_spec": 0.5,
        "clip_eps_spec": 0.001,
        "normalize_advantages": "percentile",
        **dict.fromkeys(["policy_loss_coef", "val_loss_coef", "sil_policy_loss_coef", "sil_val_loss_coef"], 0.3),
        "replay_ratio": 0,
        "truncation": 0.5,
        "trust_region": 0.001,
        "average_decay": 0.1,
        "policy_delay": 3,
        "target_entropy": 3,
        "entropy_anneal": {"frames": 20},
        "entropy_penalty_coef": 100,
        **dict.fromkeys(["init_alpha", "alpha_lr", "fixed_alpha"], 0.3),
        "log_alpha_min": 1,
        "log_alpha_max": -1,
        "alpha_anneal_frames": 20,
        "action_noise": "ornstein_uhlenbeck",
        "ou_theta": 0.9,
        "target_noise": 0.5,
        "target_noise_clip": 0.01,
    },
    "net": {
        "hid_layers": [5],
        "fc_hid_layers": [5],
        "conv_hid_layers": [[2, 2]],
        "hid_layers_activation": "elu",
        "out_layer_activation": "tanh",
        "init_fn": "kaiming_normal_",
        **{key: {"name": "SGD", "lr": 0.02} for key in ("optim_spec", "actor_optim_spec", "critic_optim_spec")},
        "lr_scheduler_spec": {"name": "LinearToZero", "frame": 40},
        "clip_grad_val": 0.01,
        "loss_spec": "L1Loss",
        **dict.fromkeys(["actor_init_std", "critic_init_std", "log_std_init"], 0.3),
        "update_type": "replace",
        "update_frequency": 20,
        "polyak_coef": 0.5,
        "cell_type": "RNN",
        "rnn_hidden_size": 5,
        "rnn_num_layers": 2,
        "seq_len": 3,
    },
    "memory": {
        "batch_size": 3,
        "max_size": 8,
        "n_step": 3,
        "alpha": 1,
        "epsilon": 9,
        "beta_spec": 1,
        "cross_entropy": 0.5,
    },
}
NEEDS = {
    "bptt_steps": {"net": {"type": "RecurrentNet"}},
    "alpha_anneal_frames": {"algorithm.fixed_alpha": 1},
    "ou_theta": {"algorithm.action_noise": "ornstein_uhlenbeck"},
    "average_decay": {"algorithm.trust_region": 0.001},
    "double": {"net.optim_spec.lr": 0.3},
    "clip_vloss": {"net.clip_grad_val": None},
    "log_std_init": {"env": sampler(actions=BOX)},
    "normalize": {"env.name": "core_envs:Screen", "env.kwargs": {}},
}
NO_EFFECT_HERE = {
    "net.gpu",  # needs one
    "ACER net.log_std_init",  # it has no Box actions
}


def base(algorithm):
    env = sampler(actions=usual_actions(algorithm))
    return {"algorithm": hasty(algorithm), "env": env, "net": {"hid_layers": [4], "optim_spec": SGD}, "memory": {}}


def trained(settings):
    group = start(**settings | {"env": settings["env"] | {"num_envs": 2, "max_frame": 32}}, sessions=1)
    return weights(advance(group, 16))


def ineffective(name, settings, parts):
    resolved = resolve(raw_spec(**settings | {"env": "any"})).to_dict()["agent"]

    @cache
    def before(key):
        return trained(prepared(key))

    def prepared(key):
        own = pydash.clone_deep(settings)
        for path, value in NEEDS.get(key, {}).items():
            pydash.set_(own, path, pydash.clone_deep(value))
        if key == "normalize" and name in ("DDPG", "TD3"):
            own["env"]["kwargs"]["continuous"] = True
        return own

    for part in parts:
        for key, value in resolved[part].items():
            if key in ("name", "type") or NO_EFFECT_HERE & {f"{part}.{key}", f"{name} {part}.{key}"}:
                continue
            changed = pydash.set_(
                prepared(key), [part, key], not value if isinstance(value, bool) else CHANGES[part][key]
            )
            if torch.equal(trained(changed), before(key if key in NEEDS else None)):
                yield f"{part}.{key}"


INHERITING = {
    "SIL": ["algorithm", "memory"],
    "VanillaDQN": ["algorithm"],
    "CrossQ": ["algorithm"],
    "DDPG": ["algorithm"],
}
"""The blocks to try for algorithms that leave the others to a relative."""


@pytest.mark.parametrize("algorithm", [name for name in LEARNERS if name not in ("DDQN", "PPOSIL")])
def test_each_option_of_an_algorithm_has_an_effect(algorithm):
    assert (
        list(ineffective(algorithm, base(algorithm), INHERITING.get(algorithm, ["algorithm", "net", "memory"]))) == []
    )


@pytest.mark.parametrize(
    ("algorithm", "part", "block"),
    [
        ("SARSA", "net", {"type": "ConvNet", "conv_hid_layers": [[2, 3], [2, 3]], "fc_hid_layers": [4]}),
        ("SARSA", "net", {"type": "RecurrentNet", "seq_len": 2, "fc_hid_layers": [4], "rnn_hidden_size": 4}),
        ("SAC", "memory", {"name": "PrioritizedReplay"}),
        ("TD3", "memory", {"name": "PrioritizedReplay"}),
        ("DQN", "memory", {"name": "PrioritizedReplay"}),
        ("Reinforce", "memory", {"name": "OnPolicyCrossEntropy"}),
    ],
)
def test_each_option_of_a_net_or_memory_has_an_effect(algorithm, part, block):
    settings = base(algorithm) | {part: block} | ({"env": {"name": "core_envs:Screen"}} if part == "net" else {})
    assert list(ineffective(algorithm, settings, [part])) == []


def test_critic_net_gives_the_critic_its_own_body_and_optimiser():
    critic_net = {"hid_layers": [7], "optim_spec": SGD}
    actor, critics = start("SAC", "Pendulum-v1", net={"hid_layers": [5]}, critic_net=critic_net).agent.nets.built
    assert [net.models(0)[0].output.in_features for net in (actor, critics)] == [5, 7]
    assert [net.stepper.optimizer.name for net in (actor, critics)] == ["Adam", "SGD"]


def test_critic_net_trains_as_net_does_unless_it_says_otherwise():
    net = {"optim_spec": SGD, "clip_grad_val": 3, "lr_scheduler_spec": "LinearToZero"}
    _, critics = start("SAC", "Pendulum-v1", net=net, critic_net={"optim_spec": {"momentum": 0.5}}).agent.nets.built
    stepper = critics.stepper
    assert (stepper.optimizer.lr, stepper.optimizer.momentum, stepper.clip) == (0.05, 0.5, 3)
    assert stepper.scheduler.name == "LinearToZero"


@lab.register
class OwnActorCritic(lab.OnPolicy):
    class NetOptions(lab.OnPolicy.NetOptions, lab.CriticOptions, lab.PolicyHeadOptions):
        pass

    def __init__(self, options, setup):
        super().__init__(options, setup)
        self.actor, self.critic = setup.nets.actor("policy"), setup.nets.critic("value")


def test_a_users_algorithm_can_take_the_keys_of_a_critic_and_a_policy():
    agent = start("OwnActorCritic", "Pendulum-v1", net={"log_std_init": -2}, critic_net={"hid_layers": [7]}).agent
    assert agent.algorithm.critic.models(0)[0].output.in_features == 7
    assert agent.algorithm.actor(torch.zeros(2, 1, 3))[..., 1].tolist() == [[-2], [-2]]
