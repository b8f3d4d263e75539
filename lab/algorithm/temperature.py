"""SAC's entropy weight α, learned or fixed (Haarnoja et al. 2018, section 5)."""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from lab.algorithm.setup import Setup
from lab.compile.tape import set_by_frame
from lab.core.options import (
    Count,
    Fraction,
    NonNegative,
    Options,
    PerRow,
    Positive,
    PositiveCount,
    Real,
    idle_if,
    key_error,
)
from lab.core.row_values import column
from lab.core.state import Stateful
from lab.net.options import CriticOptions, NetOptions, PolicyHeadOptions
from lab.net.stepper import new_stepper

_AUTO_RATIO = 0.6


class EntropyAnneal(Options):
    """A straight change in the entropy target for discrete actions, as a share of the greatest possible."""

    start_ratio: Fraction = 0.9
    """The share at the first frame."""
    end_ratio: Fraction = 0.5
    """The share from `frames` on."""
    frames: PositiveCount = 100_000
    """The length of the change."""


class TemperatureOptions(Options):
    target_entropy: PerRow[Real | Literal["auto"]] = "auto"
    """auto: minus the number of action dimensions; for discrete actions, 0.6 ln(allowed actions)."""
    entropy_anneal: EntropyAnneal | None = None
    """Moves that 0.6 over time."""
    init_alpha: PerRow[Positive] = 1.0
    """Where a learned α starts."""
    alpha_lr: PerRow[Positive | None] = None
    """α's learning rate. Null: the actor's."""
    log_alpha_min: PerRow[Real] = -5.0
    """The floor of ln α."""
    log_alpha_max: PerRow[Real] = 2.0
    """The ceiling of ln α."""
    fixed_alpha: PerRow[NonNegative | None] = None
    """Keep α at this value instead of learning it."""
    alpha_anneal_frames: Count = 0
    """If above 0, a fixed α falls to 0 over this many frames."""

    @model_validator(mode="after")
    def _bounds_in_order(self) -> Self:
        if self.log_alpha_min > self.log_alpha_max:
            raise key_error("log_alpha_min", f"should be at most log_alpha_max ({self.log_alpha_max}).")
        return self

    def in_reward_units(self) -> bool:
        return self.fixed_alpha is not None

    def idle_keys(self) -> dict[str, str]:
        if self.fixed_alpha is None:
            numeric = idle_if(self.target_entropy != "auto", "target_entropy is a number", "entropy_anneal")
            return super().idle_keys() | {"alpha_anneal_frames": "fixed_alpha is not set"} | numeric
        learning = ("target_entropy", "entropy_anneal", "init_alpha", "alpha_lr", "log_alpha_min", "log_alpha_max")
        return super().idle_keys() | dict.fromkeys(learning, "fixed_alpha is set")


class SoftNetOptions(NetOptions, PolicyHeadOptions, CriticOptions):
    pass


class Temperature(Stateful):
    """`alpha` `[S, 1]` is its value, without a gradient. A loss on `leaves[0]`, which is ln α, trains it."""

    unsaved = ("leaves",)

    def __init__(self, options: TemperatureOptions, keys: SoftNetOptions, setup: Setup) -> None:
        self.options = options
        self.log_alpha = torch.zeros(setup.sessions, 1, device=setup.device) + np.log(options.init_alpha)
        self.alpha, self.leaves = self.log_alpha.exp(), [self.log_alpha.detach().requires_grad_()]
        self.ratio = torch.tensor(_AUTO_RATIO, device=setup.device)
        optimizer = keys.actor_optim_spec or keys.optim_spec
        optimizer = optimizer.model_copy(update={"lr": options.alpha_lr or optimizer.lr, "weight_decay": 0.0})
        self.stepper = new_stepper(self.log_alpha, [(1,)], optimizer, keys.lr_scheduler_spec)
        self.schedule(0, setup.max_frame)

    def schedule(self, frame: int, max_frame: int) -> None:
        options = self.options
        self.stepper.schedule(frame, max_frame)
        if options.fixed_alpha is not None:
            alpha, frames = column(options.fixed_alpha), options.alpha_anneal_frames or math.inf
            set_by_frame(self.alpha, lambda now: alpha * max(0.0, 1 - now / frames), frame)
        if anneal := options.entropy_anneal:
            start, change = anneal.start_ratio, anneal.end_ratio - anneal.start_ratio
            set_by_frame(self.ratio, lambda now: start + change * min(1.0, now / anneal.frames), frame)

    def reset(self) -> None:
        self.log_alpha.zero_().add_(np.log(self.options.init_alpha))
        self.alpha.copy_(self.log_alpha.exp())
        self.stepper.restart()

    def flatten(self, grads: Sequence[Tensor]) -> Tensor:
        return grads[0].contiguous()

    def step(self, grad: Tensor, where: Tensor | None = None) -> None:
        self.stepper.step(grad, where)
        self.alpha.copy_(self.log_alpha.clamp_(self.options.log_alpha_min, self.options.log_alpha_max).exp())
