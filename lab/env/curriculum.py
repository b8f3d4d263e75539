"""What an env is told before each reset: the curriculum's values, and how training stands."""

import numbers
from typing import Any, NamedTuple

import gymnasium as gym

from lab.env.carried import layers
from lab.errors import SpecError, suggest
from lab.spec.env_options import EnvOptions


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
    return bool(options.curriculum) or any(hasattr(type(layer), "on_progress") for layer in _parts(env))


def tell(env: gym.Env[Any, Any], options: EnvOptions, progress: Progress) -> None:
    parts = _parts(env)
    for name, schedule in options.curriculum.items():
        if (owner := next((part for part in parts if _has(part, name)), None)) is None:
            known = [key for part in parts for key in vars(part) if not key.startswith("_")]
            raise SpecError(f"env.curriculum.{name}: neither the env nor a wrapper has it. {suggest(name, known)}")
        value, before = schedule.at(progress.frame, progress.max_frame), getattr(owner, name)
        # Between 0 and 1, a default that is written as a whole number is still meant to be a fraction.
        ends = (schedule.start_val, schedule.end_val or 0)
        whole = isinstance(before, numbers.Integral) and not any(end % 1 for end in ends) and max(map(abs, ends)) > 1
        setattr(owner, name, round(value) if whole else value)
    for part in parts:
        if hasattr(type(part), "on_progress"):
            part.on_progress(progress)


def _parts(env: gym.Env[Any, Any]) -> list[Any]:
    """From the outside in, down to a PettingZoo game or a vector env."""
    parts, inner = [*reversed(list(layers(env)))], vars(env.unwrapped).get("adapted")
    while inner is not None:
        parts.append(inner)
        inner = vars(inner).get("env", vars(inner).get("aec_env"))
    return parts


def _has(part: Any, name: str) -> bool:
    return name in vars(part) or hasattr(type(part), name)
