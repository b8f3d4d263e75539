"""A spec on its way from SLM Lab's dialects to ours, with a record of what was changed."""

from collections.abc import Collection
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

    def ignore(self, path: str, *keys: str) -> None:
        """Drops keys that have no effect. One that is null says nothing, so it goes unreported."""
        self.ignored += [f"{path}.{key}".lstrip(".") for key in keys if self.block(path).pop(key, None) is not None]

    def ignore_misplaced(self, path: str, slm_keys: Collection[str], accepted: Collection[str]) -> None:
        """SLM Lab lets a block hold other components' keys. A key that it does not know either stays an error."""
        self.ignore(path, *(key for key in self.block(path) if key in slm_keys and key not in accepted))
        self.drop_nulls(path)

    def disregard(self, path: str, **conditions: object) -> None:
        """Drops keys that work here but, under their conditions, not in SLM Lab, unless an override asks for them."""
        paths = (f"{path}.{key}" for key, holds in conditions.items() if holds)
        self.ignored += [at for at in paths if not self.is_overridden(at) and self.take(at)]

    def drop_nulls(self, path: str) -> None:
        """In SLM Lab, a null stands for the default, but for `lam`, which it turns off."""
        for key, value in list(self.block(path).items()):
            if value is None and (at := f"{path}.{key}") != "agent.algorithm.lam" and not self.is_overridden(at):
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
