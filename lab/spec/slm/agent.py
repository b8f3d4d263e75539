"""SLM Lab's `agent` block."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from pydash import pick

from lab.core import registry
from lab.core.errors import SpecError, suggest
from lab.core.registry import options_of
from lab.net.options import TrainingOptions
from lab.spec.read import read_file
from lab.spec.slm.draft import Draft

_ALGORITHM, _MEMORY, _NET, _CRITIC = "agent.algorithm", "agent.memory", "agent.net", "agent.critic_net"
_ALGORITHM_KEYS = (
    *("gamma", "explore_var_spec", "entropy_coef_spec", "center_return", "policy_loss_coef", "val_loss_coef"),
    *("training_frequency", "training_start_step", "training_iter", "training_batch_iter", "training_epoch"),
    *("lam", "num_step_returns", "time_horizon", "minibatch_size", "clip_eps_spec", "clip_vloss", "symlog"),
    *("normalize_v_targets", "normalize_advantages", "sil_policy_loss_coef", "sil_val_loss_coef", "policy_delay"),
    *("target_entropy", "entropy_anneal", "alpha_lr", "log_alpha_min", "log_alpha_max", "fixed_alpha"),
    *("alpha_anneal_frames", "entropy_penalty_coef", "spectral_norm"),
)
_TRANSLATED = ("action_pdtype", "action_policy", "clip_val_loss", "normalize_state")
_TYPED = ("action_policy", "explore_var_spec", "entropy_coef_spec")
"""How these are translated depends on which values the algorithm takes for them."""
_MEMORY_KEYS = ("batch_size", "max_size", "use_cer", "alpha", "epsilon", "cross_entropy")
_USUAL_DISTRIBUTIONS = (
    *("default", "Categorical", "MultiCategorical", "Bernoulli", "GumbelSoftmax", "Normal", "MultivariateNormal"),
)  # fmt: skip
_KEYS_OF_EACH_NET = (
    *("type", "hid_layers", "conv_hid_layers", "fc_hid_layers", "arc", "arc_file", "batch_norm", "layer_norm"),
    *("cell_type", "rnn_hidden_size", "rnn_num_layers", "bidirectional", "seq_len"),
    *("hid_layers_activation", "out_layer_activation", "init_fn", "clip_grad_val", "lr_scheduler_spec"),
)
_SLM_NETS = ("MLPNet", "DuelingMLPNet", "ConvNet", "DuelingConvNet", "RecurrentNet", "TorchArcNet")
_OPTIMISERS = ("optim_spec", "actor_optim_spec", "critic_optim_spec")
_NET_KEYS = (
    *_KEYS_OF_EACH_NET,
    *_OPTIMISERS,
    *("actor_init_std", "critic_init_std", "log_std_init", "shared", "use_same_optim", "loss_spec"),
    *("update_type", "update_frequency", "polyak_coef", "normalize", "gpu"),
)
_NET_DEFAULTS = {
    **dict.fromkeys(("init_fn", "clip_grad_val", "actor_init_std", "critic_init_std", "log_std_init")),
    "hid_layers_activation": "relu",
    "update_type": "replace",
    "update_frequency": 1,
}


def translate_agent(draft: Draft) -> None:
    if draft.get(f"{_ALGORITHM}.name") == "HydraDQN" and "HydraDQN" not in registry.components("algorithm"):
        raise SpecError(f"{_ALGORITHM}.name: HydraDQN trains on several envs at once, which cannot run here. Use DQN.")
    if algorithm := _find("algorithm", draft.get(f"{_ALGORITHM}.name")):
        accepted, block = options_of(algorithm).model_fields, draft.block(_ALGORITHM)
        takes = {key: set(get_args(field.annotation)) for key, field in accepted.items() if key in _TYPED}
        explores = takes.get("action_policy", set()) & {"epsilon_greedy", "default", "random"} == {"epsilon_greedy"}
        nullable = [key for key in takes if NoneType in takes[key]]
        declared = [key for key in _TRANSLATED if key in accepted and not (explores and key == "action_policy")]
        with _set_aside(block, [*nullable, *declared]):
            _algorithm(draft, algorithm, accepted, explores)
        if algorithm.memory_kinds:
            _memory(draft, algorithm)
        if algorithm.NetOptions:
            _nets(draft, algorithm)


@contextlib.contextmanager
def _set_aside(block: dict[str, Any], keys: Collection[str]) -> Iterator[None]:
    """For keys that SLM Lab also has, but to which the component gives a meaning of its own."""
    own = {key: block.pop(key) for key in keys if key in block}
    yield
    block |= own


def _find(kind: registry.Kind, name: Any) -> Any:
    with contextlib.suppress(ValueError):  # for validation to explain
        return registry.find(kind, name)[1]


def _algorithm(draft: Draft, algorithm: Any, accepted: Collection[str], explores: bool) -> None:
    if algorithm.NetOptions is None:
        if draft.version:
            draft.ignore(_ALGORITHM, "action_pdtype", "action_policy")
            draft.disregard("agent", memory=True, net=True)
    elif explores:
        _value_exploration(draft)
    else:
        _distribution(draft, *["NormalTanh"] * ("target_entropy" in accepted))
        if (policy := draft.take(f"{_ALGORITHM}.action_policy")) not in (None, "default"):
            raise SpecError(
                f"{_ALGORITHM}.action_policy: this algorithm learns from its own policy's actions, not from "
                f"{policy!r:.40}. Remove this key."
            )
    block = draft.block(_ALGORITHM)
    if block.get("explore_var_spec", 0) is None:
        del block["explore_var_spec"]
    if block.get("entropy_coef_spec", 0) is None and "entropy_coef_spec" in accepted:
        block["entropy_coef_spec"] = 0.0
    if block.get("clip_val_loss"):
        draft.note(f"{_ALGORITHM}.clip_val_loss", "has no effect. The key that clips the value loss is clip_vloss.")
    draft.ignore(_ALGORITHM, "clip_val_loss", "normalize_state")
    if draft.version:
        _algorithm_as_slm_reads_it(draft, accepted)


def _value_exploration(draft: Draft) -> None:
    """SLM Lab explores by a policy and a distribution over Q values. Here the policy alone says it."""
    block = draft.block(_ALGORITHM)
    distribution = _distribution(draft, "Argmax")
    policy = block.get("action_policy", "default" if draft.version else None)
    if policy == "default" and distribution != "Argmax":
        block |= {"action_policy": "boltzmann", "explore_var_spec": 1.0}
        draft.note(f"{_ALGORITHM}.action_policy", "default draws from softmax(Q), so it runs as boltzmann at 1.")
    elif policy in ("default", "random"):
        epsilon = float(policy == "random")
        block |= {"action_policy": "epsilon_greedy", "explore_var_spec": epsilon}
        draft.note(f"{_ALGORITHM}.action_policy", f"{policy} runs as epsilon_greedy with epsilon {epsilon:g}.")
    elif policy == "boltzmann" and distribution == "Argmax":
        draft.note(f"{_ALGORITHM}.action_pdtype", "Argmax would stop boltzmann from exploring, so actions are sampled.")
    elif policy == "epsilon_greedy" and distribution != "Argmax" and draft.version == 4:
        draft.note(f"{_ALGORITHM}.action_pdtype", "epsilon_greedy takes the best action here, where v4 sampled one.")


def _distribution(draft: Draft, *also: str) -> Any:
    """The action space decides the distribution, so the key only has to name a usual one."""
    name, known = draft.take(f"{_ALGORITHM}.action_pdtype") or "default", [*_USUAL_DISTRIBUTIONS, *also]
    for usual in known:
        if str(name).lower() == usual.lower():
            return usual
    hint = "Use default." if name in ("Argmax", "Beta", "Gumbel", "LogNormal", "NormalTanh") else suggest(name, known)
    raise SpecError(f"{_ALGORITHM}.action_pdtype: this algorithm has no {name!r:.40} policy. {hint}")


def _algorithm_as_slm_reads_it(draft: Draft, accepted: Collection[str]) -> None:
    block = draft.block(_ALGORITHM)
    draft.ignore_misplaced(_ALGORITHM, _ALGORITHM_KEYS, accepted)
    # Where two keys contradict each other, SLM Lab lets one win.
    draft.disregard(_ALGORITHM, num_step_returns=block.get("lam") is not None)
    draft.disregard(_ALGORITHM, training_frequency=block.get("num_step_returns"))
    draft.disregard(_ALGORITHM, normalize_v_targets=block.get("clip_vloss") is True)
    if block.get("lam", 0) is None and "num_step_returns" not in accepted:
        block["lam"] = 1.0  # plain returns
    centring = f"{_ALGORITHM}.center_return"
    if draft.version == 5 and draft.get(centring) is False and not draft.is_overridden(centring):
        draft.ignore(_ALGORITHM, "center_return")

    defaults: dict[str, Any] = {"minibatch_size": 4} if "time_horizon" in block else {}
    if isinstance(start := draft.get(f"{_MEMORY}.batch_size"), int | float):
        soft = draft.version == 5 and "target_entropy" in accepted
        defaults["training_start_step"] = max(start, 1000) if soft else start
    if draft.version == 4:
        with_gae = block.get("lam") is not None
        defaults |= {"center_return": False, "scale_return": False, "standardize_advantages": with_gae}
    draft.fill(_ALGORITHM, pick(defaults, *accepted))


def _memory(draft: Draft, algorithm: Any) -> None:
    block = draft.block(_MEMORY)
    if "batch_size" not in algorithm.MemoryOptions.model_fields:  # it does not imitate itself
        draft.ignore(_MEMORY, "sil_replay_name")
    elif (second := block.pop("sil_replay_name", "Replay")) != "Replay":
        raise SpecError(
            f"{_MEMORY}.sil_replay_name: self-imitation replays uniformly, not by {second!r:.40}. Use Replay."
        )
    if not draft.version:
        return
    needs_steps = algorithm.memory_kinds == ("rollout",) or draft.get(f"{_ALGORITHM}.num_step_returns")
    if block.get("name") == "OnPolicyReplay" and needs_steps:
        block["name"] = "OnPolicyBatchReplay"
        draft.note(
            f"{_MEMORY}.name", f"this algorithm learns from a fixed number of steps, so it uses {block['name']}."
        )
    if memory := _find("memory", block.get("name")):
        accepted = options_of(memory).model_fields | algorithm.MemoryOptions.model_fields
        draft.disregard(_MEMORY, max_size="batch_size" not in accepted)
        draft.ignore_misplaced(_MEMORY, _MEMORY_KEYS, accepted)
        draft.fill(_MEMORY, pick({"beta_spec": 0.0}, *accepted))  # SLM Lab has no importance weights


def _nets(draft: Draft, algorithm: Any) -> None:
    usual = draft.get(f"{_NET}.type") or "MLPNet"
    if body := _find("net", usual):
        declared = (options_of(body).model_fields | algorithm.NetOptions.model_fields).keys() - set(_NET_KEYS)
        with _set_aside(draft.block(_NET), declared):
            _split_actor_and_critic(draft, algorithm)
    for path, added in ((_NET, algorithm.NetOptions), (_CRITIC, TrainingOptions)):
        net = draft.block(path)
        for optimiser in (draft.block(f"{path}.{key}") for key in _OPTIMISERS):
            if str(optimiser.get("name")).lower() in ("globaladam", "globalrmsprop"):
                optimiser["name"] = optimiser["name"][len("global") :]  # workers of one model always share its state
        if isinstance(listed := net.get("out_layer_activation"), list) and listed:
            if any(other != listed[0] for other in listed):
                raise SpecError(f"{path}.out_layer_activation: all heads have the same activation here. Give one name.")
            net["out_layer_activation"] = listed[0]
        if net and (body := _find("net", net.get("type", usual))):
            family = next((base.__name__ for base in body.__mro__ if base.__name__ in _SLM_NETS), "")
            if family == "TorchArcNet":
                _arc(draft, path)
            if draft.version:
                _as_slm_reads_it(draft, path, family, options_of(body).model_fields | added.model_fields)


def _split_actor_and_critic(draft: Draft, algorithm: Any) -> None:
    """`actor_X` and `critic_X` override X for one net. Here the critic's differences go in `critic_net`."""
    net, accepted = draft.block(_NET), algorithm.NetOptions.model_fields
    if "shared" not in accepted:
        draft.ignore(_NET, "use_same_optim")
    if "critic_optim_spec" not in accepted:
        return
    own = [key for key in _KEYS_OF_EACH_NET if f"actor_{key}" in net or f"critic_{key}" in net]
    copies_actor = net.pop("use_same_optim", None) is True
    if copies_actor or (draft.version and "shared" in accepted and net.get("shared") is True):
        draft.ignore(_NET, *(f"critic_{key}" for key in (*own, "loss_spec")))
        draft.disregard(_NET, critic_optim_spec=True)
        if "critic_optim_spec" not in net:
            draft.unsearchable.append(f"{_NET}.critic_optim_spec")
        own += ["loss_spec", *(["optim_spec"] if copies_actor else [])]
    else:
        if own:
            common = {key: net[key] for key in (*_KEYS_OF_EACH_NET, "optim_spec") if key in net}
            unset = {} if draft.version else algorithm.defaults(1, 1).get("net", {})
            # Left out, these would come from `net`, which is about to hold the actor's.
            common = {key: unset.get(key) for key in ("lr_scheduler_spec", "clip_grad_val") if key in own} | common
            for key in own:
                draft.move(f"{_NET}.critic_{key}", f"{_CRITIC}.{key}")
            draft.fill(_CRITIC, copy.deepcopy(common))
        draft.ignore(_NET, "actor_loss_spec")
        _replace(draft, "critic_loss_spec", "loss_spec")
    for key in own:
        _replace(draft, f"actor_{key}", key)


def _replace(draft: Draft, old: str, new: str) -> None:
    if (value := draft.take(f"{_NET}.{old}")) is not None:
        draft.block(_NET)[new] = value
    draft.renamed[f"{_NET}.{old}"] = f"{_NET}.{new}"


def _as_slm_reads_it(draft: Draft, path: str, body: str, accepted: Collection[str]) -> None:
    """`body` is the one of SLM Lab's nets that this is or inherits from, if any."""
    net = draft.block(path)
    if path == _CRITIC:  # these hold for both nets here
        for key in ("gpu", "normalize", "loss_spec"):
            if key in net and net[key] == draft.get(f"{_NET}.{key}"):
                del net[key]
    draft.ignore_misplaced(path, _NET_KEYS, [*accepted, "type"])
    has_norms = body == "MLPNet" and draft.version == 5
    draft.disregard(path, batch_norm=body and not has_norms and "Conv" not in body)
    draft.disregard(path, layer_norm=body and (not has_norms or net.get("batch_norm")))
    draft.disregard(path, batch_renorm=body == "RecurrentNet", normalize="MLP" in body)
    is_polyak = net.get("update_type") == "polyak"
    draft.disregard(path, update_frequency=is_polyak and draft.version == 5 and net.get("update_frequency") != 1)
    if draft.version == 5 and draft.get(f"{path}.lr_scheduler_spec.name") in ("StepLR", "MultiStepLR", "ExponentialLR"):
        draft.note(f"{path}.lr_scheduler_spec", "counts frames here, where SLM Lab 5 counted training rounds.")

    defaults: dict[str, Any] = _NET_DEFAULTS | {"optim_spec": {}}
    if body:
        defaults |= {"batch_norm": body == "ConvNet", "normalize": "MLP" in body}
    if is_polyak:
        defaults["polyak_coef"] = 0  # which validation refuses, with the reason
    if draft.version == 4:
        defaults["gpu"] = False
    draft.fill(path, pick(defaults, *accepted))
    draft.fill(f"{path}.optim_spec", {"name": "Adam"})  # with a name, it takes none of the algorithm's own defaults
    if net.get("seq_len"):
        draft.disregard("env", frame_op=True)
        if draft.get("env.frame_op") is None:
            draft.ignore("env", "frame_op_len")
            draft.fill("env", {"frame_op": None})


def _arc(draft: Draft, path: str) -> None:
    """TorchArc's graph, as the list of layers that it runs."""
    net = draft.block(path)
    if isinstance(file := net.get("arc_file"), str) and not net.get("arc"):
        del net["arc_file"]
        net["arc"] = read_file((draft.folder or Path()) / file, f"{path}.arc_file: {file}")
    if isinstance(net.get("arc"), dict) and "modules" in net["arc"]:
        try:
            net["arc"] = _chain(net["arc"])
        except (LookupError, TypeError, ValueError, AttributeError):
            raise SpecError(
                f"{path}.arc: only a graph that runs its modules one after another can be built. "
                "Write it as a list of layers, or register an nn.Module."
            ) from None


def _chain(arc: dict[str, Any]) -> list[Any]:
    """Follows the graph back from its output."""
    modules, graph = dict(arc["modules"]), arc["graph"]
    name, layers = graph["output"], list[Any]()
    while name != graph["input"]:
        layers[:0] = _layers(modules.pop(name))
        (name,) = graph["modules"][name]
    if modules or set(arc) != {"modules", "graph"}:
        raise ValueError("part of the graph is not on the way to its output")
    return layers


def _layers(module: Any) -> list[Any]:
    if isinstance(module, dict) and list(module) == ["Sequential"]:
        return [layer for inner in module["Sequential"] for layer in _layers(inner)]
    return [module]
