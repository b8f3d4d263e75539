"""Random numbers that belong to one session each."""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.core.errors import Untraceable
from lab.core.state import Stateful

_BLOCK = 4096
_Source = Callable[[str, tuple[int, ...]], Tensor]
"""Gives random numbers of a kind and shape."""


class Purpose(IntEnum):
    """Each use of randomness has its own stream, so that turning one on or off never shifts another."""

    WEIGHTS = 0
    LEARNER = 1
    TRAINING_ENV = 2
    EVALUATION_ENV = 3
    EVALUATION_POLICY = 4
    DROPOUT = 5
    GLOBAL = 6
    COLLECTOR = 7
    OPPONENT = 8
    GOAL = 9
    RUNG = 10
    PRICES = 11
    TEST = 12
    DEMOS = 13


def derive_seed(*path: int) -> int:
    """A seed that shares nothing with the seed of any other path. It fits a JSON number exactly."""
    return int(np.random.SeedSequence([len(path), *path]).generate_state(1, np.uint64)[0] >> np.uint64(11))


def env_seed(*path: int) -> int:
    """It fits a signed 32-bit integer, as older generators and C libraries need."""
    return derive_seed(*path) % 2**31


class Streams(Stateful):
    """One generator a session. Shapes are given without the session axis, and results lead with it.

    Numbers are drawn in blocks, since a call for each session would cost more than the rest of a step.
    """

    stored = "generators blocks"

    def __init__(self, seeds: Sequence[int], device: torch.device | str = "cpu", block: int = _BLOCK) -> None:
        self.device, self.block = torch.device(device), block
        self.generators = [np.random.default_rng(seed) for seed in seeds]
        self.blocks = {kind: np.empty((len(seeds), 0), np.float32) for kind in ("uniform", "normal", "gumbel")}
        self.stand_in: _Source | None = None  # while a function is traced, its noise must come in as inputs

    def __len__(self) -> int:
        return len(self.generators)

    def uniform(self, *shape: int) -> Tensor:
        """On [0, 1)."""
        return self.tensor("uniform", shape)

    def normal(self, *shape: int) -> Tensor:
        return self.tensor("normal", shape)

    def gumbel(self, *shape: int) -> Tensor:
        return self.tensor("gumbel", shape)

    def fractions(self, count: int) -> np.ndarray:
        """[S, count] on [0, 1), with enough bits to index any memory evenly."""
        self._refuse_tracing("fractions")
        return self.next_of("fraction", count)

    def permutation(self, count: int) -> np.ndarray:
        self._refuse_tracing("permutation")
        return np.stack([generator.permutation(count) for generator in self.generators])

    def _refuse_tracing(self, kind: str) -> None:
        if self.stand_in:
            raise Untraceable(f"it draws an array ({kind}), and only normal, uniform and gumbel can be traced")

    def array(self, kind: str, shape: Sequence[int]) -> np.ndarray:
        return self.next_of(kind, math.prod(shape)).copy().reshape(len(self), *shape)

    def next_of(self, kind: str, count: int) -> np.ndarray:
        """A view `[S, count]`."""
        if kind == "fraction":
            out = np.empty((len(self.generators), count))
            for row, generator in zip(out, self.generators, strict=True):
                generator.random(out=row)
            return out
        block = self.blocks[kind]
        if block.shape[1] < count:
            block = np.stack([_draw(generator, kind, max(count, self.block)) for generator in self.generators])
        self.blocks[kind] = block[:, count:]
        return block[:, :count]

    @staticmethod
    def dtype_of(kind: str) -> type:
        return np.float64 if kind == "fraction" else np.float32

    def fill(self, draws: Sequence[tuple[str, int]], tables: dict[str, np.ndarray]) -> None:
        """Makes these `draws` again and again, into a table `[times, S, total]` for each kind."""
        done, times = 0, len(next(iter(tables.values())))
        while done < times:
            left = (self.blocks[kind].shape[1] // x.shape[2] for kind, x in tables.items() if kind in self.blocks)
            if fit := min([times - done, *left]):
                for kind, table in tables.items():
                    numbers = self.next_of(kind, fit * table.shape[2])
                    table[done : done + fit] = numbers.reshape(len(self), fit, -1).swapaxes(0, 1)
            else:  # a new block is drawn on the way, so the order matters
                ends = dict.fromkeys(tables, 0)
                for kind, count in draws:
                    ends[kind] += count
                    tables[kind][done, :, ends[kind] - count : ends[kind]] = self.next_of(kind, count)
            done += fit or 1

    def place(self) -> Any:
        """Where it stands, for `go_back`."""
        return [generator.bit_generator.state for generator in self.generators], dict(self.blocks)

    def go_back(self, place: Any) -> None:
        states, self.blocks = place
        for generator, state in zip(self.generators, states, strict=True):
            generator.bit_generator.state = state

    def tensor(self, kind: str, shape: tuple[int, ...]) -> Tensor:
        return self.stand_in(kind, shape) if self.stand_in else to_device(self.array(kind, shape), self.device)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """On the CPU, a view. To a GPU, a copy that the host does not wait for."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _draw(generator: np.random.Generator, kind: str, count: int) -> np.ndarray:
    if kind == "uniform":
        return generator.random(count, dtype=np.float32)
    if kind == "normal":
        return generator.standard_normal(count, dtype=np.float32)
    return generator.gumbel(size=count).astype(np.float32)


def _hashed(keys: Tensor, count: int) -> Tensor:
    """`[S, count]` on [0, 1), from two such numbers in each row. The kernels make them far faster than NumPy draws."""
    first, second = (keys * 2**24).int().split(1, 1)
    x = torch.arange(count, dtype=torch.int32, device=keys.device) * 0x61C88647 + first
    x = (x ^ (x >> 16 & 0xFFFF)) * 0x21F0AAAD ^ second
    x = (x ^ (x >> 15 & 0x1FFFF)) * 0x735A2D97
    return ((x ^ (x >> 15 & 0x1FFFF)) & 0xFFFFFF) / 2**24


torch.library.define("lockstep::hashed", "(Tensor keys, int count) -> Tensor")
torch.library.impl("lockstep::hashed", "CompositeExplicitAutograd", _hashed)
