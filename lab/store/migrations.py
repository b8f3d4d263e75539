"""Brings checkpoints of earlier formats up to date."""

import math
from typing import Any

import torch
from pydash import pick

from lab.algorithm.actor_critic import ActorCritic
from lab.algorithm.ppo import PPO
from lab.algorithm.sil import SelfImitation
from lab.core.state import ARRAY, State
from lab.memory.prioritized import SumTree
from lab.ops.moments import RunningMoments
from lab.spaces.spaces import Spaces
from lab.spec.spec import Spec


def upgrade_checkpoint(state: State | None, spec: Spec, spaces: Spaces) -> State | None:
    """`state` as `Checkpoints.load` gives it, changed in place. Its file stays as it is. `spaces` are its policies'."""
    if state and state["format_version"] == 1:
        _agent_to_format_2(state["group"]["agent"], spec)
        for session in state["group"]["sessions"]:
            session["unlogged_env_return"] = math.nan if session["unlogged"][0] else 0.0
        state["format_version"] = 2
    if state and state["format_version"] == 2:
        _group_to_format_3(state["group"], spec, spaces)
        state |= {"spaces": spaces.to_dict(), "format_version": 3}
    return state


def upgrade_policy(policy: dict[str, Any]) -> None:
    """Format 1 had no names for heads, and format 2 no statistics of wrappers or attributes of the parts."""
    for state in (state for net in policy["nets"] for state in net if "heads.log_std" in state):
        state["heads.policy.log_std"] = state.pop("heads.log_std")
    modules = [[None for _ in net] for net in policy["nets"]]
    policy |= {"wrappers": {}, "attributes": {}, "modules": modules, "endless": False} | policy
    if policy.get("spaces", {}).get("form") == "duel":
        policy["spaces"]["form"] = "turn_based"
    if "idles" in policy.get("spaces", {}):
        policy["spaces"]["has_absences"] = policy["spaces"].pop("idles")


def _group_to_format_3(group: State, spec: Spec, spaces: Spaces) -> None:
    for row, session in enumerate(group["sessions"]):
        session["changed"] = row in group["changed"]
        (count, returns, lengths), beneath = session["unlogged"], session.pop("unlogged_env_return")
        sums = {"return": returns, "length": lengths, "env_return": beneath} if count else {}
        session["unlogged"] = {name: [total, count] for name, total in sums.items() if math.isfinite(total)}
        session["unlogged"] |= session.pop("unlogged_info", {})
        for policy in session["policies"].values():
            upgrade_policy(policy)
    del group["changed"]
    group |= {"stale": False, "opponents": group.pop("rivals", None)}
    for agent in filter(None, (group["agent"], (group.get("overlap") or {}).get("collector"))):
        _agent_to_format_3(agent, len(agent["algorithm"]["opt_steps"][ARRAY]), spec.env.num_envs * spaces.agents)
        for moments in filter(None, (agent["observer"]["moments"], agent["rewards"]["moments"])):
            moments |= {name: moments[name][ARRAY] for name in ("mean", "variance")}
            moments["count"] = torch.full_like(moments["mean"][..., :1], moments["count"])
        _take_in_what_waited(agent["observer"], agent["rewards"])
    envs = group["envs"]
    for values in envs.get("info", {}).values():  # they were each copy's, and are now each seat's
        values[ARRAY] = values[ARRAY].unsqueeze(1).repeat(1, spaces.agents, 1)
    old, width = envs["copies"], spec.env.num_envs
    envs["copies"] = [saved and _env_to_format_3(old[env : env + width]) for env, saved in enumerate(old)]
    if overlap := group.get("overlap"):
        for index, (*fields, outputs, absent) in enumerate(overlap["steps"]):
            columns = {"outputs": outputs} if spec.algorithm.cls.reads_behaviour else {}
            overlap["steps"][index] = (*fields, columns | ({} if absent is None else {"absent": absent}))


def _take_in_what_waited(observer: State, rewards: State) -> None:
    """Moments kept their latest values in a list."""
    count = observer["moments"]["count"] if observer["moments"] else torch.zeros(len(observer["mean"]), 1, 1).double()
    observer["count"] = count.unsqueeze(1).to(observer["mean"].device)
    if saved := rewards["moments"]:
        rewards["waited"] = {ARRAY: torch.full_like(saved["count"], len(saved.get("waiting", ())))}
        rewards["latest"], rewards["moments"] = saved, pick(saved, "count", "mean", "variance")
    for saved in filter(None, (observer["moments"], rewards.get("latest"))):
        moments, waiting = RunningMoments(1, 1), saved.pop("waiting", ())
        moments.count, moments.mean, moments.variance = (
            x.cpu().clone() for x in map(saved.get, ("count", "mean", "variance"))
        )
        for values in waiting:
            moments.update(values[ARRAY].cpu())
        saved |= moments.state_dict()


def _env_to_format_3(entries: list[Any]) -> Any:
    """Of the first of these envs. Each had a tuple: of an array env, of a vector env's copy, or of an ordinary env."""
    if isinstance(entries[0][0], list):
        return *entries[0], 0, [], []
    seed, began, actions = entries[0][:3]
    present = entries[0][3] if len(entries[0]) > 3 else {}  # format 1 had nothing of the present
    env: State = {"seed": seed, "statistics": {}, "progress": [], "small": [], "large": [], "snapshot": {}}
    if isinstance(began, bool):  # a vector env had its flag, its `state_dict` and its global generators there
        waiting = [own and own[1] for own in entries]
        snapshot = {"attributes": [((0,), "state", actions)], "globals": present, "waiting": waiting}
        return env | (
            {"score": math.nan} if actions is None else {"snapshot": snapshot, "actions": {ARRAY: torch.zeros(0)}}
        )

    def changes(state: State) -> list[Any]:
        found = state.get("generators", {}) | state.get("kept", {})
        if "generator" in state:
            found["0._np_random"] = state["generator"]
        if "emulator" in state:  # it now belongs to the wrapper just above that of gymnasium.make
            found["2"] = {"emulator": state["emulator"]}
        return [((int(name.split(".")[0]), *name.split(".")[1:]), "state", value) for name, value in found.items()]

    if began:
        env["snapshot"] = {"attributes": changes(began), "globals": began.get("globals", {})}
        env["progress"] = [present["progress"]] if "progress" in present else []
    return env | {"actions": actions, "large": changes(present)} | {key: present[key] for key in {"score"} & {*present}}


def _agent_to_format_3(agent: State, sessions: int, envs: int) -> None:
    algorithm = agent["algorithm"]
    totals = {name: values.tolist() for name, values in algorithm.pop("metrics")["totals"].items()}
    metrics = {"sessions": [{name: totals[name][row] for name in totals} for row in range(sessions)]}
    agent["links"] = {}
    agent["updater"] = {"metrics": metrics, "uncompiled": algorithm.pop("uncompiled", [])}
    agent["rewards"]["deferred"] = algorithm.pop("takes_raw_rewards")
    if "steps" in (algorithm.get("behaviour") or {}):  # only Hogwild had any, and they are worked out again
        del algorithm["behaviour"]
    if "target_sums" in algorithm:
        algorithm["policy_value"] = {
            key: algorithm.pop(key) for key in ("recurrent_state", "target_sums", "value_scale")
        }
    for memory in (part for part in algorithm.values() if isinstance(part, dict)):
        if "free_finals" in memory.get("ring", ()):
            memory["ring"] = _ring_by_session(memory["ring"], sessions, envs)
        if "ranked" in memory and "tree" in memory:
            leaves = memory["tree"]["levels"][0][ARRAY][:, : math.ceil(memory["ranked"] / SumTree.FAN)]
            memory["tree"] = {"sessions": [{ARRAY: own} for own in leaves]}


def _ring_by_session(ring: State, sessions: int, envs: int) -> State:
    """Time was the leading axis."""
    entries = []
    for row in range(sessions):
        columns = {name: x[ARRAY].unflatten(0, (-1, sessions, envs))[:, row] for name, x in ring["columns"].items()}
        columns = {name.replace("idle", "absent"): values for name, values in columns.items()}
        finals = ring["finals"][ARRAY][columns["final"][columns["final"] > 0]]
        entries.append(
            {"columns": {name: {ARRAY: x} for name, x in columns.items()}, "finals": {ARRAY: finals}, "capacity": 0}
        )
    return {"time": ring["time"], "sessions": entries}


def _agent_to_format_2(agent: State, spec: Spec) -> None:
    algorithm, cls, memory = agent["algorithm"], spec.algorithm.cls, spec.memory and spec.memory.cls
    for name in ("levels", "scheduled"):  # they follow from the frame
        algorithm.pop(name, None)
    _sum_metrics(algorithm["metrics"], len(algorithm["opt_steps"][ARRAY]))
    if issubclass(cls, PPO | ActorCritic):
        model = algorithm.pop("model")
        algorithm |= {"recurrent_state": model.pop("state"), **model}
    frames = agent["actor"].pop("frames")[ARRAY]
    agent["actor"]["past"] = frames[:, :, 1:].flatten(2)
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
