"""Validates a spec in today's dialect, and fills in its defaults."""

import copy
import os
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from lab.algorithm.off_policy import OffPolicy
from lab.core import registry
from lab.core.errors import SpecError, blaming, suggest
from lab.core.options import Options, over_default
from lab.core.registry import Choice, options_of
from lab.core.secrecy import VARIABLE, is_secret
from lab.net.base import takes_default_init
from lab.net.options import CriticOptions, SharedBodyOptions, TrainingOptions
from lab.spec.env_options import EnvOptions
from lab.spec.imports import locate_imports, run_imports
from lab.spec.messages import explain, hint, shown, with_home
from lab.spec.meta_options import MetaOptions
from lab.spec.plain import walk
from lab.spec.released import complete_released, defaults_of_1_1
from lab.spec.spec import Spec
from lab.spec.study_options import StudyOptions, complete_from_study

Model = TypeVar("Model", bound=Options)
SPEC_KEYS = ("name", "agent", "env", "meta", "search", "study")
AGENT_KEYS = {"algorithm": "name", "memory": "name", "net": "type", "critic_net": "type"}
"""Each part, and the key that names its class."""
_READ_LATE = r"\b(kwargs|wrappers|trackers|demos|notes)(\b|__)"
CRITIC_INHERITS = ("optim_spec", "lr_scheduler_spec", "clip_grad_val")


def resolve(raw: Any, *, folder: Path | None = None, source: str = "spec") -> Spec:
    """`folder` is what relative paths in the spec start from. `raw` is not changed."""
    with blaming(source):
        return _resolve(copy.deepcopy(raw), folder or Path.cwd(), source)


def _resolve(raw: Any, folder: Path, source: str) -> Spec:
    raw = _block(raw, "", SPEC_KEYS)
    name = raw.get("name", "run")
    if not isinstance(name, str) or not name.strip():
        raise SpecError("name: should be some text.")
    _locate_other_demos(raw, folder)
    _check_environment_variables(raw)
    study = raw.get("study")
    named = complete_from_study(raw, validate(StudyOptions, study, "study"), folder) if study else []
    agent = _block(raw.get("agent"), "agent", (*AGENT_KEYS, "demos"))
    complete_released(agent, raw.get("env"), _block(raw.get("meta"), "meta").get("defaults") == "1.1")
    env = validate(EnvOptions, _block(raw.get("env"), "env"), "env")

    written_meta = _block(raw.get("meta"), "meta")
    meta = validate(MetaOptions, written_meta, "meta")
    envs = (env, validate(EnvOptions, env.for_evaluation(meta.eval.env), "meta.eval.env"))
    _check_score(meta, envs[1])
    named = [*envs[0].names, *envs[1].names, *named]
    imports = locate_imports(meta.imports, named, folder)
    run_imports(imports)

    given = _named(agent.get("algorithm"), "agent.algorithm", "name")
    _, algorithm_class = _find("algorithm", given, "agent.algorithm", "name")
    meta = validate(
        MetaOptions, algorithm_class.defaults(env.num_envs, env.max_frame).get("meta", {}) | written_meta, "meta"
    )
    frames = -(-env.max_frame // (meta.max_session if meta.distributed else 1))
    defaults, written_eval = algorithm_class.defaults(env.num_envs, frames), written_meta.get("eval") or {}
    evaluation: dict[str, Any] = {"frequency": max(1, frames // 10)}
    if meta.defaults == "1.1":
        defaults, evaluation["max_t"] = defaults_of_1_1(defaults), 30_000

    algorithm = _choose("algorithm", given, defaults.get("algorithm", {}), "agent.algorithm", "name", Options)
    net, critic_net = _nets(agent, algorithm, defaults.get("net", {}), defaults.get("critic_net", {}))
    trackers = tuple(
        _choose(
            "tracker", _named(entry, f"meta.trackers[{index}]", "name"), {}, f"meta.trackers[{index}]", "name", Options
        )
        for index, entry in enumerate(meta.trackers)
    )
    filled: dict[str, Any] = {"imports": imports}
    if "log_frequency" not in written_meta:
        filled["log_frequency"] = max(1, frames // 100)
    filled["eval"] = meta.eval.model_copy(update={key: x for key, x in evaluation.items() if key not in written_eval})
    if meta.init_from:
        filled["init_from"] = str(
            (folder / meta.init_from if _exists(folder / meta.init_from) else Path(meta.init_from)).absolute()
        )
    memory = _memory(agent, algorithm, defaults.get("memory", {}))
    spec = Spec(
        name,
        algorithm,
        memory,
        net,
        critic_net,
        env,
        meta.model_copy(update=filled),
        trackers,
        raw.get("search"),
        source,
        study=raw.get("study"),
        written=raw,
        net_was_named="type" in _named(agent.get("net"), "agent.net", "type"),
        demos=_demos(agent.get("demos"), folder),
    )
    if spec.demos and not issubclass(algorithm_class, OffPolicy):
        raise SpecError(
            f"agent.demos: {algorithm.name} cannot learn from demonstrations. Use an off-policy algorithm, or train BC "
            "on them and set meta.init_from."
        )
    return spec


def _check_environment_variables(raw: dict[str, Any]) -> None:
    """Elsewhere a value has to be stored, or the run could not say what it did."""
    for path, value in walk(raw):
        if isinstance(value, str) and VARIABLE.search(value) and not (re.search(_READ_LATE, path) or is_secret(path)):
            raise SpecError(
                f"{path}: an environment variable is never stored, so it can stand only in the kwargs of an env or a "
                "wrapper, in agent.demos, in a tracker's options, and for a secret. Give this value with -s."
            )


def _locate_other_demos(raw: dict[str, Any], folder: Path) -> None:
    """Those that a search or a study names. Their specs are resolved without the folder."""
    for _, block in walk([raw.get("search"), raw.get("study")]):
        for key, value in list(block.items()) if isinstance(block, dict) else ():
            if re.fullmatch(r"(agent\.)?demos(__\w+)?", str(key)):
                block[key] = (
                    [_demos(one, folder) for one in value] if isinstance(value, list) else _demos(value, folder)
                )


def _demos(source: Any, folder: Path) -> str | None:
    """A path becomes absolute. Anything else may be a Minari dataset's id."""
    if source is None:
        return None
    if not isinstance(source, str) or not source.strip():
        raise SpecError(
            f"agent.demos: should be a Minari dataset's id or path, or an .npz, HDF5, CSV or Parquet file "
            f"(it is {shown(source)})."
        )
    paths = (base / os.path.expanduser(source) for base in (folder, Path()))  # noqa: PTH111 (never raises)
    return next((str(path.absolute()) for path in paths if _exists(path)), source)


def _check_score(meta: MetaOptions, env: EnvOptions) -> None:
    name, keys = meta.score.name, (*env.log_info, "is_success", "win", "loss")
    known = ["return", "length", *["env_return"] * bool(env.wrappers), *(f"info.{key}" for key in keys)]
    if name not in known:
        fix = f"Add {name[5:]!r} to env.log_info." if name.startswith("info.") else suggest(name, known)
        raise SpecError(f"meta.score: {name!r} is no column of eval.csv. {fix}")
    if meta.score != type(meta.score)() and not meta.eval.episodes:
        raise SpecError("meta.score: is a column of eval.csv, and meta.eval.episodes is 0. Turn evaluation on.")


def _memory(agent: dict[str, Any], algorithm: Choice, defaults: dict[str, Any]) -> Choice | None:
    given, kinds = _named(agent.get("memory"), "agent.memory", "name"), algorithm.cls.memory_kinds
    if not kinds:
        if given:
            raise SpecError(f"agent.memory: {algorithm.name} has no memory. Remove this block.")
        return None
    given = {"name": defaults.get("name")} | given
    name, cls = _find("memory", given, "agent.memory", "name")
    if cls.kind not in kinds:
        fitting = [other for other, memory in registry.components("memory").items() if memory.kind in kinds]
        raise SpecError(f"agent.memory.name: {algorithm.name} cannot learn from {name}. Use {' or '.join(fitting)}.")
    return _choose("memory", given, defaults, "agent.memory", "name", algorithm.cls.MemoryOptions)


def _nets(
    agent: dict[str, Any], algorithm: Choice, defaults: dict[str, Any], critic_defaults: dict[str, Any]
) -> tuple[Choice | None, Choice | None]:
    keys = algorithm.cls.NetOptions
    given, critic = (_named(agent.get(key), f"agent.{key}", "type") for key in ("net", "critic_net"))
    if keys is None:
        if given or critic:
            raise SpecError(
                f"agent.{'net' if given else 'critic_net'}: {algorithm.name} has no net. Remove this block."
            )
        return None, None
    net = _choose("net", {"type": defaults.get("type", "MLPNet")} | given, defaults, "agent.net", "type", keys)
    if not critic:
        return net, None
    if not issubclass(keys, CriticOptions) or (isinstance(net.added, SharedBodyOptions) and net.added.shared):
        raise SpecError(f"agent.critic_net: this {algorithm.name} has no separate critic. Remove this block.")
    if critic.get("batch_norm"):  # it stands in for the renormalisation that an algorithm may ask for
        critic_defaults = critic_defaults | {"batch_renorm": False}
    inherited = defaults | net.added.model_dump(mode="json", include=set(CRITIC_INHERITS)) | critic_defaults
    return net, _choose("net", {"type": net.name} | critic, inherited, "agent.critic_net", "type", TrainingOptions)


def _choose(
    kind: registry.Kind, given: dict[str, Any], defaults: dict[str, Any], path: str, key: str, added: type[Model]
) -> Choice[Model]:
    name, cls = _find(kind, given, path, key)
    own = options_of(cls)
    known = (*own.model_fields, *added.model_fields)
    values = {field: value for field, value in defaults.items() if field in known}
    values = {key: added.model_fields[key].default for key in own.model_fields if key in added.model_fields} | values
    nulls = [field for field, declared in own.model_fields.items() if declared.default is None]
    values = {field: x for field, x in defaults.get("in_place_of_null", {}).items() if field in nulls} | values
    if kind == "net" and not (takes_default_init(cls) or defaults.get("any_init")):
        values.pop("init_fn", None)
    values |= {field: over_default(value, values.get(field)) for field, value in given.items() if field != key}
    for field in (field for field in values if field not in known):
        where = f"{path}.{field}"
        raise SpecError(f"{where}: {with_home(field, f'unknown key. {suggest(field, known)}', where)}")
    shares = [{field: values[field] for field in model.model_fields if field in values} for model in (own, added)]
    return Choice(name, cls, validate(own, shares[0], path), validate(added, shares[1], path))


def validate(model: type[Model], values: dict[str, Any], path: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise SpecError(explain(error, path)) from None


def _find(kind: registry.Kind, given: dict[str, Any], path: str, key: str) -> tuple[str, Any]:
    if given.get(key) is None:
        raise SpecError(f"{path}.{key}: is required. {suggest('', registry.components(kind))}")
    try:
        return registry.find(kind, given[key])
    except ValueError as error:
        raise SpecError(f"{path}.{key}: {error}") from None


def _named(value: Any, path: str, key: str) -> dict[str, Any]:
    return {key: value} if isinstance(value, str) else _block(value, path)


def _block(value: Any, path: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise SpecError(f"{path or 'the spec'}: should be a block of keys (it is {shown(value)}).{hint(path)}")
    for key in value:
        if keys and key not in keys:
            where = f"{path}.{key}" if path else key
            fix = f"Did you mean 'agent.{key}'?" if key in (*AGENT_KEYS, "demos") else suggest(key, keys)
            raise SpecError(f"{where}: {with_home(key, f'unknown key. {fix}', where)}")
    return value


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False
