"""Reads recorded steps, from an `.npz` file or a Minari dataset, as the agent's frames and actions."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import SpecError, blaming, describe
from lab.extras import require_extra
from lab.memory.base import Transition
from lab.spaces.actions import Actions
from lab.spaces.leaves import Path as Keys
from lab.spaces.spaces import Spaces

Arrays = Mapping[str, np.ndarray]
"""A row for each step. A part of a Dict or a Tuple is named by its path, such as observations.goal."""
LARGEST = float(np.finfo(np.float32).max)
_NAMES = ("observations", "next_", "action", "rewards", "terminations", "truncations")
_D4RL_NAMES = {"terminals": "terminations", "timeouts": "truncations"}


def read_dataset(source: str, spaces: Spaces, rewarded: bool) -> Transition[np.ndarray]:
    """Arrays `[N, ...]`. Unless `rewarded`, the data needs only observations and actions."""
    with blaming(f"agent.demos: {source}"):
        arrays = _read_npz(Path(source)) if _is_npz(source) else _read_minari(source, spaces)
        arrays = {_D4RL_NAMES.get(name, name): values for name, values in arrays.items()}
        try:
            return _steps(arrays, spaces, rewarded)
        except ValueError as error:
            raise SpecError(f"does not fit the env: {error}") from None


def fingerprint(source: str) -> str:
    """Of the files of a dataset that can be read."""
    files = [Path(source)] if _is_npz(source) else sorted(filter(Path.is_file, _minari_folder(source).rglob("*")))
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


def _is_npz(source: str) -> bool:
    return source.lower().endswith(".npz")


def _read_npz(path: Path) -> Arrays:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            return {name: file[name] for name in file if name.startswith((*_D4RL_NAMES, *_NAMES))}
    except FileNotFoundError:
        raise SpecError("there is no such file. Give its path from the spec's folder.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SpecError(f"cannot be read ({describe(error)}). Save arrays of numbers with numpy.savez.") from None


def _minari_folder(source: str) -> Path:
    require_extra("minari", "minari", "h5py", needed_by="a Minari dataset")
    from minari.storage import get_dataset_path

    folder = Path(source) if Path(source).is_absolute() else get_dataset_path() / source
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        raise SpecError(
            "is no .npz file, and no Minari dataset on this machine. The lab downloads nothing: "
            "for an id, run `minari download` first."
        )
    return folder


def _read_minari(source: str, spaces: Spaces) -> Arrays:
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
    if Actions.of(dataset.action_space) != spaces.actions:
        raise SpecError(f"does not fit the env: its actions are {dataset.action_space}, and the env's are not.")
    return {name: np.concatenate([one[name] for one in episodes]) for name in (episodes or [{}])[0]}


def _episode_arrays(episode: Any) -> Arrays:
    arrays = {name: getattr(episode, name) for name in ("rewards", "terminations")}
    arrays["truncations"] = np.arange(len(episode)) == len(episode) - 1
    seen = list(flattened("observations", episode.observations))
    if len(masks := (episode.infos or {}).get("action_mask", np.zeros(0))) == len(episode) + 1:
        seen.append(("action_masks", masks))
    for name, values in seen:
        arrays |= {name: values[:-1], f"next_{name}": values[1:]}
    return arrays | dict(flattened("actions", episode.actions))


def _steps(arrays: Arrays, spaces: Spaces, rewarded: bool) -> Transition[np.ndarray]:
    count = max(
        (len(values) for name, values in arrays.items() if name.startswith("actions") and values.ndim), default=0
    )

    def read(name: str, *keys: str | int, default: Any = None) -> np.ndarray:
        name = ".".join(map(str, (name, *keys)))
        if name not in arrays and default is not None:
            return np.full(count, default)
        if name not in arrays:
            raise ValueError(f"it has no array {name!r}, only {', '.join(arrays) or 'others'}. Add it.")
        if (values := arrays[name]).dtype.kind not in "biuf" or not -LARGEST <= float(values.min(initial=0)) <= float(
            values.max(initial=0)
        ) <= LARGEST:
            raise ValueError(f"{name} should hold finite numbers.")
        if values.shape[:1] != (count,) or not count:
            raise ValueError(f"{name} has shape {values.shape}, and should have a row for each of {count} actions.")
        return values

    def single(name: str, default: Any) -> np.ndarray:
        if (values := read(name, default=default)).size != count:
            raise ValueError(f"{name} has shape {values.shape}, and should have one number for each step.")
        return values.ravel()

    def frames(prefix: str) -> np.ndarray:
        layout = spaces.observations
        nested = _nested({leaf.path: read(f"{prefix}observations", *leaf.path) for leaf in layout.leaves})
        masks = read(f"{prefix}action_masks") if f"{prefix}action_masks" in arrays and layout.mask_size else None
        spaces.write(nested, masks, blank := layout.blank(count))
        return blank

    parts = spaces.actions.parts or [((), spaces.actions)]
    action = np.concatenate([part.from_env(read("actions", *keys)) for keys, part in parts], 1)
    action, obs = action.astype(spaces.actions.dtype).reshape(count, *spaces.actions.shape), frames("")
    terminated = single("terminations", None if rewarded else False) != 0
    followed = rewarded or any(name.startswith("next_observations") for name in arrays)
    truncated, next_obs = single("truncations", False) != 0, frames("next_") if followed else np.roll(obs, -1, 0)
    if size := spaces.observations.mask_size:
        choices, masks = spaces.actions.choices, spaces.observations.floats(obs)[:, -size:]
        taken = action.reshape(count, -1)[:, : len(choices)].astype(np.int64) + np.cumsum([0, *choices[:-1]])
        for row in np.flatnonzero((np.take_along_axis(masks, taken, 1) == 0).any(1)):
            raise ValueError(f"action {row} is one that its own mask forbids. A mask is 1 where an action is allowed.")
    seen = slice(obs.shape[1] - spaces.observations.mask_size * (4 if obs.dtype == np.uint8 else 1))
    truncated |= np.append((next_obs[:-1, seen] != obs[1:, seen]).any(1), True)  # whatever follows is another episode
    reward = single("rewards", None if rewarded else 0.0).astype(np.float32)
    return Transition(
        obs, action, reward, terminated, truncated & ~terminated, next_obs, np.roll(terminated | truncated, 1)
    )


def _nested(leaves: Mapping[Keys, np.ndarray]) -> Any:
    if () in leaves:
        return leaves[()]
    return {key: _nested({path[1:]: x for path, x in leaves.items() if path[0] == key}) for key, *_ in leaves}
