"""Gives an env its own copies of the global random generators."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lab.core.state import State

GLOBAL_GENERATORS = ("python", "numpy", "torch")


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
