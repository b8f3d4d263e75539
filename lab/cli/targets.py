"""Reads the words before the mode."""

import contextlib
import glob
import os
from argparse import Namespace
from collections.abc import Collection
from datetime import datetime
from pathlib import Path

from lab.core.errors import SpecError
from lab.store.files import reachable
from lab.store.records import is_run, read_record

_SHELL_EXPANDS = os.name != "nt"


def data_dir(arguments: Namespace) -> Path:
    return Path(arguments.data_dir or "data").expanduser()


def spec_target(targets: list[str], mode: str) -> tuple[str, str | None]:
    if len(targets) not in (1, 2):
        raise SpecError(f"{mode} takes a spec file, and optionally a spec's name in it: SPEC_FILE [SPEC_NAME] {mode}")
    return targets[0], targets[1] if len(targets) == 2 else None


def run_target(targets: list[str], mode: str, arguments: Namespace) -> Path:
    if len(targets) != 1:
        raise SpecError(f"{mode} takes one run folder: RUN_DIR {mode}")
    return run_folder(targets[0], arguments)


def run_folder(target: str, arguments: Namespace) -> Path:
    """A path that is no run is also tried under the data folder."""
    path = reachable(target)
    places = (path, reachable(data_dir(arguments) / path))
    return next((place for place in places if is_run(place) or (is_run(place.parent) and place.is_dir())), path)


def run_folders(targets: list[str], arguments: Namespace) -> list[Path]:
    """The shells of Windows leave `data/*` as it was typed. No file there has a * in its name."""

    def matches(target: str) -> list[str]:
        pattern = glob.escape(str(Path(target).expanduser())).replace("[*]", "*")
        return [] if _SHELL_EXPANDS or "*" not in target else sorted(glob.glob(pattern))  # noqa: PTH207

    return [run_folder(name, arguments) for target in targets for name in matches(target) or [target]]


def runs_named(data: Path, names: Collection[str]) -> dict[Path, str]:
    """The runs of the specs with these names, newest first, each with its mode."""
    found = []
    for path in data.glob("*/run.json"):
        with contextlib.suppress(SpecError, LookupError, TypeError, ValueError):  # not every folder need be sound
            if (record := read_record(path))["name"] in names:
                found.append((datetime.fromisoformat(record["created"]), path.parent, record["mode"]))
    return {run: mode for _, run, mode in sorted(found, reverse=True)}
