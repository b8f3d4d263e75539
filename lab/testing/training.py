"""Short training in this process, with settings that suit tiny tasks."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from pydash import pick

from lab.core.errors import SpecError
from lab.core.processes import torch_threads
from lab.spec.resolve import resolve
from lab.spec.spec import AGENT_KEYS, Spec
from lab.testing.demos import with_demos
from lab.train.checks import spaces_of
from lab.train.group import SessionGroup

AgentBlock = str | Mapping[str, Any]
"""An algorithm's name, or a spec's `agent` block."""

ENVS = 4
_ROUND = {"replay": ENVS, "rollout": 4, "sequences": 8, "episodes": 16}
"""`training_frequency`, whose unit goes with the kind of memory."""


def action_kinds(agent: AgentBlock) -> list[str]:
    """Those of Discrete and Box that the algorithm takes."""
    algorithm = resolve({"agent": _blocks(agent), "env": {"name": "any"}}).algorithm
    tried = ["Box"] if algorithm.get("use_sde") else ["Discrete", "Box"]
    if kinds := [kind for kind in tried if kind in algorithm.cls.kinds_of_action()]:
        return kinds
    raise SpecError(f"agent.algorithm.name: {algorithm.name} takes neither Discrete nor Box actions, as the checks do.")


def quick_spec(agent: AgentBlock, env: Mapping[str, Any], seed: int = 0, any_units: bool = False) -> Spec:
    """Small nets, short rounds and a high learning rate, for those keys that the agent has and does not set.

    Unless it has to work in `any_units`, it also gets keys that suit returns of about 1.
    """
    given, meta = _blocks(agent), {"distributed": False, "seed": seed}
    plain = resolve({"agent": given, "env": dict(env), "meta": meta})
    quick: dict[str, dict[str, Any]] = {
        "algorithm": {
            "gamma": 0.7,
            "training_start_step": 64,
            "training_frequency": _ROUND[plain.memory.cls.kind] if plain.memory else 1,
            "training_iter": 1,
            "replay_ratio": 1,
            "quantiles": 8,
            "atoms": 21,
            "time_horizon": 16,
            "minibatch_size": 32,
            "training_epoch": 2,
        },
        "net": {
            **{key: [32] for key in ("hid_layers", "fc_hid_layers")},
            "rnn_hidden_size": 16,
            "optim_spec": {"name": "Adam", "lr": 0.01},
            "lr_scheduler_spec": {"name": "LinearToZero"},
            "polyak_coef": 0.1,
        },
    }
    if not any_units:  # entropy helps SAC to explore, but must have left its values by the end
        fading = {"fixed_alpha": 0.1, "alpha_anneal_frames": plain.env.max_frame // 2}
        quick["algorithm"] |= {"v_min": -2.0, "v_max": 2.0} | fading
    has = plain.to_dict()["agent"]
    if has["net"].get("log_std_init") is not None:  # most draws of a wider Gaussian would be clipped
        quick["net"]["log_std_init"] = -1.0
    # An actor that outruns its critic sticks at a bound. CrossQ, which has no target nets, is left at one pace: more
    # updates shrink its running variance on a constant observation until that magnifies the lag of its running mean.
    if "policy_delay" in has["algorithm"] and "polyak_coef" in has["net"]:
        quick["algorithm"] |= {"training_iter": 2, "policy_delay": 2, "explore_var_spec": 0.4}
        quick["memory"] = {"batch_size": 64}
        if "optim_spec" not in given.get("net", {}) and "action_noise" in has["algorithm"]:
            quick["net"]["actor_optim_spec"] = {"name": "Adam", "lr": 0.003}
    if plain.offline:  # about as many updates as it would make online
        quick["memory"], env = {"batch_size": 32}, {**env, "max_frame": 16 * plain.env.max_frame}
    for part, values in quick.items():
        given[part] = {key: value for key, value in values.items() if key in has[part]} | given.get(part, {})
    return resolve({"agent": given, "env": dict(env), "meta": meta})


@contextmanager
def started(spec: Spec, numbers: Sequence[int], compiled: bool = True, demo_seed: int = 0) -> Iterator[SessionGroup]:
    """A group ready to step, on one thread as in a run, and with demonstrations if it needs some."""
    with torch.no_grad(), np.errstate(all="ignore"), torch_threads(1), ExitStack() as stack:
        spec = stack.enter_context(with_demos(spec, demo_seed))
        group = SessionGroup(spec, spaces_of(spec), numbers)
        stack.callback(group.envs.close)
        if compiled and not group.agent.compile_obstacle():
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "meta.compile")  # what cannot be compiled is checked as it would run
            group.agent.compile()
        group.start()
        yield group


def weights_of(group: SessionGroup, row: int) -> torch.Tensor:
    """A flat copy of one session's parameters, of all its nets."""
    stacks = [net.stack.params.view(len(group.sessions), -1)[row] for net in group.agent.nets.built]
    return torch.cat([torch.zeros(0), *stacks])


def _blocks(agent: AgentBlock) -> dict[str, Any]:
    parts = {"algorithm": agent} if isinstance(agent, str) else agent
    return {
        part: {AGENT_KEYS.get(part, "name"): block} if isinstance(block, str) else block or {}
        for part, block in parts.items()
        if part != "demos"
    } | pick(parts, "demos")
