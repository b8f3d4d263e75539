"""CrossQ (Bhatt et al. 2024)."""

import re
from typing import Any

import torch
from torch import Tensor

from lab.algorithm.discrete_sac import DiscreteSAC
from lab.algorithm.sac import SoftActorCritic
from lab.algorithm.temperature import SoftNetOptions
from lab.core.registry import register
from lab.memory.base import Sample
from lab.net.network import Network


@register
class CrossQ(SoftActorCritic):
    """SAC without target nets, kept stable by batch renormalisation that sees current and next inputs as one batch."""

    NetOptions = SoftNetOptions

    @classmethod
    def defaults(cls, num_envs: int, max_frame: int) -> dict[str, dict[str, Any]]:
        adam = {"name": "Adam", "lr": 1e-3, "betas": [0.5, 0.999]}
        return super().defaults(num_envs, max_frame) | {
            "net": {"optim_spec": adam},
            "critic_net": {"batch_renorm": True},
        }

    def build_critics(self, **changes: Any) -> Network:
        renorm = not (self.setup.nets.net and self.setup.nets.net.get("batch_norm"))
        return super().build_critics(**{"batch_renorm": renorm} | changes)

    def faults(self) -> list[str]:
        layers = self.critics.models(0)[0].modules()
        # By name, so that a user's own layer counts.
        if any(re.search("batch_?(re)?norm", cls.__name__, re.I) for layer in layers for cls in type(layer).__mro__):
            return super().faults()
        nets = self.setup.nets
        block, choice = ("critic_net", nets.critic_net) if nets.critic_net else ("net", nets.net)
        assert choice
        if choice.get("arc") is not None:
            fix = 'Add "LazyBatchRenorm1d" to its arc, after each linear layer.'
        elif choice.get("batch_renorm") is not None:
            fix = "Give agent.critic_net hidden linear layers, with batch_renorm: true."
        else:
            fix = f'Add nn.BatchNorm1d after the linear layers of {choice.name}, or set agent.critic_net to "MLPNet".'
        return [f"agent.{block}: CrossQ's critics have no batch normalisation, which stands in for target nets. {fix}"]

    def q_now_and_next(self, batch: Sample, action: Tensor | None, next_action: Tensor | None) -> tuple[Tensor, Tensor]:
        actions = None if action is None or next_action is None else torch.cat([action, next_action], 1)
        q, next_q = self.critics(torch.cat([batch.obs, batch.next_obs], 1), actions).chunk(2, 2)
        return q, next_q.detach()


class DiscreteCrossQ(CrossQ, DiscreteSAC):
    """What CrossQ is on Discrete actions."""


CrossQ.forms = {"Discrete": DiscreteCrossQ}
