"""Lock-free workers of one model (Recht et al. 2011; Mnih et al. 2016)."""

from torch import Tensor

from lab.agent import Agent
from lab.core.state import copied, tensors_in

SharedModel = list[tuple[Tensor, dict[str, Tensor]]]
"""For each trained net, its parameters and its optimiser's state."""


def share_model(agent: Agent) -> SharedModel:
    """A copy of a one-session agent's nets in memory that other processes can write."""
    model = copied([(stepper.params, stepper.moments) for stepper in agent.steppers])
    for values in tensors_in(model):
        values.share_memory_()
    return list(model)


def join_model(agent: Agent, model: SharedModel, mode: str) -> None:
    """shared: act and learn on the common weights. synced: step those, then copy them to the worker's own."""
    for net, (params, moments) in zip((net for net in agent.nets.built if net.stepper), model, strict=True):
        assert net.stepper
        if mode == "shared":
            net.stack.move_to(params, keep_values=False)
        else:
            net.stepper.local = net.stack.params.copy_(params)
        net.stepper.params, net.stepper.moments = params, dict(moments)
