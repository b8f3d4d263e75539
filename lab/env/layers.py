"""The objects that an env is made of, whatever its kind: wrappers, a vector env or a game, and the envs inside."""

from typing import Any

import gymnasium as gym


def stacks(env: Any) -> list[list[Any]]:
    """From the outside in. There is one stack, unless a vector env holds several envs in this process."""
    own = vars(env)
    inner = [own[name] for name in ("adapted", "env", "aec_env") if hasattr(own.get(name), "step")][:1]
    if not inner and isinstance(env, gym.vector.VectorEnv) and isinstance(own.get("envs"), list | tuple):
        inner = own["envs"]
    return [[env, *stack] for part in inner if hasattr(part, "__dict__") for stack in stacks(part)] or [[env]]


def parts(env: Any) -> list[Any]:
    """Each object of all stacks, once."""
    return list({id(part): part for stack in stacks(env) for part in stack}.values())


def in_processes(part: Any, name: str) -> bool:
    """Whether it has envs in other processes that all have this attribute."""
    return isinstance(part, gym.vector.AsyncVectorEnv) and all(part.call("has_wrapper_attr", name))


def has(part: Any, name: str) -> bool:
    """Itself, and not by passing the question on to what it wraps."""
    return name in vars(part) or hasattr(type(part), name)


def owner_of(env: Any, name: str) -> Any:
    """The outermost part that has this attribute, or else one that forwards it from elsewhere, or None."""
    found = parts(env)
    return next((part for holds in (has, hasattr) for part in found if holds(part, name)), None)
