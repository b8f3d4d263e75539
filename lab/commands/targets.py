"""Reads the words before the mode."""

from pathlib import Path

from lab.errors import SpecError


def spec_target(targets: list[str], mode: str) -> tuple[str, str | None]:
    if len(targets) not in (1, 2):
        raise SpecError(
            f"{mode} takes a spec file, and optionally the name of a spec in it: SPEC_FILE [SPEC_NAME] {mode}"
        )
    return targets[0], targets[1] if len(targets) == 2 else None


def run_target(targets: list[str], mode: str) -> Path:
    if len(targets) != 1:
        raise SpecError(f"{mode} takes one run folder: RUN_DIR {mode}")
    return Path(targets[0])
