"""What an env is told before each reset: the curriculum's values, and how training stands."""

import copy
import numbers
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from lab.core.errors import SpecError, describe, suggest
from lab.env.layers import has, in_processes, parts
from lab.env.options import EnvOptions


class Progress(NamedTuple):
    """What `on_progress` of an env or a wrapper receives before each reset."""

    frame: int
    max_frame: int
    evaluation: dict[str, float] | None
    """The session's latest row of eval.csv, if there is one."""
    training: bool
    """If not, the env is being evaluated or played, and `frame` is the last."""

    @classmethod
    def final(cls, options: EnvOptions) -> "Progress":
        return cls(options.max_frame, options.max_frame, None, False)


def follows_progress(env: gym.Env[Any, Any], options: EnvOptions) -> bool:
    return bool(options.curriculum or _listeners(env))


def tell(env: gym.Env[Any, Any], options: EnvOptions, progress: Progress) -> None:
    for path, schedule in options.curriculum.items():
        # Between 0 and 1, a default that is written as a whole number is still meant to be a fraction.
        value, ends = schedule.at(progress.frame, progress.max_frame), (schedule.start_val, schedule.end_val or 0)
        whole = not any(end % 1 for end in ends) and max(map(abs, ends)) > 1
        if not (places := [place for part in parts(env) if (place := _place(part, path))]):
            known = [key for part in parts(env) for key in vars(part) if not key.startswith("_")]
            raise SpecError(f"env.curriculum.{path}: neither the env nor a wrapper has it. {suggest(path, known)}")
        for before, put in places:  # a wrapper may keep a copy of its env's
            try:
                put(round(value) if whole and isinstance(before, numbers.Integral) else value)
            except AttributeError as error:  # as of a frozen dataclass or a named tuple
                raise SpecError(
                    f"env.curriculum.{path}: cannot be set ({describe(error)}). Make it writable, or use on_progress."
                ) from None
    for listener in _listeners(env):
        listener(progress)


def _listeners(env: gym.Env[Any, Any]) -> list[Callable[[Progress], object]]:
    return [
        partial(part.call, "on_progress") if in_processes(part, "on_progress") else part.on_progress
        for part in parts(env)
        if hasattr(type(part), "on_progress") or in_processes(part, "on_progress")
    ]


def _place(part: Any, path: str) -> tuple[Any, Callable[[float], None]] | None:
    """The value at a dotted path of attributes and keys, and how to set it. None if this part has none to set."""
    first, *inner = path.split(".")
    if not inner and in_processes(part, first):
        return part.get_attr(first)[0], partial(part.set_attr, first)
    if not has(part, first):
        return None
    if inner and first not in vars(part) and not _is_property(part, first):
        setattr(part, first, copy.deepcopy(getattr(part, first)))  # or all envs of the class would share it
    *way, name = first, *inner
    for key in way:
        part = part.get(key) if isinstance(part, MutableMapping) else getattr(part, key, None)
    if inner and isinstance(part, MutableMapping):
        return (part[name], partial(part.__setitem__, name)) if name in part else None
    settable = hasattr(part, name) and not (_is_property(part, name) and getattr(type(part), name).fset is None)
    return (getattr(part, name), partial(setattr, part, name)) if settable else None


def _is_property(owner: Any, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), property)
