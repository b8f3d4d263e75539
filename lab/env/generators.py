"""Gives an env its own copies of the global random generators."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lab.core.state import State
from lab.ops.streams import Purpose, env_seed

_ACCESS: dict[str, Any] = {
    "python": (random.getstate, random.setstate, lambda seed: random.Random(seed).getstate()),
    "numpy": (np.random.get_bit_generator, np.random.set_bit_generator, np.random.MT19937),  # type: ignore[attr-defined]
    "torch": (torch.get_rng_state, torch.set_rng_state, lambda seed: torch.Generator().manual_seed(seed).get_state()),
    "cuda": (
        torch.cuda.get_rng_state,
        torch.cuda.set_rng_state,
        lambda seed: torch.Generator("cuda").manual_seed(seed).get_state(),
    ),
}
"""How each is read, how it is replaced, and how a replacement is made from a seed."""
GLOBAL_GENERATORS = ("python", "numpy", "torch")
"""Those that any env may draw from. One that lives on a GPU is taken to draw there too."""


class OwnGlobals:
    """Inside `with`, the named global generators are this object's own. Envs that use them then never touch."""

    def __init__(self, names: Sequence[str], seed: int) -> None:
        self.own = {name: seeded(seed) for name, (_, _, seeded) in _ACCESS.items() if name in names}

    def __enter__(self, *error: object) -> None:
        """Swaps them, so that a second call swaps them back."""
        for name, own in self.own.items():
            read, replace, _ = _ACCESS[name]
            self.own[name] = read()
            replace(own)

    __exit__ = __enter__

    def state(self) -> State:
        """Call it outside `with`."""
        return {name: own.state if name == "numpy" else own for name, own in self.own.items()}

    def load(self, state: State) -> None:
        """One that `state` lacks had not been drawn from by then."""
        self.own |= {name: saved for name, saved in state.items() if name != "numpy"}
        if "numpy" in state:
            self.own["numpy"].state = state["numpy"]


def reseed(names: Sequence[str], seed: int) -> None:
    """Call it only within an `OwnGlobals` that has these."""
    OwnGlobals(names, seed).__enter__()


class Reseeded(gym.Wrapper[Any, Any, Any, Any]):
    """Every episode has a seed of its own, so that none depends on how those before it were played."""

    def __init__(self, env: gym.Env[Any, Any], generators: Sequence[str]) -> None:
        super().__init__(env)
        self.generators, self.first_seed, self.episodes = generators, 0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.first_seed, self.episodes = (self.first_seed, self.episodes + 1) if seed is None else (seed, 0)
        seed = env_seed(self.first_seed, Purpose.EVALUATION_ENV, self.episodes) if seed is None else seed
        reseed(self.generators, seed)
        return self.env.reset(seed=seed)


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
