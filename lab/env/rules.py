"""The user's own rules, of `meta.baselines`: an env that one of them drives, and its play as demonstrations."""

import contextlib
import copy
import inspect
import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import gymnasium as gym
import numpy as np

from lab.core import registry, snapshot
from lab.core.errors import SpecError, describe, describe_with_place, suggest
from lab.env.generators import GLOBAL_GENERATORS, OwnGlobals
from lab.env.info import costs_in
from lab.env.make import form_of, make_env
from lab.env.options import EnvOptions
from lab.memory.datasets import Arrays, flattened
from lab.ops.streams import Purpose, env_seed
from lab.spaces.actions import Actions
from lab.spaces.masks import mask_flags, mask_in
from lab.spaces.spaces import Spaces

_DEMO_STEPS, _LONGEST = 5000, 30_000
"""Demonstrations are whole episodes of at least so many steps in all. One that does not end is cut."""


class Driven(gym.Wrapper[Any, Any, Any, Any]):
    """It takes the rule's action, whatever it is given. Raises SpecError if the rule fails."""

    def __init__(self, env: gym.Env[Any, Any], name: str, spaces: Spaces) -> None:
        super().__init__(env)
        if form_of(env) in ("team", "turn_based"):
            raise SpecError("meta.baselines: a rule plays an env of one agent, and this one has several. Remove it.")
        self.rule_name, self.rule = name, _find_rule(name)
        self.spaces, self.rule_globals = spaces, _globals_of_rule(0)
        with self._blamed("as it was made"):
            self.rule = self.rule() if isinstance(self.rule, type) else copy.deepcopy(self.rule)
            self.decide = getattr(self.rule, "act", self.rule)
            self.wants_mask = "action_mask" in inspect.signature(self.decide).parameters

    def reset(self, **kwargs: Any) -> Any:
        if (seed := kwargs.get("seed")) is not None:
            self.rule_globals = _globals_of_rule(seed)
        with self._blamed("at a reset"):
            getattr(self.rule, "reset", bool)()
        self.seen, self.told = result = self.env.reset(**kwargs)
        return result

    def step(self, action: Any = None) -> Any:
        layout = self.spaces.observations
        mask = self.seen[layout.mask_path[0]] if layout.mask_path else mask_in(self.told) if layout.mask_size else None
        with self._blamed("on an observation"):
            given = self.decide(
                copy.deepcopy(self.seen), **{"action_mask": copy.deepcopy(mask)} if self.wants_mask else {}
            )
        try:
            self.taken = _as_member(self.action_space, given)
        except (TypeError, ValueError, LookupError):
            raise SpecError(
                f"meta.baselines: {self.rule_name} gave {given!r:.80}, which is not in the action space, "
                f"{self.action_space!s:.200}. Let it give an action as env.step takes it."
            ) from None
        if layout.mask_size and not _is_allowed(self.spaces.actions, self.taken, mask):
            raise SpecError(
                f"meta.baselines: {self.rule_name} gave {given!r:.80}, which the env's action mask forbids. "
                "To see the mask, let it take an argument action_mask."
            )
        self.seen, *_, self.told = result = self.env.step(copy.deepcopy(self.taken))
        return result

    @contextlib.contextmanager
    def _blamed(self, when: str) -> Iterator[None]:
        try:
            with self.rule_globals:
                yield
        except Exception as error:
            raise SpecError(f"meta.baselines: {self.rule_name} raised {when}: {describe_with_place(error)}") from None


def _globals_of_rule(seed: int) -> OwnGlobals:
    """Its draws must neither change the env's, nor be the same."""
    return OwnGlobals(GLOBAL_GENERATORS, env_seed(seed, Purpose.EVALUATION_POLICY, 0))


def _is_allowed(actions: Actions, action: Any, mask: Any) -> bool:
    parts = [(reduce(operator.getitem, path, action), part) for path, part in actions.all_parts]
    chosen = np.hstack(
        [
            np.ravel(own) - np.ravel(part.to_env(np.zeros((1, *part.shape), part.dtype)))
            for own, part in parts
            if part.choices
        ]
    )
    return bool(mask_flags(actions, mask)[chosen.astype(int) + np.cumsum([0, *actions.choices[:-1]])].all())


def _find_rule(name: str) -> Any:
    module, _, short = name.rpartition(":")
    try:
        known = vars(snapshot.current().module(module)) if module else registry.components("object")
    except ImportError as error:
        raise SpecError(f"meta.baselines: {name}: {describe(error)}. Put {module}.py beside the spec.") from None
    if not callable(known.get(short)) and not hasattr(known.get(short), "act"):
        hint = suggest(short, [key for key, x in known.items() if callable(x)]) if module else "Write file.py:name."
        raise SpecError(f"meta.baselines: {name} is no function or class. {hint}")
    return known[short]


def _as_member(space: Any, action: Any) -> Any:
    """In the space's own type, so that a list or a float will do for an array."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _as_member(part, action[key]) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_as_member(*pair) for pair in zip(space, action, strict=True))
    numbers = np.asarray(action, float).reshape(space.shape)
    with np.errstate(invalid="ignore"):
        values = numbers.astype(space.dtype)
    if not space.contains(values) or (space.dtype.kind != "f" and (values != numbers).any()):
        raise ValueError
    return int(values) if isinstance(space, gym.spaces.Discrete) else values


def try_rule(options: EnvOptions, spaces: Spaces, name: str, steps: int) -> None:
    with OwnGlobals(GLOBAL_GENERATORS, 0), contextlib.closing(Driven(make_env(options), name, spaces)) as env:
        env.reset(seed=0)
        for _ in range(steps):
            if any(env.step()[2:4]):
                return


def demonstrations(options: EnvOptions, spaces: Spaces, name: str, episodes: int | None = None) -> Arrays:
    """The same for every session and at every resume."""
    rows: list[dict[str, Any]] = []
    masked = spaces.observations.mask_size and not spaces.observations.mask_path

    def seen(prefix: str, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = (
            {f"{prefix}action_masks": (mask_flags(spaces.actions, mask_in(info)) != 0).astype(np.int8)}
            if masked
            else {}
        )
        return {name: np.array(x) for name, x in flattened(f"{prefix}observations", observation)} | mask

    with OwnGlobals(GLOBAL_GENERATORS, 0), contextlib.closing(Driven(make_env(options), name, spaces)) as env:
        for episode in range(episodes or _DEMO_STEPS):
            observation, info = env.reset(seed=env_seed(0, Purpose.DEMOS, episode))
            for step in range(1, _LONGEST + 1):
                row = seen("", observation, info)
                observation, reward, terminated, truncated, info = env.step()
                row |= {"rewards": reward, "terminations": terminated, "truncations": truncated or step == _LONGEST}
                row |= {"costs": costs_in(info, options.constraints)} if options.constraints else {}
                rows.append(row | dict(flattened("actions", env.taken)) | seen("next_", observation, info))
                if terminated or truncated:
                    break
            if not episodes and len(rows) >= _DEMO_STEPS:
                break
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}
