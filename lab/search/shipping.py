"""Carries the user's own files to a worker that may be on another machine."""

import ast
import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.env.components import ShippedComponents
from lab.spec.imports import is_users_file
from lab.spec.spec import Spec
from lab.store.files import write_atomic

LARGEST_DATA_FILE = 10 * 2**20


@dataclass(frozen=True)
class Shipment:
    components: ShippedComponents
    contents: dict[Path, bytes]
    """Files, by their paths on the driver."""
    working_directory: Path

    @classmethod
    def of(cls, spec: Spec, with_files: bool) -> "Shipment":
        """The spec's imported files, the modules below them that are in use, and small files that any of these name."""
        components = ShippedComponents(spec.meta.imports)
        if not with_files:
            return cls(components, {}, Path.cwd())
        imports = [Path(entry) for entry in spec.meta.imports if entry.endswith(".py")]
        code = {path: path.read_bytes() for path in (*imports, *_modules_below({path.parent for path in imports}))}
        named = {
            (Path.cwd(), text)
            for text in _texts(json.dumps([spec.env.kwargs, spec.env.model_dump()["wrappers"], spec.study]))
        }
        named |= {(base, text) for path in code for text in _texts(code[path]) for base in (Path.cwd(), path.parent)}
        data = {}
        for base, text in sorted(named):
            with contextlib.suppress(OSError, ValueError):
                path = Path(os.path.normpath(base / text))
                if not Path(text).is_absolute() and path.is_file() and path.stat().st_size <= LARGEST_DATA_FILE:
                    data[path] = path.read_bytes()
        return cls(components, code | data, Path.cwd())

    def install(self, specs: list[dict[str, Any]], scratch: Path) -> list[dict[str, Any]]:
        """Returns the specs as they run here."""
        copy_of = self._enter(scratch)

        def moved(imports: list[str]) -> list[str]:
            return [str(copy_of(Path(entry))) if Path(entry) in self.contents else entry for entry in imports]

        ShippedComponents(moved(self.components.imports), self.components.modules, self.components.packed).install()
        return [spec | {"meta": spec["meta"] | {"imports": moved(spec["meta"]["imports"])}} for spec in specs]

    def _enter(self, scratch: Path) -> Callable[[Path], Path]:
        """The driver's working directory, or a copy if this machine lacks the files. Returns where a file then is."""
        if self.working_directory.is_dir() and all(_holds(path, data) for path, data in self.contents.items()):
            os.chdir(self.working_directory)
            return lambda path: path
        root = scratch / hashlib.sha256(b"".join(self.contents.values())).hexdigest()[:16]

        def copy_of(path: Path) -> Path:
            return root / path.relative_to(path.anchor)

        for path, data in self.contents.items():
            write_atomic(copy_of(path), data)
        copy_of(self.working_directory).mkdir(parents=True, exist_ok=True)
        os.chdir(copy_of(self.working_directory))
        folders = {str(copy_of(Path(entry)).parent) for entry in self.components.imports if entry.endswith(".py")}
        sys.path[:0] = folders.difference(sys.path)  # ahead of any other version of them that this machine has
        return copy_of


def _modules_below(folders: set[Path]) -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and name.partition(".")[0] not in ("lab", "__main__"):
            path, top = Path(file), name.partition(".")[0]
            importable = any(path == folder / f"{top}.py" or path.is_relative_to(folder / top) for folder in folders)
            if importable and is_users_file(path):
                yield path


def _texts(source: str | bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False
