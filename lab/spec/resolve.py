"""Validates a spec in today's dialect, and fills in its defaults."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import pydash
from pydantic_core import PydanticUndefined

from lab.algorithm.base import AlgorithmOptions
from lab.algorithm.off_policy import OffPolicy
from lab.core import registry
from lab.core.errors import SpecError, blaming, suggest
from lab.core.options import Options, over_defaults
from lab.core.registry import Choice, options_of
from lab.core.secrecy import VARIABLE, is_secret
from lab.core.snapshot import run_imports
from lab.env.options import EnvOptions
from lab.net.base import takes_default_init
from lab.net.options import CriticOptions, SharedBodyOptions, TrainingOptions
from lab.spec.auto import Recipe, choose, is_auto
from lab.spec.imports import locate_imports
from lab.spec.messages import key_refusal, validate, value_refusal
from lab.spec.meta_options import MetaOptions, StudyOptions
from lab.spec.plain import walk
from lab.spec.released import complete_saved, earlier_defaults
from lab.spec.spec import AGENT_KEYS, Spec

SPEC_KEYS = ("name", "agent", "env", "meta", "search", "study")
_CRITIC_INHERITS = ("optim_spec", "lr_scheduler_spec", "clip_grad_val")
_ENV_BLOCKS = ("env", "meta.eval.env", "meta.test.env")
_READ_LATE = r"\b(kwargs|wrappers|trackers|demos|notes)(\b|__)"
_NAMES_A_FILE = r"(search\.|study\..*)?(agent\.demos(__\w+)?|meta\.init_from)"
_MAY_NAME_A_CLASS = r"(meta\.(eval|test)\.)?env\.(name|wrappers\.\d+(\.name)?)|(study|meta\.baselines)\..*"


def resolve(raw: Any, *, folder: Path | None = None, source: str = "spec") -> Spec:
    """`folder` is what relative paths in the spec start from. `raw` is not changed."""
    with blaming(source):
        raw = copy.deepcopy(_block(raw, ""))
        complete_saved(raw)
        locate_files(raw, folder)
        return validated(raw, source)


def locate_files(raw: dict[str, Any], folder: Path | None) -> None:
    """Makes the paths in `raw` absolute, so that it works from anywhere, and runs the code that it names."""
    folder, names, files = folder or Path.cwd(), list[Any](), list[str]()
    labels = list(rules) if isinstance(rules := pydash.get(raw, "meta.baselines"), dict) else []
    for path, value in walk(raw):
        # Elsewhere a value has to be stored, or the run could not say what it did.
        if isinstance(value, str) and VARIABLE.search(value) and not (re.search(_READ_LATE, path) or is_secret(path)):
            raise SpecError(
                f"{path}: an environment variable is never stored, so it can stand only in the kwargs of an env or a "
                "wrapper, in agent.demos, in a tracker's options, and for a secret. Give this value with -s."
            )
        if re.fullmatch(_MAY_NAME_A_CLASS, path):
            names += value if isinstance(value, dict) else [value]  # a study's labels name its envs
        for key in value if isinstance(value, dict) else ():
            names_code = path == "meta.baselines" or (path in _ENV_BLOCKS and key == "name")
            if names_code and (found := re.fullmatch(r"(.+\.py):(\w+)", str(value[key]))):
                files.append(os.path.expanduser(found[1]))  # noqa: PTH111
                value[key] = f"{Path(found[1]).stem}:{found[2]}"
            if re.fullmatch(_NAMES_A_FILE, f"{path}.{key}") and value[key] not in labels:
                value[key] = _located(value[key], folder)
    meta = raw["meta"] = _block(raw.get("meta"), "meta")
    listed = validate(MetaOptions, pydash.pick(meta, "imports"), "meta").imports
    meta["imports"] = locate_imports([*listed, *files], names, folder)
    run_imports(meta["imports"])


def _located(value: Any, folder: Path) -> Any:
    """Text that names no file stays as it is, since it may be a Minari dataset's id."""
    if not isinstance(value, str) or not value.strip():
        return [_located(one, folder) for one in value] if isinstance(value, list) else value
    paths = (base / os.path.expanduser(value) for base in (folder, Path()))  # noqa: PTH111 (never raises)
    return next((str(path.absolute()) for path in paths if os.path.exists(path)), value)  # noqa: PTH110


def validated(raw: dict[str, Any], source: str) -> Spec:
    """`raw` has been through `locate_files`."""
    name, study = _block(raw, "", SPEC_KEYS).get("name", "run"), raw.get("study")
    if not isinstance(name, str) or not name.strip():
        raise SpecError("name: should be some text.")
    agent = raw["agent"] = _block(raw.get("agent"), "agent", (*AGENT_KEYS, "demos"))
    raw["env"] = _named(raw.get("env"), "env", "name")
    if study:
        _complete_from_study(raw, validate(StudyOptions, study, "study"))
    blocks = _Blocks(raw)
    (env,) = blocks.options("env", raw["env"], {}, EnvOptions)
    recipe = blocks.let_auto_choose(env)
    _, cls = _find("algorithm", blocks.named("algorithm"), "agent.algorithm", "name")

    offered = cls.defaults(env.num_envs, env.max_frame).get("meta", {})
    meta = validate(MetaOptions, offered | raw["meta"], "meta")
    frames = -(-env.max_frame // (meta.max_session if meta.distributed else 1))
    paced = {"log_frequency": max(1, frames // 100), "eval": {"frequency": max(1, frames // 10)}}
    (meta,) = blocks.options("meta", raw["meta"], over_defaults(offered, paced), MetaOptions)

    defaults = cls.defaults(env.num_envs, frames)
    defaults |= {block: defaults.get(block, {}) | values for block, values in recipe.blocks.items()}
    algorithm = blocks.part("algorithm", defaults.get("algorithm", {}), Options)
    keeps_rewards = isinstance(algorithm.options, AlgorithmOptions) and algorithm.options.in_reward_units()
    offered = {"normalize_reward": False} if keeps_rewards else {}
    (env,) = blocks.options("env", raw["env"], offered | defaults.get("env", {}), EnvOptions)
    _check_score(meta, validate(EnvOptions, env.for_evaluation(meta.eval.env), "meta.eval.env"))
    validate(EnvOptions, env.for_evaluation(meta.test.env if meta.test else {}), "meta.test.env")
    for key, is_set in {"meta.baselines": meta.baselines, "env.constraints": env.constraints}.items():
        if is_set and not meta.eval.episodes:
            raise SpecError(f"{key}: is judged by evaluation, and meta.eval.episodes is 0. Turn evaluation on.")
    net, critic_net = _nets(blocks, algorithm, defaults.get("net", {}), defaults.get("critic_net", {}))
    trackers = tuple(
        blocks.choice("tracker", f"meta.trackers[{index}]", entry, {}, Options)
        for index, entry in enumerate(meta.trackers)
    )
    memory, demos = _memory(blocks, algorithm, defaults.get("memory", {})), _demos(agent.get("demos"), algorithm)
    parts = (algorithm, memory, net, critic_net, env, meta, trackers, demos)
    return Spec(name, *parts, raw.get("search"), study, source, raw, blocks.defaults, tuple(recipe.reasons))


class _Blocks:
    """Validates the blocks of one spec, and notes the defaults that each was given."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw, self.defaults, self.agent = raw, dict[str, dict[str, Any]](), dict(raw["agent"])

    def let_auto_choose(self, env: EnvOptions) -> Recipe:
        if not is_auto((written := self.named("algorithm")).get("name")):
            return Recipe(written["name"], [])
        recipe = choose(env, {part: self.named(part) for part in AGENT_KEYS}, bool(self.agent.get("demos")))
        self.agent["algorithm"] = written | {"name": recipe.algorithm}
        return recipe

    def options(
        self, path: str, given: dict[str, Any], offered: dict[str, Any], *models: type[Options], declined: str = ""
    ) -> list[Any]:
        """Shares a block's keys out among `models`. Its defaults are those `offered`, but for the key `declined`."""
        added = {key: field for model in models[1:] for key, field in model.model_fields.items()}
        fields = models[0].model_fields | added
        for key in (key for key in given if key not in fields):
            raise key_refusal(f"{path}.{key}", key, f"unknown key. {suggest(key, fields)}")
        usual = {key: field.default for key, field in fields.items() if field.default is not PydanticUndefined}
        shared = {key: usual[key] for key in models[0].model_fields if key in usual and key in added}  # they must agree
        defaults = shared | {key: value for key, value in offered.items() if key in fields and key != declined}
        self.defaults[path] = defaults = defaults | earlier_defaults(path, usual | defaults, offered, self.raw)
        values = over_defaults(given, defaults)
        return [validate(one, {key: values[key] for key in one.model_fields if key in values}, path) for one in models]

    def choice(
        self, kind: registry.Kind, path: str, block: Any, offered: dict[str, Any], added: type[Options]
    ) -> Choice[Any]:
        key = AGENT_KEYS.get(kind, "name")
        given = _named(block, path, key)
        name, cls = _find(kind, {key: offered.get(key)} | given, path, key)
        declined = "init_fn" * (kind == "net" and not takes_default_init(cls))
        options = self.options(path, pydash.omit(given, key), offered, options_of(cls), added, declined=declined)
        if path != "agent.critic_net":  # which would not be there at all without a key
            self.defaults[path][key] = offered.get(key)
        return Choice(name, cls, *options)

    def part(self, part: str, offered: dict[str, Any], added: type[Options]) -> Choice[Any]:
        kind: Any = part.removeprefix("critic_")
        return self.choice(kind, f"agent.{part}", self.named(part), offered, added)

    def named(self, part: str) -> dict[str, Any]:
        return _named(self.agent.get(part), f"agent.{part}", AGENT_KEYS[part])

    def refuse(self, part: str, reason: str) -> None:
        if self.named(part):
            raise SpecError(f"agent.{part}: {reason}. Remove this block.")


def _memory(blocks: _Blocks, algorithm: Choice, offered: dict[str, Any]) -> Choice | None:
    if not (kinds := algorithm.cls.memory_kinds):
        blocks.refuse("memory", f"{algorithm.name} has no memory")
        return None
    name, cls = _find("memory", {"name": offered.get("name")} | blocks.named("memory"), "agent.memory", "name")
    if cls.kind not in kinds:
        fitting = [other for other, memory in registry.components("memory").items() if memory.kind in kinds]
        raise SpecError(f"agent.memory.name: {algorithm.name} cannot learn from {name}. Use {' or '.join(fitting)}.")
    return blocks.part("memory", offered, algorithm.cls.MemoryOptions)


def _nets(
    blocks: _Blocks, algorithm: Choice, offered: dict[str, Any], for_critic: dict[str, Any]
) -> tuple[Choice | None, Choice | None]:
    if (keys := algorithm.cls.NetOptions) is None:
        for part in ("net", "critic_net"):
            blocks.refuse(part, f"{algorithm.name} has no net")
        return None, None
    net = blocks.part("net", {"type": "MLPNet"} | offered, keys)
    if not issubclass(keys, CriticOptions) or (isinstance(net.added, SharedBodyOptions) and net.added.shared):
        blocks.refuse("critic_net", f"this {algorithm.name} has no separate critic")
    if not (critic := blocks.named("critic_net")):
        return net, None
    if critic.get("batch_norm"):  # it stands in for the renormalisation that an algorithm may ask for
        for_critic = for_critic | {"batch_renorm": False}
    inherited = net.added.model_dump(mode="json", include=set(_CRITIC_INHERITS))
    return net, blocks.part("critic_net", offered | inherited | for_critic | {"type": net.name}, TrainingOptions)


def _demos(source: Any, algorithm: Choice) -> str | None:
    if source is not None and not (isinstance(source, str) and source.strip()):
        wanted = "should be a Minari dataset's id or path, or an .npz, HDF5, CSV or Parquet file"
        raise value_refusal("agent.demos", source, wanted)
    if source and not issubclass(algorithm.cls, OffPolicy):
        raise SpecError(
            f"agent.demos: {algorithm.name} cannot learn from demonstrations. Use an off-policy algorithm, or train BC "
            "on them and set meta.init_from."
        )
    return source


def _complete_from_study(raw: dict[str, Any], study: StudyOptions) -> None:
    """A spec may leave its env and its algorithm to its study."""
    for label, own in list(study.envs.items())[:1]:
        raw["env"].setdefault("name", own.get("env.name", label))
    for own in list(study.variants.values())[:1]:
        if named := own.get("agent.algorithm.name", own.get("agent.algorithm")):
            raw["agent"].setdefault("algorithm", named.get("name", named) if isinstance(named, dict) else named)


def _check_score(meta: MetaOptions, env: EnvOptions) -> None:
    name, keys = meta.score.name, (*env.log_info, "is_success", "win", "loss")
    known = ["return", "length", *["env_return"] * bool(env.wrappers), *(f"info.{key}" for key in keys)]
    if name not in known:
        fix = f"Add {name[5:]!r} to env.log_info." if name.startswith("info.") else suggest(name, known)
        raise SpecError(f"meta.score: {name!r} is no column of eval.csv. {fix}")
    if meta.score != type(meta.score)() and not meta.eval.episodes:
        raise SpecError("meta.score: is a column of eval.csv, and meta.eval.episodes is 0. Turn evaluation on.")


def _find(kind: registry.Kind, given: dict[str, Any], path: str, key: str) -> tuple[str, Any]:
    if given.get(key) is None:
        raise SpecError(f"{path}.{key}: is required. {suggest('', registry.components(kind))}")
    try:
        return registry.find(kind, given[key])
    except ValueError as error:
        own = "If the class is yours, mark it with @lab.register and list its file in meta.imports."
        raise SpecError(f"{path}.{key}: {error} {own}") from None


def _named(value: Any, path: str, key: str) -> dict[str, Any]:
    return {key: value} if isinstance(value, str) else _block(value, path)


def _block(value: Any, path: str, keys: tuple[str, ...] = ()) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise value_refusal(path or "the spec", value, "should be a block of keys")
    for key in (key for key in value if keys and key not in keys):
        fix = f"Did you mean 'agent.{key}'?" if key in (*AGENT_KEYS, "demos") else suggest(key, keys)
        raise key_refusal(f"{path}.{key}".removeprefix("."), key, f"unknown key. {fix}")
    return value
