"""Makes one env as the spec describes it."""

import contextlib
import copy
import importlib
import inspect
import os
import sys
import warnings
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from lab.core import registry, snapshot
from lab.core.errors import SpecError, describe, describe_with_place, suggest
from lab.core.extras import require_extra
from lab.core.secrecy import expanded
from lab.env.curriculum import Progress, tell
from lab.env.games import Team, TurnBased
from lab.env.masks import MaskInInfo
from lab.env.options import EnvOptions, is_atari
from lab.env.tensors import TensorEnv, takes_tensors
from lab.env.vector import OneCopy, is_envpool
from lab.env.wrappers import AllSteps, AtariGame, FrameSkip, OwnReturn, Pictures

EXTRAS = {"gymnasium.envs.box2d": ("box2d", "Box2D"), "gymnasium.envs.mujoco": ("mujoco", "mujoco")}
_REGISTERING = (
    'If a package or a file registers it, add that to meta.imports: "highway_env", "my_env.py", or with a function '
    'to call, "minatar.gym:register_envs".'
)
_HINT = 'Where it needs a tuple or an array in place of a list, write {"$tuple": [...]} or {"$array": [...]}.'


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def make_env(options: EnvOptions, render_mode: str | None = None, *, told: bool = True) -> gym.Env[Any, Any]:
    """With its wrappers, frame skip and time limit. Resizing, stacking and normalising are the agent's.

    If `told`, it is as at the end of training.
    """
    kwargs = decoded(options.kwargs, "env.kwargs")
    if render_mode or options.from_pixels:
        kwargs["render_mode"] = "rgb_array" if options.from_pixels else render_mode
    if not has_display():  # an env may also draw its own observations
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # under "dummy", some envs leave their pictures blank
        if "render_mode" in kwargs:
            os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo's only switch for drawing without a screen
    atari = is_atari(options.name)
    if atari:
        kwargs = {"obs_type": "grayscale" if options.grayscale else "rgb"} | kwargs | {"frameskip": 1}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is out of date.*|.*builtin type [Ss]wig.*")
        found, limit = _find(options.name), kwargs.pop("max_episode_steps", None)  # gym.make takes this for itself
        own = {"max_episode_steps": limit} if limit and _takes(found.entry_point, "max_episode_steps") else {}
        limit = -1 if options.max_t else limit
        env = gym.make(_adapting(found, options, own), max_episode_steps=limit, disable_env_checker=True, **kwargs)
    if atari:
        env = AtariGame(env, options.frame_skip)
    elif options.frame_skip > 1:
        env = FrameSkip(env, options)
    if kwargs.get("render_mode") == "rgb_array":
        env = Pictures(env)
    if options.from_pixels:
        env = gym.wrappers.AddRenderObservation(env, render_only=True)
    if options.wrappers and form_of(env) not in ("team", "turn_based"):
        env = _wrapped(beneath := OwnReturn(env, options), options)
        env = AllSteps(env, beneath) if options.log_info else env
    if options.action_mask and form_of(env) == "single":
        env = MaskInInfo(env)
    env = gym.wrappers.TimeLimit(env, options.max_t) if options.max_t else env
    if told:
        tell(env, options, Progress.final(options))
    return env


def form_of(env: gym.Env[Any, Any]) -> Any:
    """As `Spaces.form`."""
    return getattr(type(env.unwrapped), "lab_form", "single")


def make_vector(options: EnvOptions, count: int, seed: int) -> Any:
    """A vector env without the spec's wrappers. `seed` is for the kind that takes none at a reset."""
    return _create(_find(options.name), decoded(options.kwargs, "env.kwargs"), count, seed)


def _create(found: EnvSpec, kwargs: dict[str, Any], count: int, seed: int) -> Any:
    """An env of any kind. A vector env has `count` copies, if whatever makes it can be told."""
    if (creator := getattr(found.entry_point, "func", None)) is None:
        return gym.make_vec(found, count, "vector_entry_point", **kwargs)
    if is_envpool(creator):
        kwargs = {"num_threads": 1} | kwargs | {"seed": seed}
    env = cast(Any, found.entry_point)(**kwargs | ({"num_envs": count} if _takes_width(creator) else {}))
    return TensorEnv(env) if takes_tensors(env) else env


def is_factory(name: str) -> bool:
    """Whether it names a function, and neither a class nor an id."""
    return not isinstance(getattr(_find(name).entry_point, "func", object), type)


def takes_width(options: EnvOptions) -> bool:
    """Of a vector env: whether it can be made with any number of copies."""
    return _takes_width(getattr(_find(options.name).entry_point, "func", gym.make_vec))


def _takes_width(creator: Any) -> bool:
    if isinstance(creator, type):
        return _takes(creator, "num_envs", by_keywords=issubclass(creator, VectorEnv))
    return is_envpool(creator) or _takes(creator, "num_envs")


def _takes(creator: Any, name: str, by_keywords: bool = False) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        parameters = inspect.signature(creator).parameters.values()
        return any(one.name == name or (by_keywords and one.kind == one.VAR_KEYWORD) for one in parameters)
    return False


def _adapting(found: EnvSpec, options: EnvOptions, more: dict[str, Any]) -> EnvSpec:
    """Makes an ordinary env of one that is not. A PettingZoo game gets the spec's wrappers first."""

    def create(**kwargs: Any) -> Any:
        kwargs |= more
        env, zoo = _create(found, kwargs, 1, 0), sys.modules.get("pettingzoo")
        if isinstance(env, VectorEnv) or is_envpool(env):
            return OneCopy(env, partial(_create, found, kwargs, 1), options)
        if not (zoo and isinstance(env, zoo.ParallelEnv | zoo.AECEnv)):
            return env
        if options.from_pixels or options.frame_skip > 1:
            key = "env.from_pixels" if options.from_pixels else "env.frame_skip"
            raise SpecError(f"{key}: cannot apply to a PettingZoo env. Remove it, or use a wrapper of PettingZoo's.")
        env = _wrapped(env, options)
        return (Team if isinstance(env, zoo.ParallelEnv) else TurnBased)(env, options.action_mask)

    return EnvSpec(found.id, create) if found.entry_point is None or isinstance(found.entry_point, partial) else found


def load_env_code(name: str) -> None:
    """Imports the env's module, so that forked processes need not. Making the env reports any error."""
    entry = _find(name).entry_point
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if isinstance(entry, str):
            load_env_creator(entry)


def _find(name: str) -> EnvSpec:
    if name in registry.components("env"):
        return EnvSpec("Registered", entry_point=partial(registry.components("env")[name]))
    if is_atari(name):
        require_extra("atari", "ale_py", needed_by=f"env.name: {name}")
        ale = importlib.import_module("ale_py")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    module, _, short = name.rpartition(":")
    if (package := module.partition(".")[0]) in ("pettingzoo", "mpe2"):
        require_extra("pettingzoo", package, needed_by=f"env.name: {name}")
    if module and (cls := getattr(_module(module, "env.name"), short, None)):
        return EnvSpec("Unregistered", entry_point=partial(cls))
    if short not in gym.registry:
        newer = [known for known in gym.registry if known.partition("-v")[0] == short.partition("-v")[0]]
        hint = f"Did you mean {newer[-1]!r}?" if newer else suggest(short, [*gym.registry, *registry.components("env")])
        hint = hint if hint.startswith("Did you mean") else ""
        raise SpecError(f"env.name: unknown env {name!r}. {hint} {_REGISTERING}".replace("  ", " "))
    found = gym.registry[short]
    for prefix, (extra, needs) in EXTRAS.items():
        if str(found.entry_point).startswith(prefix):
            require_extra(extra, needs, needed_by=f"env.name: {name}")
            if extra == "mujoco":
                importlib.import_module("mujoco").set_mju_user_warning(_relay_mujoco_warning)
    return found


def _relay_mujoco_warning(text: str) -> None:
    """Left to itself, MuJoCo writes a log file into the working directory."""
    if "deprecated" not in text:  # those concern Gymnasium's own model files
        print(f"warning: MuJoCo: {text}", file=sys.stderr)


def _wrapped(env: Any, options: EnvOptions) -> Any:
    for index, wrapper in enumerate(options.wrappers):
        path, (module, _, short) = f"env.wrappers[{index}]", wrapper.name.rpartition(":")
        shipped = {name: cls for name, cls in vars(gym.wrappers).items() if isinstance(cls, type)}
        known = vars(_module(module, path)) if module else shipped | registry.components("wrapper")
        if short not in known:
            raise SpecError(f"{path}: unknown wrapper {wrapper.name!r}. {suggest(short, known)}")
        kwargs = _as_annotated(known[short], decoded(wrapper.kwargs, f"{path}.kwargs"))
        try:
            env = known[short](env, **kwargs)
        except Exception as error:
            problem = describe_with_place(error) + hint_for(kwargs)
            raise SpecError(f"{path}: {wrapper.name} could not wrap the env: {problem}") from error
    return env


def _module(name: str, path: str) -> Any:
    try:
        return snapshot.current().module(name)
    except ImportError as error:
        fix = f"Install it, or put {name.replace('.', '/')}.py beside the spec."
        raise SpecError(f"{path}: {describe(error)}. {fix}") from None


def decoded(value: Any, path: str) -> Any:
    """A copy of `kwargs`, with the values that JSON cannot write. `{"$array": [...]}` may have a `dtype` beside it."""
    if isinstance(value, list):
        return [decoded(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return expanded(value, path) if isinstance(value, str) else value
    if value in ({"$float": "inf"}, {"$float": "-inf"}):
        return float(value["$float"])
    if value.keys() == {"$object"}:
        if (name := str(value["$object"])) not in (known := registry.components("object")):
            raise SpecError(
                f"{path}: {name} was a Python object of a script. Give the object itself, or its run's spec.json."
            )
        return (
            copy.deepcopy(known[name]) if hasattr(known[name], "shape") else known[name]
        )  # an env may change an array
    block = {key: decoded(item, f"{path}.{key}") for key, item in value.items()}
    for form, keys in (("$tuple", {"$tuple"}), ("$array", {"$array", "dtype"})):
        if form in block:
            if not (isinstance(block[form], list) and keys.issuperset(block)):
                raise SpecError(f'{path}: should be written as {{"{form}": [...]}}, with a list.')
            try:
                return tuple(block[form]) if form == "$tuple" else np.array(block[form], block.get("dtype"))
            except (TypeError, ValueError, OverflowError) as error:
                raise SpecError(f"{path}: is not an array ({describe(error)}). Check its rows and dtype.") from None
    return block


def _as_annotated(wrapper: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium's own wrappers say in their signatures where a list stands for a tuple or an array."""
    if not getattr(wrapper, "__module__", "").startswith("gymnasium."):
        return kwargs
    converted = dict(kwargs)
    for name, parameter in inspect.signature(wrapper.__init__).parameters.items():
        if isinstance(value := kwargs.get(name), list):
            wanted = str(parameter.annotation)
            converted[name] = tuple(value) if "tuple" in wanted else np.array(value) if "ndarray" in wanted else value
    return converted


def hint_for(kwargs: dict[str, Any]) -> str:
    def holds_list(value: Any) -> bool:
        return isinstance(value, list) or (isinstance(value, dict) and any(map(holds_list, value.values())))

    return f". {_HINT}" if holds_list(kwargs) else ""
