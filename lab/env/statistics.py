"""What wrappers learn about observations in training, such as a running mean. A policy is no use without it."""

import copy
import numbers
import pickle
from collections import Counter, deque
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from lab.core.state import State, capture, has_state_dict, restore
from lab.env.layers import has, stacks
from lab.spaces.spaces import Spaces
from lab.spec.env_options import EnvOptions

_DEPTH = 3


class Statistics:
    """Make it before the env's first reset. A wrapper's are its `state_dict`, or else its numbers that have changed."""

    def __init__(self, env: Any, options: EnvOptions, spaces: Spaces) -> None:
        self.set_by_spec = {name.partition(".")[0] for name in options.curriculum}
        self.stacks = [_by_name(stack, spaces.observation_wrappers) for stack in stacks(env)]
        self.initial = {
            name: {path: pickle.dumps(value) for path, value in self._numbers(wrapper)}
            for name, wrapper in self.stacks[0].items()
        }

    def state(self) -> State:
        """A copy. In a vector env whose copies each have the wrapper, that of the first."""
        found = {
            name: wrapper
            if has_state_dict(wrapper)
            else [(path, x) for path, x in self._numbers(wrapper) if pickle.dumps(x) != self.initial[name].get(path)]
            for name, wrapper in self.stacks[0].items()
        }
        return {name: own for name, own in restore(None, capture(found)).items() if own}

    def load(self, state: State, frozen: bool = False) -> None:
        """Wrappers that this env lacks are passed over. Gymnasium's can be `frozen`."""
        for stack in self.stacks:
            for name in state.keys() & stack.keys():
                wrapper, saved = stack[name], capture(state[name])
                if has_state_dict(wrapper):
                    restore(wrapper, saved)
                for path, value in () if has_state_dict(wrapper) else saved:
                    _put(wrapper, path, value)
                if frozen and has(wrapper, "update_running_mean"):
                    wrapper.update_running_mean = False

    def _numbers(self, wrapper: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        return ((path, value) for path, value in _numbers_in(wrapper, ()) if path[0] not in self.set_by_spec)


def watch_wrappers(env: Any) -> set[str]:
    """The set grows by the class of each layer that is seen to give other observations than it got."""
    stack, seen, changing = stacks(env)[0], {}, set[str]()

    def watch(outer: Any, inner: Any, method: str) -> None:
        call = getattr(outer, method)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = call(*arguments, **keywords)
            observation = result[0] if method == "step" and isinstance(result, tuple) else result
            seen[id(outer), method] = own = _snapshot(observation)
            adapts = "adapted" in vars(outer) or (isinstance(outer, gym.vector.VectorEnv) and "envs" in vars(outer))
            if not (adapts or _same(own, seen.get((id(inner), method), own))):
                changing.add(type(outer).__name__)
            return result

        setattr(outer, method, watched)

    for outer, inner in pairwise([*stack, None]):
        if isinstance(outer, gym.ObservationWrapper | gym.vector.VectorObservationWrapper):
            changing.add(type(outer).__name__)
        for method in ("step", "observe") if len(stack) > 1 else ():
            if callable(getattr(type(outer), method, None)):
                watch(outer, inner, method)
    return changing


def _snapshot(value: Any) -> Any:
    """With arrays for tensors, which cannot be compared as they are."""
    if isinstance(value, dict | tuple):
        return {key: _snapshot(part) for key, part in (value.items() if isinstance(value, dict) else enumerate(value))}
    return copy.deepcopy(value.numpy(force=True) if isinstance(value, Tensor) else value)


def _same(first: Any, second: Any) -> bool:
    try:
        np.testing.assert_equal(first, second)
    except (AssertionError, ValueError):
        return False
    return True


def _by_name(stack: list[Any], classes: tuple[str, ...]) -> dict[str, Any]:
    """By class and not by place, since an env that is evaluated or drawn may have other wrappers besides."""
    counts, named = Counter[str](), {}
    for part in stack:
        if (name := type(part).__name__) in classes:
            named[f"{name}.{counts[name]}"] = part
            counts[name] += 1
    return named


def _numbers_in(owner: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for key, value in (owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})).items():
        if not isinstance(key, str | int) or isinstance(value, gym.Space) or callable(getattr(value, "step", None)):
            continue
        if _is_numbers(value):
            yield (*path, key), value
        elif len(path) < _DEPTH - 1 and not isinstance(value, type | type(np)):
            yield from _numbers_in(value, (*path, key))


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple | deque):
        return all(map(_is_numbers, value))
    return value.dtype.kind in "biuf" if isinstance(value, np.ndarray) else isinstance(value, numbers.Real | Tensor)


def _put(owner: Any, path: tuple[Any, ...], saved: Any) -> None:
    members, key = owner if isinstance(owner, dict) else vars(owner), path[0]
    if len(path) == 1:
        members[key] = restore(members[key] if isinstance(members.get(key), deque) else None, saved)
    elif members.get(key) is not None:
        _put(members[key], path[1:], saved)
    else:
        raise ValueError(
            f"a wrapper makes {key!r} only once the env runs, so its statistics cannot be put back. "
            "Make that in __init__, or give the wrapper state_dict and load_state_dict."
        )
