"""The one place where what an env returns is checked and converted: for `check`, training, evaluation and play."""

import contextlib
import linecache
import numbers
import re
import traceback
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from lab.core.errors import describe_with_place
from lab.spaces.spaces import Spaces

LATE_MASK = "action_mask"
"""The field of a fault that training gets over by starting again with room for a mask, if it has only just begun."""
_LATE_MASK = (
    "it gave its first action mask too late for that to be obeyed. Give one from reset too, or set env.action_mask "
    "to false."
)
_STEP = "It should return (observation, reward, terminated, truncated, info)."
_RESET = "It should be reset(self, *, seed=None, options=None), and return (observation, info)."
# A wrapper that unpacks the result meets these faults before the boundary does.
_OLD_FORMS = {
    ("step", r"unpack \(expected 5, got 4"): f"step returned four values, as the old Gym's did. {_STEP}",
    ("step", r"unpack \(expected 5|cannot unpack non-iterable"): f"step did not return five values. {_STEP}",
    ("reset", r"unpack \(expected 2|cannot unpack non-iterable"): f"reset did not return two values. {_RESET}",
    ("reset", r"unexpected keyword argument '(seed|options)'"): f"reset takes no seed, or no options. {_RESET}",
}


class EnvFault(Exception):
    """`field` is the call that raised, or the part of its result that is wrong."""

    def __init__(self, field: str, message: str, *, raised: bool = False) -> None:
        super().__init__(message)
        self.field, self.raised = field, raised


@contextlib.contextmanager
def calling(what: str, field: str = "reset") -> Iterator[None]:
    """Around code of the env's other than `reset` and `step`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise EnvFault(field, f"{what} raised {describe_with_place(error)}", raised=True) from error


def seed_what_reset_may_not(env: gym.Env[Any, Any], seed: int) -> None:
    """An env that samples its spaces, or skips `super().reset(seed=seed)`, would draw from the system's entropy."""
    core = env.unwrapped
    if core._np_random is None:  # reading np_random would make one
        gym.Env.reset(core, seed=seed)
    for offset, name in enumerate(("observation_space", "action_space"), 1):
        if isinstance(space := getattr(core, name, None), gym.Space):
            space.seed(seed + offset * 2**31)


def reset(env: gym.Env[Any, Any], seed: int | None) -> tuple[Any, dict[str, Any]]:
    try:
        result: Any = env.reset(seed=seed)
    except (Exception, SystemExit) as error:
        raise fault_of("reset", error) from error
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvFault("reset", f"reset returned {_shown(result)}. {_RESET}")
    return result[0], result[1]


def step(env: gym.Env[Any, Any], action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    """Results of the usual types cost a few comparisons."""
    try:
        observation, reward, terminated, truncated, info = env.step(action)
    except (Exception, SystemExit) as error:
        raise fault_of("step", error) from error
    if not isinstance(reward, float):
        reward = as_reward(reward)
    if terminated is not False or truncated is not False:
        terminated, truncated = _flag("terminated", terminated), _flag("truncated", truncated)
    if not isinstance(info, dict):
        if info:
            raise EnvFault("step", f"step's info is {_shown(info)}, and should be a dict. {_STEP}")
        info = {}
    return observation, reward, terminated, truncated, info


def write(spaces: Spaces, observation: Any, mask: Any, frames: np.ndarray) -> None:
    """Of one env, or of a batch."""
    if mask is not None and not spaces.gives_mask:
        raise EnvFault(LATE_MASK, _LATE_MASK)
    try:
        spaces.write(observation, mask, frames)
    except ValueError as error:
        raise EnvFault("observation", str(error)) from None


def as_reward(reward: Any) -> float:
    if isinstance(reward, numbers.Real):
        return float(reward)
    values = np.asarray(reward.tolist() if hasattr(reward, "tolist") else reward, object)
    if values.size == 1 and not isinstance(values.item(), str | dict | None):
        return float(values.item())
    fix = (
        "Return one number, or add a wrapper that weighs the parts to env.wrappers, such as "
        '{"name": "mo_gymnasium.wrappers:LinearReward", "kwargs": {"weight": {"$array": [...]}}}.'
        if values.size > 1
        else "Return a number."
    )
    raise EnvFault("reward", f"the reward is {_shown(reward)}. {fix}")


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_) or (np.prod(np.shape(value)) == 1 and not isinstance(value, dict | str)):
        return bool(value[0] if isinstance(value, list | tuple) else value)
    raise EnvFault("step", f"step's {name} is {_shown(value)}, and should be True or False. {_STEP}")


def fault_of(call: str, error: BaseException) -> EnvFault:
    if isinstance(error, EnvFault):
        return error
    for (faulty, pattern), advice in _OLD_FORMS.items():
        if faulty == call and re.search(pattern, str(error)) and _at_the_call(error, call):
            return EnvFault(call, advice)
    return EnvFault(call, f"{call} raised {describe_with_place(error)}", raised=True)


def _at_the_call(error: BaseException, call: str) -> bool:
    """Whether the line that raised is one that calls an env, and not some other unpacking inside it."""
    line = traceback.extract_tb(error.__traceback__)[-1]
    source = (linecache.getline(line.filename, n) for n in range(line.lineno or 0, (line.end_lineno or 0) + 1))
    return f".{call}(" in "".join(source)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"{value!r:.40}"
