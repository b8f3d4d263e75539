"""Keeps the meaning of specs that release 1.0 saved, which lack the keys that have been added since."""

from typing import Any

_RECURRENT_KEYS = (
    *("type", "cell_type", "conv_hid_layers", "fc_hid_layers", "rnn_hidden_size", "rnn_num_layers", "seq_len"),
    *("bidirectional", "layer_norm", "hid_layers_activation", "init_fn", "out_layer_activation"),
)


def complete_released(agent: dict[str, Any]) -> None:
    """RecurrentNet had no `batch_renorm`, so stored weights fit only nets without it, CrossQ's critics included.

    A saved block is known by having all of its other keys written out.
    """
    for key in ("net", "critic_net"):
        block, algorithm = agent.get(key), agent.get("algorithm")
        if isinstance(block, dict) and "batch_renorm" not in block and block.keys() >= set(_RECURRENT_KEYS):
            block["batch_renorm"] = False
            if isinstance(algorithm, dict) and algorithm.get("name") == "CrossQ" and not agent.get("critic_net"):
                agent["critic_net"] = {name: block[name] for name in (*_RECURRENT_KEYS, "batch_renorm")}
