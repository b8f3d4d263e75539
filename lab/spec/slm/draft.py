"""A spec on its way from SLM Lab's dialects to ours, with a record of what was changed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass
class Draft:
    """Paths are dotted. Anything malformed is left as it is, for validation to explain."""

    raw: dict[str, Any]
    folder: Path | None = None
    """What relative paths start from."""
    version: Literal[4, 5] | None = None
    """The SLM Lab release that the spec was recognisably written for."""
    set_by_user: set[str] = field(default_factory=set)
    """The paths of overrides."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Old paths and their new ones, for the search block."""
    unsearchable: list[str] = field(default_factory=list)
    """Paths that would take effect here if a search set them, though they have none in SLM Lab."""
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def block(self, path: str) -> dict[str, Any]:
        """The block at `path`, or an empty one that is no part of the spec."""
        block = self.raw
        for key in filter(None, path.split(".")):
            inner = block.get(key)
            block = inner if isinstance(inner, dict) else {}
        return block

    def get(self, path: str) -> Any:
        parent, _, key = path.rpartition(".")
        return self.block(parent).get(key)

    def take(self, path: str) -> Any:
        parent, _, key = path.rpartition(".")
        return self.block(parent).pop(key, None)

    def fill(self, path: str, values: dict[str, Any]) -> None:
        """Adds the keys that the block at `path` lacks."""
        block = self.raw
        for key in path.split("."):
            if block.get(key) is None:
                block[key] = {}
            if not isinstance(block := block[key], dict):
                return
        block.update(values | block)

    def move(self, old: str, new: str) -> None:
        """Renames a key, here and in the search block. A value that is at `new` already stays."""
        self.renamed[old] = new
        if (value := self.take(old)) is not None:
            parent, _, key = new.rpartition(".")
            self.fill(parent, {key: value})
            if self.get(new) != value:
                self.ignored.append(old)

    def ignore(self, path: str, keys: Iterable[str]) -> None:
        """Drops keys that have no effect. One that is null says nothing, so it goes unreported."""
        for key in list(keys):
            if self.block(path).pop(key, None) is not None:
                self.ignored.append(f"{path}.{key}".lstrip("."))

    def ignore_misplaced(self, path: str, slm_keys: Collection[str], accepted: Collection[str]) -> None:
        """SLM Lab lets a block hold other components' keys. A key that it does not know either stays an error."""
        self.ignore(path, [key for key in self.block(path) if key in slm_keys and key not in accepted])

    def disregard(self, path: str, key: str) -> None:
        """Drops a key that works here but not in SLM Lab, unless an override asks for it."""
        if not self.is_overridden(f"{path}.{key}") and self.take(f"{path}.{key}"):
            self.ignored.append(f"{path}.{key}")

    def drop_nulls(self, path: str, *, keep: str = "") -> None:
        """In SLM Lab, a null stands for the default."""
        for key, value in list(self.block(path).items()):
            if value is None and key != keep and not self.is_overridden(f"{path}.{key}"):
                del self.block(path)[key]

    def is_overridden(self, path: str) -> bool:
        return any(f"{given}.".startswith(f"{path}.") for given in self.set_by_user)

    def note(self, path: str, text: str) -> None:
        self.notes.append(f"{path}: {text}")

    def messages(self) -> list[str]:
        summary = [f"read as an SLM Lab v{self.version} spec, with its defaults"] if self.version else []
        if self.ignored:
            summary.append(f"ignored, as in SLM Lab: {', '.join(dict.fromkeys(self.ignored))}")
        return [*(["; ".join(summary) + "."] if summary else []), *dict.fromkeys(self.notes)]
