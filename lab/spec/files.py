"""Finds spec files, and the specs in them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError, suggest
from lab.spec.read import SUFFIXES, read_file

_PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class SpecFile:
    specs: dict[str, Any]
    """Each spec as written, by name."""
    folder: Path | None
    source: str

    @classmethod
    def open(cls, file: str | os.PathLike[str]) -> "SpecFile":
        path, source = _locate(os.fspath(file)), os.fspath(file)
        return cls.of(read_file(path, source), path.stem, path.absolute().parent, source)

    @classmethod
    def of(cls, content: Any, default_name: str, folder: Path | None, source: str) -> "SpecFile":
        """`content` is a map from names to specs, or one bare spec."""
        if not isinstance(content, dict):
            raise SpecError(f'{source}: should be a block of keys, such as {{"my_run": {{"agent": ..., "env": ...}}}}.')
        entries = {key: value for key, value in content.items() if key != "$schema" and not key.startswith("_")}
        if any(key in entries and not _is_spec(entries[key]) for key in ("agent", "env", "meta")):
            name = entries.get("name")
            entries = {name if isinstance(name, str) else default_name: entries}
        if not entries:
            raise SpecError(f"{source}: holds no spec. Add one, with a name that does not start with _.")
        return cls(entries, folder, source)


def shipped_specs() -> dict[str, Path]:
    installed = _PACKAGE / "shipped_specs"
    folder = installed if installed.is_dir() else _PACKAGE.parent / "specs"
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def _is_spec(value: Any) -> bool:
    return isinstance(value, dict) and "agent" in value


def _locate(file: str) -> Path:
    # The os.path functions answer False for an impossible name, where Path's raise.
    path = Path(os.path.expanduser(file) if "\0" not in file else file)  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if os.path.exists(path) and not is_folder:  # noqa: PTH110
        return path
    shipped = shipped_specs()
    if (name := file.removeprefix("specs/").removesuffix(".json")) in shipped:
        return shipped[name]
    if is_folder:
        saved = f" To use that run's spec, give {path / 'spec.json'}." if (path / "spec.json").is_file() else ""
        raise SpecError(f"{file}: is a folder, not a spec file.{saved}")
    beside = []
    if os.path.isdir(path.parent):  # noqa: PTH112
        beside = [str(other) for other in path.parent.glob("*") if other.suffix in SUFFIXES]
    hint = suggest(file, [*beside, *shipped])
    hint = hint if hint.startswith("Did you mean") else "The list mode shows the shipped specs."
    raise SpecError(f"{file}: there is no such file, and no shipped spec of that name. {hint}")
