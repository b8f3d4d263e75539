"""The user's code that a run was made with, as a hash for each file."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lab.core.errors import SpecError
from lab.results.wording import brief


@dataclass(frozen=True)
class Code:
    files: dict[str, str]
    agent: set[str] = field(default_factory=set)  # a file in neither set has a role that was not recorded
    env: set[str] = field(default_factory=set)

    def describe(self, names: Iterable[str]) -> str:
        return ", ".join(f"{brief(name, 24)} {self.files.get(name, 'absent')[:6]}" for name in names)


def read_code(run_path: Path, record: dict[str, Any]) -> Code:
    if "code" in record:
        agent, env = (record["code"].get(role, {}) for role in ("agent", "env"))
        return Code(agent | env, set(agent), set(env))
    try:
        copies = sorted(run_path.glob("imports/*.py"))
        return Code({copy.name: hashlib.sha256(copy.read_bytes()).hexdigest() for copy in copies})
    except OSError as error:
        raise SpecError(f"Cannot read {error.filename}: {error.strerror}. It tells this run from others.") from None


def changed_files(codes: Sequence[Code]) -> list[str]:
    """The files whose content is not in every one of these, under whatever name."""
    common = set.intersection(*(set(code.files.values()) for code in codes)) if codes else set()
    return sorted({name for code in codes for name, digest in code.files.items() if digest not in common})


def env_changes(first: Code, second: Code, *, same_wrappers: bool) -> list[str]:
    """The files that show the two to have played different envs. One that only a side has may be its wrapper."""
    only_env = (first.env | second.env) - first.agent - second.agent
    lacking_counts = [same_wrappers and bool(code.agent or code.env or not code.files) for code in (first, second)]
    return [
        name
        for name in changed_files([first, second])
        if name in only_env
        and all(name in code.files or counts for code, counts in zip((first, second), lacking_counts, strict=True))
    ]
