"""Action masks: where envs put them, and the forms that can be obeyed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.spaces.leaves import Leaf, Path

KEYS = ("action_mask", "action_masks")


def given_mask(leaves: Sequence[Leaf], observation: Any, info: dict[str, Any]) -> tuple[Path, Any]:
    """The mask in the observation, with its path there; or else the one in `info`, or None."""
    for key in KEYS:
        if any(leaf.path[:1] == (key,) for leaf in leaves):
            return (key,), observation[key]
    return (), mask_in(info)


def mask_in(info: dict[str, Any]) -> Any:
    mask = info.get(KEYS[0])
    return info.get(KEYS[1]) if mask is None else mask


def flat_mask(mask: Any, size: int) -> np.ndarray:
    """One value for each choice, which is 0 if that is forbidden. Raises ValueError for any other form."""
    try:
        parts = _parts(mask) if isinstance(mask, dict | tuple | list) else [mask]
        flags = np.concatenate([np.ravel(part) for part in parts]) if len(parts) != 1 else np.ravel(parts[0])
    except ValueError:
        flags = np.array(None)
    if flags.dtype.kind not in "biuf":
        problem = "does not hold numbers"
    elif flags.size != size:
        problem = f"has {flags.size} value(s)"
    elif flags.dtype.kind != "b" and not flags.min() >= 0:
        problem = "holds values below 0"
    elif size > 2 and flags[-1] == size - 1 and (flags == np.arange(size)).all():
        problem = "lists the actions by number"
    else:
        return flags
    raise ValueError(
        f"the action mask {problem}. Give a flag for each of the {size} choices, or set env.action_mask to false."
    )


def joined_masks(masks: Any) -> np.ndarray:
    """`[N, choices]` from a batch, which may have an array for each part."""
    parts = _parts(masks) if isinstance(masks, dict | tuple) else [masks]
    return np.concatenate([np.reshape(part, (len(part), -1)) for part in parts], 1)


def _parts(mask: Any) -> list[Any]:
    """One for each dimension, or each part of the action in order. A continuous part has None, or is left out."""
    if isinstance(mask, dict):
        mask = [mask[key] for key in sorted(mask)]
    nested = isinstance(mask, tuple | list)
    return [part for item in mask if item is not None for part in _parts(item)] if nested else [mask]
