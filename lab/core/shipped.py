"""Folders that lie at the top of a checkout, and that setup.py installs inside the package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def shipped_folder(installed: str, in_checkout: str) -> Path:
    """Takes its name in each of the two places."""
    return _PACKAGE / installed if (_PACKAGE / installed).is_dir() else _PACKAGE.parent / in_checkout
