"""The random numbers of an array env's steps, drawn ahead so that a program can read them."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lab.core.errors import Untraceable

AHEAD = 32
_UNLIKE = "its copies do not all make the same draws at every step"


class _Request(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, random: np.random.Generator, **more: Any) -> Any:
        return getattr(random, self.method)(*self.arguments, **self.keywords | more)


class _StandIn:
    """For one copy's generator, during one step."""

    def __init__(self, answer: Callable[[int, _Request], Any]) -> None:
        self.answer, self.calls = answer, list[_Request]()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def draw(*arguments: Any, **keywords: Any) -> Any:
            self.calls.append(_Request(method, arguments, keywords))
            return self.answer(len(self.calls) - 1, self.calls[-1])

        return draw


class DrawsAhead:
    """Each copy makes the same `calls` of its own generator at every step. `settle` takes back those that no step has
    used, so a generator gives the very numbers that it would without this."""

    bulk = ("numbers",)

    def __init__(self, randoms: Sequence[np.random.Generator], step: Callable[[Sequence[Any]], object]) -> None:
        """`step` is tried once, on stand-ins."""
        self.randoms, spare = randoms, np.random.default_rng(0)
        step(stand_ins := [_StandIn(lambda _, call: call(spare)) for _ in randoms])
        self.calls, self.bases = stand_ins[0].calls, dict[int, Any]()
        self._require_alike(stand_ins)
        examples = [np.asarray(call(spare)) for call in self.calls]
        self.numbers = tuple(np.zeros((len(randoms) * AHEAD, *one.shape), one.dtype) for one in examples)
        self.used, self.firsts = np.zeros(len(randoms), np.int64), np.arange(len(randoms)) * AHEAD
        self.at_once = len(self.calls) == 1 and self._agrees_at_once(spare)

    def lend(self, step: Callable[[Sequence[Any]], Any]) -> Any:
        """Calls `step` with stand-ins that give the next step's numbers."""
        numbers = [values.take(self.firsts + self.used, 0) for values in self.numbers]
        self.used += 1
        answer = lambda env, place, _: numbers[place][env] if place < len(numbers) else None  # noqa: E731
        result = step(stand_ins := [_StandIn(partial(answer, env)) for env in range(len(self.randoms))])
        self._require_alike(stand_ins)
        return result

    def refill(self, env: int) -> None:
        self.bases[env], self.used[env] = self.randoms[env].bit_generator.state, 0
        for values, drawn in zip(self.numbers, self._draw(self.randoms[env], AHEAD), strict=True):
            values[env * AHEAD : (env + 1) * AHEAD] = drawn

    def settle(self, env: int) -> None:
        if (base := self.bases.pop(env, None)) and self.used[env] < AHEAD:
            self.randoms[env].bit_generator.state = base
            self._draw(self.randoms[env], self.used.item(env))

    def _draw(self, random: np.random.Generator, steps: int) -> Sequence[Any]:
        if self.at_once:
            return [self.calls[0](random, size=(steps, *self.numbers[0].shape[1:]))]
        return list(zip(*([call(random) for call in self.calls] for _ in range(steps)), strict=True))

    def _agrees_at_once(self, spare: np.random.Generator) -> bool:
        call, twin = self.calls[0], copy.deepcopy(spare)
        try:
            together = call(twin, size=(AHEAD - 1, *self.numbers[0].shape[1:]))
        except (TypeError, ValueError):
            return False
        apart = [call(spare) for _ in range(AHEAD - 1)]
        return np.array_equal(together, apart) and twin.bit_generator.state == spare.bit_generator.state

    def _require_alike(self, stand_ins: Sequence[_StandIn]) -> None:
        try:
            for stand_in in stand_ins:
                np.testing.assert_equal(stand_in.calls, self.calls)
        except (AssertionError, TypeError):  # or an argument is not known yet
            raise Untraceable(_UNLIKE) from None
