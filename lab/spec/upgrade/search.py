"""The `search` block follows the keys that it targets. What is wrong with it is for the search to say."""

from collections.abc import Iterator
from typing import Any

from lab.spec.upgrade.draft import Draft
from lab.spec.upgrade.shape import unlisted


def upgrade_search(draft: Draft) -> None:
    search = draft.block("search")
    for key in ("agent", "env"):
        if isinstance(listed := search.get(key), list) and len(listed) == 1:
            search[key] = listed[0]
    written = dict(_leaves(search, ""))
    upgraded = {}
    for path, arguments in written.items():
        if any(_targets(unlisted(path), moot) for moot in draft.unsearchable):
            draft.ignored.append(f"search.{path}")
        else:
            upgraded[_renamed(unlisted(path), draft.renamed)] = arguments
    if list(upgraded) != list(written):
        draft.raw["search"] = upgraded


def _leaves(block: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict) and "__" not in key:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _renamed(path: str, renamed: dict[str, str]) -> str:
    return next((new + path.removeprefix(old) for old, new in renamed.items() if _targets(path, old)), path)


def _targets(leaf: str, path: str) -> bool:
    return leaf.startswith((f"{path}.", f"{path}__"))
