"""The user's own code behind a run: its copies in imports/, its fingerprint, and how it has changed."""

import contextlib
import hashlib
import inspect
import logging
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import gymnasium as gym

from lab.core import registry
from lab.spec.imports import files_behind, folder_apart, is_users_file
from lab.spec.spec import Spec
from lab.store.files import write_atomic

log = logging.getLogger("lab")
Sources = dict[str, bytes]
"""By name below imports/."""


def keep_code(
    run: Path, specs: Sequence[Spec], record: dict[str, Any], when: str = "since this run last trained"
) -> None:
    """Brings imports/ and `record`, the content of run.json, up to the code as it is now. Earlier copies stay."""
    roles = _sources(specs)
    changes = record.setdefault("code_changes", [])
    for name, source in (roles["agent"] | roles["env"]).items():
        if (copy := run / "imports" / name).is_file():
            if _same(before := copy.read_bytes(), source):
                continue
            kept = f"imports/earlier-{len(changes) + 1}/{name}"
            write_atomic(run / kept, before, sync=True)
            changes.append({"file": name, "time": datetime.now().astimezone().isoformat(), "kept": kept})
            log.warning("%s has changed %s, so its results mix two versions. The other is in %s.", name, when, kept)
        write_atomic(copy, source, sync=True)
    record["code"] = {role: {name: _digest(text) for name, text in found.items()} for role, found in roles.items()}


def changed_files(run: Path, imports: list[str]) -> list[Path]:
    """Those of the imported files that are not as the run's copies are. Runs nothing."""
    copies = {path: run / "imports" / name for path, name in _names(_imported(imports)).items()}
    return [path for path, copy in copies.items() if copy.is_file() and not _same(copy.read_bytes(), path.read_bytes())]


def _sources(specs: Sequence[Spec]) -> dict[str, Sources]:
    """The code of the agent and of the env. An imported file that defines neither counts as the agent's."""
    learners = [choice.cls for s in specs for choice in (s.algorithm, s.memory, s.net, s.critic_net) if choice]
    parts = {"agent": learners, "env": [cls for spec in specs for cls in _env_classes(spec)]}
    classes = {role: dict.fromkeys(base for cls in found for base in cls.__mro__) for role, found in parts.items()}
    files = {role: {file: root for cls in found for file, root in _files_of(cls)} for role, found in classes.items()}
    imported = _imported(specs[0].meta.imports)
    files["agent"] |= {file: root for file, root in imported.items() if file not in files["env"]}
    names = _names(files["agent"] | files["env"] | imported, first=list(imported))
    return {
        role: {names[file]: file.read_bytes() for file in files[role]}
        | {f"{cls.__name__}.script.txt": _methods(cls) for cls in classes[role] if cls.__module__ == "__main__"}
        for role in parts
    }


def _env_classes(spec: Spec) -> Iterator[type]:
    entry = getattr(gym.registry.get(spec.env.name.rpartition(":")[2]), "entry_point", None)
    for name in (entry, *spec.env.names, *spec.eval_env.names):
        module, _, short = str(name).rpartition(":")
        found = [name, getattr(sys.modules.get(module), short, None)]
        found += [registry.components(kind).get(str(name)) for kind in ("env", "array_env", "wrapper")]
        yield from (cls for cls in found if isinstance(cls, type))


def _files_of(cls: type) -> Iterator[tuple[Path, Path]]:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file and cls.__module__ != "__main__" and is_users_file(path := Path(file).resolve()):
        depth = cls.__module__.count(".") + (path.name == "__init__.py")
        yield from dict.fromkeys(files_behind(path, path.parents[depth]), path.parents[depth]).items()


def _imported(imports: list[str]) -> dict[Path, Path]:
    """Each file, with the folder that its imports start from."""
    files = [Path(entry) for entry in imports if entry.endswith(".py") and Path(entry).is_file()]
    return {found: file.parent for file in files for found in files_behind(file, file.parent)}


def _names(roots: dict[Path, Path], first: list[Path] | None = None) -> dict[Path, str]:
    names: dict[Path, str] = {}
    for file in dict.fromkeys([*(first or ()), *roots]):
        name = file.relative_to(roots[file]).as_posix()
        names[file] = f"{folder_apart(roots[file])}/{name}" if name in names.values() else name
    return names


def _methods(cls: type) -> bytes:
    """A class in a script or a notebook has no file of its own."""
    texts = []
    for member in vars(cls).values():
        if inspect.isfunction(function := getattr(member, "__func__", None) or getattr(member, "fget", member)):
            code = function.__code__
            text = repr((code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]))
            with contextlib.suppress(OSError):
                text = inspect.getsource(function)
            texts.append(text)
    return "\n".join(texts).encode(errors="backslashreplace")


def _same(before: bytes, after: bytes) -> bool:
    return _digest(before) == _digest(after)


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
