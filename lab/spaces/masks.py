"""Action masks: where envs put them, and how each of their forms becomes a flag for each choice."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lab.ops.streams import Streams
from lab.spaces.actions import Actions
from lab.spaces.leaves import Leaf, Path

KEYS = ("action_mask", "action_masks")
_Parts = Sequence[tuple[Path, Actions]]


def mask_path(leaves: Sequence[Leaf]) -> Path:
    """Where the observation has its mask, if it has one."""
    return next(((key,) for key in KEYS if any(leaf.path[:1] == (key,) for leaf in leaves)), ())


def mask_in(info: Mapping[str, Any]) -> Any:
    mask = info.get(KEYS[0])
    return info.get(KEYS[1]) if mask is None else mask


def mask_flags(actions: Actions, mask: Any, batch: tuple[int, ...] = (), library: Any = np) -> Any:
    """`[*batch, choices]`, with 0 for a forbidden choice. Raises ValueError if the mask cannot be obeyed.

    It is flat, in the order of the action's parts, or nested as the action is. `library` is torch in an export.
    """
    if not actions.choices:
        raise ValueError("the action mask cannot apply to continuous actions. Set env.action_mask to false.")
    usual = type(mask) is np.ndarray and not (batch or actions.reals) and mask.shape == (actions.size,)
    if usual and mask.itemsize == 1 and max(mask.tobytes()) <= 1:  # nothing to check, at each step of each env
        return mask
    try:
        return _flags(mask, actions.all_parts, batch, library)
    except ValueError as error:
        raise ValueError(
            f"the action mask {error}. Give a flag for each of the {actions.size} choices, "
            "or set env.action_mask to false."
        ) from None


def require_known_order(actions: Actions, mask: Any, flags: np.ndarray) -> None:
    """Gymnasium sorts the keys of a plain dict. A flat mask in another order tends to leave some part no choice."""
    parts = [(path, part) for path, part in actions.parts if part.choices]
    if isinstance(mask, Mapping) or not any(isinstance(key, str) for path, _ in parts for key in path):
        return
    names = [".".join(map(str, path)) for path, _ in parts]
    for name, own in zip(names, np.split(flags, np.cumsum([part.size for _, part in parts])), strict=False):
        if flags.any() and not own.any():
            raise ValueError(
                f"the action mask allows no {name!r} if it is in the order of the action space, {', '.join(names)}. "
                "Give it as a dict with those keys."
            )


def allowed_action(actions: Actions, mask: Any, random: np.random.Generator) -> Any:
    """One at random, as the env takes it."""
    flags = mask_flags(actions, mask)
    if actions.kind == "Discrete":  # many times quicker
        return int(actions.low[0] + random.choice(np.flatnonzero(flags if flags.any() else flags == 0)))
    return random_action(actions, flags, Streams([int(random.integers(2**31))], block=0))


def random_action(actions: Actions, flags: np.ndarray | None, random: Streams) -> Any:
    outputs = torch.zeros(1, 1, actions.size)
    if flags is not None:
        outputs[0, 0, torch.from_numpy(flags == 0)] = -torch.inf
    return actions.each(actions.to_env(actions.uniform(outputs, random).numpy()[0]))[0]


def _flags(mask: Any, parts: _Parts, batch: tuple[int, ...], library: Any) -> Any:
    discrete = [part for _, part in parts if part.choices]
    if mask is None:
        return library.ones((*batch, sum(part.size for part in discrete)))
    if batch and isinstance(mask, np.ndarray) and mask.dtype == object:  # a vector env's batch of tuples
        return np.stack([_flags(own, parts, (), np) for own in mask])
    keys = list(dict.fromkeys(path[0] for path, _ in parts if path))
    if isinstance(mask, tuple | list) and set(keys) == set(range(len(mask))) and all(map(_is_nested, mask)):
        mask = dict(enumerate(mask))
    if not isinstance(mask, Mapping):
        return _from_flat(_joined(mask, batch, library), discrete, batch, library)
    for key in (key for key in mask if key not in keys and not str(key).startswith("_")):
        raise ValueError(f"has the key {key!r}, which is no part of the action")
    inner = {key: [(path[1:], part) for path, part in parts if path[0] == key and part.choices] for key in keys}
    return library.concatenate([_flags(mask.get(key), own, batch, library) for key, own in inner.items() if own], -1)


def _is_nested(mask: Any) -> bool:
    return not np.isscalar(mask)


def _joined(mask: Any, batch: tuple[int, ...], library: Any) -> Any:
    """A tuple has an entry for each dimension or part, with None for a continuous one. In a batch, a list has rows."""
    if isinstance(mask, tuple if batch else tuple | list) and any(map(_is_nested, mask)):
        return library.concatenate([_joined(own, batch, library) for own in mask if own is not None], -1)
    values = mask if hasattr(mask, "astype") else library.asarray(mask)  # a compiled array env's stays as it is
    if tuple(values.shape[: len(batch)]) != batch:
        raise ValueError(f"has shape {tuple(values.shape)}, for a batch of {batch[0]}")
    return values.reshape(*batch, math.prod(values.shape[len(batch) :]))


def _from_flat(values: Any, parts: Sequence[Actions], batch: tuple[int, ...], library: Any) -> Any:
    """Gymnasium masks a bit of a MultiBinary by one number: 0 and 1 fix the bit at that, and 2 leaves it free."""
    given, known = values.shape[-1], isinstance(values, np.ndarray)
    if known and values.dtype.kind not in "biuf":
        raise ValueError("does not hold numbers")
    if known and values.dtype.kind != "b" and not values.min(initial=0) >= 0:
        raise ValueError("holds values below 0")
    if given == sum(part.size for part in parts):
        if known and given > 2 and values.flat[-1] == given - 1 and (values == np.arange(given)).all():
            raise ValueError("lists the actions by number")
        return values
    sizes = [len(part.choices) if part.kind == "MultiBinary" else part.size for part in parts]
    if given != sum(sizes) or (known and values.dtype.kind == "b"):  # True could mean "must be 1" or "may be"
        raise ValueError(f"has {given} value(s)")
    pieces = []
    for part, size, end in zip(parts, sizes, itertools.accumulate(sizes), strict=True):
        piece = values[..., end - size : end]
        flags = library.stack([piece != 1, piece != 0], -1) if part.kind == "MultiBinary" else piece != 0
        pieces.append(flags.reshape(*batch, part.size))
    return library.concatenate(pieces, -1)
