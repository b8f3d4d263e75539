"""Lockstep Lab: deep reinforcement learning whose seeds train together. `__all__` is the whole public API."""

from lazy_loader import attach_stub

from lab.core.waiting import importing

# The names are in __init__.pyi. Each loads at first use, so `--help` does not wait for torch.
_load, __dir__, __all__ = attach_stub(__name__, __file__)
__getattr__ = importing()(_load)
