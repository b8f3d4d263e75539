"""What wrappers learn about observations in training, such as a running mean. A policy is no use without it."""

import copy
from collections import Counter
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from lab.core.state import ARRAY, CLASS, State
from lab.env.attributes import EnvAttributes
from lab.env.layers import has, stacks
from lab.env.options import EnvOptions
from lab.spaces.spaces import Spaces


class _Own(EnvAttributes):
    """Not those of the env beneath a wrapper, nor a set of what it has met."""

    def members(self, holder: Any) -> dict[Any, Any]:
        held = super().members(holder).items()
        return {key: part for key, part in held if not (hasattr(type(part), "step") or isinstance(part, set))}


class Statistics:
    """Make it before the env's first reset. A wrapper's are its `state_dict`, or else the data that has changed."""

    def __init__(self, env: Any, options: EnvOptions, spaces: Spaces) -> None:
        self.set_by_spec = {name.partition(".")[0] for name in options.curriculum}
        self.stacks = [_Own(_by_name(stack, spaces.observation_wrappers)) for stack in stacks(env)]

    def state(self) -> State:
        """A copy. In a vector env whose copies each have the wrapper, that of the first."""
        own, found = self.stacks[0], State()
        for change in (*own.changes(), *own.changes(large=True)):
            path, how = change[:2]
            if len(path) == 1 or (how != "state" and path[1] not in self.set_by_spec):
                found.setdefault(path[0], []).append((path[1:], *change[1:3], *filter(None, change[3:])))
        return found

    def load(self, state: State, frozen: bool = False) -> None:
        """Wrappers that this env lacks are passed over. Gymnasium's can be `frozen`."""
        for stack in self.stacks:
            for name in state.keys() & stack.owners.keys():
                stack.load(((name, *path), *rest) for path, *rest in state[name])
                if frozen and has(stack.owners[name], "update_running_mean"):
                    stack.owners[name].update_running_mean = False


def as_json(saved: Any) -> Any:
    """Statistics as lists and numbers, with no need of the wrappers' code."""
    if isinstance(saved, dict) and (ARRAY in saved or CLASS in saved):
        contents = saved[ARRAY if ARRAY in saved else "value"]
        return as_json(contents[1] if saved.get(CLASS, "").startswith("numpy:") else contents)
    if isinstance(saved, dict):
        return {key: as_json(item) for key, item in saved.items()}
    if isinstance(saved, list | tuple):
        return list(map(as_json, saved))
    return saved.tolist() if isinstance(saved, Tensor) else saved


def watch_wrappers(env: Any) -> set[str]:
    """The set grows by the class of each layer that is seen to give other observations than it got."""
    stack, seen, changing = stacks(env)[0], {}, set[str]()

    def watch(outer: Any, inner: Any, method: str) -> None:
        call = getattr(outer, method)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            result = call(*arguments, **keywords)
            observation = result[0] if method == "step" and isinstance(result, tuple) else result
            seen[id(outer), method] = own = _comparable(observation)
            adapts = "adapted" in vars(outer) or (isinstance(outer, gym.vector.VectorEnv) and "envs" in vars(outer))
            try:
                np.testing.assert_equal(own, own if adapts else seen.get((id(inner), method), own))
            except (AssertionError, ValueError):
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


def _comparable(value: Any) -> Any:
    """A copy, with arrays for tensors."""
    if isinstance(value, dict | tuple):
        return {key: _comparable(x) for key, x in (value.items() if isinstance(value, dict) else enumerate(value))}
    return copy.deepcopy(value.numpy(force=True) if isinstance(value, Tensor) else value)


def _by_name(stack: list[Any], classes: tuple[str, ...]) -> dict[str, Any]:
    """By class and not by place, since an env that is evaluated or drawn may have other wrappers besides."""
    counts, named = Counter[str](), {}
    for part in stack:
        if (name := type(part).__name__) in classes:
            named[f"{name}.{counts[name]}"] = part
            counts[name] += 1
    return named
