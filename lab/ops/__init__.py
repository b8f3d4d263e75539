"""The maths that algorithms are written in. Tensors lead with the session axis. `__all__` is public."""

from lab.ops.distributions import Categorical, Distribution, Normal, SquashedNormal, allowed, epsilon_greedy, pick
from lab.ops.losses import clipped_surrogate, clipped_value_loss, quantile_huber_loss, standardize, symlog
from lab.ops.returns import discounted_sum, gae, lambda_return, project_onto, retrace, td_target

__all__ = [
    "Categorical",
    "Distribution",
    "Normal",
    "SquashedNormal",
    "allowed",
    "clipped_surrogate",
    "clipped_value_loss",
    "discounted_sum",
    "epsilon_greedy",
    "gae",
    "lambda_return",
    "pick",
    "project_onto",
    "quantile_huber_loss",
    "retrace",
    "standardize",
    "symlog",
    "td_target",
]
