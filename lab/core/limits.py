"""The one measure of how far costs are over their limits, for training and for reports."""

from collections.abc import Mapping


def excess(limits: Mapping[str, float], means: Mapping[str, float]) -> float:
    """By what share of its limit the worst of these means of `info.<key>` is over it, or else 0."""
    worst = max([0.0, *((means.get(f"info.{key}", 0.0) - x) / (abs(x) or 1) for key, x in limits.items())])
    return worst if worst > 1e-6 else 0.0  # a mean that is just at its limit may round either way
