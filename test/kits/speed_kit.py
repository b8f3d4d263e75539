import torch

from lab.spec.resolve import resolve
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup


def make_group(agent, env, sessions=(0, 1, 2), **settings):
    spec = resolve({"agent": agent, "env": env, "meta": {"eval": {"episodes": 0}}})
    return SessionGroup(spec, spaces_of(spec), list(sessions), **settings)


@torch.no_grad()
def run_steps(group, count):
    for _ in range(count):
        group.step()
    return group


def parameters(group):
    sessions = len(group.sessions)
    return torch.cat([net.stack.params.view(sessions, -1) for net in group.agent.nets.built], 1).clone()
