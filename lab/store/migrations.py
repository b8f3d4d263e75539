"""Brings checkpoints of earlier formats up to date."""

import math
from typing import Any

import torch

from lab.algorithm.acer import ACER
from lab.algorithm.policy_value import PolicyValue
from lab.algorithm.ppo import PPO
from lab.algorithm.sil import SelfImitation
from lab.memory.prioritized import PrioritizedReplay, SumTree
from lab.spec.spec import Spec
from lab.state import State

ARRAY = "__array__"


def upgrade_checkpoint(state: State | None, spec: Spec) -> State | None:
    """`state` as `Checkpoints.load` gives it, changed in place. Its file stays as it is."""
    if state and state["format_version"] == 1:
        _agent_to_format_2(state["group"]["agent"], spec)
        for session in state["group"]["sessions"]:
            session["unlogged_env_return"] = math.nan if session["unlogged"][0] else 0.0
            for policy in session["policies"].values():
                upgrade_weights(policy)
        envs = state["group"]["envs"]
        if envs["copies"] and not any(isinstance(copy[0], list) for copy in envs["copies"] if copy):  # no array env
            envs["copies"] = [copy and (*copy, {}) for copy in envs["copies"]]
        state["format_version"] = 2
    return state


def upgrade_weights(policy: dict[str, Any]) -> None:
    """Format 1 had no names for heads."""
    for state in (state for net in policy["nets"] for state in net if "heads.log_std" in state):
        state["heads.policy.log_std"] = state.pop("heads.log_std")


def _agent_to_format_2(agent: State, spec: Spec) -> None:
    algorithm, cls, memory = agent["algorithm"], spec.algorithm.cls, spec.memory and spec.memory.cls
    for name in ("levels", "scheduled"):  # they follow from the frame
        algorithm.pop(name, None)
    _sum_metrics(algorithm["metrics"], len(algorithm["opt_steps"][ARRAY]))
    if issubclass(cls, PolicyValue):
        model = algorithm.pop("model")
        algorithm |= {"recurrent_state": model.pop("state"), **model}
    frames = agent["actor"].pop("frames")[ARRAY]
    agent["actor"]["past"] = frames[:, :, 1:].flatten(2)
    if issubclass(cls, PPO | ACER):
        algorithm["behaviour"] = {"steps": []}
    if memory and issubclass(memory, PrioritizedReplay):
        nodes = algorithm["memory"]["ranked"]
        for level in algorithm["memory"]["tree"]["levels"]:
            nodes = math.ceil(nodes / SumTree.FAN)
            level[ARRAY] = level[ARRAY][:, :nodes]
    imitates = issubclass(cls, SelfImitation)
    # Nobody can say where a user's memory keeps its rewards, so it goes on being given scaled ones.
    algorithm["takes_raw_rewards"] = spec.env.normalize_reward and (imitates or bool(memory and memory.scales_rewards))
    if algorithm["takes_raw_rewards"]:
        std = (agent["rewards"]["moments"]["variance"][ARRAY] + 1e-8).sqrt()
        _unscale(algorithm["replay" if imitates else "memory"]["ring"]["columns"], std, spec.env.num_envs)
    if imitates:
        sessions = len(algorithm["replay"]["finished"][ARRAY])
        rewards = algorithm["replay"]["ring"]["columns"]["reward"][ARRAY].view(-1, sessions, spec.env.num_envs)
        algorithm["replay"]["extremes"] = {ARRAY: torch.stack([rewards.amin((0, 2)), rewards.amax((0, 2))], 1).double()}


def _sum_metrics(metrics: State, sessions: int) -> None:
    """Format 1 kept the latest updates' values as they were."""
    totals = metrics["totals"] = {name: values.T.double() for name, values in metrics["totals"].items()}
    for name, parts in metrics.pop("waiting", {}).items():
        for values in (part.reshape(len(part), -1).cpu().double() for part in parts):
            sums = torch.stack([values, torch.ones_like(values)], 2).sum(1).expand(sessions, 2)
            totals[name] = sums + (totals[name].cpu() if name in totals else 0)


def _unscale(columns: dict[str, Any], std: torch.Tensor, envs: int) -> None:
    """The scale that each reward was stored at is lost. By the last one, replay goes on from the values that it had."""
    for column in (columns[name] for name in ("reward", "return") if name in columns):
        column[ARRAY] = (column[ARRAY].view(-1, len(std), envs) * std[:, 0]).float().flatten()
