"""Reads a file or a Minari dataset as the agent's frames and actions, and refuses steps that do not fit the env."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lab.core.errors import SpecError, blaming, describe
from lab.core.extras import require_extra
from lab.memory.base import Transition
from lab.memory.demo_episodes import NONE, Episodes, TimeLimit
from lab.memory.demo_fields import Fields
from lab.spaces import leaves
from lab.spaces.actions import HUGE, Actions
from lab.spaces.spaces import Spaces

Arrays = dict[str, np.ndarray]
"""As an .npz file holds them."""
_LARGEST = np.finfo(np.float32).max
_OVERSHOOT = 0.25
"""The share of its range by which an action may be out of bounds, and be clipped. More suggests other units."""
_CORRECT = "Correct it, or remove that episode."
_HDF5 = (".hdf5", ".h5")
_SUFFIXES = (".npz", ".csv", ".tsv", ".txt", ".parquet", *_HDF5)


def read_dataset(
    source: str | Arrays, spaces: Spaces, rewarded: bool, stacked: bool = False, time_limit: TimeLimit = lambda: None
) -> Transition[np.ndarray]:
    """Arrays `[N, ...]`. Unless `rewarded`, the data needs no outcomes. If `stacked`, it needs whole episodes."""
    with _opened(source, spaces, time_limit) as episodes:
        return _steps(episodes, spaces, rewarded, stacked)


def read_costs(source: str | Arrays, spaces: Spaces, limits: int, time_limit: TimeLimit) -> np.ndarray:
    """The array `costs`, in the order of the steps that `read_dataset` gives. It is empty if there is none."""
    with _opened(source, spaces, time_limit) as episodes:
        fields = episodes.fields
        costs = fields.read("costs") if fields.lines is None and "costs" in fields.names else np.zeros(0)
        per_entry = costs.size == math.prod(episodes.shape) * limits
        return costs.reshape(-1, limits)[episodes.rows] if per_entry else costs


@contextmanager
def _opened(source: str | Arrays, spaces: Spaces, time_limit: TimeLimit) -> Iterator[Episodes]:
    with blaming(f"agent.demos: {source}" if isinstance(source, str) else "agent.demos"), ExitStack() as files:
        if isinstance(source, str):
            fields = _read_file(Path(source), files) if _is_file(source) else _read_minari(source, spaces)
        else:
            fields = Fields(list(source), source.__getitem__)
        try:
            yield Episodes(fields, spaces, cache(time_limit))
        except ValueError as error:
            raise SpecError(f"does not fit the env: {error}") from None


def fingerprint(source: str) -> str:
    """Of the files of a dataset that can be read."""
    files = [Path(source)] if _is_file(source) else sorted(filter(Path.is_file, _minari_folder(source).rglob("*")))
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def flattened(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, dict | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(f"{name}.{key}", part)
    else:
        yield name, np.asarray(value)


def _is_file(source: str) -> bool:
    return source.lower().endswith(_SUFFIXES) or os.path.isfile(source)  # noqa: PTH113 (never raises)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except SpecError:
        raise
    except FileNotFoundError:
        raise SpecError("there is no such file. Give its path from the spec's folder.") from None
    except Exception as error:  # each decoder has errors of its own for a damaged file
        fix = "If it is damaged, copy or save it again."
        if "allow_pickle" in str(error):
            fix = "Save arrays of numbers, and join episodes of different lengths with numpy.concatenate."
        raise SpecError(f"cannot be read ({describe(error)}). {fix}") from None


@_reading()
def _read_file(path: Path, files: ExitStack) -> Fields:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise SpecError(f"the lab does not read this kind of file. Save the steps as one of {', '.join(_SUFFIXES)}.")
    if suffix == ".npz":
        arrays: Any = np.lib.npyio.NpzFile(files.enter_context(path.open("rb")), allow_pickle=False)
        names = list(arrays)
    elif suffix in _HDF5:
        require_extra("minari", "h5py", needed_by="an HDF5 file")
        import h5py

        arrays, names = files.enter_context(h5py.File(files.enter_context(path.open("rb")), "r")), []
        arrays.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    else:
        from lab.memory.demo_tables import read_csv, read_parquet  # pandas is slow to import

        return read_parquet(path) if suffix == ".parquet" else read_csv(path)
    return Fields(names, _reading()(lambda name: np.asarray(arrays[name])))  # each is read only when it is asked for


def _minari_folder(source: str) -> Path:
    require_extra("minari", "minari", "h5py", needed_by="a Minari dataset")
    from minari.storage import get_dataset_path

    folder = Path(source) if Path(source).is_absolute() else get_dataset_path() / source
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        raise SpecError(
            "is no file, and no Minari dataset on this machine. The lab downloads nothing: "
            "for an id, run `minari download` first."
        )
    return folder


def _read_minari(source: str, spaces: Spaces) -> Fields:
    folder = _minari_folder(source)
    from minari import MinariDataset
    from minari.dataset.minari_storage import MinariStorage

    try:
        # Minari would find missing spaces by making the env that the dataset names, which could be any code.
        if not MinariStorage.read_raw_metadata(folder).keys() >= {"observation_space", "action_space"}:
            raise ValueError("its metadata has no spaces")
        dataset = MinariDataset(folder)
        episodes = [_episode_arrays(episode) for episode in dataset.iterate_episodes() if len(episode)]
    except Exception as error:
        raise SpecError(f"Minari cannot read it ({describe(error)}). Record or download it again.") from None
    if _bounds_of(Actions.of(dataset.action_space)) != _bounds_of(spaces.actions):
        raise SpecError(f"does not fit the env: its actions are {dataset.action_space}, and the env's are not.")
    return Fields(list(episodes[0]) if episodes else [], lambda name: np.concatenate([one[name] for one in episodes]))


def _episode_arrays(episode: Any) -> dict[str, np.ndarray]:
    arrays = {name: getattr(episode, name) for name in ("rewards", "terminations")}
    arrays["truncations"] = np.arange(len(episode)) == len(episode) - 1
    seen = list(flattened("observations", episode.observations))
    if len(masks := (episode.infos or {}).get("action_mask", np.zeros(0))) == len(episode) + 1:
        seen.append(("action_masks", masks))
    for name, values in seen:
        arrays |= {name: values[:-1], f"next_{name}": values[1:]}
    return arrays | dict(flattened("actions", episode.actions))


def _bounds_of(actions: Actions) -> list[Any]:
    """With the parts that they belong to, at a precision that float32 and float64 share."""
    bounds = np.float32(np.clip([actions.low, actions.high], -HUGE, HUGE)).tolist()
    return [bounds, actions.continuous, *((path, part.continuous, len(part.low)) for path, part in actions.parts)]


def _steps(episodes: Episodes, spaces: Spaces, rewarded: bool, stacked: bool) -> Transition[np.ndarray]:
    fields, rows, count, last = episodes.fields, episodes.rows, len(episodes.rows), episodes.last
    if not count:
        raise SpecError("it has no steps, only padding.")
    action = np.hstack([_actions(episodes, *part) for part in spaces.actions.all_parts])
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
        episodes.require_ends()
    if stacked and episodes.scattered:
        raise SpecError(
            "most rows do not follow from the next_observations of the row before, and a frame stack or a recurrent "
            "net needs whole episodes. Put the steps in the order in which they were taken."
        )
    terminated, following = episodes.terminated(), np.where(last, episodes.final, np.roll(episodes.seen, -1))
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


def _actions(episodes: Episodes, path: leaves.Path, space: Actions) -> np.ndarray:
    rows, low, high = episodes.rows, np.array(space.low), np.array(space.high)
    values = episodes.flat("actions", episodes.fields.need("actions", path, len(low)))[rows]
    _require_finite(episodes, "actions", values, rows)
    if values[0].size != len(low):
        raise ValueError(f"an action has shape {values.shape[1:]}, and the env's have shape {space.env_shape}.")
    values = values.reshape(len(rows), -1)
    slack = _OVERSHOOT * np.where(high - low < HUGE, high - low, 2) * space.continuous
    wrong = (values < low - slack) | (values > high + slack) | ((values % 1 != 0) & (not space.continuous))
    for index in np.flatnonzero(wrong.any(1)):
        raise ValueError(
            f"{episodes.action(index)} is {_shown(values[index])}, and the env's run from {_shown(low)} to "
            f"{_shown(high)}. Convert them to the env's {'units' if space.continuous else 'whole numbers'}."
        )
    return space.from_env(values)


def _frames(episodes: Episodes, spaces: Spaces, prefix: str, index: np.ndarray) -> np.ndarray:
    layout, seen, parts = spaces.observations, not prefix, {}
    arrays = episodes.observations if seen else episodes.next_observations
    for leaf, array in zip(layout.leaves, arrays or (), strict=True):
        name = ".".join(map(str, (f"{prefix}observations", *leaf.path)))
        parts[leaf.path] = values = array[index]
        _require_finite(episodes, name, values, index, seen)
        if leaf.kind == "one_hot":
            choices = values.reshape(len(index), -1) - np.array(leaf.starts)
            for wrong in np.flatnonzero(((choices < 0) | (choices >= leaf.counts) | (choices % 1 != 0)).any(1)):
                place = episodes.place(index[wrong], seen)
                raise ValueError(f"{name} is {_shown(values[wrong])} in {place}, which is outside its space.")
    masks = episodes.fields.get(f"{prefix}action_masks", (), layout.mask_size) if layout.mask_size else None
    if masks is not None:
        masks = episodes.flat(f"{prefix}action_masks", masks, seen)[index]
        _require_finite(episodes, f"{prefix}action_masks", masks, index, seen)
    spaces.write(leaves.nested(list(parts.items())), masks, frames := layout.blank(len(index)))
    return frames


def _require_allowed(episodes: Episodes, spaces: Spaces, obs: np.ndarray, action: np.ndarray) -> None:
    if size := spaces.observations.mask_size:
        choices, masks = spaces.actions.choices, spaces.observations.floats(obs)[:, -size:]
        taken = action.reshape(len(obs), -1)[:, : len(choices)].astype(np.int64) + np.cumsum([0, *choices[:-1]])
        for index in np.flatnonzero((np.take_along_axis(masks, taken, 1) == 0).any(1)):
            raise ValueError(
                f"{episodes.action(index)} is one that its own mask forbids. A mask is 1 where an action is allowed."
            )


def _require_finite(episodes: Episodes, name: str, values: np.ndarray, index: np.ndarray, seen: bool = False) -> None:
    if values.dtype.kind == "f" and not -_LARGEST <= values.min() <= values.max() <= _LARGEST:
        values = values.reshape(len(values), -1)
        row, column = np.argwhere(~(np.abs(values) <= _LARGEST))[0]
        found = "no number" if np.isnan(values[row, column]) else values[row, column]
        place = episodes.place(index[row], seen)
        raise SpecError(f"{name} should hold finite numbers, and {place} has {found}. {_CORRECT}")


def _shown(values: np.ndarray) -> str:
    values = np.ravel(values)
    return f"[{', '.join(f'{value:g}' for value in values[:20])}{', ...' * (len(values) > 20)}]"
