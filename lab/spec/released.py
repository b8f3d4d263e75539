"""Keeps the meaning of specs that earlier releases saved: a stored run keeps the settings that it began with.

To change a default, add its old value to `EARLIER_DEFAULTS`, under the last release that had it. Do the same for a
new key whose default changes how a run learns. A saved spec can be trained as a file, so this cannot live in `store`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pydash

from lab.env.options import is_ale_vector


class Default(NamedTuple):
    """What a key that is left out gets in the next release."""

    value: Any
    offered: Any
    """By the algorithm's `defaults`, whether the component takes it or not. None if they do not have the key."""
    spec: dict[str, Any]
    """As it was written."""


def _instead_of_null(earlier: Any) -> Callable[[Default], Any]:
    return lambda later: earlier if later.value is None else later.value


def _clipping_rewards(later: Default) -> Any:
    return {"reward_clipping": True} if is_ale_vector(pydash.get(later.spec, "env.name")) else later.value


EARLIER_DEFAULTS: dict[str, dict[str, Callable[[Default], Any]]] = {
    "1.1": {
        "agent.algorithm.v_min": _instead_of_null(-10),
        "agent.algorithm.v_max": _instead_of_null(10),
        "agent.memory.max_size": _instead_of_null(100_000),
        "agent.net.init_fn": lambda later: later.offered or later.value,
        "agent.critic_net.init_fn": lambda later: later.offered or later.value,
        "env.kwargs": _clipping_rewards,
        "agent.algorithm.noise_only": lambda later: True,
        "env.normalize_obs": lambda later: False,
        "env.normalize_reward": lambda later: False,
        "meta.eval": lambda later: later.value | {"max_t": 30_000},
    },
}
"""By release, oldest first. Each path names a key of a component, of `env` or of `meta`."""

_SAVED_META = {"max_session", "seed", "log_frequency", "eval", "init_from", "imports", "trackers", "search_keep"}
_SAVED_RECURRENT = (
    *("type", "cell_type", "conv_hid_layers", "fc_hid_layers", "rnn_hidden_size", "rnn_num_layers", "seq_len"),
    *("bidirectional", "layer_norm", "hid_layers_activation", "init_fn", "out_layer_activation"),
)


def earlier_defaults(path: str, today: dict[str, Any], offered: dict[str, Any], raw: dict[str, Any]) -> dict[str, Any]:
    """Those defaults of the block at `path` that the release in `raw`'s `meta.defaults` may have had otherwise."""
    wanted, releases, found = str(raw["meta"].get("defaults")), list(EARLIER_DEFAULTS), dict[str, Any]()
    for release in reversed(releases[releases.index(wanted) :] if wanted in releases else []):
        for key, value in (today | found).items():
            if earlier := EARLIER_DEFAULTS[release].get(f"{path}.{key}"):
                found[key] = earlier(Default(value, offered.get(key), raw))
    return found


def began_by(defaults: str | None, release: str) -> bool:
    """Whether a run with this `meta.defaults` keeps a way of that release, for which there is no key."""
    return defaults in (releases := list(EARLIER_DEFAULTS)) and releases.index(defaults) <= releases.index(release)


def was_saved(raw: dict[str, Any]) -> bool:
    """By any release. Nobody writes out all of these keys by hand."""
    return isinstance(meta := raw.get("meta"), dict) and meta.keys() >= _SAVED_META


def complete_saved(raw: dict[str, Any]) -> None:
    """Adds what releases 1.0 and 1.1 did not write down.

    RecurrentNet had no `batch_renorm`, so stored weights fit only nets without it, CrossQ's critics included.
    """
    if was_saved(raw):
        raw["meta"].setdefault("defaults", "1.1")
    for block in (pydash.get(raw, f"agent.{part}") for part in ("net", "critic_net")):
        if isinstance(block, dict) and "batch_renorm" not in block and block.keys() >= set(_SAVED_RECURRENT):
            block["batch_renorm"] = False
            if pydash.get(raw, "agent.algorithm.name") == "CrossQ" and not raw["agent"].get("critic_net"):
                raw["agent"]["critic_net"] = pydash.pick(block, *_SAVED_RECURRENT, "batch_renorm")
