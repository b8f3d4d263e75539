"""Starts a run's sessions from the weights of another's."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from lab.agent import Agent
from lab.errors import SpecError, SpecWarning, blaming
from lab.policy.choosing import find_trial, read_policy, sound_sessions
from lab.policy.saved import SavedPolicy

KEY = "meta.init_from"
_UNSEEN_KEYS = {
    "net": ("hid_layers_activation", "out_layer_activation", "normalize"),
    "env": ("clip_obs",),
}
"""They change what a net computes, but not the shapes of its weights."""
Copies = Sequence[dict[str, Tensor]]


def load_initial_weights(agent: Agent, sessions: Sequence[int]) -> None:
    """Gives each row of `agent`, which trains that one of `sessions`, its weights and normaliser."""
    with blaming(KEY):
        files = _source_files(agent)
        for row, session in enumerate(sessions):
            _load(agent, row, read_policy(files[session % len(files)]))


def check_initial_weights(agent: Agent) -> None:
    """Tries every file that the run will use on a one-session agent, and warns of what will not carry over."""
    with blaming(KEY):
        files = _source_files(agent)[: agent.spec.meta.max_session]
        notes = [note for file in files for note in _load(agent, 0, read_policy(file))]
    for note in dict.fromkeys(notes):
        warnings.warn(f"{agent.spec.source}: {KEY}: {note}", SpecWarning, stacklevel=1)


def _source_files(agent: Agent) -> list[Path]:
    path = Path(str(agent.spec.meta.init_from))
    if path.is_file():
        return [path]
    trial = find_trial(path)
    return [trial / f"s{session}" / "last.pt" for session in sound_sessions(trial)]


def _load(agent: Agent, row: int, saved: SavedPolicy) -> list[str]:
    """The actor must fit. Any other net that does not keeps its fresh weights. Returns what the user should know."""
    weights, notes = agent.weights(row), []
    if weights["normalizer"]["mean"].numel() and not saved.spec["env"]["normalize_obs"]:
        raise SpecError(f"{saved.source} was trained on raw observations. Turn env.normalize_obs off.")
    if saved.weights["normalizer"]["mean"].numel() and not agent.spec.env.normalize_obs:
        raise SpecError(f"{saved.source} was trained on normalised observations. Turn env.normalize_obs on.")
    for index, net in enumerate(agent.nets.built):
        offered = saved.weights["nets"][index] if index < len(saved.weights["nets"]) else []
        if not (misfit := _misfit(offered, weights["nets"][index])):
            weights["nets"][index] = offered
        elif net is agent.algorithm.actor:
            raise SpecError(
                f"the actor in {saved.source} ({_trained(saved.spec)}) does not fit this one: {misfit}. "
                "Use the same agent.net, and an env with the same spaces."
            )
        else:
            notes.append(f"{_trained(saved.spec)} has no {net.name} that fits this one, so that starts afresh.")
    try:
        agent.load_weights(row, weights | {"normalizer": saved.weights["normalizer"]})
    except ValueError as error:
        raise SpecError(f"the normaliser in {saved.source} does not fit: {error}.") from None
    return notes + _unseen_changes(saved.spec, agent.spec.to_dict())


def _misfit(offered: Copies, wanted: Copies) -> str | None:
    if len(offered) != len(wanted):
        return f"it has {len(offered)} copies, not {len(wanted)}"
    theirs, ours = ({key: tuple(values.shape) for key, values in net[0].items()} for net in (offered, wanted))
    for key in ours | theirs:
        if theirs.get(key) != ours.get(key):
            return f"{key} is {theirs.get(key, 'absent')} there and {ours.get(key, 'absent')} here"
    return None


def _unseen_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    blocks = {"net": (before["agent"]["net"], after["agent"]["net"]), "env": (before["env"], after["env"])}
    return [
        f"the weights were trained with {block}.{key} {old.get(key)!r}, and will act differently with {new.get(key)!r}."
        for block, (old, new) in blocks.items()
        for key in _UNSEEN_KEYS[block]
        if old.get(key) != new.get(key)
    ]


def _trained(spec: dict[str, Any]) -> str:
    return f"{spec['agent']['algorithm']['name']} on {spec['env']['name']}"
