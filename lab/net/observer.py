"""From stored frames, actions and other values to what a body takes."""

import math
from collections.abc import Collection, Sequence
from dataclasses import InitVar, dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lab.compile.arrays import ArrayFunction
from lab.compile.disguise import possibly
from lab.compile.tape import as_tensor
from lab.core.state import Stateful
from lab.net.base import Inputs
from lab.ops.moments import RunningMoments, std_of
from lab.spaces.actions import Actions
from lab.spaces.leaves import Leaf
from lab.spaces.observations import Observations, is_image


@dataclass(eq=False)
class Observer(Stateful):
    """What an agent's nets have in common: how frames are stacked and scaled, and the statistics that normalise them.

    An observation is `[S, B, history * frame_size]`: the last frames side by side, oldest first.
    """

    stored = "moments count mean std due usual lead"

    layout: Observations
    sessions: InitVar[int]
    device: InitVar[torch.device]
    history: int = 1
    time_axis: bool = False
    scale_pixels: bool = True
    normalize: bool | Literal["auto"] = False
    clip: float | None = None
    replayed_steps: tuple[int, int] | None = None
    """If a replay gives sequences: how many of their steps burn in, and how many learn."""

    def __post_init__(self, sessions: int, device: torch.device) -> None:
        needless = self.normalize == "auto" and self.layout.unitless.all()
        features = self.layout.feature_count if self.normalize and not needless else 0
        self.clip = None if needless else self.clip
        self.moments = RunningMoments(sessions, features) if features else None
        self.mean = torch.zeros(sessions, 1, 1, features, device=device)
        self.std, self.count = (
            torch.ones_like(self.mean),
            torch.zeros(sessions, 1, 1, 1, dtype=torch.float64, device=device),
        )
        self.due = np.ones((sessions, 1, 1))
        """For "auto": the count at which the statistics have doubled, and so do not wait for a round."""
        self.usual, self.lead = (np.zeros((sessions, 1, features * (self.normalize == "auto"))) for _ in range(2))
        """Each feature's most common value, if one is, and by how many frames it outnumbers the rest."""
        self.unitless, self.partners = self.layout.unitless, self.layout.goal_partners
        self.record = ArrayFunction(self._record, self.moments, self)
        self.refresh = ArrayFunction(self.refresh_rows, self.moments, self)
        """Puts what was recorded into use. Between rounds only, so that one policy collects a whole rollout."""
        if self.moments and self.normalize == "auto":
            self.moments.variance.zero_()
            self.refresh_rows()

    def _record(self, frames: np.ndarray) -> None:
        assert self.moments
        values = self.layout.floats(frames)[..., : self.layout.feature_count]
        if self.normalize != "auto":
            self.moments.add(values)
            return
        count, mean, variance = self.moments.arrays
        reach = _spread(self._when_active(count, variance)) * self.clip  # so a wild reading cannot flatten its feature
        self.moments.add(np.clip(values, mean - reach, mean + reach))
        self.usual[...] = np.where(self.lead > 0, self.usual, values[:, :1])  # Boyer and Moore's majority vote
        self.lead[...] = np.maximum(self.lead + np.where(values == self.usual, 1.0, -1.0).sum(1, keepdims=True), 0)
        if possibly(due := count >= self.due):
            self.refresh_rows(where=due)

    def _when_active(self, count: Any, variance: Any) -> Any:
        """A feature that mostly rests at one value is measured by its departures, or these would drown the others."""
        return variance * (count + 1) / (count + 1 - self.lead)

    def refresh_rows(self, rows: slice = slice(None), where: np.ndarray | None = None) -> None:
        if self.moments:
            statistics = self._statistics(*self.moments.arrays)
            for used, now in zip((self.count, self.mean, self.std), statistics, strict=True):
                fresh = as_tensor(now[rows, None], used.device)
                fresh = fresh if where is None else fresh.where(as_tensor(where[:, None], used.device), used)
                used[rows].copy_(fresh, non_blocking=True)
            doubled = 2 * statistics[0][rows] + 1
            self.due[rows] = doubled if where is None else np.where(where, doubled, self.due)

    def _statistics(self, count: Any, mean: Any, variance: Any) -> tuple[Any, Any, Any]:
        if self.normalize != "auto":
            return count, mean, std_of(variance)
        variance = self._when_active(count, variance)
        if self.partners is not None:  # hindsight puts one goal in the place of the other
            gap = (mean.take(self.partners, 2) - mean) / 2
            mean, variance = mean + gap, (variance + variance.take(self.partners, 2)) / 2 + gap * gap
        return count, np.where(self.unitless, 0.0, mean), np.where(self.unitless, 1.0, _spread(variance))

    def load_row(self, row: int, mean: Tensor, std: Tensor, count: int) -> None:
        if mean.numel() != self.mean.shape[-1]:
            raise ValueError("one normalises observations and the other does not, or their sizes differ")
        self.count[row], self.mean[row], self.std[row], self.due[row] = count, mean, std, 2 * count + 1
        if moments := self.moments:
            variance = std.double().square().nan_to_num(posinf=0) if self.normalize == "auto" else std.square()
            moments.count[row], moments.mean[row], moments.variance[row] = count, mean, variance
            self.lead[row] = 0


def _spread(variance: np.ndarray) -> np.ndarray:
    """It has no ε, which would be in the env's units. A feature that has never changed is divided down to 0."""
    return np.where(variance > 0, np.sqrt(variance), np.inf)


class Reader:
    """Makes one net's input, inside every call of it, so that memories keep observations raw.

    The net reads some `leaves` of the observation, and then `others`: actions, or a number of floats. `source` is the
    layout of the frames that it is given, if those are not the env's whole ones.
    """

    def __init__(
        self,
        observer: Observer,
        leaves: Collection[Leaf],
        others: Sequence[Actions | int] = (),
        source: Observations | None = None,
    ) -> None:
        self.observer, self.others, self.source = observer, others, source or observer.layout
        self.layout = Observations(tuple(leaf for leaf in self.source.leaves if leaf in leaves))
        self.pixels, self.features = self.source.spans(leaves)
        self.statistics, parts = observer.layout.spans(leaves)[1], self.layout.parts
        joined = tuple((part[0] * observer.history, *part[1:]) for part in parts)
        self.inputs = self.seen = Inputs(parts, observer.history) if observer.time_axis and parts else Inputs(joined)
        self.sizes = [other if isinstance(other, int) else sum(other.choices) + other.reals for other in others]
        if others:  # they join the vector part
            images = [part for part in self.seen.parts if is_image(part)]
            rest = sum(math.prod(part) for part in self.seen.parts if not is_image(part))
            self.inputs = replace(self.seen, parts=(*images, (rest + sum(self.sizes),)))
        plain = self.layout == self.source and len(self.seen.shape) == len(parts) == 1 and not self.pixels
        self.passes_through = plain and not (observer.moments or observer.clip)

    def parted(self, arguments: Sequence[Tensor | None]) -> tuple[Tensor | None, Tensor | None]:
        """A call's observation, and its other arguments as one vector. Either is None if the net takes none."""
        if len(arguments) == 1 and not self.others:
            return arguments[0], None
        given = [values for values in arguments if values is not None]
        obs = given.pop(0) if given and self.layout.leaves else None
        vectors = [
            values.reshape(*values.shape[:2], -1).float() if isinstance(other, int) else other.features(values)
            for other, values in zip(self.others, given, strict=False)
        ]
        if len(given) != len(self.sizes) or [vector.shape[-1] for vector in vectors] != self.sizes:
            wanted = [f"[S, B, {other}]" if isinstance(other, int) else "action" for other in self.others]
            raise TypeError(
                f"this net takes ({', '.join(['obs'] * bool(self.layout.leaves) + wanted)}), and was given "
                f"{[list(values.shape) for values in arguments if values is not None]}. Declare its inputs."
            )
        return obs, torch.cat(vectors, -1) if len(vectors) > 1 else next(iter(vectors), None)

    def __call__(self, obs: Tensor | None, others: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The body's input `[S, B, *inputs.shape]`, and which actions are forbidden."""
        if obs is None:
            assert others is not None
            return others, None
        x, forbidden = (obs, None) if self.passes_through else self._decoded(obs)
        if others is None:
            return x, forbidden
        if steps := self.inputs.steps:
            others = others.unsqueeze(2).expand(-1, -1, steps, -1)
        return torch.cat([x.flatten(others.dim() - 1), others], -1), forbidden

    def _decoded(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        observer, source, pieces, forbidden = self.observer, self.source, [], None
        frames = obs.unflatten(-1, (observer.history, -1))
        if self.pixels:
            pixels = _taken(frames, self.pixels).to(torch.float32, copy=True)
            pieces.append(pixels.mul_(1 / 255) if observer.scale_pixels else pixels)
        floats = frames[..., source.pixel_count :] if source.pixel_count else frames
        if floats.dtype == torch.uint8 and (self.features or source.mask_size):
            floats = floats.flatten().clone().view(torch.float32).view(*floats.shape[:-1], -1)
        if self.features:
            features = _taken(floats, self.features)
            if observer.moments:
                features = (features - _taken(observer.mean, self.statistics)) / _taken(observer.std, self.statistics)
            pieces.append(features.clamp(-observer.clip, observer.clip) if observer.clip else features)
        if source.mask_size:
            forbidden = ruled_out(floats[..., -1, source.feature_count :])
        x = torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0]
        if len(parts := self.layout.parts) > 1 and not self.seen.steps:
            x = torch.cat([part.flatten(2) for part in x.split(list(map(math.prod, parts)), -1)], -1)
        return x.reshape(*obs.shape[:2], *self.seen.shape), forbidden


def ruled_out(mask: Tensor) -> Tensor:
    forbidden = mask == 0
    return forbidden & ~forbidden.all(-1, keepdim=True)  # final states often forbid everything


def _taken(values: Tensor, spans: Sequence[slice]) -> Tensor:
    if len(spans) > 1:
        return torch.cat([values[..., span] for span in spans], -1)
    return values if spans[0] == slice(0, values.shape[-1]) else values[..., spans[0]]
