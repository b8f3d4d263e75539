"""From a file or a dict to specs: find, choose, fill in variables, override, upgrade, resolve."""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import gymnasium
import pydash

from lab.core import registry
from lab.core.errors import SpecError, blaming, suggest, warn
from lab.core.shipped import shipped_folder
from lab.spec.objects import Namer
from lab.spec.overrides import set_paths, substitute, swapped_blocks, variables_in
from lab.spec.plain import plain, walk
from lab.spec.read import SUFFIXES, read_file
from lab.spec.released import complete_saved
from lab.spec.resolve import SPEC_KEYS, locate_files, resolve, validated
from lab.spec.slm.draft import Draft
from lab.spec.slm.upgrade import expansions, name_suffix, reshape, translate, unlisted
from lab.spec.spec import Spec
from lab.spec.unused import unused_in, warn_of_unused

File = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None
_ALGORITHMS_OWN = ("meta.distributed", "env.normalize_obs", "env.normalize_reward")
"""Keys outside `agent` whose defaults come from the algorithm."""


class SpecFile:
    """A map from names to specs, or one bare spec, with the overrides that apply to each."""

    def __init__(self, content: Any, default_name: str, folder: Path | None, source: str, overrides: Overrides) -> None:
        if not isinstance(content, dict):
            raise SpecError(f'{source}: should be a block of keys, such as {{"my_run": {{"agent": ..., "env": ...}}}}.')
        specs = {key: value for key, value in content.items() if key != "$schema" and not key.startswith("_")}
        if any(isinstance(entry, dict) and "n_timesteps" in entry for entry in (content, *specs.values())):
            raise SpecError(
                f"{source}: is a file of the RL Zoo, and not a spec. docs/sb3.md translates each of its keys."
            )
        blocks = (specs[key] for key in ("agent", "env", "meta") if key in specs)
        if not all(isinstance(block, dict) and "agent" in block for block in blocks):  # or they are names of specs
            specs = {name if isinstance(name := specs.get("name"), str) else default_name: specs}
        if not specs:
            raise SpecError(f"{source}: holds no spec. Add one, with a name that does not start with _.")
        with blaming(source):
            self.specs, self.folder, self.source, self.given = specs, folder, source, _plain_overrides(overrides)

    @classmethod
    def open(cls, file: File, overrides: Overrides) -> "SpecFile":
        if _names_an_env(source := os.fspath(file)):
            if (code := source.rpartition(":")[0]).endswith(".py") and not os.path.isfile(code):  # noqa: PTH113
                beside = map(str, Path().glob("*.py"))
                raise SpecError(f"{code}: there is no such file. {suggest(code, beside, 'Give its path from here.')}")
            return cls({"env": {"name": source}}, re.split("[:/]", source)[-1], None, source, overrides)
        path = _locate(source)
        # Nobody's files lie beside a shipped spec.
        folder = Path.cwd() if path.absolute() in shipped_specs().values() else path.absolute().parent
        return cls(read_file(path, source), path.stem, folder, source, overrides)

    def choose(self, name: str | None) -> list[tuple[str, str, dict[str, Any]]]:
        """For each spec that `name` stands for: its key in the file, its name, and its values of `spec_params`."""
        with blaming(self.source):
            if name is None and len(self.specs) > 1:
                raise SpecError(f"holds {len(self.specs)} specs, so name one. {suggest('', self.specs)}")
            name, known = next(iter(self.specs)) if name is None else str(name), list(self.specs)
            if name not in known:  # an accent can be stored in two ways that look alike
                name = next((key for key in known if normalize("NFC", key) == normalize("NFC", name)), name)
            for key in [name] if name in known else [key for key in known if name.startswith(f"{key}_")]:
                expanded = expansions(key, self.specs[key], self.given)
                if found := [(key, full, values) for full, values in expanded.items() if name in (key, full)]:
                    return found
                known += expanded
            raise SpecError(f"has no spec called {name!r}. {suggest(name, known)}")

    def only(self, name: str | None) -> Spec:
        if len(found := self.choose(name)) > 1:
            names = suggest("", [full for _, full, _ in found])
            raise SpecError(f"{self.source}: spec_params: stands for {len(found)} specs, so name one. {names}")
        return self.build(*found[0])

    def build(self, key: str, name: str, parameters: dict[str, Any]) -> Spec:
        """One of the specs that `choose` found."""
        source = f"{self.source} ({name})" if len(self.specs) > 1 or parameters else self.source
        with blaming(source):
            if not isinstance(raw := self.specs[key], dict):
                raise SpecError(f"{key}: should be a spec, with the blocks agent and env (it is {raw!r:.60}).")
            variables = {word: self.given[word] for word in variables_in(raw) if word in self.given}
            paths = _paths(
                {word: x for word, x in self.given.items() if word not in variables}, raw, self.specs, source
            )
            draft = Draft(plain(substitute(raw, variables | parameters)), self.folder)
            draft.raw.pop("$schema", None)
            if parameters:
                draft.raw["name"] = name
            elif isinstance(draft.raw.setdefault("name", name), str):
                draft.raw["name"] += name_suffix(variables)
            reshape(draft)
            complete_saved(draft.raw)
            if swapped_blocks(draft.raw, paths):
                with contextlib.suppress(SpecError):  # a spec that needs its overrides to be valid was not saved
                    if (before := resolve(draft.raw, folder=self.folder)).is_filled_in:
                        _forget_swapped_defaults(draft.raw, paths, before)
            spec = _resolved(draft, paths, source)
        for message in draft.messages():
            warn(source, message)
        if draft.version:  # an upgrade has its own account of what a block ignores
            now, written = ({at.rpartition(".")[2] for at, _ in walk(tree)} for tree in (draft.raw, [raw, paths]))
            return replace(spec, implied_keys=frozenset(now - written))
        warn_of_unused(spec, unused_in(spec.blocks()))
        return spec


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("shipped_specs", "specs").glob("*.json"))}


def load_specs(file: File, name: str | None = None, overrides: Overrides = None) -> list[Spec]:
    """The spec called `name`, or the file's only one. There are several only if it has `spec_params`."""
    opened = SpecFile.open(file, overrides)
    return [opened.build(*found) for found in opened.choose(name)]


def load_spec(file: Any, name: str | None = None, overrides: Overrides = None) -> Spec:
    """From a file, a dict or an env's name."""
    with blaming(source := "spec"):
        namer, is_file = Namer(), isinstance(file, str | os.PathLike)
        given = plain(overrides, namer) if isinstance(overrides, Mapping) else overrides
        content = None if is_file else plain(file, namer)
    opened = SpecFile.open(file, given) if is_file else SpecFile(content, "run", None, source, given)
    spec = opened.only(name)
    return replace(spec, names=tuple(namer.names.values())) if namer.names else spec


def spec_from_dict(raw: Any, overrides: Overrides = None, *, source: str = "spec") -> Spec:
    """`raw` is a bare spec, or a map that holds one. It is not changed."""
    with blaming(source):
        return SpecFile(plain(raw, Namer()), "run", None, source, overrides).only(None)


def with_values(spec: Spec, values: Mapping[str, Any], derived: Collection[str] = ()) -> Spec:
    """`spec` with a value set at each dotted path, and with no warnings, which would come again for every trial.

    Defaults that were filled in stay as they are, but for the `derived` ones, which are worked out afresh.
    """
    with blaming(spec.source):
        paths = _paths(_plain_overrides(values), raw := spec.without(derived), {}, spec.source)
        _forget_swapped_defaults(raw, paths, spec)
        return _resolved(Draft(raw), paths, spec.source)


def _resolved(draft: Draft, paths: dict[str, Any], source: str) -> Spec:
    draft.set_by_user = set(paths)
    set_paths(draft.raw, paths)
    if missing := variables_in(draft.raw):
        flags = " ".join(f"-s {variable}=VALUE" for variable in missing)
        variable, path = next(iter(missing.items()))
        raise SpecError(f"{path}: ${{{variable}}} has no value. Give {flags}.")
    locate_files(draft.raw, draft.folder)
    translate(draft)
    return validated(draft.raw, source)


def _forget_swapped_defaults(raw: dict[str, Any], paths: dict[str, Any], spec: Spec) -> None:
    """A component that is swapped for another takes its defaults with it. `raw` is `spec`, filled in."""
    blocks = swapped_blocks(raw, paths)
    common = list(filter(spec.is_default, _ALGORITHMS_OWN)) if "agent.algorithm" in blocks else []
    for path in (*spec.default_paths(*blocks), *common):
        pydash.unset(raw, path)


def _plain_overrides(overrides: Overrides) -> dict[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise SpecError(f'overrides: should be a dict, such as {{"env.max_frame": 50000}} (it is {overrides!r:.60}).')
    return dict(plain(overrides or {}))


def _paths(given: dict[str, Any], raw: dict[str, Any], specs: dict[str, Any], source: str) -> dict[str, Any]:
    """The overrides that are paths. A variable of another of the file's `specs` is harmless. Any other word is not."""
    paths = {}
    for key, value in given.items():
        if "." in key or key in ("name", "search") or (key in SPEC_KEYS and isinstance(value, dict)):
            paths[unlisted(key)] = value
        elif key in variables_in(specs):
            warn(source, f"has no ${{{key}}}, so its value is not used.")
        else:
            known = {path.rpartition(".")[2]: unlisted(path) for path, _ in walk(raw) if "." in path}
            known |= {"env": "env.name", "max_frame": "env.max_frame", "seed": "meta.seed"}
            words = [*variables_in(raw), *known.values()]
            fix = suggest(known.get(key, key), words, "Give a whole path, such as agent.algorithm.gamma.")
            raise SpecError(f"cannot set {key!r}: it is neither a dotted path nor a ${{variable}} of this spec. {fix}")
    return paths


def _names_an_env(word: str) -> bool:
    """A Gymnasium id, `module:Class` or `file.py:Class`. A file of that name comes first."""
    known = word in gymnasium.registry or word in registry.components("env")
    return (known or bool(re.search(r"(-v\d+|\w:\w+)$", word))) and not os.path.isfile(word)  # noqa: PTH113


def _locate(file: str) -> Path:
    # The os.path functions answer False for an impossible name, where Path's raise.
    path = Path(os.path.expanduser(file) if "\0" not in file else file)  # noqa: PTH111
    if file.endswith(".py"):
        raise SpecError(f"{file}: is Python, and not a spec. To train on an env in it, write {file}:ClassName.")
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if os.path.exists(path) and not is_folder:  # noqa: PTH110
        return path
    shipped = shipped_specs()
    if (name := file.removeprefix("specs/").removesuffix(".json")) in shipped:
        return shipped[name]
    if is_folder:
        saved = f" To use that run's spec, give {path / 'spec.json'}." if (path / "spec.json").is_file() else ""
        raise SpecError(f"{file}: is a folder, not a spec file.{saved}")
    others = path.parent.glob("*") if os.path.isdir(path.parent) else ()  # noqa: PTH112
    beside = [str(other) for other in others if other.suffix in SUFFIXES]
    hint = suggest(file, [*beside, *shipped], "The list mode shows the shipped specs.")
    raise SpecError(f"{file}: there is no such file, and no shipped spec of that name. {hint}")
