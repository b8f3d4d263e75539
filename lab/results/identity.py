"""What a run was made from besides its spec: the hashes of the user's code and data."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lab.core.errors import SpecError


class Identity(NamedTuple):
    files: Mapping[str, str] = {}
    """The hash of each file of code. One that is neither the agent's nor the env's has no recorded role."""
    agent: frozenset[str] = frozenset()
    env: frozenset[str] = frozenset()
    data: Mapping[str, str] = {}
    """The hash of the demonstrations and of the starting weights, by the path that the spec gives."""

    def hashes(self, names: Sequence[str]) -> frozenset[str]:
        """Of those of these files that it has, so that a file may be renamed and stay the same."""
        return frozenset(digest for name, digest in self.files.items() if name in names)


def read_identity(run_path: Path, record: Mapping[str, Any]) -> Identity:
    """The only reader of these keys of run.json. Format 1 has none, so its copies of the code stand in."""
    data = record.get("demos", {}) | record.get("init_from", {})
    if "code" in record:
        agent, env = (record["code"].get(role, {}) for role in ("agent", "env"))
        return Identity(agent | env, frozenset(agent), frozenset(env), data)
    try:
        copies = sorted(run_path.glob("imports/*.py"))
        return Identity({copy.name: hashlib.sha256(copy.read_bytes()).hexdigest() for copy in copies}, data=data)
    except OSError as error:
        raise SpecError(f"Cannot read {error.filename}: {error.strerror}. It tells this run from others.") from None


def differing_files(identities: Sequence[Identity]) -> list[str]:
    """The files whose content is not in every one of these, under whatever name."""
    common = set.intersection(*(set(one.files.values()) for one in identities))
    return sorted({name for one in identities for name, digest in one.files.items() if digest not in common})
