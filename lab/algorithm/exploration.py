"""Ways to explore around Q values."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lab.core.options import Options, PerRow
from lab.ops.distributions import allowed, epsilon_greedy
from lab.ops.schedules import Schedule
from lab.ops.streams import Streams

_LONGEST_REPEAT = 10_000


class ExplorationOptions(Options):
    action_policy: Literal["epsilon_greedy", "boltzmann"] = "epsilon_greedy"
    """A random action with probability epsilon, or a draw from softmax(Q / temperature)."""
    explore_var_spec: PerRow[Schedule] = Schedule(name="linear_decay", start_val=1.0, end_val=0.05)
    """Epsilon, or the temperature. By default it falls over the first fifth of the run."""


def exploration_defaults(max_frame: int) -> dict[str, Any]:
    fall = {"name": "linear_decay", "start_val": 1.0, "end_val": 0.05, "end_step": max(1, max_frame // 5)}
    return {"explore_var_spec": fall}


def explore(q: Tensor, policy: str, level: Tensor, random: Streams) -> Tensor:
    if policy == "boltzmann":
        return torch.addcmul(q, random.gumbel(*q.shape[1:]), level).argmax(-1)
    return epsilon_greedy(q, level, random)


def explore_persistently(q: Tensor, level: Tensor, state: Tensor, random: Streams) -> Tensor:
    """εz-greedy (Dabney et al. 2021). It holds the noise that chose the action, so a mask can still overrule it."""
    noise, holding = held_noise(state, level, random.gumbel, random, _LONGEST_REPEAT)
    return torch.where(holding & allowed(q), noise, q).argmax(-1)


def held_noise(
    state: Tensor, level: Tensor | float, draw: Callable[..., Tensor], random: Streams, longest: int
) -> tuple[Tensor, Tensor]:
    """With probability `level` it draws noise, which it holds for n steps or more with probability 1 / n.

    `state` has the steps that are left, then the noise. Returns the noise, and whether it is being held.
    """
    left, noise = state[..., :1], state[..., 1:]
    chance, quantile = random.uniform(*state.shape[1:-1], 2).chunk(2, -1)
    starting = (left == 0) & (chance < level)
    left = torch.where(starting, (1 / (1 - quantile)).floor().clamp(max=longest), left)
    noise = torch.where(starting, draw(*noise.shape[1:]), noise)
    state.copy_(torch.cat([(left - 1).relu(), noise], -1))
    return noise, left > 0
