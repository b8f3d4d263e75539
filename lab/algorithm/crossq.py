"""CrossQ (Bhatt et al. 2024)."""

from typing import Any

import torch
from torch import Tensor

from lab.algorithm.sac import SoftActorCritic, SoftNetOptions
from lab.memory.base import Sample
from lab.net.network import Network
from lab.registry import register


@register
class CrossQ(SoftActorCritic):
    """SAC without target nets, kept stable by batch renormalisation that sees current and next inputs as one batch."""

    NetOptions = SoftNetOptions
    traceable = True

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        adam = {"name": "Adam", "lr": 1e-3, "betas": [0.5, 0.999]}
        return super().defaults(num_envs, max_frame) | {"net": {"optim_spec": adam}}

    def build_critics(self) -> Network:
        renorm = not getattr(self.setup.net, "batch_norm", False)
        return self.setup.nets.critic("q", copies=2, spectral_norm=self.options.spectral_norm, batch_renorm=renorm)

    def q_now_and_next(self, batch: Sample, action: Tensor | None, next_action: Tensor | None) -> tuple[Tensor, Tensor]:
        actions = None if action is None or next_action is None else torch.cat([action, next_action], 1)
        q, next_q = self.critics(torch.cat([batch.obs, batch.next_obs], 1), actions).chunk(2, 2)
        return q, next_q.detach()
