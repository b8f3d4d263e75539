"""Turns a dataset's steps into the agent's frames and actions, and refuses those that do not fit the env."""

from typing import Any

import numpy as np

from lab.core.errors import SpecError
from lab.memory.base import Transition
from lab.memory.demo_episodes import NONE, Episodes, TimeLimit
from lab.memory.demo_fields import Fields
from lab.spaces.actions import HUGE, Actions
from lab.spaces.leaves import Path, nested
from lab.spaces.spaces import Spaces

LARGEST = np.finfo(np.float32).max
OVERSHOOT = 0.25
"""The share of its range by which an action may be out of bounds, and be clipped. More suggests other units."""


def steps_of(
    fields: Fields, spaces: Spaces, rewarded: bool, stacked: bool, time_limit: TimeLimit
) -> Transition[np.ndarray]:
    episodes = Episodes(fields, spaces)
    rows, count, last = episodes.rows, len(episodes.rows), episodes.last
    if not count:
        raise SpecError("it has no steps, only padding.")
    parts = spaces.actions.parts or [((), spaces.actions)]
    action = np.concatenate([_actions(episodes, *part) for part in parts], 1)
    action = action.astype(spaces.actions.dtype).reshape(count, *spaces.actions.shape)
    obs = _frames(episodes, spaces, "", episodes.seen)
    _require_allowed(episodes, spaces, obs, action)
    for name in episodes.flags:
        _require_finite(episodes, name, episodes.flag(name), rows)
    rewards = fields.need("rewards") if rewarded else fields.get("rewards")
    reward = np.zeros(count) if rewards is None else episodes.single("rewards", rewards)[rows]
    _require_finite(episodes, "rewards", reward, rows)
    if rewarded and episodes.flags["terminations"] is None and episodes.flags["dones"] is None:
        fields.need("terminations")
    if rewarded or stacked:
        episodes.require_ends(time_limit)
    if stacked and episodes.scattered:
        raise SpecError(
            "most rows do not follow from the next_observations of the row before, and a frame stack or a recurrent "
            "net needs whole episodes. Put the steps in the order in which they were taken."
        )
    terminated, following = episodes.terminated(time_limit), np.where(last, episodes.final, np.roll(episodes.seen, -1))
    kept: Any = slice(None)
    if episodes.next_observations:
        next_obs = _frames(episodes, spaces, "next_", rows)
    else:
        # Nothing reads the stand-in: cloning has no use for it, and no value follows a termination.
        stand_in = episodes.seen if rewarded else np.roll(episodes.seen, -1)
        next_obs = _frames(episodes, spaces, "", np.where(following == NONE, stand_in, following))
        if rewarded:  # a step that was cut short has no known outcome, so its episode ends one step earlier
            kept = terminated | (following != NONE)
            last = last | ~np.roll(kept, -1)
            if not kept.any():
                raise SpecError("each episode has one step, whose outcome is not known. Add next_observations.")
    steps: Any = (obs, action, reward.astype(np.float32), terminated, last & ~terminated, next_obs)
    return Transition._make([*(values[kept] for values in steps), np.roll(last[kept], 1)])


def _actions(episodes: Episodes, path: Path, space: Actions) -> np.ndarray:
    rows, low, high = episodes.rows, np.array(space.low), np.array(space.high)
    values = episodes.flat("actions", episodes.fields.need("actions", path, len(low)))[rows]
    _require_finite(episodes, "actions", values, rows)
    if values[0].size == len(low):  # or else from_env names the shapes
        values = values.reshape(len(rows), -1)
        slack = OVERSHOOT * np.where(high - low < HUGE, high - low, 2) * space.continuous
        wrong = (values < low - slack) | (values > high + slack) | ((values % 1 != 0) & (not space.continuous))
        for index in np.flatnonzero(wrong.any(1)):
            raise ValueError(
                f"{_action(episodes, index)} is {_shown(values[index])}, and the env's run from {_shown(low)} to "
                f"{_shown(high)}. Convert them to the env's {'units' if space.continuous else 'whole numbers'}."
            )
        # In their own precision, so that the others keep their bits.
        values = values.clip(low, high).astype(np.result_type(values, np.float32)) if space.continuous else values
    return space.from_env(values)


def _frames(episodes: Episodes, spaces: Spaces, prefix: str, index: np.ndarray) -> np.ndarray:
    layout, seen, leaves = spaces.observations, not prefix, {}
    arrays = episodes.observations if seen else episodes.next_observations
    for leaf, array in zip(layout.leaves, arrays or (), strict=True):
        name = ".".join(map(str, (f"{prefix}observations", *leaf.path)))
        leaves[leaf.path] = values = array[index]
        _require_finite(episodes, name, values, index, seen)
        if leaf.kind == "one_hot":
            choices = values.reshape(len(index), -1) - np.array(leaf.starts)
            for wrong in np.flatnonzero(((choices < 0) | (choices >= leaf.counts) | (choices % 1 != 0)).any(1)):
                place = _place(episodes, index[wrong], seen)
                raise ValueError(f"{name} is {_shown(values[wrong])} in {place}, which is outside its space.")
    masks = episodes.fields.get(f"{prefix}action_masks", (), layout.mask_size) if layout.mask_size else None
    if masks is not None:
        masks = episodes.flat(f"{prefix}action_masks", masks, seen)[index]
        _require_finite(episodes, f"{prefix}action_masks", masks, index, seen)
    spaces.write(nested(list(leaves.items())), masks, frames := layout.blank(len(index)))
    return frames


def _require_allowed(episodes: Episodes, spaces: Spaces, obs: np.ndarray, action: np.ndarray) -> None:
    if size := spaces.observations.mask_size:
        choices, masks = spaces.actions.choices, spaces.observations.floats(obs)[:, -size:]
        taken = action.reshape(len(obs), -1)[:, : len(choices)].astype(np.int64) + np.cumsum([0, *choices[:-1]])
        for index in np.flatnonzero((np.take_along_axis(masks, taken, 1) == 0).any(1)):
            raise ValueError(
                f"{_action(episodes, index)} is one that its own mask forbids. A mask is 1 where an action is allowed."
            )


def _require_finite(episodes: Episodes, name: str, values: np.ndarray, index: np.ndarray, seen: bool = False) -> None:
    if values.dtype.kind == "f" and not -LARGEST <= values.min() <= values.max() <= LARGEST:
        values = values.reshape(len(values), -1)
        row, column = np.argwhere(~(np.abs(values) <= LARGEST))[0]
        found = "no number" if np.isnan(values[row, column]) else values[row, column]
        raise SpecError(
            f"{name} should hold finite numbers, and {_place(episodes, index[row], seen)} has "
            f"{found}. Correct it, or remove that episode."
        )


def _place(episodes: Episodes, index: int, seen: bool = False) -> str:
    return episodes.fields.place(index, episodes.seen_shape if seen else episodes.shape)


def _action(episodes: Episodes, step: np.integer) -> str:
    plain = episodes.fields.lines is None and len(episodes.shape) == 1
    return f"action {episodes.rows[step]}" if plain else f"the action in {_place(episodes, episodes.rows[step])}"


def _shown(values: np.ndarray) -> str:
    values = np.ravel(values)
    return f"[{', '.join(f'{value:g}' for value in values[:20])}{', ...' * (len(values) > 20)}]"
