"""What a body is given."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import BeforeValidator
from torch import Tensor, nn

from lab.core import options as base_options
from lab.core.options import match_name

ACTIVATIONS: dict[str, type[nn.Module]] = {
    cls.__name__.lower(): cls
    for cls in (
        *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
        *(nn.ReLU6, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Identity),
    )
}
Activation = Annotated[str, BeforeValidator(lambda name: match_name(name, ACTIVATIONS))]


@dataclass(frozen=True)
class Inputs:
    """The layout of the float tensor `[batch, *shape]` that a body receives."""

    parts: tuple[tuple[int, ...], ...]
    """The shape of each image (channels first), then of one vector with everything else."""
    steps: int | None = None
    """The length of the leading time axis, if observations are stacked along one."""

    @property
    def step_shape(self) -> tuple[int, ...]:
        """A lone part keeps its shape. Several are flattened and joined; `split` parts them again."""
        return self.parts[0] if len(self.parts) == 1 else (sum(map(math.prod, self.parts)),)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.steps, *self.step_shape) if self.steps else self.step_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def split(self, x: Tensor) -> list[Tensor]:
        if len(self.parts) == 1:
            return [x]
        pieces = x.split([math.prod(part) for part in self.parts], -1)
        return [piece.unflatten(-1, part) for piece, part in zip(pieces, self.parts, strict=True)]


class Net(nn.Module):
    """A body: `Net(options, inputs)` maps `[batch, *inputs.shape]` to features. The lab adds the heads.

    Any `nn.Module` with that constructor will do. It never meets the session axis.
    """

    Options: ClassVar[type[base_options.Options]] = base_options.Options
    dueling: ClassVar[bool] = False
    """Whether Q heads on this body are split into a value and advantages."""
    default_init: ClassVar[bool] = False
    """Whether an algorithm's default `init_fn` may replace the weights that it is built with."""


def takes_default_init(body: type) -> bool:
    return bool(getattr(body, "default_init", False))  # a body need not be a Net
