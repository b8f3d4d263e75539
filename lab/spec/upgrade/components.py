"""Which of the lab's own components a draft names. A user's own are never second-guessed."""

from collections.abc import Collection
from typing import Any

from lab.core import registry
from lab.spec.upgrade.draft import Draft


def built_in(draft: Draft, kind: registry.Kind, path: str, default: str | None = None) -> Any:
    """The class that the block at `path` names, or None."""
    try:
        _, cls = registry.find(kind, draft.block(path).get("type" if kind == "net" else "name", default))
    except ValueError:
        return None
    return cls if registry.is_built_in(cls) else None


def ignore_misplaced(draft: Draft, path: str, slm_keys: Collection[str], accepted: Collection[str]) -> None:
    """SLM Lab lets a block hold keys meant for other components. A key that it does not know either stays an error."""
    if draft.version:
        draft.ignore(path, [key for key in draft.block(path) if key in slm_keys and key not in accepted])


def fill_defaults(draft: Draft, path: str, defaults: dict[str, Any], accepted: Collection[str]) -> None:
    draft.fill(path, {key: value for key, value in defaults.items() if key in accepted})
