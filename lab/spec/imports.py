"""Runs the code that a spec names."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from lab.core.errors import RunError, SpecError, describe_with_place

_as_imported: dict[Path, dict[Path, bytes]] = {}
"""For each imported file, its content and that of the files behind it, when it ran."""


def locate_imports(entries: Iterable[str], class_names: Iterable[object], folder: Path) -> list[str]:
    """`meta.imports` with every file made absolute, so that the saved spec works from anywhere.

    A module that lies beside the spec counts as a file, also where only a `module:Class` name mentions it.
    """
    class_names = list(class_names)
    located, run = [], next((at for at in (folder, folder.parent) if _is_file(at / "run.json")), None)
    for entry in entries:
        beside = folder / (entry if entry.endswith(".py") else f"{entry}.py")
        located.append(str(beside.resolve()) if entry.endswith(".py") or _is_file(beside) else entry)
    located = stand_ins(run, located) if run else located
    for name in (*located, *class_names):
        if isinstance(name, str) and (top := re.match(r"\w+(?=\.(?!py$)|:|$)", name)) and (folder / top[0]).is_dir():
            _fall_back_on(folder, [top[0]])
    for name in class_names:
        if isinstance(name, str) and ":" in name:
            beside = folder / f"{name.partition(':')[0]}.py"
            if _is_file(beside) and all(Path(entry).name != beside.name for entry in located):
                located.append(str(beside.resolve()))
    return list(dict.fromkeys(located))


def stand_ins(run: Path, imports: list[str]) -> list[str]:
    """`imports`, with the run's copy in place of each file that has gone, as on another machine."""

    def present(entry: str) -> str:
        path, folder = Path(entry), run.absolute() / "imports"
        copies = (folder / folder_apart(path.parent) / path.name, folder / path.name)
        return entry if _is_file(path) else next((str(copy) for copy in copies if _is_file(copy)), entry)

    copied = {path.relative_to(run / "imports").parts[0].removesuffix(".py") for path in run.glob("imports/**/*.py")}
    _fall_back_on(run / "imports", copied - {Path(entry).stem for entry in imports if entry.endswith(".py")})
    return [present(entry) if entry.endswith(".py") else entry for entry in imports]


def _fall_back_on(folder: Path, modules: Iterable[str]) -> None:
    """For packages and modules that are imported by name, if Python would not find one of them elsewhere."""
    lacking = (name for name in modules if name.isidentifier() and name not in sys.modules)
    if any(not importlib.util.find_spec(name) for name in lacking):
        sys.path.append(str(folder.absolute()))


def folder_apart(folder: Path) -> str:
    """Where the copy of a file goes whose name another folder's has taken."""
    return hashlib.sha256(bytes(folder)).hexdigest()[:8]


def run_imports(entries: Iterable[str]) -> None:
    for entry in entries:
        if entry.endswith(".py") and not _is_file(Path(entry)):
            raise SpecError(f"meta.imports: there is no file {entry}. Paths are relative to the spec file.")
        try:
            if entry.endswith(".py"):
                _import_file(Path(entry))
            else:
                _import_module(entry)
        except SpecError:
            raise
        except Exception as error:
            raise SpecError(f"meta.imports: importing {entry} failed with {describe_with_place(error)}") from error
        except SystemExit as error:
            raise RunError(f"meta.imports: importing {entry} ended the program: {describe_with_place(error)}") from None


def forget_edited_files() -> None:
    """So that a long-lived process, such as a notebook, runs the code that is on the disk, and that the run keeps."""
    edited = [
        entry
        for entry, files in _as_imported.items()
        if any(file.is_file() and file.read_bytes() != source for file, source in files.items())
    ]
    stale = {str(file) for entry in edited for file in _as_imported.pop(entry)}
    for name, module in list(sys.modules.items()) if stale else ():
        if (file := getattr(module, "__dict__", {}).get("__file__")) in stale:
            del sys.modules[name]
            with contextlib.suppress(OSError):  # it goes by the second and the size, which a quick edit may keep
                Path(importlib.util.cache_from_source(file)).unlink()


def files_behind(file: Path, root: Path) -> list[Path]:
    """`file`, and the modules below `root` that it imports, directly or not, at the top or inside a function."""
    found = [file]
    for path in found:
        try:
            nodes = ast.walk(ast.parse(path.read_bytes()))
        except (OSError, SyntaxError, ValueError):  # importing it says what is wrong
            continue
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                start, prefix = root, ""
                if isinstance(node, ast.ImportFrom):
                    start, prefix = path.parents[: node.level][-1] if node.level else root, node.module or ""
                for alias in node.names:
                    parts = f"{prefix}.{alias.name}".strip(".").split(".")
                    stems = [start.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
                    for module in (form for stem in stems for form in (stem / "__init__.py", Path(f"{stem}.py"))):
                        if module not in found and module.is_relative_to(root) and is_users_file(module):
                            found.append(module)
    return found


def is_users_file(path: Path) -> bool:
    """Source that is neither installed, nor Python's, nor the lab's."""
    foreign = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())
    if path.suffix != ".py" or not _is_file(path) or any(map(path.is_relative_to, foreign)):
        return False
    installed = any(part.name in _installed_in(part.parent) for part in (path, *path.parents))
    return not installed and {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The packages and modules that an installer has put there, as `pip install --target` does in any folder."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for record in folder.glob("*.dist-info/RECORD"):
            names.update(re.findall(r"(?m)^[^/,]+", record.read_text(errors="replace")))
    return frozenset(names - {".."})


@cache
def _import_module(entry: str) -> None:
    """`module:function` also calls that function, once."""
    module, _, function = entry.partition(":")
    imported = importlib.import_module(module)
    if function:
        getattr(imported, function)()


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
        _as_imported[path] = {file: file.read_bytes() for file in files_behind(path, path.parent)}
    except BaseException:
        del sys.modules[name]
        raise


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # a name too long, or with a null in it
        return False
