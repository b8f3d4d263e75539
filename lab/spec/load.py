"""From a file or a dict to specs: choose, fill in variables, override, upgrade, resolve."""

import os
import unicodedata
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError, SpecWarning, blaming, suggest
from lab.spec.files import SpecFile
from lab.spec.idle import chosen, idle_in_blocks, warn_of
from lab.spec.overrides import apply_overrides
from lab.spec.plain import plain, walk
from lab.spec.resolve import SPEC_KEYS, resolve
from lab.spec.spec import Spec
from lab.spec.upgrade import Draft, upgrade
from lab.spec.upgrade.shape import expansions, name_suffix, unlisted
from lab.spec.variables import substitute, variables_in

File = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None


def load_specs(file: File, name: str | None = None, overrides: Overrides = None) -> list[Spec]:
    """The spec called `name`, or the file's only one. There are several only if it has `spec_params`."""
    opened = SpecFile.open(file)
    return [build(opened, *found, overrides) for found in choose(opened, name, overrides)]


def load_spec(file: File, name: str | None = None, overrides: Overrides = None) -> Spec:
    return _only(SpecFile.open(file), name, overrides)


def spec_from_dict(raw: Any, overrides: Overrides = None, *, source: str = "spec") -> Spec:
    """`raw` is a bare spec, or a map that holds one. It is not changed."""
    with blaming(source):
        return _only(SpecFile.of(plain(raw), "run", None, source), None, overrides)


def with_values(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """`spec` with a value set at each dotted path. Defaults that were filled in stay as they are."""
    with warnings.catch_warnings(action="ignore"):  # they would come again for every trial
        return spec_from_dict(spec.to_dict(), values, source=spec.source)


def choose(file: SpecFile, name: str | None, overrides: Overrides) -> list[tuple[str, str, dict[str, Any]]]:
    """For each spec that `name` stands for: its key in the file, its name, and its values of `spec_params`."""
    with blaming(file.source):
        if name is None and len(file.specs) > 1:
            raise SpecError(f"holds {len(file.specs)} specs, so name one. {suggest('', file.specs)}")
        name = next(iter(file.specs)) if name is None else _as_spelled_in(file, name)
        known = list(file.specs)
        for key in [name] if name in file.specs else [key for key in file.specs if name.startswith(f"{key}_")]:
            expanded = expansions(key, file.specs[key], _plain_overrides(overrides))
            if found := [(key, full, values) for full, values in expanded.items() if name in (key, full)]:
                return found
            known += expanded
        raise SpecError(f"has no spec called {name!r}. {suggest(name, known)}")


def build(file: SpecFile, key: str, name: str, parameters: dict[str, Any], overrides: Overrides) -> Spec:
    """One of the specs that `choose` found."""
    source = f"{file.source} ({name})" if len(file.specs) > 1 or parameters else file.source
    with blaming(source):
        raw, given = file.specs[key], _plain_overrides(overrides)
        if not isinstance(raw, dict):
            raise SpecError(f"{key}: should be a spec, with the blocks agent and env (it is {raw!r:.60}).")
        used = variables_in(raw)
        variables = {key: value for key, value in given.items() if key in used}
        draft = Draft(plain(substitute(raw, variables | parameters)), file.folder)
        draft.raw.pop("$schema", None)
        if parameters:
            draft.raw["name"] = name
        elif isinstance(draft.raw.setdefault("name", name), str):
            draft.raw["name"] += name_suffix(variables)
        paths = {unlisted(key): value for key, value in given.items() if key not in used and _is_path(key, value)}
        draft.set_by_user = set(paths)
        _check_unused([key for key in given if key not in used and unlisted(key) not in paths], file, raw, source)
        upgrade(draft, lambda: _override(draft.raw, paths, file.folder))
        spec = resolve(draft.raw, folder=file.folder, source=source)
    for message in draft.messages():
        warnings.warn(f"{source}: {message}", SpecWarning, stacklevel=1)
    if draft.version:  # an upgrade has its own account of what a block ignores
        return replace(spec, implied_keys=_key_names(draft.raw) - _key_names([raw, paths]))
    warn_of(spec, chosen(spec, idle_in_blocks(spec)))
    return spec


def _key_names(value: Any) -> frozenset[str]:
    return frozenset(path.rpartition(".")[2] for path, _ in walk(value))


def _only(file: SpecFile, name: str | None, overrides: Overrides) -> Spec:
    found = choose(file, name, overrides)
    if len(found) > 1:
        names = suggest("", [full for _, full, _ in found])
        raise SpecError(f"{file.source}: spec_params: stands for {len(found)} specs, so name one. {names}")
    return build(file, *found[0], overrides)


def _as_spelled_in(file: SpecFile, name: str) -> str:
    """An accent can be stored in two ways that look alike."""
    alike = {unicodedata.normalize("NFC", key): key for key in file.specs}
    return name if name in file.specs else alike.get(unicodedata.normalize("NFC", str(name)), str(name))


def _plain_overrides(overrides: Overrides) -> dict[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise SpecError(f'overrides: should be a dict, such as {{"env.max_frame": 50000}} (it is {overrides!r:.60}).')
    return dict(plain(overrides or {}))


def _is_path(key: str, value: Any) -> bool:
    return "." in key or key in ("name", "search") or (key in SPEC_KEYS and isinstance(value, dict))


def _override(raw: dict[str, Any], paths: dict[str, Any], folder: Path | None) -> None:
    apply_overrides(raw, paths, folder)
    if missing := variables_in(raw):
        flags = " ".join(f"-s {variable}=VALUE" for variable in missing)
        variable, path = next(iter(missing.items()))
        raise SpecError(f"{path}: ${{{variable}}} has no value. Give {flags}.")


def _check_unused(keys: list[str], file: SpecFile, raw: dict[str, Any], source: str) -> None:
    """A variable of another spec in the file is harmless. Any other word is a mistake."""
    for key in keys:
        if key in variables_in(file.specs):
            warnings.warn(f"{source}: has no ${{{key}}}, so its value is not used.", SpecWarning, stacklevel=1)
            continue
        paths = {"env": "env.name", "max_frame": "env.max_frame", "seed": "meta.seed"}
        paths = {path.rpartition(".")[2]: unlisted(path) for path, _ in walk(raw) if "." in path} | paths
        hint = f"Did you mean {paths[key]!r}?" if key in paths else suggest(key, [*variables_in(raw), *paths.values()])
        hint = hint if hint.startswith("Did you mean") else "Give a whole path, such as agent.algorithm.gamma."
        raise SpecError(f"cannot set {key!r}: it is neither a dotted path nor a ${{variable}} of this spec. {hint}")
