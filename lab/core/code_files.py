"""The files of a snapshot: how they are gathered, and where they seem to lie when their code runs."""

import ast
import contextlib
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import SourceFileLoader
from pathlib import Path, PureWindowsPath
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from lab.core import sources
from lab.core.errors import SpecError, SpecWarning
from lab.core.scripts import SCRIPTS, Script, Unstorable

SCRIPT = "__script__.py"
"""The file that rebuilds what the calling script or notebook has registered."""
displaced: dict[str, ModuleType | None] = {}
"""What the caller had in `sys.modules` under the names that a snapshot is using."""
_first_seen: WeakKeyDictionary[ModuleType, tuple[Any, bytes]] = WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class CodeFiles:
    files: dict[str, bytes] = field(default_factory=dict)
    """Code and small data files. Each one's key is its name below a run's imports/."""
    origins: dict[str, str] = field(default_factory=dict)
    """Where each was read."""
    folder: str = field(default_factory=os.getcwd)
    relative: list[str] = field(default_factory=list)
    """The data files that are named from `folder`, the working directory."""
    homes: dict[str, Path] = field(default_factory=dict)
    """The folder that each entry of `meta.imports` lies in."""
    sealed: bool = False
    """Whether they are a run's, and so no longer follow the disk."""

    @property
    def code(self) -> list[str]:
        return [key for key in self.files if key.endswith(".py")]

    def names(self) -> set[str]:
        """Of the modules and their packages."""
        return {name for key in self.code for name in sources.prefixes(module_name(key))}

    def key_of(self, name: str) -> str | None:
        stem = name.replace(".", "/")
        return next((key for key in (f"{stem}/__init__.py", f"{stem}.py") if key in self.files), None)

    def root_of(self, key: str) -> Path:
        """The folder that the imports of this file start from."""
        origin = Path(self.origins[key])
        return (
            origin.parent if key == apart(origin) else Path(os.path.normpath(origin / ("../" * len(Path(key).parts))))
        )

    def add(self, key: str, path: Path) -> bool:
        """False if there is no such file."""
        if (content := _content(key, str(path))) is not None:
            self.files[key], self.origins[key] = content, str(path)
        return content is not None

    def add_entry(self, entry: str) -> str:
        """Returns the name to import an entry of `meta.imports` by. A file whose name is taken is put apart."""
        key, path = re.split(r"[/\\]", entry)[-1], Path(entry)  # a run may come from either kind of system
        known = key in self.files and (self.sealed or entry in (SCRIPT, self.origins[key]))
        if entry.endswith(".py") and apart(path) in self.files:
            key = apart(path)
        elif entry.endswith(".py") and not known:
            installed = path.stem in sys.modules and sources.home_of(path.stem, path.parent) is None
            key = apart(path) if key in self.files or installed or "." in path.stem else key
            if not self.add(key, path):
                raise SpecError(f"meta.imports: there is no file {entry}. Paths are relative to the spec file.")
        self.homes |= {module_name(key): path.parent} if path.is_absolute() else {}
        self.reach([module_name(key).partition(":")[0]])
        return module_name(key)

    def add_data(self, source: bytes, folders: Iterable[Path] = ()) -> Iterator[str]:
        """The small files that `source` names, from the working directory or from `folders`."""
        for folder, path in sources.data_named(source, [Path(self.folder), *folders]):
            key = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else apart(path)
            known = next((known for known, origin in self.origins.items() if origin == str(path)), "")
            if known or self.add(known := apart(path) if key in self.files else key, path):
                self.relative += [known] * (folder == Path(self.folder) and known not in self.relative)
                yield known

    def reach(self, names: Iterable[str], beside: Path | None = None) -> list[str]:
        """The user's files behind these modules, at any depth. Those that are lacking are read now."""
        queue, found = [(name, beside) for name in names], []
        for whole, near in queue:
            for key in (self._find(name, near) for name in sources.prefixes(whole)):
                if key and key not in found:
                    found.append(key)
                    named = sources.modules_named(self.files[key], key.split("/")[:-1], root := self.root_of(key))
                    queue += [(name, None if key == SCRIPT else root) for name in dict.fromkeys(named)]
        return found

    def _find(self, name: str, beside: Path | None) -> str | None:
        if ((key := self.key_of(name)) and self.sealed) or not all(map(str.isidentifier, name.split("."))):
            return key
        top = name.partition(".")[0]
        known = (self.root_of(other) for other in self.code if other.startswith(f"{top}/"))
        home = sources.home_of(name, beside or self.homes.get(top) or next(known, None))
        if not (home and (path := sources.module_file(home, name))):
            return key
        if not key:
            return key if self.add(key := path.relative_to(home).as_posix(), path) else None
        if home == beside and str(path) != self.origins[key] and _content(key, str(path)) != self.files[key]:
            raise SpecError(f"meta.imports: {path} and {self.origins[key]} are both imported as {name}. Rename one.")
        return key

    def changed(self) -> list[str]:
        """The files whose originals are still there, and differ."""
        now = {key: _content(key, self.origins[key]) for key in self.files if key != SCRIPT}
        return [
            key for key, content in now.items() if content is not None and digest(content) != digest(self.files[key])
        ]

    def are_the_callers(self) -> bool:
        """Whether each of these modules that the caller has imported too is just the same there."""
        imported = (key for key in self.code if displaced.get(module_name(key)))
        return all(_as_imported(key, self.origins[key]) == self.files[key] for key in imported)

    @cached_property
    def copy(self) -> Any:
        """A scratch folder that stands in for the root of the disk, if a file has gone, or data has changed."""
        now = {key: sources.read(self.origins[key]) for key in self.files if key != SCRIPT}
        if all(x is not None and (key.endswith(".py") or x == self.files[key]) for key, x in now.items()):
            return None
        scratch = tempfile.TemporaryDirectory(prefix="lab-code-")
        for key, content in self.files.items():
            (path := _below(scratch.name, self.origins[key])).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        _below(scratch.name, self.folder).mkdir(parents=True, exist_ok=True)
        for folder in {Path(self.folder), *(at for key in self.files for at in Path(self.origins[key]).parents[:-2])}:
            for other in folder.glob("*"):  # such as data that was too large to keep
                with contextlib.suppress(OSError):
                    _below(scratch.name, str(other)).symlink_to(other)
        return scratch

    def place(self, path: str | Path) -> str:
        """Where the code finds what lay at this path."""
        return str(_below(self.copy.name, str(path)) if self.sealed and self.copy else path)

    def holds_the_data(self, folder: str) -> bool:
        """Whether it would do as the working directory."""
        paths = {key: Path(folder, os.path.relpath(self.origins[key], self.folder)) for key in self.relative}
        return all(sources.read(path) == self.files[key] for key, path in paths.items() if key in self.files)


def digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def module_name(key: str) -> str:
    return key.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def callers_module(key: str, origin: str) -> ModuleType | None:
    """The module that the caller has imported from this file."""
    module = displaced.get(module_name(key), sys.modules.get(module_name(key)))
    file = key.endswith(".py") and getattr(module, "__file__", None)
    return module if file and os.path.realpath(file) == os.path.realpath(origin) else None


def apart(path: Path) -> str:
    """The key of a file whose name another has taken."""
    name = f"{path.stem.replace('.', '_')}.py" if path.suffix == ".py" else path.name
    return f"{hashlib.sha256(bytes(path.parent)).hexdigest()[:8]}/{name}"


def _below(root: str, path: str) -> Path:
    return Path(root, *(part for part in PureWindowsPath(path).parts[1:] if part != ".."))


def _content(key: str, origin: str) -> bytes | None:
    return _as_imported(key, origin) or sources.read(origin)


def _as_imported(key: str, origin: str) -> bytes | None:
    """The source of a module that the caller has imported, with what the caller has set in it. None if it is edited."""
    if not (module := callers_module(key, origin)) or (source := sources.read(origin)) is None:
        return None
    if _is_edited(module, source):
        return None
    nodes, changes = sources.nodes(source), ""
    assigned = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    counts = Counter(getattr(node, "id", getattr(node, "attr", "")) for node in assigned)
    for name, value in _set_by_caller(nodes[0], module, counts):
        try:
            (script := Script(Path(origin).parent)).add("main", "value", value)
        except Unstorable as error:
            warnings.warn(
                f"{origin}: what {name} has been set to cannot be stored: {error}.", SpecWarning, stacklevel=1
            )
            continue
        changes += (
            f"exec({bytes(script)!r}, _set := dict(__name__=__name__, __file__=__file__))\n{name} = _set['value']\n"
        )
    return source + f"\n# Set by the caller before the run began\n{changes}".encode() if changes else source


def _is_edited(module: ModuleType, source: bytes) -> bool:
    """Since it was imported, as far as its functions, its bytecode file or an earlier run can tell."""
    if _first_seen.get(module, (None,))[0] is not module.__spec__:  # which is new at a reload
        _first_seen[module] = module.__spec__, source
    if _first_seen[module][1] != source or not sources.nodes(source):
        return True
    file, cached = str(module.__file__), sources.read(importlib.util.cache_from_source(str(module.__file__)))
    has_date = cached and not any(cached[4:8]) and not sys.dont_write_bytecode  # bytes 4 to 8 are flags (PEP 552)
    if cached and has_date and int.from_bytes(cached[8:12], "little") not in (0, int(Path(file).stat().st_mtime)):
        return True
    members = [x for own in vars(module).values() for x in (vars(own).values() if type(own) is type else [own])]
    codes = {x.__code__ for x in members if inspect.isfunction(x) and x.__code__.co_filename == file}
    return type(module.__loader__) is SourceFileLoader and not codes <= {*sources.compiled(source)}


def _set_by_caller(block: Any, owner: Any, counts: Counter[str]) -> Iterator[tuple[str, Any]]:
    """Constants that no longer have the value that the file gives them, and functions that a script has put in."""
    held, given = vars(owner), dict[str, Any]()
    for node in block.body:
        if isinstance(node, ast.ClassDef) and isinstance(held.get(node.name), type):
            yield from ((f"{node.name}.{name}", x) for name, x in _set_by_caller(node, held[node.name], counts))
        elif isinstance(node, ast.ImportFrom) and (
            home := displaced.get(str(node.module)) or sys.modules.get(str(node.module))
        ):
            taken = {x.asname or x.name: vars(home).get(x.name) for x in node.names if not counts[x.asname or x.name]}
            given |= {name: x for name, x in taken.items() if type(x) in (bool, int, float, str) and not node.level}
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            with contextlib.suppress(ValueError, TypeError):
                # What the file assigns again, or what begins empty, is its own state. Gymnasium adds to `metadata`.
                if counts[name] == 1 and name != "metadata" and (value := ast.literal_eval(node.value)) not in ([], {}):
                    given[name] = value
    derived = type(owner) not in (type, ModuleType)  # as the members of an enum are
    for name, value in held.items():
        changed = name in given and not derived and repr(value) != repr(given[name])
        if changed or (inspect.isfunction(value) and value.__module__ in SCRIPTS):
            yield name, value
