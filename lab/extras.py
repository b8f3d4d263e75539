"""Optional dependencies."""

import importlib.util

from lab.errors import SpecError


def require_extra(extra: str, *modules: str, needed_by: str) -> None:
    """Refuses, with the install command, unless the extra's modules are there. Imports none of them."""
    if any(importlib.util.find_spec(module) is None for module in modules):
        raise SpecError(
            f'{needed_by} needs the "{extra}" extra. '
            f'Install it from a checkout of Lockstep Lab with: pip install ".[{extra}]"'
        )
