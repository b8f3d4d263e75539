"""Finds the code that a spec names."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from lab.core import registry, sources
from lab.core.code_files import SCRIPT, apart
from lab.core.snapshot import current


def locate_imports(entries: Iterable[str], class_names: Iterable[object], folder: Path) -> list[str]:
    """`meta.imports` with every file made absolute, so that the saved spec works from anywhere.

    A module or a package that lies beside the spec is listed, also where only a `module:Class` name mentions it.
    Beside a run's own spec, its copies stand in for what has gone.
    """
    runs = (at for at in (folder, folder.parent) if os.path.isfile(at / "run.json"))  # noqa: PTH113 (never raises)
    copies, located = next(runs, Path(os.devnull)).absolute() / "imports", list[str]()

    def add_beside(module: str) -> bool:
        """True if it was a lone file, which then takes the place of the module's name."""
        top = module.partition(".")[0]
        if current().sealed and module in current().names():
            return False
        for place in (folder.resolve(), *[copies] * (not sources.home_of(module, None))):
            listed = any(PureWindowsPath(entry).name in (top, f"{top}.py") for entry in located if entry != top)
            if not listed and (file := sources.module_file(place, module)) and sources.is_users(file):
                located.append(str(place / file.relative_to(place).parts[0]))
                return file.name == f"{module}.py"
        return False

    for entry in entries:
        if entry.endswith(".py"):
            path = (folder / entry).resolve()
            places = [path, copies / apart(path), copies / PureWindowsPath(entry).name]
            located.append(str(next(filter(os.path.isfile, places), path)))
        elif Path(entry).is_absolute():
            located.append(entry if Path(entry).is_dir() or not copies.is_dir() else str(copies / Path(entry).name))
        elif not (re.fullmatch(r"[\w.:]+", entry) and add_beside(entry.partition(":")[0]) and ":" not in entry):
            located.append(entry)
    for name in class_names:
        if isinstance(name, str) and (found := re.match(r"([\w.]+):", name)):
            add_beside(found[1])
    script = (sources.read(copies / SCRIPT) or b"").decode()
    wanted = re.findall(r"(?m)\.register\(\w+, '(.*?)'(?:, kind='\w+')?\)$", script)
    if script and not any(name in wanted for _, name in registry.callers):
        located.append(str(copies / SCRIPT))
    return list(dict.fromkeys(located))
