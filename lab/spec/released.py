"""Keeps the meaning of specs that earlier releases saved, which lack the keys that have been added since."""

from typing import Any

import pydash

from lab.spec.env_options import EnvOptions, is_ale_vector

_ENV_KEYS = EnvOptions.model_fields.keys()
_RECURRENT_KEYS = (
    *("type", "cell_type", "conv_hid_layers", "fc_hid_layers", "rnn_hidden_size", "rnn_num_layers", "seq_len"),
    *("bidirectional", "layer_norm", "hid_layers_activation", "init_fn", "out_layer_activation"),
)


def defaults_of_1_1(defaults: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """An algorithm's `defaults` as they were. `_choose` reads two more keys.

    By `any_init`, `init_fn` applies to users' nets too. `in_place_of_null` has what a default of null was.
    """
    return defaults | {
        "algorithm": defaults.get("algorithm", {}) | {"in_place_of_null": {"v_min": -10, "v_max": 10}},
        "net": defaults.get("net", {}) | {"any_init": True},
        "memory": defaults.get("memory", {}) | {"in_place_of_null": {"max_size": 100_000}},
    }


def complete_released(agent: dict[str, Any], env: Any = None, as_in_1_1: bool = False) -> None:
    """RecurrentNet had no `batch_renorm`, so stored weights fit only nets without it, CrossQ's critics included.

    ALE's vector env clipped its rewards. A saved block is known by having all of its other keys written out.
    """
    if isinstance(env, dict) and is_ale_vector(env.get("name")) and (as_in_1_1 or env.keys() >= _ENV_KEYS):
        pydash.set_(env, "kwargs.reward_clipping", pydash.get(env, "kwargs.reward_clipping", True))
    for key in ("net", "critic_net"):
        block, algorithm = agent.get(key), agent.get("algorithm")
        if isinstance(block, dict) and "batch_renorm" not in block and block.keys() >= set(_RECURRENT_KEYS):
            block["batch_renorm"] = False
            if isinstance(algorithm, dict) and algorithm.get("name") == "CrossQ" and not agent.get("critic_net"):
                agent["critic_net"] = {name: block[name] for name in (*_RECURRENT_KEYS, "batch_renorm")}
