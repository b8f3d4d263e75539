"""The maths that algorithms are written in. Tensors lead with the session axis. `__all__` is public."""

from lab.ops.distributions import Categorical, Distribution, Normal, SquashedNormal, allowed, pick
from lab.ops.losses import clipped_surrogate, clipped_value_loss, standardize, symlog
from lab.ops.returns import discounted_sum, gae, retrace, td_target

__all__ = [
    "Categorical",
    "Distribution",
    "Normal",
    "SquashedNormal",
    "allowed",
    "clipped_surrogate",
    "clipped_value_loss",
    "discounted_sum",
    "gae",
    "pick",
    "retrace",
    "standardize",
    "symlog",
    "td_target",
]
