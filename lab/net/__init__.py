"""Bodies, heads, stacking over sessions and the optimiser step. Importing this registers the lab's bodies."""

from lab.net import arc, conv, mlp, recurrent

__all__ = ["arc", "conv", "mlp", "recurrent"]
