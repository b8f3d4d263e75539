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


def lambda_return(
    reward: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float
) -> Tensor:
    """R = r + γ (λ R' + (1 - λ) V(s')) (Peng and Williams 1996). A last step has only V(s')."""
    value = next_value.roll(1, -1)  # at the start of an episode it is another's, and cancels
    return value + gae(reward, value, next_value, terminated, ended, gamma, lam)


def project_onto(support: Tensor, returns: Tensor, chances: Tensor) -> Tensor:
    """Shares each return's chance between the nearest two evenly spaced atoms (Bellemare et al. 2017, algorithm 1)."""
    last = len(support) - 1
    places = ((returns - support[0]) / (support[1] - support[0])).clamp(0, last)
    below = places.floor().where(places < last, last - 1)  # a NaN lands there too, and stays one
    upper, index, shares = chances * (places - below), below.long(), chances.new_zeros(*chances.shape[:-1], last + 1)
    return shares.scatter_add_(-1, index, chances - upper).scatter_add_(-1, index + 1, upper)


def retrace(
    reward: Tensor, q_taken: Tensor, next_value: Tensor, ratio: Tensor, terminated: Tensor, ended: Tensor, gamma: float
) -> Tensor:
    """Retrace targets for Q (Munos et al. 2016). `ratio` is π(a|s) / μ(a|s) of the actions taken."""
    error = td_target(reward, next_value, terminated, gamma) - q_taken
    next_trace = ratio.clamp(max=1).roll(-1, -1)  # the wrapped last entry is never used
    return q_taken + discounted_sum(error, gamma * next_trace * ~ended)
