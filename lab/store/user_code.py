"""Takes the snapshot of a run's code, keeps it in imports/ and in policy files, and brings it back.

A spec names parts. Those that its imports register come back with their files. The others are the caller's, as from a
notebook, and are written into one more file, SCRIPT. Each file and part counts as the agent's code or as the env's.
"""

import contextlib
import dataclasses
import json
import logging
import re
import sys
from collections.abc import Collection, Iterator
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import gymnasium as gym

from lab.core import registry, sources
from lab.core.code_files import SCRIPT, callers_module, digest, module_name
from lab.core.errors import SpecError, describe
from lab.core.hashing import hash_of, script_folder
from lab.core.scripts import Script, Unstorable
from lab.core.snapshot import RECORDED, Snapshot, of_disk, run_imports
from lab.store.files import write_atomic
from lab.store.records import read_record

log = logging.getLogger("lab")
_POLICY_DATA = 2**20
"""Each policy file has a copy of the env's data files if they come to no more bytes than this."""
_DEFINE = "{} could not be stored with this run, and {} is not defined as it was then. Define it as it was."
_ROLES = ("agent", "env")
_ENV_KINDS = ("env", "array_env", "wrapper", "object", "id", "main")


class _SpecPart(NamedTuple):
    """A registered class, an env id (of kind "id") or a name of `__main__` (of kind "main")."""

    kind: str
    name: str
    thing: Any

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.name}"


def take_snapshot(spec: dict[str, Any], code: Snapshot | None = None) -> Snapshot:
    """All of the user's code that this spec can reach. At a resume, `code` is the run's, and gains what it lacks."""
    imports, text = spec["meta"]["imports"], json.dumps(spec | {"name": "", "meta": spec["meta"] | {"notes": ""}})
    words = sorted({json.loads(word) for word in re.findall(r'"(?:[^"\\]|\\.)*"', text)})
    with code or of_disk(imports) as code:
        run_imports(imports)
        trackers: set[tuple[Any, str]] = {("tracker", block["name"]) for block in spec["meta"]["trackers"]}
        for kind, name in agent_parts(spec) | trackers:
            if name not in registry.components(kind):
                raise SpecError(
                    f"meta.imports: only another spec's imports register the {kind} {name!r}. Add its file."
                )
        own: dict[str, list[str]] = {role: [] for role in _ROLES}  # the files of each
        for word in words:
            names_an_id, module = re.fullmatch(r"[\w.]+:.+-v\d+", word), word.partition(":")[0]
            if (names_an_id or re.fullmatch(sources.CLASS_NAME, word)) and (found := code.reach([module])):
                own["env"] += found
                if names_an_id:
                    with contextlib.suppress(Exception, SystemExit):  # making the env reports it
                        code.module(module)
        parts, new = list(_named(words, code)), []
        for part in parts:
            made_by = part.thing.entry_point if part.kind == "id" else part.thing
            modules = [getattr(base, "__module__", "") for base in getattr(made_by, "__mro__", [made_by])]
            own[_role(part.kind)] += code.reach([made_by.partition(":")[0]] if isinstance(made_by, str) else modules)
            if _is_callers(part, code):  # it may name others, as in `gym.make(id)`
                inner = _named(sources.strings(_hash(part, _script_folder(code))[1]), code)
                parts += [other for other in inner if all(other.key != known.key for known in parts)]
                new += [part] * (part.key not in code.hashes)
        _store_script(new, code, own)
        code.live = [part for part in parts if part.key in (code.hashes if _needed(code) else code.unstored)]
        if not code.sealed:
            own["env"] += code.add_data(json.dumps([spec["env"], spec["meta"]["eval"], spec.get("study")]).encode())
            own["agent"] += code.add_data(json.dumps(spec["agent"] | {"demos": None}).encode())
        _fingerprint(code, own, new_data=not code.sealed)
    code.sealed = True
    return code


def agent_parts(spec: dict[str, Any]) -> set[tuple[Any, str]]:
    """The kind and name of its algorithm, memory and nets."""
    blocks = {key: block for key, block in spec["agent"].items() if block and isinstance(block, dict)}
    return {("net", block["type"]) if key.endswith("net") else (key, block["name"]) for key, block in blocks.items()}


def _named(words: Collection[str], code: Snapshot) -> Iterator[_SpecPart]:
    """The agent's parts come first, so that a policy can be rebuilt where its env cannot."""
    known = {word.strip().lower() for word in words}
    for kind in sorted(registry.KINDS, key=_ENV_KINDS.__contains__):
        if any(key[0] == kind for key in (*registry.callers, *code.classes)):
            found = registry.components(kind)
            added = sorted(found.keys() - registry.shipped(kind).keys())
            yield from (_SpecPart(kind, name, found[name]) for name in added if name.lower() in known)
    for module, _, name in (word.rpartition(":") for word in sorted(words)):
        if module == "__main__" and hasattr(code.module(module), name):
            yield _SpecPart("main", name, getattr(code.module(module), name))
        elif entry := gym.registry.get(name):
            home, _, short = str(entry.entry_point).partition(":")
            made_by = getattr(code.module(home), short, None) if home == "__main__" else None
            yield _SpecPart("id", name, dataclasses.replace(entry, entry_point=made_by or entry.entry_point))


def _is_callers(part: _SpecPart, code: Snapshot) -> bool:
    """Whether the spec's imports alone would not bring it back."""
    kind, name, thing = part
    if kind != "id":
        return (kind, name) not in code.classes and not (kind == "main" and SCRIPT in code.done)
    gymnasiums = f'"{name}"'.encode() in (sources.read(gym.envs.__file__) or b"")
    return not (name in code.env_ids or gymnasiums or str(thing.entry_point).startswith("ale_py"))


def _store_script(parts: list[_SpecPart], code: Snapshot, own: dict[str, list[str]]) -> None:
    """A part that cannot be stored still trains, and reaches other processes in a pickle of all the parts."""
    folder, earlier = _script_folder(code), code.files.get(SCRIPT, b"")
    stored: list[_SpecPart] = []
    for part in parts:
        with Snapshot():  # as the caller sees things
            try:
                code.files[SCRIPT] = earlier + _script([*stored, part], code)
                code.origins[SCRIPT] = str(folder / SCRIPT)
                stored.append(part)
            except Exception as error:
                code.unstored.append(part.key)
                log.log(
                    logging.DEBUG if part.kind == "tracker" else logging.WARNING,
                    "%s cannot be stored with the run: %s. It trains, but to resume the run or use its policy in a "
                    "new process, define the script's classes there first. To store it, move it to a file that "
                    "meta.imports names.",
                    *(part.name, error if isinstance(error, Unstorable) else describe(error)),
                )
            code.hashes[part.key], text = _hash(part, folder)
        own[_role(part.kind)] += [*code.reach(sources.modules_named(text, [], folder)), *code.add_data(text, [folder])]
    if stored and not earlier:
        code.reach([module_name(SCRIPT)])
        with code:
            if code.are_the_callers() or _needed(code):
                code.done[SCRIPT] = None  # so the caller's own objects train, in this process and in forked ones
            code.run([SCRIPT])


def _script(parts: list[_SpecPart], code: Snapshot) -> bytes:
    """Raises unless it rebuilds them."""
    script = Script(folder := _script_folder(code))
    for part in parts:
        script.add(*part)
    for name in sources.modules_named(source := bytes(script), [], folder):
        for key in filter(None, map(code.key_of, sources.prefixes(name))):
            if module_name(key) in sys.modules and not callers_module(key, code.origins[key]):
                raise Unstorable(f"it uses another {key} than the spec does")
    if script.defines:
        Snapshot({SCRIPT: source}, {SCRIPT: str(folder / SCRIPT)}).run([SCRIPT])
    return source


def _script_folder(code: Snapshot) -> Path:
    return script_folder(code.origins.get(SCRIPT))


def _role(kind: str) -> str:
    return "env" if kind in _ENV_KINDS else "agent"


def _hash(part: _SpecPart, folder: Path) -> tuple[str, bytes]:
    """Of what only the caller has of it, which is "" if it lies whole in a file. Also returns its own script."""
    entry = getattr(part.thing, "entry_point", None)
    if isinstance(entry, str) and not entry.startswith("gymnasium.") and not sources.home_of(entry.split(":")[0], None):
        return "", b""  # an installed package's id
    return hash_of(*part, folder)


def _fingerprint(code: Snapshot, own: dict[str, list[str]], new_data: bool) -> None:
    """Adds the files in `own` to the agent's and the env's. A file that neither reaches counts as the agent's."""
    for role, keys in own.items():
        keys += [key for key in code.fingerprints.get(role, ()) if key in code.files]
    for key in (key for key in code.code if new_data and key != SCRIPT):
        data = list(code.add_data(code.files[key], [Path(code.origins[key]).parent, code.root_of(key)]))
        for keys in own.values():
            keys += data * (key in keys)
    own["agent"] += [key for key in code.files if key not in own["env"]]
    code.fingerprints = {role: {k: digest(code.files[k]) for k in keys if k != SCRIPT} for role, keys in own.items()}
    for key, hashed in code.hashes.items():
        kind, _, name = key.partition(":")
        in_a_file = kind == "id" and any(name.encode() in x for file, x in code.files.items() if file != SCRIPT)
        if hashed and kind != "tracker" and not in_a_file:
            code.fingerprints[_role(kind)][name] = hashed


def keep_code(run: Path, code: Snapshot, record: dict[str, Any]) -> None:
    """Brings imports/ and `record`, the content of run.json, up to this snapshot. Earlier copies stay."""
    changes = record.setdefault("code_changes", [])
    for name, content in code.files.items():
        if (before := sources.read(copy := run / "imports" / name)) is not None:
            if digest(before) == digest(content):
                continue
            write_atomic(run / (kept := f"imports/earlier-{len(changes) + 1}/{name}"), before, sync=True)
            changes.append({"file": name, "time": datetime.now().astimezone().isoformat(), "kept": kept})
            text = "%s has changed since this run last trained, so its results mix two versions. The other is in %s."
            log.warning(text, name, kept)
        write_atomic(copy, content, sync=True)
    record |= {"code": code.fingerprints, "snapshot": code.to_dict()}


def resumed_code(run: Path, edited: bool) -> Snapshot:
    """The code that a run began with. With `edited`, each file that is still there is taken as it is now."""
    code, flag = _stored_code(run), "--edited-code (edited_code=True in Python)"
    redefined = _redefined(code, code.hashes)
    if _needed(code) and not (edited and redefined):
        # All come from the caller, or a stored class would have its own copy of a variable that they share.
        same = {part.name for part in _callers(code.hashes)}.difference(redefined)
        for kind, name in (key.split(":", 1) for key, hashed in code.hashes.items() if hashed):
            if name not in same and kind != "tracker":
                raise SpecError(_DEFINE.format(_needed(code)[0].partition(":")[2], name))
        code.done[SCRIPT] = None
    if edited:
        for key, origin in list(code.origins.items()):
            code.add(key, Path(origin))
        if redefined:
            code.files.pop(SCRIPT, None)
            code.hashes, code.unstored = {}, []
        earlier = {role: [key for key in code.fingerprints.get(role, ()) if key in code.files] for role in _ROLES}
        _fingerprint(code, {role: code.reach(map(module_name, keys)) for role, keys in earlier.items()}, new_data=True)
        return code
    for name, hashed in (entry for role in code.fingerprints.values() for entry in role.items()):
        if name in code.origins and (name not in code.files or digest(code.files[name]) != hashed):
            raise SpecError(
                f"{run / 'imports' / name}: is not as the run stored it. Restore it, or resume with {flag}."
            )
    if names := [*code.changed(), *redefined]:
        text = "%s changed since this run began, and it goes on with its own copy. To take the edits, resume with %s."
        log.warning(text, ", ".join(names), flag)
    return code


def _callers(keys: Collection[str]) -> list[_SpecPart]:
    """Those of these parts that the caller now defines."""
    with Snapshot() as bare:
        words = [f"__main__:{name}" if kind == "main" else name for kind, name in (key.split(":", 1) for key in keys)]
        return [part for part in _named(words, bare) if part.key in keys]


def _redefined(code: Snapshot, keys: Collection[str]) -> list[str]:
    """The names of those that it defines otherwise than the run had them."""
    with Snapshot():
        return [part.name for part in _callers(keys) if _hash(part, _script_folder(code))[0] != code.hashes[part.key]]


def _needed(code: Snapshot) -> list[str]:
    """The parts that it cannot do without, and that only the caller has."""
    return [key for key in code.unstored if not key.startswith("tracker:")]


def require_same_unstored(code: Snapshot) -> None:
    for name in _redefined(code, _needed(code)) if _needed(code) else ():
        raise SpecError(_DEFINE.format(name, name))


def _stored_code(run: Path) -> Snapshot:
    record, folder = read_record(run / "run.json"), run / "imports"
    if not (kept := record.get("snapshot")):  # formats 1 and 2 have the files, and the paths in the spec
        imports = [
            Path(x) for x in read_record(run / "spec.json").get("meta", {}).get("imports", []) if x.endswith(".py")
        ]
        homes = {PureWindowsPath(entry).name: entry.parent for entry in imports}
        keys = [path.relative_to(folder).as_posix() for path in folder.glob("**/*.py")]
        usual = imports[0].parent if imports else Path.cwd()
        places = {key: homes.get(key) or sources.home_of(module_name(key), usual) or usual for key in keys}
        kept = {"origins": {key: str(places[key] / key) for key in keys if not key.startswith("earlier-")}}
    files = {key: content for key in kept["origins"] if (content := sources.read(folder / key)) is not None}
    return Snapshot(files, **{key: kept[key] for key in RECORDED if key in kept}, sealed=True)


def for_policy(code: Snapshot) -> dict[str, Any]:
    data = {key for key in code.files if not key.endswith(".py") and key not in code.fingerprints.get("agent", ())}
    left_out = data if sum(len(code.files[key]) for key in data) > _POLICY_DATA else ()
    # As text, since torch's safe reader refuses empty bytes.
    return code.to_dict() | {
        "files": {key: x.decode("latin-1") for key, x in code.files.items() if key not in left_out}
    }


def of_policy(kept: dict[str, Any] | None, run: Path | None) -> Snapshot:
    """It borrows no module from the caller, who may change that later. Policies of formats 1 and 2 hold no code."""
    code = _stored_code(run) if run else Snapshot()
    if kept:
        files = {key: x for key, x in code.files.items() if key in kept["origins"]}
        files |= {key: text.encode("latin-1") for key, text in kept["files"].items()}
        code = Snapshot(files, **{key: kept[key] for key in RECORDED}, sealed=True)
    code.borrows = False
    return code
