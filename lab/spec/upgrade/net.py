"""`agent.net` and `agent.critic_net`."""

import copy
from collections.abc import Collection
from typing import Any

from lab.core.errors import SpecError
from lab.core.registry import options_of
from lab.net.options import TrainingOptions
from lab.spec.upgrade.arc import upgrade_arc
from lab.spec.upgrade.components import built_in, fill_defaults, ignore_misplaced
from lab.spec.upgrade.draft import Draft

NET, CRITIC = "agent.net", "agent.critic_net"
_KEYS_OF_EACH_NET = (
    *("type", "hid_layers", "conv_hid_layers", "fc_hid_layers", "arc", "arc_file", "batch_norm", "layer_norm"),
    *("cell_type", "rnn_hidden_size", "rnn_num_layers", "bidirectional", "seq_len"),
    *("hid_layers_activation", "out_layer_activation", "init_fn", "clip_grad_val", "lr_scheduler_spec"),
)
_OPTIMISERS = ("optim_spec", "actor_optim_spec", "critic_optim_spec")
_NET_KEYS = (
    *_KEYS_OF_EACH_NET,
    *_OPTIMISERS,
    *("actor_init_std", "critic_init_std", "log_std_init", "shared", "use_same_optim", "loss_spec"),
    *("update_type", "update_frequency", "polyak_coef", "normalize", "gpu"),
)
_SLM_DEFAULTS = {
    **dict.fromkeys(("init_fn", "clip_grad_val", "actor_init_std", "critic_init_std", "log_std_init")),
    "hid_layers_activation": "relu",
    "update_type": "replace",
    "update_frequency": 1,
}


def upgrade_nets(draft: Draft) -> None:
    algorithm = built_in(draft, "algorithm", "agent.algorithm")
    keys = algorithm and algorithm.NetOptions
    if keys and built_in(draft, "net", NET, "MLPNet"):
        _split_actor_and_critic(draft, algorithm, keys.model_fields)
    for path, more_keys in ((NET, keys), (CRITIC, TrainingOptions)):
        if not draft.block(path):
            continue
        _optimisers(draft, path)
        body = built_in(draft, "net", path, draft.get(f"{NET}.type") or "MLPNet")
        if body and "arc" in body.Options.model_fields:
            upgrade_arc(draft, path)
        if body and keys:
            _one_output_activation(draft, path)
            if draft.version:
                _as_slm_reads_it(draft, path, body.__name__, options_of(body).model_fields | more_keys.model_fields)


def _split_actor_and_critic(draft: Draft, algorithm: Any, accepted: Collection[str]) -> None:
    """`actor_X` and `critic_X` override X for one net. Here the critic's differences go in `critic_net`."""
    net = draft.block(NET)
    if "shared" not in accepted:
        draft.ignore(NET, ["use_same_optim"])
    if "critic_optim_spec" not in accepted:
        return
    own = [key for key in _KEYS_OF_EACH_NET if f"actor_{key}" in net or f"critic_{key}" in net]
    copies_actor = net.pop("use_same_optim", None) is True
    if copies_actor or (draft.version and "shared" in accepted and net.get("shared") is True):
        draft.ignore(NET, [f"critic_{key}" for key in (*own, "loss_spec")])
        draft.disregard(NET, "critic_optim_spec")
        if "critic_optim_spec" not in net:
            draft.unsearchable.append(f"{NET}.critic_optim_spec")
        own += ["loss_spec", *(["optim_spec"] if copies_actor else [])]
    else:
        if own:
            common = {key: net[key] for key in (*_KEYS_OF_EACH_NET, "optim_spec") if key in net}
            unset = {} if draft.version else algorithm.defaults(1, 1).get("net", {})
            # Left out, these would come from `net`, which is about to hold the actor's.
            common = {key: unset.get(key) for key in ("lr_scheduler_spec", "clip_grad_val") if key in own} | common
            for key in own:
                draft.move(f"{NET}.critic_{key}", f"{CRITIC}.{key}")
            draft.fill(CRITIC, copy.deepcopy(common))
        draft.ignore(NET, ["actor_loss_spec"])
        _replace(draft, "critic_loss_spec", "loss_spec")
    for key in own:
        _replace(draft, f"actor_{key}", key)


def _replace(draft: Draft, old: str, new: str) -> None:
    if (value := draft.take(f"{NET}.{old}")) is not None:
        draft.block(NET)[new] = value
    draft.renamed[f"{NET}.{old}"] = f"{NET}.{new}"


def _optimisers(draft: Draft, path: str) -> None:
    """Workers of one model always share their optimiser's state, so the Global kinds are the plain ones."""
    for key in _OPTIMISERS:
        optimiser = draft.block(f"{path}.{key}")
        if str(optimiser.get("name")).lower() in ("globaladam", "globalrmsprop"):
            optimiser["name"] = optimiser["name"][len("global") :]


def _one_output_activation(draft: Draft, path: str) -> None:
    if isinstance(listed := draft.get(f"{path}.out_layer_activation"), list) and listed:
        if any(other != listed[0] for other in listed):
            raise SpecError(f"{path}.out_layer_activation: all heads have the same activation here. Give one name.")
        draft.block(path)["out_layer_activation"] = listed[0]


def _as_slm_reads_it(draft: Draft, path: str, body: str, accepted: Collection[str]) -> None:
    net = draft.block(path)
    draft.drop_nulls(path)
    if path == CRITIC:  # these hold for both nets here
        for key in ("gpu", "normalize", "loss_spec"):
            if key in net and net[key] == draft.get(f"{NET}.{key}"):
                del net[key]
    ignore_misplaced(draft, path, _NET_KEYS, [*accepted, "type"])
    has_norms = body == "MLPNet" and draft.version == 5
    if not has_norms and "Conv" not in body:
        draft.disregard(path, "batch_norm")
    if not has_norms or net.get("batch_norm"):
        draft.disregard(path, "layer_norm")
    if body == "RecurrentNet":
        draft.disregard(path, "batch_renorm")
    if "MLP" in body:
        draft.disregard(path, "normalize")
    if net.get("update_type") == "polyak" and draft.version == 5 and net.get("update_frequency") != 1:
        draft.disregard(path, "update_frequency")
    if draft.version == 5 and draft.get(f"{path}.lr_scheduler_spec.name") in ("StepLR", "MultiStepLR", "ExponentialLR"):
        draft.note(f"{path}.lr_scheduler_spec", "counts frames here, where SLM Lab 5 counted training rounds.")

    defaults = _SLM_DEFAULTS | {"batch_norm": body == "ConvNet", "normalize": "MLP" in body, "optim_spec": {}}
    if net.get("update_type") == "polyak":
        defaults["polyak_coef"] = 0  # which validation refuses, with the reason
    if draft.version == 4:
        defaults["gpu"] = False
    fill_defaults(draft, path, defaults, accepted)
    draft.fill(f"{path}.optim_spec", {"name": "Adam"})  # with a name, it takes none of the algorithm's own defaults
    if net.get("seq_len"):
        draft.disregard("env", "frame_op")
        if draft.get("env.frame_op") is None:
            draft.ignore("env", ["frame_op_len"])
            draft.fill("env", {"frame_op": None})
