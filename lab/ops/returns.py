"""Return and advantage estimators. Time is the last axis.

`terminated` removes the bootstrap. `ended` (terminated or truncated) stops a sum from running into the next episode.
"""

from torch import Tensor


def discounted_sum(terms: Tensor, decay: Tensor) -> Tensor:
    """Solves x[t] = terms[t] + decay[t] * x[t + 1] in log2(T) passes, each doubling how far a sum reaches."""
    total, decay = terms.clone(), decay.clone()
    reach = 1
    while reach < total.shape[-1]:
        total[..., :-reach] += decay[..., :-reach] * total[..., reach:]
        decay[..., :-reach] = decay[..., :-reach] * decay[..., reach:]
        reach *= 2
    return total


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float) -> Tensor:
    """r + γ V(s'), or r alone where the episode terminated."""
    return reward + gamma * next_value.masked_fill(terminated, 0)


def gae(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2016). With lam = 1, the n-step return minus V."""
    error = td_target(reward, next_value, terminated, gamma) - value
    return discounted_sum(error, gamma * lam * ~ended)


def retrace(
    reward: Tensor, q_taken: Tensor, next_value: Tensor, ratio: Tensor, terminated: Tensor, ended: Tensor, gamma: float
) -> Tensor:
    """Retrace targets for Q (Munos et al. 2016). `ratio` is π(a|s) / μ(a|s) of the actions taken."""
    error = td_target(reward, next_value, terminated, gamma) - q_taken
    next_trace = ratio.clamp(max=1).roll(-1, -1)  # the wrapped last entry is never used
    return q_taken + discounted_sum(error, gamma * next_trace * ~ended)
