"""What an env carries from one episode into the next, so that an episode can be played again without pickling."""

import pickle
import random
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lab.core.state import State, capture, generator_state, has_state_dict, is_generator, restore, set_generator_state

GLOBAL_GENERATORS = ("python", "numpy", "torch")
_DEPTH = 3
"""How many attributes deep an env's own generators are looked for."""
_KEEPS_ITS_WORLD = "gymnasium.envs.box2d.bipedal_walker"


class OwnGlobals:
    """Inside `with`, the named global generators are this object's own. Envs that use them then never touch."""

    def __init__(self, names: Sequence[str], seed: int) -> None:
        self.python = random.Random(seed).getstate() if "python" in names else None
        self.numpy: Any = np.random.MT19937(seed) if "numpy" in names else None
        self.torch = torch.Generator().manual_seed(seed).get_state() if "torch" in names else None

    def __enter__(self) -> None:
        """Swaps them, so that a second call swaps them back."""
        if (python := self.python) is not None:
            self.python = random.getstate()
            random.setstate(python)
        if (numpy := self.numpy) is not None:
            self.numpy = np.random.get_bit_generator()  # type: ignore[attr-defined]
            np.random.set_bit_generator(numpy)  # type: ignore[attr-defined]
        if (state := self.torch) is not None:
            self.torch = torch.get_rng_state()
            torch.set_rng_state(state)

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    def state(self) -> State:
        """Call it outside `with`."""
        states = {"python": self.python, "numpy": self.numpy and self.numpy.state, "torch": self.torch}
        return {name: state for name, state in states.items() if state is not None}

    def load(self, state: State) -> None:
        """One that `state` lacks had not been drawn from by then."""
        self.python, self.torch = state.get("python", self.python), state.get("torch", self.torch)
        if "numpy" in state:
            self.numpy.state = state["numpy"]


class GlobalDraws:
    """Notices draws from the global generators as they are now."""

    def __init__(self) -> None:
        self.states = self._states()

    def take(self) -> tuple[str, ...]:
        """Those that have been drawn from since the last call."""
        before, self.states = self.states, self._states()
        return tuple(name for name, old, new in zip(GLOBAL_GENERATORS, before, self.states, strict=True) if old != new)

    def _states(self) -> tuple[Any, ...]:
        numpy = np.random.get_bit_generator().state  # type: ignore[attr-defined]
        return random.getstate(), pickle.dumps(numpy), torch.get_rng_state().numpy().tobytes()


class Carried:
    """Make it after the first reset, when the env has made its generators."""

    def __init__(self, env: gym.Env[Any, Any], atari: bool) -> None:
        self.core, self.atari, self.layers = env.unwrapped, atari, list(layers(env))
        seen = {id(self.core.np_random), *map(id, self.layers)}
        parts = [part for index, layer in enumerate(self.layers) for part in _parts(layer, (str(index),), seen)]
        self.generators = [path for path, part in parts if is_generator(part)]
        self.keepers = [(str(index),) for index, layer in enumerate(self.layers) if has_state_dict(layer)]
        self.held = [path for path, part in parts if has_state_dict(part)]

    def beginning(self) -> State:
        """All that the next reset depends on, as copies."""
        state: State = {"generator": generator_state(self.core.np_random)}
        if self.generators:
            state["generators"] = {".".join(path): generator_state(self._at(path)) for path in self.generators}
        if self.keepers:
            state["kept"] = self._kept(self.keepers)
        if self.atari:
            from lab.env.atari import emulator_state

            state["emulator"] = emulator_state(self.core)
        if type(self.core).__module__ == _KEEPS_ITS_WORLD:
            _renew_world(self.core)
        return state

    def present(self) -> State:
        """What has a `state_dict`. An object that the env merely holds may be large, so only checkpoints copy it."""
        return {"kept": self._kept([*self.keepers, *self.held])}

    def load(self, state: State) -> None:
        if "generator" in state:
            set_generator_state(self.core.np_random, state["generator"])
        for path in self.generators:
            if (name := ".".join(path)) in state.get("generators", ()):
                set_generator_state(self._at(path), state["generators"][name])
        for path in (*self.keepers, *self.held):
            if (name := ".".join(path)) in state.get("kept", ()):
                restore(self._at(path), capture(state["kept"][name]))
        if "emulator" in state:
            from lab.env.atari import restore_emulator

            restore_emulator(self.core, state["emulator"])

    def _kept(self, paths: Sequence[tuple[str, ...]]) -> State:
        return {".".join(path): restore(None, capture(self._at(path))) for path in paths}

    def _at(self, path: tuple[str, ...]) -> Any:
        """Looked up each time, since an env may replace its generator."""
        part = self.layers[int(path[0])]
        for name in path[1:]:
            part = vars(part)[name]
        return part


def layers(env: Any) -> Iterator[Any]:
    """The env itself, then each wrapper from the inside out."""
    if isinstance(env, gym.Wrapper):
        yield from layers(env.env)
    yield env


def _parts(owner: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, part in getattr(owner, "__dict__", {}).items():
        if id(part) in seen or isinstance(part, type | ModuleType) or not isinstance(name, str):
            continue
        if is_generator(part) or has_state_dict(part):
            seen.add(id(part))
            yield (*path, name), part
        elif len(path) < _DEPTH and not isinstance(part, gym.Wrapper):
            seen.add(id(part))
            yield from _parts(part, (*path, name), seen)


def _renew_world(walker: Any) -> None:
    """A used Box2D world orders its contacts by its past, so an episode in one could not be replayed by itself."""
    walker._destroy()
    walker.world = type(walker.world)()
