"""Values and learning rates as functions of the frame."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args

import torch
from pydantic import BeforeValidator, model_validator

from lab.core.options import (
    Count,
    Fraction,
    NonNegative,
    Options,
    Positive,
    PositiveCount,
    key_error,
    match_name,
    one_of,
)
from lab.core.row_values import Column, RowBlocks, RowNumber, evaluated

_Curve = Literal["no_decay", "linear_decay", "rate_decay", "periodic_decay"]


def crossed(interval: int, before: int, now: int) -> bool:
    """Whether a multiple of `interval` lies in (before, now]."""
    return now // interval > before // interval


def steps_to_cross(interval: int, frame: int, step: int) -> int:
    """How many steps of `step` frames it takes from `frame` until `crossed` holds."""
    return -((frame % interval - interval) // step)


class Schedule(Options):
    """A value that moves from `start_val` to `end_val`. A bare number is a constant."""

    varies_whole = True
    name: Annotated[_Curve, BeforeValidator(lambda name: match_name(name, get_args(_Curve)))] = "no_decay"
    """The shape of the curve. Left out, it is linear_decay if `end_val` differs from `start_val`."""
    start_val: NonNegative
    """The value up to `start_step`; with no_decay, always."""
    end_val: NonNegative | None = None
    """The value from `end_step` on. Null: `start_val`."""
    start_step: Count = 0
    """The frame at which the change begins."""
    end_step: Count | None = None
    """The frame at which it is complete. Null: the last frame of the run."""

    @model_validator(mode="before")
    @classmethod
    def _infer_name(cls, given: Any) -> Any:
        if isinstance(given, int | float | str):
            return {"start_val": given}
        if (
            isinstance(given, dict)
            and "name" not in given
            and given.get("end_val") not in (None, given.get("start_val"))
        ):
            return given | {"name": "linear_decay"}
        return given

    @model_validator(mode="after")
    def _ends_after_it_starts(self) -> Self:
        if self.name != "no_decay" and self.end_step is not None and self.end_step < self.start_step:
            raise key_error("end_step", f"should be at least start_step ({self.start_step}).")
        return self

    def idle_keys(self) -> dict[str, str]:
        keys = ["start_step", "end_step", *["end_val"] * (self.end_val != self.start_val)]
        return dict.fromkeys(keys if self.name == "no_decay" else [], "name is no_decay")

    def at(self, frame: int, max_frame: int) -> float:
        start = self.start_val
        if self.name == "no_decay" or frame < self.start_step:
            return start
        end = start if self.end_val is None else self.end_val
        end_step = max_frame if self.end_step is None else self.end_step
        if frame >= end_step:
            return end
        progress = (frame - self.start_step) / (end_step - self.start_step)
        if self.name == "linear_decay":
            return start + (end - start) * progress
        if self.name == "rate_decay":
            return max(start * 0.9 ** (20 * progress), end)
        return end + 0.5 * (start - end) * (1 + math.cos(60 * progress)) * (1 - progress)


class RateScheduler(Options):
    """A multiplier on the learning rate."""

    varies_whole = True
    name: str

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        raise NotImplementedError


class LinearToZero(RateScheduler):
    """A straight fall to zero."""

    name: Literal["LinearToZero"] = "LinearToZero"
    frame: PositiveCount | None = None
    """The frame at which the rate is zero. Null: the last frame of the run."""

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        return base * max(0.0, 1 - frame / (self.frame or max_frame))


class LinearToMin(RateScheduler):
    """A straight fall to a floor."""

    name: Literal["LinearToMin"] = "LinearToMin"
    frame: PositiveCount | None = None
    """The frame at which the floor is reached. Null: the last frame of the run."""
    min_factor: Fraction = 0.1
    """The floor, as a share of the starting rate."""

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        return base * (1 - (1 - self.min_factor) * min(1.0, frame / (self.frame or max_frame)))


class StepLR(RateScheduler):
    """A cut at regular intervals."""

    name: Literal["StepLR"] = "StepLR"
    step_size: PositiveCount
    """Frames between cuts."""
    gamma: Fraction = 0.1
    """What each cut multiplies the rate by."""

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        return base * self.gamma ** (frame // self.step_size)


class MultiStepLR(RateScheduler):
    """A cut at each of some frames."""

    name: Literal["MultiStepLR"] = "MultiStepLR"
    milestones: list[Count]
    """The frames of the cuts."""
    gamma: Positive = 0.1
    """What each cut multiplies the rate by."""

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        return base * self.gamma ** sum(frame >= milestone for milestone in self.milestones)


class ExponentialLR(RateScheduler):
    """A smooth exponential fall."""

    name: Literal["ExponentialLR"] = "ExponentialLR"
    gamma: Fraction
    """What each frame multiplies the rate by."""

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        return base * self.gamma**frame


class CosineAnnealingLR(RateScheduler):
    """Half a cosine wave down to a floor."""

    name: Literal["CosineAnnealingLR"] = "CosineAnnealingLR"
    T_max: PositiveCount | None = None
    """The frame at which the floor is reached. Null: the last frame of the run."""
    eta_min: NonNegative = 0.0
    """The floor, as a learning rate."""

    def rate(self, base: float, frame: int, max_frame: int) -> float:
        progress = min(1.0, frame / (self.T_max or max_frame))
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(math.pi * progress)) / 2


RATE_SCHEDULERS = (LinearToZero, LinearToMin, StepLR, MultiStepLR, ExponentialLR, CosineAnnealingLR)
RateSchedulerSpec = Annotated[RateScheduler, *one_of(*RATE_SCHEDULERS)]


class Schedules(dict[str, Any]):
    """The present value of each `Schedule` among some options, by its name without `_spec`.

    Each is a tensor that changes in place, so that a compiled program sees it move.
    """

    stored = ""

    def __init__(self, options: Options, max_frame: int, device: torch.device) -> None:
        blocks = {key.removesuffix("_spec"): one for key, one in options if isinstance(one, Schedule | RowBlocks)}
        self.max_frame = max_frame
        self.moving = {name: one for name, one in blocks.items() if getattr(one, "name", None) != "no_decay"}
        self.levels = {name: self._at(block, 0) for name, block in blocks.items()}
        """The same as numbers, or as arrays `[S, 1]`."""
        self.setters: dict[str, Callable[[float], Any]] = {}
        for name, level in self.levels.items():
            values = torch.tensor(level, dtype=torch.float32, device=device)
            self.setters[name] = values.numpy().fill if device.type == "cpu" else values.fill_  # NumPy's is far quicker
            self[name] = RowNumber(values[:, 0]) if values.ndim else values

    def move_to(self, frame: int) -> None:
        for name, block in self.moving.items():
            if isinstance(block, RowBlocks):
                if block.moves:
                    self.levels[name] = self._at(block, frame)
                    self[name].values.copy_(torch.as_tensor(self.levels[name])[:, 0], non_blocking=True)
            elif (level := block.at(frame, self.max_frame)) != self.levels[name]:
                self.levels[name] = level
                self.setters[name](level)

    def courses(self) -> Iterator[tuple[Any, Callable[[int], Column]]]:
        """The tensor of each that moves, and its value by the frame."""
        for name, block in self.moving.items():
            if not isinstance(block, RowBlocks) or block.moves:
                yield self[name].values if isinstance(block, RowBlocks) else self[name], partial(self._at, block)

    def _at(self, block: Schedule | RowBlocks, frame: int) -> Column:
        if isinstance(block, Schedule):
            return block.at(frame, self.max_frame)
        return evaluated(block, lambda one: one.at(frame, self.max_frame))
