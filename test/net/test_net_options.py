"""The keys that give a critic its own body and optimiser."""

import torch
from group_kit import start

import lab

SGD = {"name": "SGD", "lr": 0.05}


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
