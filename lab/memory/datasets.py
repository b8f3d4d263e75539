"""Opens a file or a Minari dataset of recorded steps."""

import hashlib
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
from lab.memory.demo_episodes import TimeLimit
from lab.memory.demo_fields import Fields
from lab.memory.demo_steps import steps_of
from lab.spaces.actions import HUGE, Actions
from lab.spaces.spaces import Spaces

_HDF5 = (".hdf5", ".h5")
_SUFFIXES = (".npz", ".csv", ".tsv", ".txt", ".parquet", *_HDF5)


def read_dataset(
    source: str, spaces: Spaces, rewarded: bool, stacked: bool = False, time_limit: TimeLimit = lambda: None
) -> Transition[np.ndarray]:
    """Arrays `[N, ...]`. Unless `rewarded`, the data needs no outcomes. If `stacked`, it needs whole episodes."""
    with blaming(f"agent.demos: {source}"), ExitStack() as files:
        fields = _read_file(Path(source), files) if _is_file(source) else _read_minari(source, spaces)
        try:
            return steps_of(fields, spaces, rewarded, stacked, cache(time_limit))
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


def _read_file(path: Path, files: ExitStack) -> Fields:
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise SpecError(f"the lab does not read this kind of file. Save the steps as one of {', '.join(_SUFFIXES)}.")
    with _reading():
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

    def read(name: str) -> np.ndarray:
        with _reading():
            return np.asarray(arrays[name])

    return Fields(names, read)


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
    """Of each part, to a precision that float32 and float64 share."""
    parts = actions.parts or [((), actions)]
    bounds = (np.float32(np.clip([part.low, part.high], -HUGE, HUGE)).tolist() for _, part in parts)
    return [(path, part.continuous, limits) for (path, part), limits in zip(parts, bounds, strict=True)]
