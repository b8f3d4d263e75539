"""Finds observations, actions and the rest among a dataset's arrays or columns, by the names that people give them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from lab.core.errors import SpecError
from lab.spaces.leaves import Path

_NAMES = {
    "observations": "observations observation obs states state",
    "next_observations": "next_observations next_observation next_obs obs_next observation_next new_obs "
    "next_states next_state state_next",
    "actions": "actions action acts act",
    "rewards": "rewards reward rews rew next_reward",
    "terminations": "terminations terminals termination next_terminated terminated terminateds terminal",
    "truncations": "truncations timeouts truncation next_truncated truncated truncateds timeout",
    "dones": "dones next_done done is_done",
    "episode_starts": "episode_starts episode_start is_first",
    "action_masks": "action_masks action_mask",
    "next_action_masks": "next_action_masks next_action_mask",
    "episode": "episode episodes episode_id episode_ids episode_index episode_idx eps_id ep traj_id trajectory_id",
    "step": "step timestep time_step step_index frame_index t",
    "env": "env env_id env_index",
    "lengths": "lengths episode_lengths ep_lengths ep_lens",
    "valid": "valid mask",
    "indices": "indices",
}
"""Each field's names. Where a dataset has several of them, the earliest counts."""
_Words = tuple[str, ...]


def _words(name: str) -> _Words:
    """The same for obs_0, obs[0], obs.0 and Obs0."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


_FIELDS = {_words(name): (field, rank) for field, names in _NAMES.items() for rank, name in enumerate(names.split())}


def field_of(name: str) -> tuple[str, int, _Words] | None:
    """The field that a name begins with, how early that name of it is, and the words that follow."""
    said = _words(name)
    return next(((*_FIELDS[said[:n]], said[n:]) for n in range(len(said), 0, -1) if said[:n] in _FIELDS), None)


class Fields:
    """Reads only what is asked for, so a dataset may hold anything else besides."""

    def __init__(
        self, names: Sequence[str], read: Callable[[str], np.ndarray], lines: np.ndarray | None = None
    ) -> None:
        """Only a table has `lines`: the number by which its owner finds each row."""
        self.names, self.read, self.lines = names, cache(read), lines
        self.found: dict[str, list[tuple[int, _Words, str]]] = defaultdict(list)
        # Beside observations, a state is something else, such as the simulator's.
        observed = any(_words(name)[:1] in (("obs",), ("observation",), ("observations",)) for name in names)
        for name in names:
            said = _words(name)
            if (match := field_of(name)) and not (observed and {"state", "states"} & {*said[: -len(match[2]) or None]}):
                self.found[match[0]].append((*match[1:], name))

    def get(self, field: str, path: Path = (), size: int = 0) -> np.ndarray | None:
        """A field, or the part of it at `path`. In a table, `size` numbers for each step may have a column each."""
        start = tuple(word for key in path for word in _words(str(key)))
        by_name: dict[int, list[tuple[_Words, str]]] = defaultdict(list)
        for rank, rest, name in sorted(self.found[field], key=lambda entry: entry[0]):
            if rest[: len(start)] == start:
                by_name[rank].append((rest[len(start) :], name))
        spread = size and self.lines is not None
        for ends in by_name.values():
            if whole := [name for end, name in ends if not end]:
                exact = [name for name in whole if name == ".".join(map(str, (field, *path)))]
                return self.read(_only(exact or whole))
            if spread and (columns := _numbered(ends)):
                return np.column_stack([*map(self.read, columns)])
        for ends in by_name.values() if spread else ():  # as obs_x and obs_y, or one column of lists
            if len(ends) in (1, size):
                return np.column_stack([self.read(name) for _, name in ends])
        return None

    def need(self, field: str, path: Path = (), size: int = 0) -> np.ndarray:
        if (values := self.get(field, path, size)) is not None:
            return values
        name, only = ".".join(map(str, (field, *path))), f"only {', '.join(self.names)[:300] or 'others'}"
        if self.lines is None:
            raise SpecError(f"it has no array {name!r}, {only}. Add it, or give an array that name.")
        wanted = f"{size} columns {name}_0 to {name}_{size - 1}, in the env's order" if size > 1 else f"column {name}"
        raise SpecError(f"it has no column for {name}, {only}. In its header, name the {wanted}.")


def _numbered(ends: list[tuple[_Words, str]]) -> list[str]:
    """The columns whose names end in numbers, in the order of those."""
    numbered: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for end, name in ends:
        if all(word.isdecimal() for word in end):
            numbered[tuple(map(int, end))].append(name)
    columns = {key: _only(numbered[key]) for key in sorted(numbered)}
    for before, after in itertools.pairwise(columns):
        if before[:-1] == after[:-1] and after[-1] > before[-1] + 1:
            raise SpecError(f"a column between {columns[before]} and {columns[after]} is missing. Add it.")
    return list(columns.values())


def _only(names: list[str]) -> str:
    if len(names) > 1:
        raise SpecError(f"{names[0]!r} and {names[1]!r} name the same thing. Remove or rename one.")
    return names[0]
