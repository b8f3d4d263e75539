"""Reads the user's code without running it: which files are theirs, and what a source defines and names."""

import ast
import contextlib
import dis
import glob
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path, PureWindowsPath
from types import CodeType
from typing import Any

from lab.core.secrecy import is_secret

_isdir, _isfile = os.path.isdir, os.path.isfile  # unlike Path's, these answer False for an impossible name
LARGEST_DATA_FILE = 10 * 2**20
CLASS_NAME = r"[\w.]+:(?!\d)\w+"
_FOREIGN = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())


def read(path: Path | str) -> bytes | None:
    with contextlib.suppress(OSError, ValueError):
        return Path(path).read_bytes()
    return None


def is_users(path: Path) -> bool:
    """Whether a file or a package is neither installed, nor Python's, nor this package's."""
    if {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _FOREIGN)):
        return False
    return not any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The packages and modules that an installer has put there, as `pip install --target` does in any folder."""
    records = (read(record) or b"" for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(re.findall(r"(?m)^[^/,]+", b"\n".join(records).decode(errors="replace"))) - {".."}


def prefixes(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def module_file(folder: Path, name: str) -> Path | None:
    stem = folder.joinpath(*name.split("."))
    return next(filter(_isfile, (stem / "__init__.py", Path(f"{stem}.py"))), None)


def home_of(name: str, beside: Path | None) -> Path | None:
    """The folder that a module of the user's comes from. One `beside` its importer displaces no installed one."""
    top, place = name.partition(".")[0], None
    if top in sys.stdlib_module_names or top.startswith("__"):
        return None
    finders = (finder for finder in sys.meta_path if not hasattr(finder, "origins"))  # all but a snapshot
    found = getattr(sys.modules.get(top), "__spec__", None)
    if found := found or next(filter(None, (finder.find_spec(top, None) for finder in finders)), None):
        place = Path(next(iter(found.submodule_search_locations or ()), found.origin or "")).resolve()
        if not is_users(place):
            return None
    if beside and (file := module_file(beside, name)) and is_users(file):
        return beside
    if not place:
        return None
    # Another project that is installed from its source, as a simulator may be, is a library to whatever imports it.
    project = place.parents[place.parent.name == "src"]
    library = any(map(_isfile, (project / "pyproject.toml", project / "setup.py")))
    return None if library and beside and not beside.is_relative_to(project) else place.parent


@lru_cache(64)
def nodes(source: bytes) -> list[Any]:
    with contextlib.suppress(SyntaxError, ValueError):  # importing it says what is wrong
        return list(ast.walk(ast.parse(source)))
    return []


def compiled(source: Any, flags: int = 0) -> list[CodeType]:
    """The code of a source or a syntax tree, and that of each function and class in it."""
    found = [compile(source, "", "exec", flags, dont_inherit=True)]
    for code in found:
        found += filter(inspect.iscode, code.co_consts)
    return found


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that it names, in its inner functions too."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_in(inner) if isinstance(inner, CodeType) else ()


def globals_read(text: str) -> list[str]:
    names = []
    for code in compiled(text):
        own = set()
        for step in dis.get_instructions(code):
            own |= {step.argval} if step.opname == "STORE_NAME" else set()
            reads = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
            names += [step.argval] * (reads and step.argval not in own)
    return list(dict.fromkeys(names))


def text_of(file: str) -> str:
    """A file or a cell, or the command that Python was given with -c."""
    command = sys.orig_argv[sys.orig_argv.index("-c") + 1] if file == "<string>" and "-c" in sys.orig_argv[:-1] else ""
    return "".join(linecache.getlines(file)) or command


@lru_cache(64)
def definitions_in(text: str) -> list[list[Any]]:
    """Each class and function in it, after those that it lies in."""
    found: list[list[Any]] = []
    with contextlib.suppress(SyntaxError, ValueError):
        found.append([ast.parse(text)])
    for path in found:
        inner = list(ast.iter_child_nodes(path[-1]))
        for node in inner:
            named = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda)
            found.append([*path, node]) if named else inner.extend(ast.iter_child_nodes(node))
    return found[1:]


def modules_named(source: bytes, package: list[str], folder: Path) -> Iterator[str]:
    """Those that it imports anywhere, also by `import_module` or as "module:Class". `package` is the one it lies in."""
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names)
        elif _called(node) in ("import_module", "__import__") and node.args:
            name = re.sub(r"^\.(?=.)", ".".join([*package, ""]), _text(node.args[0]))
            if re.fullmatch(r"\w[\w.*]*", name):
                files = (file.relative_to(folder) for file in sorted(folder.glob(f"{name.replace('.', '/')}.py")))
                yield from (name, *(".".join(file.with_suffix("").parts) for file in files))
        elif re.fullmatch(CLASS_NAME, _text(node)):
            yield _text(node).partition(":")[0]


def strings(source: bytes) -> set[str]:
    return {*map(_text, nodes(source))}


def data_named(source: bytes, folders: Iterable[Path]) -> Iterator[tuple[Path, Path]]:
    """The small files that its strings name below these folders, each with its folder, but for those that it writes."""
    written = {_text(part) for node in nodes(source) if _writes(node) for part in ast.walk(node)}
    # A string may be the end of a path, as in `HERE + "/prices.csv"`. One with a drive lies below no folder.
    ends = (text.lstrip(f"/{os.sep}") for text in strings(source) - written if text.isprintable())
    texts = sorted(text for text in ends if not PureWindowsPath(text).is_absolute())
    for folder in dict.fromkeys(folders):
        below = [text for text in texts if text.strip(".") and _isdir(folder / text)]
        for name in (str(Path(*parts)) for parts in itertools.product(["", *below], texts)):
            pattern = "*" in name and re.search(r"\w.*\.\w+$", name)
            fits = sorted(glob.glob(name, root_dir=folder)) if pattern else [name]  # noqa: PTH207
            paths = [Path(os.path.normpath(folder / fit)) for fit in fits if _isfile(folder / fit)]
            if 0 < sum(map(os.path.getsize, paths)) <= LARGEST_DATA_FILE:
                private = r"^\.|^(secret|credential)|\.(py|log|pem|key)$"
                yield from ((folder, x) for x in paths if not (re.search(private, x.name) or is_secret(x.stem)))


def _text(node: ast.AST) -> str:
    """A plain string, or an f-string with * for its fields."""
    if isinstance(node, ast.JoinedStr):
        return re.sub(r"\*+", "*", "".join(_text(part) or "*" for part in node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _called(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _writes(node: ast.AST) -> bool:
    if _called(node) == "open":
        return any(re.fullmatch(r"[wax][bt]?\+?", _text(part)) for part in ast.walk(node))
    return bool(re.match("write_|save|to_csv", _called(node)))
