"""Randomness inside nets. Whatever a module draws from torch comes from its own session's stream."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lab.compile.recording import DispatchMode
from lab.ops.streams import Streams

_HASHED = range(2**11, 2**24)
"""So many uniform numbers for a session, as for dropout, are hashed from two."""


class Noise:
    """Whose streams an agent's nets draw from. Its noisy layers act as their means unless it is `loud`."""

    stored = ""

    def __init__(self) -> None:
        self.random: Streams | None = None
        self.loud = self.acting = False

    def __deepcopy__(self, memo: Any) -> "Noise":
        return self

    @contextmanager
    def on(self, random: Streams, *, acting: bool = False, loud: bool = True) -> Iterator[None]:
        before, (self.random, self.acting, self.loud) = (self.random, self.acting, self.loud), (random, acting, loud)
        try:
            yield
        finally:
            self.random, self.acting, self.loud = before


class Draws(DispatchMode):
    """Serves torch's random operations from streams: under vmap, or after `begin_row` in a loop over rows."""

    stored = ""

    def __init__(self, random: Streams, rows: int) -> None:
        super().__init__()
        self.random, self.rows, self.drew = random, rows, False
        self.row: int | None = None
        self.ahead: dict[Any, Tensor] = {}  # in a loop, the first row to draw does so for all
        self.obstacle = ""
        """Why streams would not do, or would tie one row to another, if that was seen."""

    def begin_row(self, row: int) -> None:
        self.row, self.count = row, 0

    def __call__(self, kind: str, shape: Sequence[int]) -> Tensor:
        if self.row is None:
            return self._for_all_rows(kind, math.prod(shape)).view(*shape)
        self.count += 1
        if (key := (self.count, kind, *shape)) not in self.ahead:
            self.ahead[key] = self._for_all_rows(kind, self.rows * math.prod(shape)).view(self.rows, *shape)
        return self.ahead[key][self.row]

    def _for_all_rows(self, kind: str, total: int) -> Tensor:
        self.drew, random = True, self.random
        count = total // len(random)  # twin nets share their session's stream
        if kind == "uniform" and count in _HASHED:
            return torch.ops.lockstep.hashed(random.uniform(2), count)
        return random.tensor(kind, (count,))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tags, kwargs = operation.overloadpacket.__name__, operation.tags, kwargs or {}
        if torch.Tag.nondeterministic_seeded in tags:
            if name in _RULES and not {"generator", "out"} & {key for key, x in kwargs.items() if x is not None}:
                like, found = args[0], _RULES[name](self, *args)
                if name.endswith("_"):
                    return like.copy_(found)
                kind = kwargs.get("dtype") or getattr(like, "dtype", None)
                return found.to(kind) if kind and isinstance(found, Tensor) else found
            self.obstacle = f"it draws with {name}"
            if self.row is None:
                raise NotImplementedError(self.obstacle)
        elif torch.Tag.data_dependent_output in tags or name in ("nonzero", "masked_select"):
            self.obstacle = f"it turns a tensor into a Python value ({name})"
        return operation(*args, **kwargs)


def _normal(draw: Draws, mean: Any, std: Any = 1.0, shape: Sequence[int] | None = None) -> Tensor:
    return draw("normal", (torch.as_tensor(mean) + std).shape if shape is None else shape) * std + mean


def _dropout(draw: Draws, x: Tensor, rate: float, training: bool | None) -> tuple[Tensor, Tensor]:
    kept = draw("uniform", x.shape) >= (rate := 0 if training is False else rate)
    return x * kept / (1 - rate or 1), kept


_RULES: dict[str, Callable[..., Any]] = {
    "rand": lambda draw, shape: draw("uniform", shape),
    "randn": lambda draw, shape: draw("normal", shape),
    "rand_like": lambda draw, x: draw("uniform", x.shape),
    "randn_like": lambda draw, x: draw("normal", x.shape),
    "uniform_": lambda draw, x, low=0.0, high=1.0: draw("uniform", x.shape) * (high - low) + low,
    "normal": _normal,
    "normal_": lambda draw, x, mean=0.0, std=1.0: _normal(draw, mean, std, x.shape),
    "bernoulli": lambda draw, x, chance=None: draw("uniform", x.shape) < (x if chance is None else chance),
    "bernoulli_": lambda draw, x, chance=0.5: draw("uniform", x.shape) < chance,
    "exponential_": lambda draw, x, rate=1.0: (-draw("gumbel", x.shape)).exp() / rate,
    "native_dropout": _dropout,
}
"""By the name of the operation: its result, from its arguments."""


class NoisyLinear(nn.Module):
    """Weights with learned, factorised Gaussian noise (Fortunato et al. 2018). Each env, or each batch, has a draw."""

    def __init__(self, linear: nn.Linear, noise: Noise, std: float) -> None:
        super().__init__()
        self.mean, self.noise, self.sizes = linear, noise, [linear.in_features, linear.out_features]
        self.spread = nn.Linear(linear.in_features, linear.out_features)
        for values in self.spread.parameters():
            nn.init.constant_(values, std / math.sqrt(linear.in_features))

    def forward(self, x: Tensor) -> Tensor:
        if not self.noise.loud:
            return self.mean(x)
        draws = torch.randn(*x.shape[:-1] if self.noise.acting else (), sum(self.sizes), device=x.device)
        before, after = (draws.sign() * draws.abs().sqrt()).split(self.sizes, -1)
        if not self.noise.acting and 4 * x.shape[:-1].numel() >= self.sizes[0]:  # one product, for a pass over weights
            weight = torch.addcmul(self.mean.weight, self.spread.weight, after.unsqueeze(1) * before)
            return nn.functional.linear(x, weight, torch.addcmul(self.mean.bias, self.spread.bias, after))
        return torch.addcmul(self.mean(x), after, self.spread(x * before))


class DroppedLinear(nn.Module):
    """A linear layer, then dropout, in target nets too."""

    def __init__(self, linear: nn.Linear, noise: Noise, rate: float) -> None:
        super().__init__()
        self.linear, self.noise, self.rate = linear, noise, rate

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x)
        return x * ((torch.rand_like(x) >= self.rate) / (1 - self.rate)) if self.noise.loud else x
