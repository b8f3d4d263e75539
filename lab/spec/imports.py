"""Runs the code that a spec names."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from lab.errors import SpecError, describe


def locate_imports(entries: Iterable[str], class_names: Iterable[object], folder: Path) -> list[str]:
    """`meta.imports` with every file made absolute, so that the saved spec works from anywhere.

    A module that lies beside the spec counts as a file, also where only a `module:Class` name mentions it.
    """
    located = []
    for entry in entries:
        beside = folder / (entry if entry.endswith(".py") else f"{entry}.py")
        located.append(str(beside.resolve()) if entry.endswith(".py") or _is_file(beside) else entry)
    for name in class_names:
        if isinstance(name, str) and ":" in name:
            beside = folder / f"{name.partition(':')[0]}.py"
            if _is_file(beside) and all(Path(entry).name != beside.name for entry in located):
                located.append(str(beside.resolve()))
    return list(dict.fromkeys(located))


def run_imports(entries: Iterable[str]) -> None:
    for entry in entries:
        if entry.endswith(".py") and not _is_file(Path(entry)):
            raise SpecError(f"meta.imports: there is no file {entry}. Paths are relative to the spec file.")
        try:
            if entry.endswith(".py"):
                _import_file(Path(entry))
            else:
                importlib.import_module(entry)
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(f"meta.imports: importing {entry} failed with {describe(error)}") from error


def _import_file(path: Path) -> None:
    name = path.stem
    taken = getattr(sys.modules.get(name), "__file__", None)
    if taken and Path(taken).resolve() == path:
        return
    if name in sys.modules and not getattr(sys.modules[name], "__from_spec__", False):
        name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]  # never displace a real module
        if name in sys.modules:
            return
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files that it imports in turn
    found = importlib.util.spec_from_file_location(name, path)
    assert found and found.loader
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    vars(module)["__from_spec__"] = True
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # a name too long, or with a null in it
        return False
