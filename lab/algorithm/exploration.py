"""Ways to explore around Q values."""

from typing import Any, Literal

import torch
from torch import Tensor

from lab.ops.distributions import allowed
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams
from lab.options import Options


class ExplorationOptions(Options):
    action_policy: Literal["epsilon_greedy", "boltzmann"] = "epsilon_greedy"
    """A random action with probability epsilon, or a draw from softmax(Q / temperature)."""
    explore_var_spec: Schedule = Schedule(name="linear_decay", start_val=1.0, end_val=0.05)
    """Epsilon, or the temperature. By default it falls over the first fifth of the run."""


def exploration_defaults(max_frame: int) -> dict[str, Any]:
    fall = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.05, "end_step": max(1, max_frame // 5)}
    return {"explore_var_spec": fall}


def explore(q: Tensor, policy: str, level: Tensor, random: Streams) -> Tensor:
    """Both ways take the largest of some scores with Gumbel noise, which never picks a forbidden action."""
    noise = random.gumbel(*q.shape[1:])
    if policy == "boltzmann":
        return torch.addcmul(q, noise, level).argmax(-1)
    exploring = random.uniform(q.shape[1], 1) < level
    return torch.where(exploring & allowed(q), noise, q).argmax(-1)
