"""From stored frames to what a body takes."""

import math

import numpy as np
import torch
from torch import Tensor

from lab.core.state import Stateful
from lab.net.base import Inputs
from lab.ops.moments import RunningMoments
from lab.spaces.observations import Observations


class Observer(Stateful):
    """Decodes, normalises and arranges observations inside every call of a net, so memories keep them raw.

    An observation is `[S, B, history * frame_size]`: the last frames side by side, oldest first.
    """

    stored = "moments mean std"
    by_row = "mean std"

    def __init__(
        self,
        layout: Observations,
        sessions: int,
        device: torch.device,
        *,
        history: int = 1,
        time_axis: bool = False,
        scale_pixels: bool = True,
        normalize: bool = False,
        clip: float | None = None,
    ) -> None:
        self.layout, self.history, self.scale_pixels, self.clip = layout, history, scale_pixels, clip
        joined = tuple((part[0] * history, *part[1:]) for part in layout.parts)
        self.inputs = Inputs(layout.parts, history) if time_axis else Inputs(joined)
        self.sizes = [math.prod(part) for part in layout.parts]
        normalize = normalize and layout.feature_count > 0
        self.moments = RunningMoments(sessions, layout.feature_count) if normalize else None
        self.mean = torch.zeros(sessions, 1, 1, layout.feature_count if normalize else 0, device=device)
        self.std = torch.ones_like(self.mean)
        self.replayed_steps: tuple[int, int] | None = None
        """If a replay gives sequences: how many of their steps burn in, and how many learn."""
        self.passes_through = not (
            normalize or clip or layout.pixel_count or layout.mask_size or len(self.inputs.shape) > 1 or len(joined) > 1
        )

    def record(self, frames: np.ndarray) -> None:
        if self.moments:
            self.moments.add(self.layout.floats(frames)[..., : self.layout.feature_count])

    def refresh(self, rows: slice = slice(None)) -> None:
        """Puts what was recorded into use. Between rounds only, so that one policy collects a whole rollout."""
        if self.moments:
            self.moments.merge()
            self.mean[rows].copy_(torch.from_numpy(self.moments.mean[rows]).unsqueeze(1), non_blocking=True)
            self.std[rows].copy_(torch.from_numpy(self.moments.std[rows]).unsqueeze(1), non_blocking=True)

    def load_row(self, row: int, mean: Tensor, std: Tensor, count: int) -> None:
        if mean.numel() != self.mean.shape[-1]:
            raise ValueError("one normalises observations and the other does not, or their sizes differ")
        self.mean[row], self.std[row] = mean, std
        if self.moments:
            self.moments.count = count
            self.moments.mean[row], self.moments.variance[row] = mean.numpy(), std.square().numpy()

    def __call__(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The body's input `[S, B, *inputs.shape]`, and which actions are forbidden."""
        if self.passes_through:
            return obs, None
        layout, frames = self.layout, obs.unflatten(-1, (self.history, -1))
        pieces, forbidden = [], None
        if layout.pixel_count:
            pixels = frames[..., : layout.pixel_count].to(torch.float32, copy=True)
            pieces.append(pixels.mul_(1 / 255) if self.scale_pixels else pixels)
        if layout.feature_count or layout.mask_size:
            floats = frames[..., layout.pixel_count :]
            if floats.dtype == torch.uint8:
                floats = floats.flatten().clone().view(torch.float32).view(*floats.shape[:-1], -1)
            if layout.feature_count:
                pieces.append(self._normalized(floats[..., : layout.feature_count]))
            if layout.mask_size:
                forbidden = floats[..., -1, layout.feature_count :] == 0
                forbidden = forbidden & ~forbidden.all(-1, keepdim=True)  # final states often forbid everything
        x = torch.cat(pieces, -1) if len(pieces) > 1 else pieces[0]
        if len(self.sizes) > 1 and not self.inputs.steps:
            x = torch.cat([part.flatten(2) for part in x.split(self.sizes, -1)], -1)
        return x.reshape(*obs.shape[:2], *self.inputs.shape), forbidden

    def _normalized(self, features: Tensor) -> Tensor:
        if self.moments:
            features = (features - self.mean) / self.std
        return features.clamp(-self.clip, self.clip) if self.clip else features
