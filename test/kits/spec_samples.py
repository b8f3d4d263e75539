"""Small specs in each dialect."""

import json
import warnings

import pydash

from lab.core.errors import SpecWarning
from lab.spec.load import spec_from_dict


def changed(spec, changes):
    for path, value in (changes or {}).items():
        pydash.set_(spec, path, value)
    return spec


def ours(changes=None):
    spec = {"agent": {"algorithm": {"name": "PPO"}}, "env": {"name": "CartPole-v1", "max_frame": 1000}}
    return changed(spec, changes)


def v5(changes=None):
    spec = {
        "agent": {
            "name": "My agent",
            "algorithm": {
                "name": "ActorCritic",
                "action_pdtype": "default",
                "action_policy": "default",
                "explore_var_spec": None,
                "entropy_coef_spec": None,
                "gamma": 0.9,
                "lam": 0.8,
                "training_frequency": 8,
            },
            "memory": {"name": "OnPolicyBatchReplay"},
            "net": {"type": "MLPNet", "hid_layers": [8], "shared": False, "use_same_optim": False},
        },
        "env": {"name": "CartPole-v1", "max_t": None, "max_frame": 64},
        "meta": {"distributed": False, "max_session": 1, "max_trial": 1},
    }
    return changed(spec, changes)


def v4(changes=None):
    spec = v5(changes)
    return spec | {"agent": [spec["agent"]], "env": [spec["env"]], "body": {"product": "outer", "num": 1}}


def q_learning(changes=None):
    """Changes that turn `v4` or `v5` into DQN."""
    return {
        "agent.algorithm": {"name": "DQN", "action_pdtype": "Argmax", "action_policy": "epsilon_greedy"},
        "agent.memory": {"name": "Replay", "batch_size": 16, "max_size": 100},
        "agent.net": {"type": "MLPNet", "hid_layers": [8]},
    } | (changes or {})


def upgraded(raw, overrides=None):
    """The resolved spec, and its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SpecWarning)
        resolved = spec_from_dict(raw, overrides).to_dict()
    return resolved, "\n".join(str(warning.message) for warning in caught)


def saved(folder, content, name="spec.json"):
    path = folder / name
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return str(path)
