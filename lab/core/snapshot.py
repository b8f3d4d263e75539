"""The user's code as it was at one moment, and the namespace that it runs in.

Within `with snapshot:`, its modules, classes and env ids go by their plain names. Outside, the process has none of
them, so two projects' `config.py` never meet. Code that was loaded from a snapshot always imports from that one.

`load_spec` makes a snapshot that follows the disk. A run seals it, and from then on edits no longer reach it.
"""

import builtins
import contextlib
import importlib
import linecache
import sys
import threading
import uuid
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, reduce
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.readers import FileReader
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle
import gymnasium as gym

from lab.core.code_files import SCRIPT, CodeFiles, displaced, module_name
from lab.core.errors import RunError, SpecError, describe_with_place
from lab.core.sources import read

RECORDED = ("origins", "folder", "relative", "hashes", "unstored", "fingerprints")
_open: ContextVar[tuple["Snapshot", ...]] = ContextVar("snapshots", default=())
_lock = threading.RLock()


@dataclass(eq=False, repr=False)
class Snapshot(CodeFiles):
    """It is also the finder and the loader of its modules."""

    hashes: dict[str, str] = field(default_factory=dict)
    """Of each class or env id that came from the caller and not from an import, by "kind:name"."""
    unstored: list[str] = field(default_factory=list)
    """Those of them that SCRIPT cannot rebuild."""
    fingerprints: dict[str, dict[str, str]] = field(default_factory=dict)
    """The hashes of the agent's code and of the env's."""
    borrows: bool = True
    """Whether modules that the caller has imported are used, and not run again, if they are just the same."""

    def __post_init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.classes: dict[tuple[str, str], Any] = {}  # by kind and name
        self.env_ids: dict[str, Any] = {}
        self.done: dict[str, SpecError | None] = {}  # each entry that has run, with a failure that was passed over
        self.live: Any = []  # the caller's own parts, if any is `unstored`; on their way to a worker, their pickle
        self.drivers_folder = ""  # in a worker, the working directory of the process that sent it
        self.serial = uuid.uuid4().hex  # tells `_unpack` two runs of the same code apart

    def to_dict(self) -> dict[str, Any]:
        """All but the content of its files, as plain JSON."""
        return {key: getattr(self, key) for key in RECORDED}

    def __reduce__(self) -> tuple[Any, ...]:
        """For another process of the same run. A forked one has everything already."""
        try:
            live = self.live if isinstance(self.live, bytes) else cloudpickle.dumps(self.live)
        except Exception as error:
            names = " and ".join(key.partition(":")[2] for key in self.unstored)
            fix = "Make that inside the class, or move the class to a file that meta.imports names."
            raise RunError(f"{names} cannot be sent to another process ({error}). {fix}") from None
        return _arrive, (cloudpickle.dumps((self.files, self.to_dict(), live, str(Path.cwd()), self.serial)),)

    def __enter__(self) -> Self:
        _open.set((*_open.get(), self))
        _activate()
        return self

    def __exit__(self, *_: object) -> None:
        _open.set(_open.get()[:-1])
        _activate()

    def install(self) -> None:
        """Makes it current in every thread, as for the life of a worker."""
        _Process.installed = self
        _activate()

    def run(self, entries: Iterable[str]) -> None:
        """Imports each entry of `meta.imports` once: a file, the folder of a package, a module or `module:function`."""
        for entry in (entry for entry in entries if entry not in self.done):
            name, _, function = self.add_entry(entry).partition(":")
            try:
                # A package runs when something in it is needed.
                module = None if Path(entry).is_absolute() and not entry.endswith(".py") else self.module(name)
                if function:
                    with self, self._noting_env_ids():
                        getattr(module, function)()
            except SpecError:
                raise
            except Exception as error:
                raise SpecError(f"meta.imports: importing {entry} failed with {describe_with_place(error)}") from error
            except SystemExit as error:
                cause = describe_with_place(error)
                raise RunError(f"meta.imports: importing {entry} ended the program: {cause}") from None
            self.done[entry] = None

    def module(self, name: str, package: str | None = None) -> ModuleType:
        """`importlib.import_module`, for its code."""
        if name == "__main__" and module_name(SCRIPT) in self.modules:
            return self.modules[module_name(SCRIPT)]
        with self._importing(name):
            return importlib.import_module(name, package)

    def defines(self, cls: type) -> bool:
        """Whether a class is of this snapshot's code, and not another's of the same name."""
        home = self.modules.get(cls.__module__)
        return reduce(lambda outer, name: getattr(outer, name, None), cls.__qualname__.split("."), home) is cls

    @cached_property
    def working_directory(self) -> str:
        """Where its code has to run, if that is not here."""
        folder = self.drivers_folder if Path(self.drivers_folder).is_dir() else ""
        return folder if self.holds_the_data(folder) else self.place(self.folder)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None and name.partition(".")[0] in self.names() and not self.key_of(name):
            self.reach([name])
            _activate()
        if name not in self.names():
            return None
        key = self.key_of(name)
        found = ModuleSpec(name, self, origin=key and self.place(self.origins[key]))  # type: ignore[arg-type]
        found.has_location = bool(key)
        if inner := [key for key in self.code if key.startswith(f"{name.replace('.', '/')}/")]:
            found.submodule_search_locations = [self.place(self.root_of(inner[0]).joinpath(*name.split(".")))]
        return found

    def create_module(self, spec: ModuleSpec) -> None:
        """The usual kind."""

    def get_resource_reader(self, name: str) -> Any:
        """For `importlib.resources`."""
        return FileReader(SourceFileLoader(name, str(self.modules[name].__file__)))

    def get_data(self, path: str) -> bytes:
        """For `pkgutil.get_data`."""
        return Path(path).read_bytes()

    def exec_module(self, module: ModuleType) -> None:
        self.modules[module.__name__] = module
        if not (key := self.key_of(module.__name__)):
            return
        file, source = str(module.__file__), self.files[key]
        linecache.cache.pop(file, None)
        if read(file) != source:  # for tracebacks and the debugger
            linecache.cache[file] = (len(source), None, source.decode(errors="replace").splitlines(True), file)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        try:
            with self._noting_env_ids():
                exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self.modules[module.__name__]
            raise

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        """The `import` statement of its code, which a policy or an env may reach at any time."""
        if name == "importlib":
            own = ModuleType(builtins.__import__(name, fromlist=fromlist).__name__)
            vars(own).update(__getattr__=partial(getattr, importlib), import_module=self.module)
            return own
        if (
            not level
            and name in sys.modules
            and (_Process.active is self or not (name in displaced or name in self.names()))
        ):
            return builtins.__import__(name, globals, locals, fromlist, level)
        with self._importing("" if level else name):
            return builtins.__import__(name, globals, locals, fromlist, level)

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        with _lock, self:
            if (self.files or self.homes) and name not in sys.modules and name not in self.names():
                self.reach([name])  # its name, or its folder, was worked out as the code ran
                _activate()
            yield

    @contextlib.contextmanager
    def _noting_env_ids(self) -> Iterator[None]:
        before = dict(gym.registry)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            yield
        for name, found in gym.registry.items():
            home = getattr(found.entry_point, "__module__", str(found.entry_point).partition(":")[0])
            # An installed package registers its ids only once, so they have to stay.
            if found is not before.get(name) and (name in before or home in self.names()):
                self.env_ids[name] = found
                _Process.undo.callback(_put, gym.registry, name, before.get(name))


class _Process:
    """Which snapshot is active in this process, and what that has displaced."""

    installed = active = latest = Snapshot(folder="")
    entries: Sequence[str] = ()
    """Those that `latest` was made for."""
    loaded: dict[tuple[str, str], Any] = {}
    undo = contextlib.ExitStack()
    """Puts back all that the active one has changed."""


def current() -> Snapshot:
    return (_Process.installed, *_open.get())[-1]


def _in_use() -> bool:
    """Whether this is within a run or a policy."""
    return bool(_open.get()) or current().sealed


def loaded_classes() -> dict[tuple[str, str], Any]:
    """Those of all specs that this process has loaded, as for `lab.testing`. A run or a policy never sees them."""
    return {} if _in_use() else _Process.loaded


def of_disk(entries: Sequence[str]) -> Snapshot:
    """These imports as they are now. Those of the spec that was loaded last do not run again if nothing has changed."""
    Snapshot().install()
    code = _Process.latest
    same = not code.sealed and (_Process.entries, code.folder) == (list(entries), str(Path.cwd()))
    if not same or code.changed() or not all(Path(origin).is_file() for origin in code.origins.values()):
        code = _Process.latest = Snapshot()
    _Process.entries = list(entries)
    code.run(entries)
    return code


def run_imports(entries: Sequence[str]) -> None:
    """Within a run or a policy they come from its snapshot, and otherwise from the disk."""
    if entries and not _in_use():
        of_disk(entries).install()
        _Process.loaded |= current().classes
    code = current()
    code.run([*entries, *[SCRIPT] * (code.sealed and SCRIPT in code.files)])
    if isinstance(code.live, bytes):
        code.live = cloudpickle.loads(code.live)  # from this run's own driver, never from a file
        for kind, name, thing in code.live:
            {"id": gym.registry, "main": vars(code.module("__main__"))}.get(kind, {})[name] = thing
            code.classes[kind, name] = thing


def _arrive(packed: bytes) -> Snapshot:
    code = _unpack(packed)
    if not code.copy:  # this machine may have lost a file since its last job
        del code.copy
        vars(code).pop("working_directory", None)
    return code


@lru_cache(1)
def _unpack(packed: bytes) -> Snapshot:
    """A Ray worker that serves a run again does not run its files again. For another run it does."""
    files, recorded, *rest = cloudpickle.loads(packed)
    code = Snapshot(files, **recorded, sealed=True)
    code.live, code.drivers_folder, code.serial = rest
    return code


def _activate() -> None:
    """Brings `sys.modules`, Gymnasium's ids and the working directory in line with the current snapshot."""
    with _lock:
        code, undo = current(), _Process.undo
        if code is not _Process.active:
            undo.close()
            _Process.active = code
            for name, found in code.env_ids.items():
                undo.callback(_put, gym.registry, name, gym.registry.get(name))
                gym.registry[name] = found
            if code.sealed and code.working_directory:
                undo.enter_context(contextlib.chdir(code.working_directory))
        if new := code.names() - displaced.keys():
            for name in new:
                displaced[name] = sys.modules.pop(name, None)
                undo.callback(_put, sys.modules, name, displaced[name])
            undo.callback(displaced.clear)
            callers = {name: module for name in new - code.modules.keys() if (module := displaced[name])}
            if callers and code.borrows and code.are_the_callers():
                code.modules |= callers
            sys.modules.update({name: code.modules[name] for name in new & code.modules.keys()})
            sys.meta_path[:0] = [code] * (code not in sys.meta_path)
            undo.callback(_remove, sys.meta_path, [code])
            # For what it cannot hold: compiled extensions, and the processes that an env starts.
            sys.path += (folders := sorted({code.place(code.root_of(key)) for key in code.code}.difference(sys.path)))
            undo.callback(lambda: _remove(sys.path, folders))


def _put(table: dict[str, Any], name: str, thing: Any) -> None:
    table.update({name: thing}) if thing else table.pop(name, None)


def _remove(entries: list[Any], unwanted: list[Any]) -> None:
    entries[:] = [entry for entry in entries if entry not in unwanted]
