"""Optional dependencies."""

import importlib.metadata
import importlib.util
from contextlib import suppress

from packaging.version import Version

from lab.core.errors import SpecError

OLDEST = {"onnxscript": "0.6", "wandb": "0.31"}
"""As in pyproject.toml. Older releases import without complaint, and then fail in ways that do not name them."""


def require_extra(extra: str, *modules: str, needed_by: str) -> None:
    """Refuses, with the install command, unless the extra's modules are there and new enough. Imports none of them."""
    fix = f'Install it from a checkout of Lockstep Lab with: pip install ".[{extra}]"'
    if any(importlib.util.find_spec(module) is None for module in modules):
        raise SpecError(f'{needed_by} needs the "{extra}" extra. {fix}')
    for module in OLDEST.keys() & modules:
        with suppress(importlib.metadata.PackageNotFoundError):  # as in a checkout of that package
            if Version(found := importlib.metadata.version(module)) < Version(OLDEST[module]):
                raise SpecError(f"{needed_by} needs {module} {OLDEST[module]} or newer, and this is {found}. {fix}")
