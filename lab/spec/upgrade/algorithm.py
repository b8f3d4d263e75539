"""`agent.algorithm` and `agent.memory`."""

from collections.abc import Collection
from typing import Any

from lab.core.errors import SpecError, suggest
from lab.core.registry import options_of
from lab.spec.upgrade.components import built_in, fill_defaults, ignore_misplaced
from lab.spec.upgrade.draft import Draft

ALGORITHM, MEMORY = "agent.algorithm", "agent.memory"
_ALGORITHM_KEYS = (
    *("gamma", "explore_var_spec", "entropy_coef_spec", "center_return", "policy_loss_coef", "val_loss_coef"),
    *("training_frequency", "training_start_step", "training_iter", "training_batch_iter", "training_epoch"),
    *("lam", "num_step_returns", "time_horizon", "minibatch_size", "clip_eps_spec", "clip_vloss", "symlog"),
    *("normalize_v_targets", "normalize_advantages", "sil_policy_loss_coef", "sil_val_loss_coef", "policy_delay"),
    *("target_entropy", "entropy_anneal", "alpha_lr", "log_alpha_min", "log_alpha_max", "fixed_alpha"),
    *("alpha_anneal_frames", "entropy_penalty_coef", "spectral_norm"),
)
_MEMORY_KEYS = ("batch_size", "max_size", "use_cer", "alpha", "epsilon", "cross_entropy")
_USUAL_DISTRIBUTIONS = (
    *("default", "Categorical", "MultiCategorical", "Bernoulli", "GumbelSoftmax", "Normal", "MultivariateNormal"),
)  # fmt: skip


def upgrade_algorithm(draft: Draft) -> None:
    if draft.get(f"{ALGORITHM}.name") == "HydraDQN":
        raise SpecError(f"{ALGORITHM}.name: HydraDQN trains on several envs at once, which cannot run here. Use DQN.")
    if not (algorithm := built_in(draft, "algorithm", ALGORITHM)):
        return
    accepted = options_of(algorithm).model_fields
    if algorithm.NetOptions is None:
        if draft.version:
            draft.ignore(ALGORITHM, ["action_pdtype", "action_policy"])
            draft.disregard("agent", "memory")
            draft.disregard("agent", "net")
    elif "action_policy" in accepted:
        _value_exploration(draft)
    else:
        _policy_distribution(draft, squashes="target_entropy" in accepted)
    _null_schedules(draft, accepted)
    if draft.get(f"{ALGORITHM}.clip_val_loss"):
        draft.note(f"{ALGORITHM}.clip_val_loss", "has no effect. The key that clips the value loss is clip_vloss.")
    draft.ignore(ALGORITHM, ["clip_val_loss", "normalize_state"])
    ignore_misplaced(draft, ALGORITHM, _ALGORITHM_KEYS, accepted)
    if draft.version:
        draft.drop_nulls(ALGORITHM, keep="lam")
        _precedence(draft, accepted)
        fill_defaults(draft, ALGORITHM, _slm_defaults(draft, accepted), accepted)
    if algorithm.memory_kinds:
        _memory(draft, algorithm)


def _value_exploration(draft: Draft) -> None:
    """SLM Lab explores by a policy and a distribution over Q values. Here the policy alone says it."""
    block = draft.block(ALGORITHM)
    distribution = _distribution(draft, "Argmax")
    policy = block.get("action_policy", "default" if draft.version else None)
    if policy == "default" and distribution != "Argmax":
        block |= {"action_policy": "boltzmann", "explore_var_spec": 1.0}
        draft.note(f"{ALGORITHM}.action_policy", "default draws from softmax(Q), so it runs as boltzmann at 1.")
    elif policy in ("default", "random"):
        epsilon = float(policy == "random")
        block |= {"action_policy": "epsilon_greedy", "explore_var_spec": epsilon}
        draft.note(f"{ALGORITHM}.action_policy", f"{policy} runs as epsilon_greedy with epsilon {epsilon:g}.")
    elif policy == "boltzmann" and distribution == "Argmax":
        draft.note(f"{ALGORITHM}.action_pdtype", "Argmax would stop boltzmann from exploring, so actions are sampled.")
    elif policy == "epsilon_greedy" and distribution != "Argmax" and draft.version == 4:
        draft.note(f"{ALGORITHM}.action_pdtype", "epsilon_greedy takes the best action here, where v4 sampled one.")


def _policy_distribution(draft: Draft, squashes: bool) -> None:
    _distribution(draft, *(["NormalTanh"] if squashes else []))
    if (policy := draft.take(f"{ALGORITHM}.action_policy")) not in (None, "default"):
        raise SpecError(
            f"{ALGORITHM}.action_policy: this algorithm learns from its own policy's actions, not from "
            f"{policy!r:.40}. Remove this key."
        )


def _distribution(draft: Draft, *also: str) -> Any:
    """The action space decides the distribution, so the key only has to name a usual one."""
    name, known = draft.take(f"{ALGORITHM}.action_pdtype") or "default", [*_USUAL_DISTRIBUTIONS, *also]
    for usual in known:
        if str(name).lower() == usual.lower():
            return usual
    hint = "Use default." if name in ("Argmax", "Beta", "Gumbel", "LogNormal", "NormalTanh") else suggest(name, known)
    raise SpecError(f"{ALGORITHM}.action_pdtype: this algorithm has no {name!r:.40} policy. {hint}")


def _null_schedules(draft: Draft, accepted: Collection[str]) -> None:
    block = draft.block(ALGORITHM)
    if block.get("explore_var_spec", 0) is None:
        del block["explore_var_spec"]
    if block.get("entropy_coef_spec", 0) is None and "entropy_coef_spec" in accepted:
        block["entropy_coef_spec"] = 0.0


def _precedence(draft: Draft, accepted: Collection[str]) -> None:
    """Where two keys contradict each other, SLM Lab lets one win."""
    block = draft.block(ALGORITHM)
    if block.get("lam") is not None:
        draft.disregard(ALGORITHM, "num_step_returns")
    elif "lam" in block and "num_step_returns" not in accepted:
        block["lam"] = 1.0  # plain returns
    if block.get("num_step_returns"):
        draft.disregard(ALGORITHM, "training_frequency")
    if block.get("clip_vloss") is True:
        draft.disregard(ALGORITHM, "normalize_v_targets")
    if (
        draft.version == 5
        and block.get("center_return") is False
        and not draft.is_overridden(f"{ALGORITHM}.center_return")
    ):
        del block["center_return"]
        draft.ignored.append(f"{ALGORITHM}.center_return")


def _slm_defaults(draft: Draft, accepted: Collection[str]) -> dict[str, Any]:
    block = draft.block(ALGORITHM)
    defaults: dict[str, Any] = {"minibatch_size": 4} if "time_horizon" in block else {}
    if isinstance(start := draft.get(f"{MEMORY}.batch_size"), int | float):
        soft = draft.version == 5 and "target_entropy" in accepted
        defaults["training_start_step"] = max(start, 1000) if soft else start
    if draft.version == 4:
        with_gae = block.get("lam") is not None
        defaults |= {"center_return": False, "scale_return": False, "standardize_advantages": with_gae}
    return defaults


def _memory(draft: Draft, algorithm: Any) -> None:
    block = draft.block(MEMORY)
    imitates = "batch_size" in algorithm.MemoryOptions.model_fields
    if not imitates:
        draft.ignore(MEMORY, ["sil_replay_name"])
    elif (second := block.pop("sil_replay_name", "Replay")) != "Replay":
        raise SpecError(
            f"{MEMORY}.sil_replay_name: self-imitation replays uniformly, not by {second!r:.40}. Use Replay."
        )
    if not draft.version:
        return
    needs_steps = algorithm.memory_kinds == ("rollout",) or draft.get(f"{ALGORITHM}.num_step_returns")
    if block.get("name") == "OnPolicyReplay" and needs_steps:
        block["name"] = "OnPolicyBatchReplay"
        draft.note(
            f"{MEMORY}.name", "this algorithm learns from a fixed number of steps, so it uses OnPolicyBatchReplay."
        )
    if memory := built_in(draft, "memory", MEMORY):
        accepted = options_of(memory).model_fields | algorithm.MemoryOptions.model_fields
        draft.drop_nulls(MEMORY)
        if "batch_size" not in accepted:
            draft.disregard(MEMORY, "max_size")
        ignore_misplaced(draft, MEMORY, _MEMORY_KEYS, accepted)
        fill_defaults(draft, MEMORY, {"beta_spec": 0.0}, accepted)  # SLM Lab has no importance weights
