"""What each mode of the command line does."""

import importlib
from argparse import Namespace
from pathlib import Path

_HOMES = {
    "training": ("dev", "train", "search", "study", "resume"),
    "inventory": ("runs",),
    "checking": ("check",),
    "doctor": ("doctor",),
    "listing": ("list",),
    "playing": ("enjoy", "eval", "record", "export"),
    "reporting": ("report", "compare"),
}


def dispatch(targets: list[str], mode: str, arguments: Namespace) -> bool:
    """Calls `<mode>_mode(targets, arguments)` in the mode's module, which returns whether all went well."""
    home = next((home for home, modes in _HOMES.items() if mode in modes), None)
    if home is None:
        from lab.cli.slm_forms import run_slm_form

        return run_slm_form(targets, mode, arguments)
    return bool(getattr(importlib.import_module(f"lab.cli.{home}"), f"{mode}_mode")(targets, arguments))


def data_dir(arguments: Namespace) -> Path:
    return Path(arguments.data_dir or "data").expanduser()
