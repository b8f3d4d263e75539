"""Which options each mode takes."""

import argparse
import os

from lab.core.errors import SpecError, suggest

_WRITING = ("set", "data_dir")
_PICKING = ("trial", "session", "which")
MODE_OPTIONS = {
    "dev": _WRITING,
    **dict.fromkeys(("train", "search", "study"), (*_WRITING, "ray_address", "run_dir")),
    "check": _WRITING,
    **dict.fromkeys(("enjoy", "record"), (*_WRITING, *_PICKING, "episodes", "format")),
    "eval": (*_WRITING, *_PICKING, "episodes"),
    "resume": (*_WRITING, "ray_address"),
    "report": ("data_dir",),
    "export": (*_WRITING, *_PICKING, "format"),
    "compare": _WRITING,
    "runs": _WRITING,
    "list": (),
    "doctor": (),
}


def check_usage(mode: str, arguments: argparse.Namespace) -> None:
    if "@" in mode:  # SLM Lab's forms, which are checked once they have been translated
        return
    if mode not in MODE_OPTIONS:
        early = [word for word in arguments.words if word in MODE_OPTIONS]
        if early and "=" in mode:
            raise SpecError(f"{mode}: to set a key, put -s before it.")
        if early:
            raise SpecError(f"the mode comes last: put {early[0]!r} after the other arguments.")
        if len(arguments.words) == 1 and os.path.isfile(mode):  # noqa: PTH113 (never raises) - a job file
            return
        example = f" To train a spec: {mode} train" if len(arguments.words) == 1 else ""
        raise SpecError(f"unknown mode {mode!r}. {suggest(mode, MODE_OPTIONS)}{example}")
    for option, value in vars(arguments).items():
        if value is not None and option != "words" and option not in MODE_OPTIONS[mode]:
            raise SpecError(f"--{option.replace('_', '-')} has no effect in {mode} mode. Remove it.")
