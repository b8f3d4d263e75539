"""Lockstep Lab: deep reinforcement learning whose seeds train together. `__all__` is the whole public API."""

from lazy_loader import attach_stub

# The names are in __init__.pyi. Each loads at first use, so `--help` does not wait for torch.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
