"""Starts a run's sessions from the weights of another's."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from pydash import get, has, merge
from torch import Tensor

from lab.agent import Agent
from lab.core.errors import SpecError, blaming, warn
from lab.core.state import State
from lab.policy.choosing import find_trial, read_policy, sound_sessions
from lab.policy.saved import SavedPolicy
from lab.spaces.spaces import Spaces
from lab.spec.resolve import validated
from lab.spec.spec import Spec

_KEY = "meta.init_from"
_UNSEEN_KEYS = (
    *("agent.net.hid_layers_activation", "agent.net.out_layer_activation", "agent.net.normalize"),
    *("agent.net.inputs", "env.normalize_obs", "env.clip_obs"),
)
Copies = Sequence[dict[str, Tensor]]


def load_initial_weights(agent: Agent, sessions: Sequence[int]) -> list[State]:
    """Gives each row of `agent`, which trains that one of `sessions`, its weights. Returns its wrappers' statistics."""
    with blaming(_KEY):
        files, statistics = _source_files(agent.spec.meta.init_from), []
        for row, session in enumerate(sessions):
            _load(agent, row, saved := _read(files[session % len(files)], agent.spec))
            statistics.append(saved.statistics)
    return statistics


def check_initial_weights(agent: Agent) -> None:
    """Tries every file that the run will use on a one-session agent, and warns of what will not carry over."""
    with blaming(_KEY):
        files = _source_files(agent.spec.meta.init_from)[: agent.spec.meta.max_session]
        notes = [note for file in files for note in _load(agent, 0, _read(file, agent.spec))]
    for note in dict.fromkeys(notes):
        warn(agent.spec.source, f"{_KEY}: {note}")


def following_its_source(spec: Spec) -> Spec:
    """Weights fit only the inputs that they were trained on, so a normaliser that is "auto" becomes the source's."""
    if (path := Path(str(spec.meta.init_from))).suffix == ".zip" and path.is_file():
        return _fitted_to_model(spec, path)
    try:
        theirs = read_policy(_source_files(spec.meta.init_from)[0]).spec
    except SpecError:  # the checks will say why
        return spec
    keys = ["normalize_obs", *["normalize_reward"] * (not has(theirs, "env.return_size"))]
    taken = {key: theirs["env"][key] for key in keys if getattr(spec.env, key) == "auto" != theirs["env"][key]}
    if spec.algorithm.cls.defaults(1, 1).get("env"):  # it has needs of its own
        taken.pop("normalize_reward", None)
    return validated(spec.written | {"env": spec.written["env"] | taken}, spec.source) if taken else spec


def _fitted_to_model(spec: Spec, file: Path) -> Spec:
    """A model of Stable-Baselines3 gives its algorithm, nets and normalisers, wherever the spec has chosen none."""
    from lab.policy.sb3 import Archive

    with blaming(f"{spec.source}: {_KEY}: {file}"):
        theirs, ours = Archive(file).blocks(), spec.without(spec.derived_paths)
    theirs["env"].pop("action_mask")
    if ours["agent"]["algorithm"].get("name", name := theirs["agent"]["algorithm"]["name"]) != name:
        theirs["agent"] = {"net": theirs["agent"]["net"]}
    return validated(merge(theirs, ours), spec.source)


def _read(file: Path, spec: Spec) -> SavedPolicy:
    return read_policy(file, spec.env.model_dump(mode="json") if file.suffix == ".zip" else None)


def weights_hash(source: str) -> str:
    """For run.json, so that a comparison tells apart runs that started from other weights at one path."""
    return hashlib.sha256(b"".join(hashlib.sha256(f.read_bytes()).digest() for f in _source_files(source))).hexdigest()


def _source_files(source: str | None) -> list[Path]:
    path = Path(str(source))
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
            weights["nets"][index], weights["modules"][index] = offered, saved.weights["modules"][index]
        elif net is agent.algorithm.actor:
            raise SpecError(
                f"the actor in {saved.source} ({_trained(saved.spec)}) does not fit this one: {misfit}. "
                "Use the same agent.net, and an env with the same spaces."
            )
        else:
            notes.append(f"{_trained(saved.spec)} has no {net.name} that fits this one, so that starts afresh.")
    for change in _unseen_changes(saved, agent):
        raise SpecError(f"the weights of {saved.source} would act differently. They were trained with {change}.")
    normalizer = saved.weights["normalizer"]
    try:
        mean = normalizer["mean"] + _origin(saved.spaces) - _origin(agent.spaces) if agent.observer.moments else None
        agent.load_weights(row, weights | {"normalizer": normalizer | ({} if mean is None else {"mean": mean.float()})})
    except (ValueError, RuntimeError) as error:
        raise SpecError(f"the normaliser in {saved.source} does not fit: {error}.") from None
    return notes


def _origin(spaces: Spaces) -> Tensor:
    leaves = [leaf for leaf in spaces.observations.leaves if leaf.kind != "pixels"]
    return torch.tensor([x for leaf in leaves for x in leaf.origin or [0.0] * leaf.size], dtype=torch.float64)


def _misfit(offered: Copies, wanted: Copies) -> str | None:
    if len(offered) != len(wanted):
        return f"it has {len(offered)} copies, not {len(wanted)}"
    theirs, ours = ({key: tuple(values.shape) for key, values in net[0].items()} for net in (offered, wanted))
    for key in ours | theirs:
        if theirs.get(key) != ours.get(key):
            return f"{key} is {theirs.get(key, 'absent')} there and {ours.get(key, 'absent')} here"
    return None


def _unseen_changes(saved: SavedPolicy, agent: Agent) -> Iterator[str]:
    """Those that change what a net's inputs or outputs mean, but not the shapes of its weights."""
    before, after = saved.spec, agent.spec.to_dict()
    for path in _UNSEEN_KEYS:
        if has(before, path) and has(after, path) and get(before, path) != get(after, path):
            yield f"{path} {get(before, path)!r}, which is {get(after, path)!r} here. Set that key as it was"
    old, new = (side.actions for side in (saved.spaces, agent.spaces))
    if (old.low, old.high) != (new.low, new.high):
        bounds = f"{list(old.low)!s:.60} to {list(old.high)!s:.60}"
        yield f"actions from {bounds}, and this env's have other bounds. Add RescaleAction to env.wrappers"
    parts = [[path for path, _ in side.parts] for side in (old, new)]
    leaves = [[leaf.path for leaf in side.observations.leaves] for side in (saved.spaces, agent.spaces)]
    for noun, (theirs, ours) in (("action", parts), ("observation", leaves)):
        if theirs != ours and set(theirs) == set(ours):
            yield f"the parts of its {noun} in the order {theirs}, which is not this env's. Give its space that order"


def _trained(spec: dict[str, Any]) -> str:
    return f"{spec['agent']['algorithm']['name']} on {spec['env']['name']}"
